"""Converts how a sentence-transformers model pools its tokens into one embedding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import PoolingType

from anyquant import CheckpointError
from anyquant_plugins.models.json_files import read_object
from anyquant_plugins.models.libraries.model_folders import read_modules

_MODES = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}
# llama.cpp normalizes embeddings on request, so that step needs no record.
_IMPLEMENTED = ("Transformer", "Pooling", "Normalize")


def pooling_of(folder: Path) -> str | None:
    """Return llama.cpp's name for the pooling, or None if the folder has none."""
    if not (path := folder / "modules.json").is_file():
        return None
    steps = {str(kind).rpartition(".")[2]: place for kind, place in read_modules(path)}
    if others := [kind for kind in steps if kind not in _IMPLEMENTED]:
        raise CheckpointError(f"{path} has a {others[0]} module, which the GGUF file would lack")
    if "Pooling" not in steps:
        return None
    settings = read_object(path := folder / steps["Pooling"] / "config.json")
    flags = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True]
    stated = settings.get("pooling_mode") or [key for key in flags if key not in settings]
    modes = [stated] if isinstance(stated, str) else stated
    if not isinstance(modes, list) or len(modes) != 1 or str(modes[0]) not in _MODES:
        raise CheckpointError(f"{path} pools by {stated}, which llama.cpp does not implement")
    return _MODES[modes[0]]


def pooling_files(metadata: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the files of sentence-transformers for a GGUF file's pooling, if it has any."""
    stated = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    modes = [mode for mode, ours in _MODES.items() if PoolingType[ours.upper()] == stated]
    if not modes:
        return {}
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": config.get("hidden_size"), "pooling_mode": modes[0]}
    return {"modules.json": modules, "1_Pooling/config.json": pooling}
