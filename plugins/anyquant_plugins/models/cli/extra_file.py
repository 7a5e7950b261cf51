"""A file that a command writes beside its main result, such as a report or a recipe."""

from pathlib import Path

from anyquant.common.text_files import user_path
from anyquant.errors import OutputExistsError, file_access
from anyquant_plugins.models.checkpoint.output.input_files import InputFiles
from anyquant_plugins.models.checkpoint.sources.source import Source


def checked_path(
    flag: str, name: str, suffixes: tuple[str, ...], force: bool, *inputs: str | None
) -> Path:
    """Return the file's path. Raise now, before any work, if it may not be written."""
    path = user_path(name)
    with file_access("write", path):
        if path.exists() and not path.is_file():
            raise OutputExistsError(f"{path} is not a file; give {flag} a {suffixes[0]} name")
        # In `--html OUTPUT`, with the report's name forgotten, the report would replace a model.
        if path.exists() and path.resolve().suffix.lower() not in suffixes:
            raise OutputExistsError(f"{path} exists, and {flag} replaces only {suffixes[0]} files")
        if path.exists():
            files = [user_path(read) for read in inputs if read]
            files += [file for read in files if read.is_dir() for file in _model_files(read)]
            InputFiles(files).check_spared(path.resolve())
        if path.exists() and not force:
            raise OutputExistsError(f"{path} exists; pass --force to replace it")
    return path


def _model_files(folder: Path) -> list[Path]:
    return list(Source(str(folder), folder).carried_files.values())
