"""Finds the files that belong to an ONNX file: a config, a tokenizer or processor, a voice."""

import os
from contextlib import suppress
from pathlib import Path

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.model_folder import CONFIG
from anyquant_plugins.models.checkpoint.sources.side_files import (
    is_foreign_link,
    is_side_file,
    side_content,
)
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.formats.detection import ONNX_FOLDER

TOKENIZER, PROCESSOR = "tokenizer.json", "preprocessor_config.json"
_MARKS = {TOKENIZER, PROCESSOR, "tokenizer_config.json"}


def model_files(model: Path) -> dict[str, Path]:
    """Return the config, tokenizer and processor, by their usual names.

    They are beside the model, or above a folder named ``onnx``, as on the Hub.
    """
    folder, files = model.parent.resolve(), dict[str, Path]()
    for place in [folder.parent, folder] if folder.name.lower() == ONNX_FOLDER else [folder]:
        with suppress(aq.FileAccessError):  # A folder need not be readable for its file to be.
            files |= _in_folder(Source(str(place), place))
    return files


def _in_folder(source: Source) -> dict[str, Path]:
    # An ONNX file may lie in any project, whose own config.json may hold secrets.
    with suppress(aq.AnyquantError):
        if "model_type" in (source.config or {}):
            return {name: path for name, path in source.carried_files.items() if "/" not in name}
    if _MARKS.isdisjoint(source.names):
        return {}
    names = filter(is_side_file, source.names)
    return {name: source.path / name for name in names if name.lower() != CONFIG}


def carried(model: Path, output: Path) -> tuple[dict[str, Path], list[str]]:
    """Return the files to put beside the output, by name, and notices. No file is replaced."""
    shared, voice = model_files(model), model.with_name(f"{model.name}.json")
    present = model_files(output)
    groups = [{name: path for name, path in shared.items() if not _same(path, present.get(name))}]
    if voice.is_file() and not is_foreign_link(voice.parent, voice.name):
        groups.append({f"{output.name}.json": voice})
    files, notices = dict[str, Path](), []
    for group in groups:
        there = [name for name in group if os.path.lexists(output.with_name(name))]
        # A config of one model beside the tokenizer of another would be worse than neither.
        if others := [name for name in there if not _same(group[name], output.with_name(name))]:
            notices.append(
                f"Kept {some_of(others)} beside the output, although the source's differs, and did "
                f"not copy {some_of(group)}; write to an empty folder to get the source's."
            )
        else:
            files |= {name: path for name, path in group.items() if name not in there}
    if files:
        notices.append(f"Copied {some_of(sorted(files), 8)} beside the output.")
    return files, notices


def _same(source: Path, other: Path | None) -> bool:
    """Return whether ``other`` is the source's file, or a copy such as a run would make."""
    if other is None or not other.is_file():
        return False
    contents = (side_content(source), side_content(other))
    first, second = (c if isinstance(c, bytes) else c.read_bytes() for c in contents)
    return first == second
