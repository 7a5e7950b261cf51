from anyquant.common.arrays import (
    Array as Array,
    DType as DType,
    Shape as Shape,
    clamp as clamp,
    device_of as device_of,
    divide as divide,
    dtype_name as dtype_name,
    floats as floats,
    namespace as namespace,
    replace as replace,
)
from anyquant.common.options import check_count as check_count, check_number as check_number
from anyquant.definition.counting import Binning as Binning, Tally as Tally
from anyquant.definition.ranges import Range as Range
from anyquant.definition.scales import params_from_range as params_from_range
from anyquant.definition.search import SearchPlan as SearchPlan
from anyquant.definition.tiling import Tiling as Tiling
from anyquant.dispatch.backend import Backend as Backend
from anyquant.dispatch.deferral import Deferral as Deferral
from anyquant.dispatch.kernels import Kernels as Kernels, Sums as Sums
from anyquant.dispatch.lookup import accelerated as accelerated, backend_of as backend_of
from anyquant.formats.rounding import Rounding as Rounding
from anyquant.methods.blocks import Blocks as Blocks
from anyquant.observers.calibrator import Calibrator as Calibrator, Statistics as Statistics
from anyquant.observers.histogram import (
    Histogram as Histogram,
    HistogramCalibrator as HistogramCalibrator,
)
from anyquant.ops.packing import pack_codes as pack_codes, unpack_codes as unpack_codes
from anyquant.ops.quantization import round_trip as round_trip
from anyquant.registry.entries import entries as entries, use_plugin as use_plugin
from anyquant.registry.hookspecs import (
    Declare as Declare,
    Register as Register,
    entry_kind as entry_kind,
)
from anyquant.storage.layout import TensorInfo as TensorInfo
from anyquant.storage.safetensors import ArraySpec as ArraySpec
from anyquant.storage.spans import FileLayout as FileLayout, Span as Span
from anyquant_plugins.models.calibration.block_method import (
    Block as Block,
    BlockGradients as BlockGradients,
    BlockLayer as BlockLayer,
    BlockMethod as BlockMethod,
)
from anyquant_plugins.models.calibration.layer_method import (
    Inputs as Inputs,
    LayerMethod as LayerMethod,
    Problem as Problem,
    weighted_mse as weighted_mse,
)
from anyquant_plugins.models.calibration.rewrite import (
    Rewrite as Rewrite,
    Stream as Stream,
    Streams as Streams,
)
from anyquant_plugins.models.calibration.runner import (
    Capture as Capture,
    Runner as Runner,
    Sensitivity as Sensitivity,
    Stage as Stage,
)
from anyquant_plugins.models.calibration.wiring import (
    Node as Node,
    Weights as Weights,
    Wiring as Wiring,
)
from anyquant_plugins.models.checkpoint.exporters.exporter import (
    Exporter as Exporter,
    Tensors as Tensors,
)
from anyquant_plugins.models.checkpoint.exporters.folder_layout import (
    folder_layout as folder_layout,
)
from anyquant_plugins.models.checkpoint.exporters.streaming import (
    StreamingExporter as StreamingExporter,
)
from anyquant_plugins.models.checkpoint.plan.plan import Plan as Plan
from anyquant_plugins.models.checkpoint.record import record_metadata as record_metadata
from anyquant_plugins.models.checkpoint.sources.adapters import (
    AdapterFormat as AdapterFormat,
    Merge as Merge,
)
from anyquant_plugins.models.checkpoint.sources.language_model import (
    LanguageModel as LanguageModel,
    Layer as Layer,
)
from anyquant_plugins.models.checkpoint.sources.runtime import (
    ModelRun as ModelRun,
    Runtime as Runtime,
    Verifier as Verifier,
)
from anyquant_plugins.models.checkpoint.sources.source import (
    Checkpoint as Checkpoint,
    Source as Source,
    checkpoint_files as checkpoint_files,
)
from anyquant_plugins.models.data.corpus import Corpus as Corpus
from anyquant_plugins.models.formats.gguf.family import GgufFamily as GgufFamily
from anyquant_plugins.models.frameworks.adapter import (
    Activation as Activation,
    LayerInfo as LayerInfo,
    ModelAdapter as ModelAdapter,
    Phase as Phase,
    Quantization as Quantization,
    Simulation as Simulation,
)
from anyquant_plugins.models.policy.conventions import Conventions as Conventions
from anyquant_plugins.models.policy.layers import Role as Role
