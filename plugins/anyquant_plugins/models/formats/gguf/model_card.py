"""Adds the licence, the base model and the other metadata of a model card to a GGUF writer."""

import re
from pathlib import Path
from typing import Any

import yaml
from gguf import GGUFWriter, Keys, Metadata, size_label

from anyquant import FileFormatError
from anyquant.common.text_files import read_text
from anyquant_plugins.models.checkpoint.sources.local_paths import has_local_path
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import PHI3_TOKENS

_LISTS = ("base_model", "datasets", "language", "languages", "license", "tags")


def add_model_card(writer: GGUFWriter, source: Source, parameters: int) -> list[str]:
    """Add the name and the card's metadata after the tokenizer, and return notices for the user."""
    card, notices = {}, []
    base = source.origins[0]  # The folder of a merged model holds only its side files.
    for path in (base.path / name for name in base.names if name.lower() == "readme.md"):
        try:
            card = _header_of(path)
        except FileFormatError as error:
            notices.append(f"The model card is not used: {error}")
    name = Path(source.name).resolve().name.encode(errors="replace").decode()
    metadata = Metadata.apply_metadata_heuristic(Metadata(), card, {}, Path(name), parameters)
    metadata.name = _loadable(card.get("model_name", name), writer)
    metadata.size_label = metadata.size_label or size_label(parameters, parameters, 0, 0)
    metadata.set_gguf_meta_model(writer)
    return notices


def is_private(key: str, entry: bytes | bytearray) -> bool:
    """Return whether a stored entry tells where its author kept a file, such as an imatrix."""
    if not key.startswith(("general.", "quantize.")):
        return False
    return has_local_path(re.sub(rb"[\0-\x1f]", b" ", entry).decode(errors="replace"))


def _loadable(name: str, writer: GGUFWriter) -> str:
    """llama.cpp tokenizes as Phi-3 does by the name alone, and fails without Phi-3's tokens."""
    entries = writer.kv_data[0]
    if (needed := entries.pop(Keys.General.NAME, None)) and not re.search("(?i)phi-?3", name):
        return f"{name} ({needed.value})"
    tokens = entries[Keys.Tokenizer.LIST].value
    return name if PHI3_TOKENS.issubset(tokens) else re.sub("(?i)(?<=phi)-?(?=3)", " ", name)


def _header_of(path: Path) -> dict[str, Any]:
    """Return the fields that are text or lists of text, which are all that GGUF can hold."""
    start, _, rest = read_text(path).lstrip().partition("\n")
    if start.strip() != "---":
        return {}
    try:
        # This loader reads every value as text, so that the language "no" does not become false.
        fields = yaml.load(f"\n{rest}".partition("\n---")[0], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FileFormatError(f"{path} has no valid YAML: {str(error).splitlines()[0]}") from None
    card: dict[str, Any] = {}
    for key, value in fields.items() if isinstance(fields, dict) else ():
        if isinstance(value, str) and not has_local_path(value):
            card[key] = value
        elif key in _LISTS and _is_texts(value):
            card[key] = [text for text in value if not has_local_path(text)]
    return {key: value for key, value in card.items() if value}


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) and text for text in value)
