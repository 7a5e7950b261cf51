"""Which files of a model folder hold the weights, and what its other files are."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from anyquant.errors import FileFormatError, SourceNotFoundError, some_of
from anyquant.storage.json_text import parse_object
from anyquant_plugins.models.json_files import read_json_bytes
from anyquant_plugins.models.policy.conventions import all_conventions, ask_conventions

CONFIG = "config.json"
MANIFEST = ".anyquant-files.json"
WEIGHTS = ".safetensors"
INDEX = ".safetensors.index.json"
PYTORCH = "pytorch_model.bin"
PYTORCH_INDEX = f"{PYTORCH}.index.json"
# A folder's weights are found from the first of these that it has.
ENTRY_FILES = tuple(stem + end for stem in ("model", "anyquant") for end in (WEIGHTS, INDEX))

# The files that hold or list tensors have these suffixes.
TENSOR_SUFFIXES = (WEIGHTS, INDEX, ".bin", ".pt", ".pth", ".npy", ".npz", ".gguf")

_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors")
_OWN_FILE = re.compile(r"(model|anyquant)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|config\.json")


class SeveralModelsError(FileFormatError):
    """The source is a pipeline of several models, where one model was expected."""


def is_adapter_file(name: str) -> bool:
    return bool(ask_conventions(lambda c: c.is_adapter_file(name.lower())))


def is_only_adapter(names: Sequence[str]) -> bool:
    """Return whether a folder holds files of an adapter, and no weights of a model."""
    return any(map(is_adapter_file, names)) and not holds_weights(names)


def holds_weights(names: Sequence[str]) -> bool:
    """Return whether a folder holds a model's own weights, in any format."""
    own = [name.lower() for name in without_spares(names) if not is_adapter_file(name)]
    return any(
        name.endswith((WEIGHTS, INDEX)) or (name.endswith(TENSOR_SUFFIXES) and is_model_file(name))
        for name in own
    )


def without_spares(names: Sequence[str]) -> list[str]:
    """Drop hidden names such as macOS's ``._`` files, other copies of weights, and litter."""
    spare = {name for conventions in all_conventions() for name in conventions.spare_files(names)}
    return [name for name in names if name not in spare and not name.startswith(".")]


def check_one_model(listing: Callable[[str], Sequence[str]], where: str) -> None:
    """Raise if the folder is a pipeline of several models, and name those that can be read."""
    names = listing("")
    if _entry_file(names) or not ask_conventions(lambda c: c.is_pipeline(names)):
        return
    folders = [name[:-1] for name in without_spares(names) if name.endswith("/")]
    parts = [f"{where.rstrip('/')}/{name}" for name in folders if holds_weights(listing(name))]
    remedy = f"name one of them: {some_of(parts, 10)}" if parts else f"none has a {WEIGHTS} file"
    raise SeveralModelsError(f"{where} is a pipeline of several models; {remedy}")


def is_model_file(name: str) -> bool:
    return bool(_OWN_FILE.fullmatch(name) or ask_conventions(lambda c: c.is_model_file(name)))


def is_loaded_file(name: str) -> bool:
    """Return whether a runtime may load this file with any model in the same folder."""
    is_own = name == CONFIG or ("/" not in name and name.endswith((WEIGHTS, INDEX)))
    return bool(is_own or ask_conventions(lambda c: c.is_loaded_file(name)))


def usual_name(name: str) -> str:
    """Return the name in lower case if runtimes look for it that way, and otherwise unchanged."""
    return name.lower() if is_model_file(name.lower()) else name


def find(wanted: str, names: Sequence[str]) -> str | None:
    """Return ``wanted`` if it is in ``names``, else the name that differs only in case, or None."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.lower() == wanted.lower()]
    if len(alike) > 1:
        raise FileFormatError(f"both {alike[0]} and {alike[1]} could be {wanted}; remove one")
    return alike[0] if alike else None


def index_among(names: Sequence[str]) -> str | None:
    """Return the name of the shard index, or None if the weights are found without one."""
    if entry := _entry_file(names):
        return entry if entry.lower().endswith(INDEX) else None
    return min(ending_in(INDEX, names), default=None)


def _entry_file(names: Sequence[str]) -> str | None:
    return next(filter(None, (find(entry, names) for entry in ENTRY_FILES)), None)


def read_index(path: Path) -> dict[str, str]:
    """Read a ``.safetensors.index.json`` file, and return each tensor's shard by tensor name.

    Raise a ``FileFormatError`` if the index is damaged, or names a file outside its folder.
    """
    places = parse_object(read_json_bytes(path), path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FileFormatError(f"{path} has no weight_map")
    return {tensor: _shard_name(file, path) for tensor, file in places.items()}


def indexed_files(names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
    """Return a folder's shard index and the shards that it lists, or nothing without an index."""
    index = index_among(names)
    return [index, *dict.fromkeys(read_index(fetch(index)).values())] if index else []


def _shard_name(file: object, index: Path) -> str:
    if (relative := within_folder(file)) is None or not relative.parts:
        raise FileFormatError(f"{index} names {file!r}, which is not a file within its folder")
    return str(relative)


def within_folder(name: object) -> PurePosixPath | None:
    """Return a path that a model's file names, or None if it leads out of that file's folder."""
    if not isinstance(name, str) or re.search("[:\0\ud800-\udfff]", name):
        return None
    relative = PurePosixPath(name.replace("\\", "/"))
    return None if relative.root or ".." in relative.parts else relative


def weights_among(names: Sequence[str], where: object) -> list[str]:
    """Return the weight files of a folder that has no index. Raise if a shard is missing."""
    if whole := _entry_file(names):
        return [whole]
    files = sorted(ending_in(WEIGHTS, names))
    if not files:
        raise SourceNotFoundError(f"{where} holds no {WEIGHTS} file")
    present = {name.lower() for name in files}
    shards = filter(None, map(_SHARD.fullmatch, present))
    for stem, digits, total in sorted({(shard[1], len(shard[2]), shard[3]) for shard in shards}):
        for number in range(1, int(total) + 1):  # The first gap ends this, even if total is huge.
            if (name := f"{stem}-{number:0{digits}}-of-{total}{WEIGHTS}") not in present:
                raise SourceNotFoundError(f"{where} lacks the shard {name}")
    return files


def ending_in(suffix: str, names: Sequence[str]) -> list[str]:
    """Return the names with this suffix. An adapter's count only in a folder without a model."""
    files = [name for name in without_spares(names) if name.lower().endswith(suffix)]
    return files if is_only_adapter(names) else [n for n in files if not is_adapter_file(n)]
