"""Finds the head that is tied to a checkpoint's embedding, and gives it a tensor of its own."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anyquant.common.arrays import namespace
from anyquant_plugins.models.checkpoint.sources.decoding import decoded
from anyquant_plugins.models.checkpoint.sources.opening import with_side_files
from anyquant_plugins.models.checkpoint.sources.pieces import read_pieces
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.layers import Role


def tied_tensors(checkpoint: Checkpoint, roles: Mapping[str, Role]) -> tuple[str, str] | None:
    """Return the names of the embedding and of the head that the config ties to it, or None."""
    if (config := checkpoint.config) is None:
        return None
    return ask_conventions(lambda c: c.tied_head(checkpoint.tensors, roles, config))


def are_equal(checkpoint: Checkpoint, *names: str) -> bool:
    """Return whether two tensors have the same shape, dtype, scheme and values."""
    first, second = (replace(checkpoint.tensors[name], name="") for name in names)
    pairs = zip(*(map(decoded, read_pieces(checkpoint, name)) for name in names), strict=True)
    return first == second and all(bool(namespace(a).all(a == b)) for a, b in pairs)


def untied(checkpoint: Checkpoint, embedding: str, head: str) -> Checkpoint:
    """Return the same model, with a head that is stored and a config that does not tie it."""
    config, source = copy.deepcopy(checkpoint.config or {}), checkpoint.source
    tensors = checkpoint.tensors
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            section["tie_word_embeddings"] = False
    stored = {} if head in tensors else {head: embedding}
    return replace(
        checkpoint,
        source=with_side_files(source, source.origins, source.carried_files, config),
        tensors=tensors | {new: replace(tensors[old], name=new) for new, old in stored.items()},
        read=lambda name: checkpoint.read(stored.get(name, name)),
        read_rows=None,
        model_config=None,
    )


def untied_by_rewrite(source: Checkpoint, record: Mapping[str, Any] | None) -> Checkpoint | None:
    """Return the source untied, if an output's record says that a rewrite changed its tied head."""
    tied = tied_tensors(source, roles_of(source))
    entry = (record or {}).get(tied[1]) if tied else None
    return untied(source, *tied) if tied and entry and entry.treatment == "rewritten" else None
