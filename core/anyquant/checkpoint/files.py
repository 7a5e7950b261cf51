"""Which files of a model folder are its weights, and which travel with them."""

import re
from pathlib import Path, PurePosixPath

from anyquant.errors import FileFormatError, SourceNotFoundError
from anyquant.storage.json_text import read_object

CONFIG = "config.json"
WEIGHTS = ".safetensors"
INDEX = ".safetensors.index.json"

_SIDE_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".py")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
# What a runtime would pick up from a folder, and so must not be left from another model.
_MODEL_FILE = re.compile(
    r"(model|anyquant)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model.*\.(bin|json)"
    r"|(\w+_)?config\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt|\w*tokens(_map)?\.json"
    r"|chat_template\.\w+|spiece\.model"
)


def is_side_file(name: str) -> bool:
    """Whether a file is config, tokenizer, model code or licence."""
    if name.startswith(".") or "/" in name or name.endswith(".index.json"):
        return False
    return name.lower().endswith(_SIDE_SUFFIXES) or name.upper().startswith(("LICEN", "NOTICE"))


def is_model_file(path: Path) -> bool:
    return _MODEL_FILE.fullmatch(path.name) is not None


def index_among(names: list[str]) -> str | None:
    """The index that says where the weights are, unless one plain file holds them."""
    if f"model{WEIGHTS}" in names:  # transformers prefers it too
        return None
    indexes = sorted(name for name in names if name.endswith(INDEX))
    return f"model{INDEX}" if f"model{INDEX}" in indexes else next(iter(indexes), None)


def read_index(path: Path) -> dict[str, str]:
    """Tensor names and the files that hold them."""
    places = read_object(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FileFormatError(f"{path} has no weight_map")
    for file in places.values():
        parts = PurePosixPath(file.replace("\\", "/")).parts if isinstance(file, str) else ()
        if not parts or parts[0] == "/" or ".." in parts or re.search("[:\0]", file):
            raise FileFormatError(f"{path} names {file!r}, which is not a file within its folder")
    return places


def weights_among(names: list[str], where: object) -> list[str]:
    """The weight files of a folder that has no index."""
    if f"model{WEIGHTS}" in names:
        return [f"model{WEIGHTS}"]
    found = sorted(name for name in names if name.endswith(WEIGHTS) and not name.startswith("."))
    if not found:
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in names)
        hint = "; convert its PyTorch files to safetensors first" if pickled else ""
        raise SourceNotFoundError(f"{where} holds no {WEIGHTS} file{hint}")
    for shard in filter(None, map(_SHARD.fullmatch, found)):
        stem, number, total = shard.groups()
        for other in range(1, int(total) + 1):
            if (name := f"{stem}-{other:0{len(number)}}-of-{total}{WEIGHTS}") not in found:
                raise SourceNotFoundError(f"{where} lacks the shard {name}")
    return found
