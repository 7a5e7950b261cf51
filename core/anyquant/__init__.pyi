from anyquant.dispatch.lookup import use_backend as use_backend
from anyquant.dispatch.threads import (
    get_num_threads as get_num_threads,
    set_num_threads as set_num_threads,
)
from anyquant.errors import (
    AnyquantError as AnyquantError,
    AnyquantWarning as AnyquantWarning,
    BackendError as BackendError,
    CalibrationError as CalibrationError,
    CheckpointError as CheckpointError,
    ConformanceError as ConformanceError,
    DTypeError as DTypeError,
    FileAccessError as FileAccessError,
    FileFormatError as FileFormatError,
    NonFiniteError as NonFiniteError,
    OptionError as OptionError,
    OutputExistsError as OutputExistsError,
    PluginError as PluginError,
    ScaleError as ScaleError,
    SchemeError as SchemeError,
    ShapeError as ShapeError,
    SourceNotFoundError as SourceNotFoundError,
)
from anyquant.formats.codebook import Codebook as Codebook
from anyquant.formats.codec import Codec as Codec
from anyquant.formats.floating import Float as Float
from anyquant.formats.integer import Int as Int
from anyquant.formats.lookup import get_format as get_format
from anyquant.formats.power import PowerOfTwo as PowerOfTwo
from anyquant.formats.protocol import Format as Format
from anyquant.formats.transform import Transform as Transform
from anyquant.observers.delayed import DelayedScaling as DelayedScaling
from anyquant.observers.observer import (
    Observer as Observer,
    load_observer as load_observer,
    observer as observer,
)
from anyquant.ops.casts import decode as decode, encode as encode
from anyquant.ops.concatenation import concat as concat
from anyquant.ops.metrics import ErrorReport as ErrorReport, error as error
from anyquant.ops.products import matmul as matmul
from anyquant.ops.quantization import (
    dequantize as dequantize,
    fake_quantize as fake_quantize,
    quantize as quantize,
    which_kernels as which_kernels,
)
from anyquant.quantizers.choices import (
    CalibrationMethod as CalibrationMethod,
    FP8Format as FP8Format,
    QuantizationMode as QuantizationMode,
    QuantizationPrecision as QuantizationPrecision,
    QuantizationScheme as QuantizationScheme,
    ScalingStrategy as ScalingStrategy,
)
from anyquant.quantizers.clipping import (
    QuantizerConfig as QuantizerConfig,
    QuantizerStats as QuantizerStats,
    TensorQuantizer as TensorQuantizer,
)
from anyquant.quantizers.config import QuantizationConfig as QuantizationConfig
from anyquant.quantizers.fp8 import (
    FP8Config as FP8Config,
    FP8Quantizer as FP8Quantizer,
    select_fp8_format as select_fp8_format,
)
from anyquant.quantizers.model import (
    ModelQuantizer as ModelQuantizer,
    QuantizationMemoryAnalysis as QuantizationMemoryAnalysis,
    QuantizationStatsSummary as QuantizationStatsSummary,
)
from anyquant.quantizers.post_training import (
    PostTrainingQuantization as PostTrainingQuantization,
    QuantizationParams as QuantizationParams,
)
from anyquant.quantizers.stateless import Quantizer as Quantizer
from anyquant.registry.hookspecs import hookimpl as hookimpl
from anyquant.registry.run_time import register as register
from anyquant.scheme import Params as Params, Scheme as Scheme
from anyquant.scheme_names import get_scheme as get_scheme
from anyquant.search.topk import topk as topk
from anyquant.search.vectors import quantize_vectors as quantize_vectors
from anyquant.storage.loading import load as load, load_tree as load_tree
from anyquant.storage.saving import save as save
from anyquant.tensor import QuantizedTensor as QuantizedTensor
from anyquant.trees.quantization import (
    dequantize_tree as dequantize_tree,
    fake_quantize_tree as fake_quantize_tree,
    quantize_tree as quantize_tree,
)
from anyquant.trees.recipe import Recipe as Recipe
from anyquant_plugins.appending.folders import append as append
from anyquant_plugins.models.checkpoint.dequantize import (
    dequantize_checkpoint as dequantize_checkpoint,
)
from anyquant_plugins.models.checkpoint.export import export_model as export_model
from anyquant_plugins.models.checkpoint.pretrained import load_pretrained as load_pretrained
from anyquant_plugins.models.checkpoint.quantize import quantize_checkpoint as quantize_checkpoint
from anyquant_plugins.models.checkpoint.report import (
    CheckpointReport as CheckpointReport,
    LayerReport as LayerReport,
)
from anyquant_plugins.models.checkpoint.saved_model import (
    load_model as load_model,
    save_model as save_model,
)
from anyquant_plugins.models.frameworks.distillation import distillation_loss as distillation_loss
from anyquant_plugins.models.frameworks.quantize import quantize_model as quantize_model
from anyquant_plugins.models.frameworks.training import (
    convert_model as convert_model,
    prepare_fp8 as prepare_fp8,
    prepare_qat as prepare_qat,
)

__version__: str
