"""Builds a model without its weights, and matches its parameters to a checkpoint's tensors."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

import anyquant as aq
from anyquant.extend import Checkpoint, is_out_of_memory

_REMEDY = "it can still be quantized without --calibration"


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn an error from transformers into a short CheckpointError that starts with ``problem``.

    transformers raises errors of any type, and some are pages long. Out-of-memory errors and
    anyquant's own errors pass through.
    """
    try:
        yield
    except aq.AnyquantError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0][:300]
        raise aq.CheckpointError(f"{problem} ({type(error).__name__}: {reason})") from error


@contextmanager
def tidy_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a temporary copy of the config and tokenizer files that transformers can read.

    The copy has the standard file names and encoding, which the source may not.
    """
    with TemporaryDirectory() as folder:
        checkpoint.source.copy_side_files(Path(folder))
        yield Path(folder)


def build(checkpoint: Checkpoint) -> hf.PreTrainedModel:
    """Build the model in float32, with its parameters on the meta device.

    Buffers are allocated, because a checkpoint need not hold them.
    """
    source, kind = checkpoint.source, (checkpoint.config or {}).get("model_type")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise aq.CheckpointError(
            f"transformers {hf.__version__} does not know the architecture {kind!r} of "
            f"{source.name}, and anyquant runs no code from a checkpoint; {_REMEDY}"
        )
    if hf.CONFIG_MAPPING[kind] not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise not_causal(checkpoint)
    with failing_as(f"transformers cannot build {source.name}"):
        with tidy_folder(checkpoint) as folder:
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vars(config).pop("quantization_config", None)
        # Torch documents that this hook may return a parameter, but annotates it as None.
        with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
            model: hf.PreTrainedModel = hf.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, dtype=torch.float32, trust_remote_code=False
            )
    model.config.use_cache = False
    model.train(False)
    return model.requires_grad_(False)


def not_causal(checkpoint: Checkpoint) -> aq.CheckpointError:
    return aq.CheckpointError(
        f"{checkpoint.source.name} is not a causal language model; {_REMEDY}, "
        "or calibrated in Python with aq.quantize_model"
    )


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def stored_names(model: hf.PreTrainedModel, checkpoint: Checkpoint) -> dict[str, str]:
    """Map each parameter, and each stored buffer, to the name of its tensor in the checkpoint.

    Raise if a parameter has no tensor, or if a tensor has the wrong shape.
    """
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    found = {}
    for tensor in checkpoint.tensors:
        key = tensor
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        for name in (key, prefix + key, key.removeprefix(prefix), tensor):
            if name in state:
                found[name] = tensor
                break

    tied = defaultdict(list)
    for name in found:
        tied[id(state[name])].append(found[name])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not tied[id(parameter)]:
            fused = "experts" in name
            why = "transformers fuses its experts on loading" if fused else "no tensor holds it"
            raise aq.CheckpointError(
                f"cannot run {checkpoint.source.name}: {type(model).__name__} needs {name}, but "
                f"{why}; {_REMEDY}"
            )
        found.setdefault(name, tied[id(parameter)][0])

    for name, tensor in found.items():
        if (shape := checkpoint.tensors[tensor].shape) != tuple(state[name].shape):
            raise aq.CheckpointError(
                f"{checkpoint.source.name}: {tensor} has shape {shape}, but the config implies "
                f"{tuple(state[name].shape)}"
            )
    return found
