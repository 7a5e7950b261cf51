"""Quantize arrays, models and checkpoints, with any array library.

The names for writing plugins are in ``anyquant.extend``.
"""

from typing import TYPE_CHECKING

from anyquant.common.lazy_names import imported_on_use
from anyquant.dispatch.lookup import use_backend
from anyquant.dispatch.threads import get_num_threads, set_num_threads
from anyquant.errors import (
    AnyquantError,
    AnyquantWarning,
    BackendError,
    CalibrationError,
    CheckpointError,
    ConformanceError,
    DTypeError,
    FileAccessError,
    FileFormatError,
    NonFiniteError,
    OptionError,
    OutputExistsError,
    PluginError,
    ScaleError,
    SchemeError,
    ShapeError,
    SourceNotFoundError,
)
from anyquant.formats.codebook import Codebook
from anyquant.formats.codec import Codec
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.formats.lookup import get_format
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.formats.transform import Transform
from anyquant.moved import keep_old_paths
from anyquant.ops.casts import decode, encode
from anyquant.ops.metrics import ErrorReport, error
from anyquant.ops.quantization import dequantize, fake_quantize, quantize, which_kernels
from anyquant.registry.companions import import_with
from anyquant.registry.hookspecs import hookimpl
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor

if TYPE_CHECKING:  # These are imported when they are first used.
    from anyquant.observers.delayed import DelayedScaling
    from anyquant.observers.observer import Observer, load_observer, observer
    from anyquant.ops.concatenation import concat
    from anyquant.ops.products import matmul
    from anyquant.quantizers.choices import (
        CalibrationMethod,
        FP8Format,
        QuantizationMode,
        QuantizationPrecision,
        QuantizationScheme,
        ScalingStrategy,
    )
    from anyquant.quantizers.clipping import QuantizerConfig, QuantizerStats, TensorQuantizer
    from anyquant.quantizers.config import QuantizationConfig
    from anyquant.quantizers.fp8 import FP8Config, FP8Quantizer, select_fp8_format
    from anyquant.quantizers.model import (
        ModelQuantizer,
        QuantizationMemoryAnalysis,
        QuantizationStatsSummary,
    )
    from anyquant.quantizers.post_training import PostTrainingQuantization, QuantizationParams
    from anyquant.quantizers.stateless import Quantizer
    from anyquant.registry.run_time import register
    from anyquant.storage.loading import load_tree
    from anyquant.storage.saving import save
    from anyquant.trees.quantization import dequantize_tree, quantize_tree
    from anyquant.trees.recipe import Recipe
    from anyquant_plugins.models.checkpoint.dequantize import dequantize_checkpoint, load
    from anyquant_plugins.models.checkpoint.export import export_model
    from anyquant_plugins.models.checkpoint.pretrained import load_pretrained
    from anyquant_plugins.models.checkpoint.quantize import quantize_checkpoint
    from anyquant_plugins.models.checkpoint.report import CheckpointReport, LayerReport
    from anyquant_plugins.models.checkpoint.saved_model import load_model, save_model
    from anyquant_plugins.models.frameworks.distillation import distillation_loss
    from anyquant_plugins.models.frameworks.quantize import quantize_model
    from anyquant_plugins.models.frameworks.training import convert_model, prepare_fp8, prepare_qat

__all__ = [
    "AnyquantError",
    "AnyquantWarning",
    "BackendError",
    "CalibrationError",
    "CalibrationMethod",
    "CheckpointError",
    "CheckpointReport",
    "Codebook",
    "Codec",
    "ConformanceError",
    "DTypeError",
    "DelayedScaling",
    "ErrorReport",
    "FP8Config",
    "FP8Format",
    "FP8Quantizer",
    "FileAccessError",
    "FileFormatError",
    "Float",
    "Format",
    "Int",
    "LayerReport",
    "ModelQuantizer",
    "NonFiniteError",
    "Observer",
    "OptionError",
    "OutputExistsError",
    "Params",
    "PluginError",
    "PostTrainingQuantization",
    "PowerOfTwo",
    "QuantizationConfig",
    "QuantizationMemoryAnalysis",
    "QuantizationMode",
    "QuantizationParams",
    "QuantizationPrecision",
    "QuantizationScheme",
    "QuantizationStatsSummary",
    "QuantizedTensor",
    "Quantizer",
    "QuantizerConfig",
    "QuantizerStats",
    "Recipe",
    "ScaleError",
    "ScalingStrategy",
    "Scheme",
    "SchemeError",
    "ShapeError",
    "SourceNotFoundError",
    "TensorQuantizer",
    "Transform",
    "concat",
    "convert_model",
    "decode",
    "dequantize",
    "dequantize_checkpoint",
    "dequantize_tree",
    "distillation_loss",
    "encode",
    "error",
    "export_model",
    "fake_quantize",
    "get_format",
    "get_num_threads",
    "get_scheme",
    "hookimpl",
    "load",
    "load_model",
    "load_observer",
    "load_pretrained",
    "load_tree",
    "matmul",
    "observer",
    "prepare_fp8",
    "prepare_qat",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "quantize_tree",
    "register",
    "save",
    "save_model",
    "select_fp8_format",
    "set_num_threads",
    "use_backend",
    "which_kernels",
]

__version__: str

keep_old_paths()
import_with("jax", "anyquant.ops.pytrees")
import_with("torch", "anyquant_backends.torch.serialization")

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelt name.
    _public_name, __dir__ = imported_on_use()

    def __getattr__(name):
        if name != "__version__":
            return _public_name(name)
        from importlib.metadata import version  # It is slow to import.

        return version("anyquant")
