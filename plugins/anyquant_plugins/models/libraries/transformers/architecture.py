"""What transformers does with each tensor of an architecture. This needs neither it nor Torch.

The answers come from ``architectures.json``, which scripts/architecture_table.py generates. For
tensors that the table lacks, transformers itself is asked, if it is installed.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers.description import (
    Description,
    class_name,
    pattern_of,
    with_indices,
)
from anyquant_plugins.models.policy.layers import Role, module_name


@dataclass(frozen=True)
class KnownTensor:
    """One stored tensor. The fields are those of ``Description``, with indices filled in."""

    role: Role
    modules: list[str]
    is_merged: bool
    is_rearranged: bool
    is_read: bool


@dataclass(frozen=True)
class Architecture:
    """What is known about one checkpoint.

    Attributes:
        parts: The descriptions of its model type and of its sub-models' types, the outermost first.
        tensors: The tensors that transformers is known to load.
        doubt: Why nobody could check that the output will load, if that is so.
    """

    parts: list[Description]
    tensors: dict[str, KnownTensor]
    doubt: str | None = None

    def ties_head(self, config: Mapping[str, Any]) -> bool | None:
        """Return whether the head shares the embedding's weight, or None if that is unknown."""
        stated: bool | None = config.get("tie_word_embeddings")
        if not self.parts:
            return stated
        if self.parts[0].classes.get(class_name(config) or "") is False:
            return False
        return (self.parts[0].ties_by_default or None) if stated is None else stated


_latest: list[tuple[object, object, Architecture]] = []


def architecture_of(
    tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
) -> Architecture:
    """Describe a checkpoint. The latest answer is kept, as a plan asks again for every layer."""
    for held_tensors, held_config, architecture in _latest[:]:
        if held_tensors is tensors and held_config == config:
            return architecture
    matrices = [name for name, info in tensors.items() if len(info.shape) > 1]
    architecture = _architecture(config or {}, matrices)
    _latest[:] = [(tensors, config, architecture)]
    return architecture


def _architecture(config: Mapping[str, Any], matrices: list[str]) -> Architecture:
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return Architecture([], {})
    table = _table() if kind in _table() else {}
    parts = [Description(**table[name]) for name in _model_types(config) if name in table]
    known = _look_up(parts, matrices)
    unknown = [name for name in matrices if name not in known and name.endswith(".weight")]
    if parts and not unknown:
        return Architecture(parts, known)
    lacking = f"{unknown[0]} in {kind!r} models" if parts else f"the model type {kind!r}"
    if not all(map(find_spec, ("torch", "transformers"))):
        doubt = f"anyquant does not know {lacking}, and transformers is not installed to ask"
        return Architecture(parts, known, doubt)
    from anyquant_plugins.models.libraries.transformers.survey import describe_config

    try:
        parts = [describe_config(config, matrices), *parts]
    except aq.CheckpointError as error:
        return Architecture(parts, known, str(error))
    return Architecture(parts, _look_up(parts, matrices))


@cache
def _table() -> dict[str, dict[str, Any]]:
    text = files(__package__).joinpath("architectures.json").read_text(encoding="utf-8")
    table: dict[str, dict[str, Any]] = json.loads(text)["model_types"]
    return table


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(kind := config.get("model_type"), str):
        yield kind
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _model_types(value)


def _look_up(parts: list[Description], names: Iterable[str]) -> dict[str, KnownTensor]:
    """Match each name by its longest known ending, since a model may be nested in another."""
    known = {}
    for name in names:
        steps = module_name(name).split(".")
        endings = (".".join(steps[start:]) for start in range(len(steps)))
        hits = ((end, part) for end in endings for part in parts if pattern_of(end) in part.roles)
        if hit := next(hits, None):
            ending, part = hit
            pattern = pattern_of(ending)
            known[name] = KnownTensor(
                Role[part.roles[pattern]],
                [with_indices(module, ending) for module in part.modules.get(pattern, ())],
                pattern in part.merged,
                pattern in part.rearranged,
                pattern in part.read,
            )
    return known


def is_sentence_transformer(checkpoint: Checkpoint) -> bool:
    return any(path.name == "modules.json" for path in checkpoint.source.side_files)
