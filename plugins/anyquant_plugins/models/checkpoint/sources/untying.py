"""Giving a checkpoint's head a tensor apart from its embedding's."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anyquant_plugins.models.checkpoint.sources.opening import with_side_files
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.policy.conventions import ask_conventions


def tied_tensors(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Return the names of the embedding and of the head that the config ties to it, or None."""
    if (config := checkpoint.config) is None:
        return None
    return ask_conventions(lambda c: c.tied_head(checkpoint.tensors, roles_of(checkpoint), config))


def untied(checkpoint: Checkpoint, embedding: str, head: str) -> Checkpoint:
    """Return the same model, with a head that is stored and a config that does not tie it."""
    config, source, tensors = (
        copy.deepcopy(checkpoint.config or {}),
        checkpoint.source,
        checkpoint.tensors,
    )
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
    tied = tied_tensors(source)
    entry = (record or {}).get(tied[1]) if tied else None
    return untied(source, *tied) if tied and entry and entry.treatment == "rewritten" else None
