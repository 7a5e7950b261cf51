"""Which files of a model folder are copied to an output, and which are left out."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from anyquant.errors import FileFormatError, file_access
from anyquant.storage.json_text import parse_object
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.local_paths import (
    without_local_paths,
    without_path_entries,
)
from anyquant_plugins.models.json_files import json_bytes, read_json_bytes
from anyquant_plugins.models.policy.conventions import all_conventions, ask_conventions

# This returns the names in a subfolder, or in the top folder for "". A folder's name ends in "/".
Listing = Callable[[str], Sequence[str]]

# People keep secrets and training data beside a model, so only known names are copied. The
# conventions add those of each library.
_SIDE_FILE = re.compile(
    r"config\.json|(model_)?(licen[cs]e|notice)(?!.*key)[\w -]*(\.\d+)*(\.(txt|md|rst|pdf|html))?"
)
# A subfolder may also hold its own weights, settings, chat templates or an n-gram model.
_PART = re.compile(
    r"(wordembedding|cnn|lstm)_config\.json|attrs\.json|unigrams\.txt|.+\.(jinja|arpa|binary)"
)
_CONFIG = re.compile(r"([\w-]+_)?config(_\w+)?\.json|params\.json")
# These keys of a config name a file or a class of the model, and not its training data.
_NAMING_KEY = re.compile(
    r"(?!.*(train|eval|valid|test|data|calib|token_))\w*_files?|auto_map|custom_pipelines|type"
)
_IMPORTED = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+\(?([\w, ]+))", re.MULTILINE)
_QUOTED = re.compile(r"""["']([\w.-]+)(?=["'])""")
_OTHER_WEIGHTS = re.compile(
    r"(model|anyquant|pytorch_model)([-\dof]*|.*\.index)\.(safetensors|bin|json)"
)
_LARGEST_SETTINGS = 2**20  # A larger JSON file is a vocabulary, which is slow to parse.
# The Hub's cache and git-annex keep a model's own files under their hashes, and link to them.
_HASHED = re.compile(r".*/(blobs|annex/objects)/.+")
_MODULES = "modules.json"
# These say how a tool has quantized the model, so they are read but never copied.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "gptq",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_WEIGHTS = (model_folder.WEIGHTS, ".bin", ".gguf")
_TENSOR_FILES = (*model_folder.TENSOR_SUFFIXES, model_folder.PYTORCH_INDEX)
_DOCUMENTS = (".md", ".pdf", ".html", ".ipynb", ".log", ".png", ".jpg", ".jpeg", ".gif", ".svg")


def is_side_file(name: str) -> bool:
    """Return whether a file is known to be a config, a vocabulary or a licence."""
    name = name.lower()
    if not _may_be_copied(name):
        return False
    is_known = name in QUANTIZATION_FILES or _SIDE_FILE.fullmatch(name)
    return bool(is_known or ask_conventions(lambda c: c.is_side_file(name)))


def _may_be_copied(name: str) -> bool:
    is_hidden_or_index = name.startswith(".") or ".index." in name
    return not (is_hidden_or_index or "/" in name or model_folder.is_adapter_file(name))


def is_foreign_link(folder: Path, name: str) -> bool:
    """Return whether a side file links to an unrelated file elsewhere, which may be private."""
    path = folder / name
    if not (path.is_symlink() and path.exists()) or name.lower().endswith(_TENSOR_FILES):
        return False
    target = path.resolve()
    is_own = target.is_relative_to(folder.resolve()) or _HASHED.fullmatch(target.as_posix())
    return not is_own and target.name.lower() != path.name.lower()


def is_part(path: str) -> bool:
    """Return whether a file is copied, given that the model needs its subfolder."""
    name = path.rpartition("/")[2].lower()
    is_weights = name.endswith(model_folder.TENSOR_SUFFIXES)
    return is_weights or is_side_file(name) or bool(_PART.fullmatch(name))


def files_at_top(names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
    """Return the known side files, and the files that those name, such as the model's code."""
    needed = list(filter(is_side_file, names))
    others = {
        name
        for name in set(model_folder.without_spares(names)).difference(needed)
        if _may_be_copied(name) and not name.lower().endswith(_DOCUMENTS + _WEIGHTS)
    }
    for name in needed:  # The list grows, since code may import more code.
        if others and (name.endswith(".py") or name == _MODULES or _CONFIG.fullmatch(name.lower())):
            named = others.intersection(_named_in(fetch(name)))
            needed += sorted(named)
            others -= named
    return needed


def _named_in(path: Path) -> Iterator[str]:
    """Yield what may be the names of files that a config or a Python module refers to."""
    content = read_json_bytes(path)
    if path.suffix != ".py":
        yield from _named_by(_parsed(content), is_naming=False)
        return
    code = content.decode(errors="replace")
    yield from _QUOTED.findall(code)
    for module, modules in _IMPORTED.findall(code):
        yield from (f"{name}.py" for name in re.findall(r"\w+", module or modules))


def _named_by(value: object, is_naming: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_by(item, is_naming or bool(_NAMING_KEY.fullmatch(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _named_by(item, is_naming)
    elif isinstance(value, str) and is_naming:
        yield PureWindowsPath(value).name
        if named_class := re.fullmatch(r"(?:.+--)?(\w+)\.[A-Z]\w*", value):
            yield f"{named_class[1]}.py"


def _parsed(content: bytes) -> object:
    """Return the JSON value, or None. A file that anyquant only copies need not be valid."""
    try:
        return parse_object(b'{"": %b}' % _as_utf8(content), "", last_key_wins=True)[""]
    except (FileFormatError, UnicodeError):
        return None


def _as_utf8(content: bytes) -> bytes:
    return content.decode(json.detect_encoding(content)).encode()


def side_content(path: Path) -> Path | bytes:
    """Return a side file's path, or its bytes if it needs UTF-8 or must lose a local path."""
    name = path.name.lower()
    with open_regular(path) as file:
        encoding, size = json.detect_encoding(file.peek()), path.stat().st_size
    scrub = without_local_paths if _CONFIG.fullmatch(name) else without_path_entries
    if _CONFIG.fullmatch(name) or (name.endswith(".json") and size <= _LARGEST_SETTINGS):
        settings = _parsed(read_json_bytes(path))
        if (public := scrub(settings)) != settings:
            return json_bytes(public)
    if encoding == "utf-8" or not (name.endswith(".json") and model_folder.is_model_file(name)):
        return path
    try:
        return _as_utf8(read_json_bytes(path))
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
            return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in paths)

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
    names, files = listing(""), set[str]()
    for conventions in all_conventions():
        for folder in conventions.side_folders(names, fetch):
            if _is_present(listing, folder):
                files.update(_files_below(listing, folder))
    return sorted(files)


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
        if name not in tops
        and not name.lower().endswith(_DOCUMENTS)
        and not is_side_file(name)
        and not _OTHER_WEIGHTS.fullmatch(name.lower())
    ]
