"""Which files of a model folder are copied to an output, and which are left out."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from anyquant.checkpoint.sources import model_folder
from anyquant.errors import FileFormatError, file_access
from anyquant.models.conventions import all_conventions, ask_conventions
from anyquant.storage.json_text import read_json_bytes
from anyquant.storage.opening import open_regular

# This returns the names in a subfolder, or in the top folder for "". A folder's name ends in "/".
Listing = Callable[[str], Sequence[str]]

_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".py")
_DOCUMENTS = (".md", ".pdf", ".html", ".ipynb", ".log", ".png", ".jpg", ".jpeg", ".gif", ".svg")


def is_side_file(name: str) -> bool:
    """Return whether a top-level file is copied, as a config, a vocabulary or a licence is."""
    name = name.lower()
    if name.startswith(".") or "/" in name or ".index." in name:
        return False
    if model_folder.is_adapter_file(name):
        return False
    if name.endswith(_SUFFIXES) or name.startswith(("licen", "notice")):
        return True
    return bool(ask_conventions(lambda c: c.is_side_file(name)))


def side_content(path: Path) -> Path | bytes:
    """Return a side file's path, or UTF-8 bytes if it is a model's JSON in another encoding."""
    with open_regular(path) as file:
        encoding = json.detect_encoding(file.peek())
    name = path.name.lower()
    if encoding == "utf-8" or not (name.endswith(".json") and model_folder.is_model_file(name)):
        return path
    try:
        return read_json_bytes(path).decode(encoding).encode()
    except UnicodeError as error:
        raise FileFormatError(f"{path} is not valid JSON: {error}") from None


def local_listing(root: Path) -> Listing:
    """Return the listing of a local folder. It refuses to follow a link to a subfolder."""

    def listing(folder: str) -> list[str]:
        path = root / folder
        with file_access("read", path):
            if folder and path.is_symlink():
                raise FileFormatError(
                    f"{path} is a link, and the model needs that folder; put a copy in its place"
                )
            paths = path.iterdir() if path.is_dir() else ()
            return sorted(f"{each.name}/" if each.is_dir() else each.name for each in paths)

    return listing


def remote_listing(paths: Collection[str]) -> Listing:
    """Return the listing of a folder whose files have these relative paths."""
    folders: dict[str, set[str]] = {}
    for path in paths:
        *steps, file = path.split("/")
        for depth, name in enumerate([*(f"{step}/" for step in steps), file]):
            folders.setdefault("/".join(steps[:depth]), set()).add(name)
    return lambda folder: sorted(folders.get(folder, ()))


def files_in_subfolders(listing: Listing, fetch: Callable[[str], Path]) -> list[str]:
    """Return the relative paths of the files in the subfolders that the model needs."""
    names, found = listing(""), set[str]()
    for conventions in all_conventions():
        for folder in conventions.side_folders(names, fetch):
            if _is_present(listing, folder):
                found.update(_files_below(listing, folder))
    return sorted(found)


def _is_present(listing: Listing, folder: str) -> bool:
    """Look each step up in its parent's listing, so that no name can lead out of the model."""
    steps = folder.split("/")
    return all(f"{step}/" in listing("/".join(steps[:i])) for i, step in enumerate(steps))


def _files_below(listing: Listing, folder: str) -> Iterator[str]:
    names = listing(folder)
    if model_folder.MANIFEST in names:  # This folder is an earlier output.
        return
    for name in model_folder.without_spares(names):
        path = str(PurePosixPath(folder, name))
        yield from _files_below(listing, path) if name.endswith("/") else [path]


def left_out(names: Sequence[str], used: Collection[str]) -> list[str]:
    """Return the top-level files and folders that are not used, although they may matter."""
    tops = {"".join(path.partition("/")[:2]) for path in used}
    return [
        name
        for name in model_folder.without_spares(names)
        if name not in tops and not name.lower().endswith(_DOCUMENTS)
    ]
