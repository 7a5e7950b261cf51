"""Chooses between the base model's side files and those that were saved with an adapter."""

import re
from pathlib import Path

from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.json_files import read_object

_VOCABULARY = re.compile(
    r"tokenizer\.(json|model.*)|vocab\.\w+|merges\.txt|tekken\.json|.*\.(model|tiktoken|spm)"
)
_SPECIAL_TOKENS = re.compile(r"(added_tokens|special_tokens_map|tokenizer_config)\.json")
_TEMPLATE = re.compile(r"chat_template\.\w+|additional_chat_templates/.*")
# Any other subfolder that the adapter carries belongs to a processor or to sentence-transformers.
_SETTINGS = re.compile(r"\w+_config\.json|modules\.json|config_sentence_transformers\.json|.*/.*")
_TAKEN = (_VOCABULARY, _SPECIAL_TOKENS, _TEMPLATE, _SETTINGS)


def merged_files(base: Source, adapter: Source) -> dict[str, Path]:
    """Return the base's files, with the adapter's tokenizer, templates and settings in their place.

    A tokenizer or a set of templates is replaced whole, since loaders would mix the two sets.
    """
    own = {
        name: path
        for name, path in adapter.carried_files.items()
        if any(pattern.fullmatch(name) for pattern in _TAKEN)
    }
    replaced = [_VOCABULARY, _SPECIAL_TOKENS] if any(map(_VOCABULARY.fullmatch, own)) else []
    settings = read_object(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if settings.get("chat_template") or any(map(_TEMPLATE.fullmatch, own)):
        replaced.append(_TEMPLATE)
    if "tokenizer_config.json" not in own and _SPECIAL_TOKENS in replaced:
        replaced.remove(_SPECIAL_TOKENS)
    kept = {
        name: path
        for name, path in base.carried_files.items()
        if not any(pattern.fullmatch(name) for pattern in replaced)
    }
    return kept | own
