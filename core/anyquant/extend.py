"""The public names for writing plugins: methods, backends, kernels, readers and exporters."""

from typing import TYPE_CHECKING

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    LARGEST_VALUE,
    Array,
    DType,
    Shape,
    clamp,
    device_of,
    divide,
    dtype_name,
    flatten,
    floats,
    is_lazy,
    namespace,
    pick,
    rank_within,
    replace,
    widen,
)
from anyquant.common.lazy_names import imported_on_use
from anyquant.common.options import check_count, check_flag, check_number
from anyquant.definition.counting import Binning, Tally
from anyquant.definition.powers import power_rule
from anyquant.definition.ranges import Range
from anyquant.definition.scales import divisors, params_from_range, smallest_scale, tensor_params
from anyquant.definition.search import SearchPlan, error_weights
from anyquant.definition.tiling import Tiling, tiling_of
from anyquant.dispatch.backend import Backend, HostBackend
from anyquant.dispatch.deferral import Deferral
from anyquant.dispatch.kernels import Kernels, Sums
from anyquant.dispatch.lookup import accelerated, backend_of, kernels_for, place
from anyquant.dispatch.piecewise import Piecewise
from anyquant.dispatch.threads import use_threads
from anyquant.dispatch.transforms import largest_input, transformed
from anyquant.errors import file_access, is_out_of_memory, naming, some_of
from anyquant.formats.floating import FP32
from anyquant.formats.packing import code_dtype_name, packed_size
from anyquant.formats.rounding import HASH_MULTIPLIERS, Rounding
from anyquant.methods.blocks import Blocks
from anyquant.methods.moments import fit_codec, mean_magnitude
from anyquant.methods.mse import column_weights
from anyquant.ops.levels import levels_of
from anyquant.ops.packing import pack_codes, unpack_codes
from anyquant.ops.quantization import round_trip
from anyquant.ops.transposition import transpose
from anyquant.registry.entries import use_plugin
from anyquant.registry.hookspecs import Register

if TYPE_CHECKING:  # These are imported when they are first used.
    from anyquant.common.text_files import read_text, text_chunks
    from anyquant.dispatch.codecs import decode_blocks, encode_blocks
    from anyquant.observers.calibrator import Calibrator, Statistics
    from anyquant.observers.histogram import Histogram, HistogramCalibrator
    from anyquant.observers.sample import Sample
    from anyquant.ops.gradients import param_gradients, straight_through, unclipped
    from anyquant.ops.products import take_rows
    from anyquant.quantizers.data_parallel import cast_jointly, update_jointly
    from anyquant.storage.json_text import is_too_deep, read_object
    from anyquant.storage.layout import TensorInfo, array_specs, arrays_of, tensor_from
    from anyquant.storage.regular_files import open_regular
    from anyquant.storage.safetensors import ArraySpec, is_shape
    from anyquant.storage.spans import FileLayout, Span
    from anyquant_plugins.models.calibration.layer_method import (
        Inputs,
        LayerMethod,
        Problem,
        weighted_mse,
    )
    from anyquant_plugins.models.calibration.runner import (
        Capture,
        Group,
        Runner,
        Sensitivity,
        Stage,
    )
    from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, Tensors
    from anyquant_plugins.models.checkpoint.exporters.folder_layout import folder_layout
    from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
    from anyquant_plugins.models.checkpoint.plan.plan import Plan, Samples
    from anyquant_plugins.models.checkpoint.record import record_metadata
    from anyquant_plugins.models.checkpoint.saved_model import read_header, write_header
    from anyquant_plugins.models.checkpoint.sources.adapters import AdapterFormat, Merge
    from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Layer
    from anyquant_plugins.models.checkpoint.sources.local_paths import has_local_path
    from anyquant_plugins.models.checkpoint.sources.model_folder import read_index
    from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Runtime, Verifier
    from anyquant_plugins.models.checkpoint.sources.source import (
        Checkpoint,
        Source,
        checkpoint_files,
    )
    from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
    from anyquant_plugins.models.data.corpus import Corpus
    from anyquant_plugins.models.frameworks.adapter import (
        Activation,
        LayerInfo,
        ModelAdapter,
        Phase,
        Quantization,
        Simulation,
        Tied,
        Trace,
    )
    from anyquant_plugins.models.policy.conventions import Conventions, fused_siblings
    from anyquant_plugins.models.policy.layers import Role, Site, convolution_role, module_name

__all__ = [
    "FP32",
    "HASH_MULTIPLIERS",
    "LARGEST_VALUE",
    "Activation",
    "AdapterFormat",
    "Array",
    "ArraySpec",
    "Backend",
    "Binning",
    "Blocks",
    "Calibrator",
    "Capture",
    "Checkpoint",
    "Conventions",
    "Corpus",
    "DType",
    "Deferral",
    "Exporter",
    "FileLayout",
    "Group",
    "Histogram",
    "HistogramCalibrator",
    "HostBackend",
    "Inputs",
    "Kernels",
    "LanguageModel",
    "Layer",
    "LayerInfo",
    "LayerMethod",
    "Merge",
    "ModelAdapter",
    "ModelRun",
    "Phase",
    "Piecewise",
    "Plan",
    "Problem",
    "Quantization",
    "Range",
    "Register",
    "Role",
    "Rounding",
    "Runner",
    "Runtime",
    "Sample",
    "Samples",
    "SearchPlan",
    "Sensitivity",
    "Shape",
    "Simulation",
    "Site",
    "Source",
    "Span",
    "Stage",
    "Statistics",
    "StreamingExporter",
    "Sums",
    "SupportsArrayAPI",
    "Tally",
    "TensorInfo",
    "Tensors",
    "Tied",
    "Tiling",
    "Trace",
    "Verifier",
    "accelerated",
    "array_specs",
    "arrays_of",
    "backend_of",
    "cast_jointly",
    "check_count",
    "check_flag",
    "check_number",
    "checkpoint_files",
    "clamp",
    "code_dtype_name",
    "column_weights",
    "convolution_role",
    "decode_blocks",
    "device_of",
    "divide",
    "divisors",
    "dtype_name",
    "encode_blocks",
    "error_weights",
    "file_access",
    "fit_codec",
    "flatten",
    "floats",
    "folder_layout",
    "fused_siblings",
    "has_local_path",
    "is_lazy",
    "is_out_of_memory",
    "is_shape",
    "is_too_deep",
    "kernels_for",
    "largest_input",
    "levels_of",
    "mean_magnitude",
    "module_name",
    "namespace",
    "naming",
    "open_regular",
    "pack_codes",
    "packed_size",
    "param_gradients",
    "params_from_range",
    "pick",
    "place",
    "power_rule",
    "rank_within",
    "read_header",
    "read_index",
    "read_object",
    "read_text",
    "record_metadata",
    "replace",
    "round_trip",
    "runtime_scales",
    "smallest_scale",
    "some_of",
    "straight_through",
    "take_rows",
    "tensor_from",
    "tensor_params",
    "text_chunks",
    "tiling_of",
    "transformed",
    "transpose",
    "unclipped",
    "unpack_codes",
    "update_jointly",
    "use_plugin",
    "use_threads",
    "weighted_mse",
    "widen",
    "write_header",
]

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelt name.
    __getattr__, __dir__ = imported_on_use()
