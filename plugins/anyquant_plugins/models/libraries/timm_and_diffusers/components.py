"""The components that a diffusers pipeline's folder lists, and the files that they need."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyquant import CheckpointError, FileFormatError
from anyquant_plugins.models.checkpoint.sources.side_files import files_at_top
from anyquant_plugins.models.checkpoint.sources.source import checkpoint_files
from anyquant_plugins.models.json_files import read_object

MODEL_INDEX = "model_index.json"


def components_of(index: dict[str, Any], source: str) -> dict[str, tuple[str, str]]:
    """Return the library and the class of each component that is present, by its folder's name."""
    components = {}
    for name, entry in index.items():
        match entry:
            case [str(library), str(kind)] if not name.startswith("_"):
                if not (name.isidentifier() and kind.isidentifier()):
                    raise FileFormatError(f"{source} lists {name!r:.80}, which is no component")
                components[name] = library, kind
    return components


def check_no_code(folder: Path) -> None:
    """Raise if diffusers would load the pipeline with Python files from its own folder."""
    index = read_object(folder / MODEL_INDEX)
    listed = components_of(index, str(folder)).items()
    has_code = any((folder / name / f"{library}.py").exists() for name, (library, _) in listed)
    if has_code or isinstance(index.get("_class_name"), list):
        raise CheckpointError(
            f"{folder} has its own code, and anyquant runs none from a checkpoint"
        )


def pipeline_files(paths: list[str], fetch: Callable[[str], Path], source: str) -> list[str]:
    """Select the files that are read from a pipeline, as ``checkpoint_files`` does for a model."""
    needed = [MODEL_INDEX, *files_at_top([path for path in paths if "/" not in path], fetch)]
    for name in components_of(read_object(fetch(MODEL_INDEX)), source):

        def fetch_own(file: str, folder: str = name) -> Path:
            return fetch(f"{folder}/{file}")

        own = [path.removeprefix(f"{name}/") for path in paths if path.startswith(f"{name}/")]
        needed += [f"{name}/{x}" for x in checkpoint_files(own, fetch_own, f"{source}/{name}")]
    return needed
