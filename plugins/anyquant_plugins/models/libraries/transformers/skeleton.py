"""Builds a model without its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import anyquant as aq
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

REMEDY = "it can still be quantized without --calibration"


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


def load_config(checkpoint: Checkpoint) -> hf.PreTrainedConfig:
    source, kind = checkpoint.source, (checkpoint.config or {}).get("model_type")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise aq.CheckpointError(
            f"transformers {hf.__version__} does not know the architecture {kind!r} of "
            f"{source.name}, and anyquant runs no code from a checkpoint; {REMEDY}"
        )
    with failing_as(f"transformers cannot build {source.name}"), tidy_folder(checkpoint) as folder:
        config: hf.PreTrainedConfig = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    return config


def build(checkpoint: Checkpoint, make: Callable[..., hf.PreTrainedModel]) -> hf.PreTrainedModel:
    """Build the model from its config in float32, with its parameters on the meta device.

    Buffers are allocated, because a checkpoint need not hold them.
    """
    config = load_config(checkpoint)
    with (
        failing_as(f"transformers cannot build {checkpoint.source.name}"),
        # Torch documents that this hook may return a parameter, but annotates it as None.
        register_module_parameter_registration_hook(_on_meta),  # type: ignore[arg-type]
    ):
        model = make(config, dtype=torch.float32)
    for each in (model.config, model.config.get_text_config()):
        each.use_cache = False
    model.train(False)
    return model.requires_grad_(False)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def is_often_absent(parameter: str) -> bool:
    """Return whether checkpoints often lack this parameter, which no usual output depends on."""
    return "pooler" in parameter or "masked_spec" in parameter
