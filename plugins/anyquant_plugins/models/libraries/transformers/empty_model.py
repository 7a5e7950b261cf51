"""Reads a model's config, and builds the model without any memory for its tensors."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers as hf

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries import failing_as
from anyquant_plugins.models.libraries.transformers.description import class_name


@contextmanager
def tidy_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a temporary copy of the config and tokenizer files that transformers can read.

    The copy has the standard file names and encoding, which the source may not.
    """
    with TemporaryDirectory() as folder:
        checkpoint.source.copy_side_files(Path(folder))
        yield Path(folder)


def parse_config(config: Mapping[str, Any], remedy: str = "") -> hf.PreTrainedConfig:
    """Return the content of a ``config.json`` as transformers' object."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise aq.CheckpointError(
            f"transformers {hf.__version__} does not know the model type {kind!r}, "
            f"and anyquant runs no code from a checkpoint{remedy}"
        )
    # Only the reader of files turns transformers' spelling of infinity back into a number.
    with failing_as("transformers cannot read the model's config"), TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        parsed: hf.PreTrainedConfig = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return parsed


def model_class(config: Mapping[str, Any]) -> type[hf.PreTrainedModel]:
    """Return the class that saved the model, or else the base model of its type."""
    name, parsed = class_name(config), parse_config(config)
    with failing_as(f"transformers has no model for the type {config['model_type']!r}"):
        classes = getattr(hf, name or "", None) or hf.MODEL_MAPPING[type(parsed)]
    return classes[0] if isinstance(classes, tuple) else classes  # type: ignore[no-any-return]


def build_empty(
    make: Callable[..., hf.PreTrainedModel], config: hf.PreTrainedConfig
) -> hf.PreTrainedModel:
    """Call a model class, or another function of a config, on the meta device."""
    with failing_as(f"transformers cannot build this {config.model_type}"), torch.device("meta"):
        return make(copy.deepcopy(config))


def is_often_absent(parameter: str) -> bool:
    """Return whether checkpoints often lack this parameter, which no usual output depends on."""
    return "pooler" in parameter or "masked_spec" in parameter
