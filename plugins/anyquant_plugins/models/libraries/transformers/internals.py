"""The undocumented names of transformers that anyquant needs. No other module imports them."""

import re

import transformers as hf
from torch import nn

from anyquant import BackendError

try:
    from transformers.conversion_mapping import (
        get_model_conversion_mapping as get_model_conversion_mapping,
    )
    from transformers.core_model_loading import (
        Concatenate as Concatenate,
        MergeModulelist as MergeModulelist,
        WeightConverter as WeightConverter,
        WeightRenaming as WeightRenaming,
        dot_natural_key as dot_natural_key,
        rename_source_key as rename_source_key,
    )
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
except ImportError as error:
    raise BackendError(
        f"anyquant cannot run models with transformers {hf.__version__} ({error}); "
        "upgrade both, or install an earlier transformers 5"
    ) from error


def is_replaced_when_compressed(module: nn.Module) -> bool:
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
    return "compressed-tensors" in patch.get("quantization_methods", ())  # type: ignore[operator]


def ignores_on_load(model: nn.Module, tensor: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, tensor) for pattern in patterns)


def mark_as_loaded(model: nn.Module) -> None:
    """Flag the parameters as initialized and the modules as not, which is how loading does it."""
    for parameter in model.parameters():
        vars(parameter)["_is_hf_initialized"] = True
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
