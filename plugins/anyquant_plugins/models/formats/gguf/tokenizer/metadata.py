"""Adds a model folder's vocabulary, special tokens and chat templates to a GGUF writer."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from anyquant import CheckpointError, FileFormatError
from anyquant.common.text_files import read_text
from anyquant_plugins.models.checkpoint.sources.side_files import is_foreign_link
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.family import ModelSpec
from anyquant_plugins.models.formats.gguf.tokenizer.byte_level import read_vocab_and_merges
from anyquant_plugins.models.formats.gguf.tokenizer.description import read_description
from anyquant_plugins.models.formats.gguf.tokenizer.sentence_piece import read_model
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import (
    PHI3_TOKENS,
    SPACE,
    Vocabulary,
)
from anyquant_plugins.models.formats.gguf.tokenizer.word_piece import (
    add_word_piece,
    read_word_piece,
)
from anyquant_plugins.models.json_files import read_object

_SPECIAL = ("bos", "eos", "unk", "pad", "sep")
_SENTENCE_PIECE_NAMES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("generation_config.json", "chat_template.json", "chat_template.jinja"),
)
_MORE_TEMPLATES = "additional_chat_templates/[!.]*.jinja"
# llama.cpp parses Gemma 4's thoughts and tool calls from its text, which lacks control tokens.
_PARSED = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)
# A template writes a space or an escaped newline, unless the next tag trims it.
_WRITTEN_SPACE = r"\\n|\s(?!\s*\{[{%#]-)"


def add_tokenizer(writer: GGUFWriter, model: ModelSpec) -> list[str]:
    """Add the model's tokenizer to the writer, and return notices for the user."""
    folder = model.config.path.parent
    settings = _optional(folder / "tokenizer_config.json")
    names = _optional(folder / "special_tokens_map.json").values
    settings = JsonValues(settings.path, {**names, **settings.values})
    if model.architecture == "bert":
        vocabulary = read_word_piece(folder, settings)
        _fit(vocabulary, model.vocabulary)
        special = {use: _text(settings.get(f"{use}_token")) for use in (*_SPECIAL, "cls", "mask")}
        add_word_piece(writer, vocabulary, special, model.vocabulary)
        return vocabulary.notices
    vocabulary = _read_vocabulary(folder, settings, model)
    _check_merges(vocabulary)
    _fit(vocabulary, model.vocabulary)
    _add_special_tokens(writer, vocabulary, settings, model)
    _add_tokens(writer, vocabulary, model.vocabulary)
    templates = _chat_templates(folder, settings)
    _follow_stripping(writer, vocabulary, templates.values())
    # The gguf package would list the names in the order of a set, which varies by run.
    writer.add_chat_template(templates.pop("default", ""))
    for name, text in templates.items():
        writer.add_string(f"tokenizer.chat_template.{name}", text)
    writer.add_array("tokenizer.chat_templates", list(templates))
    return vocabulary.notices


def check_tokenizer_links(folder: Path) -> None:
    """Refuse a link that may lead to a private file. Skipping it would change the tokenizer."""
    for path in (*map(folder.joinpath, _FILES), *sorted(folder.glob(_MORE_TEMPLATES))):
        if is_foreign_link(folder, str(path.relative_to(folder))):
            raise FileFormatError(
                f"{path} is a link to an unrelated file outside the model's folder; if the model "
                "needs that file, put a copy in its place"
            )


def _follow_stripping(writer: GGUFWriter, vocabulary: Vocabulary, templates: Iterable[str]) -> None:
    """Keep llama.cpp from reading spaces in every chat that the model's own tokenizer drops."""
    text = "\0".join(templates)
    for token in sorted(vocabulary.stripping):
        if re.search(f"{re.escape(token)}({_WRITTEN_SPACE})", text):
            if not PHI3_TOKENS.issubset(vocabulary.tokens.values()):
                vocabulary.refuse(f"rstrip for {token}, which the chat template puts a space after")
            writer.add_name("Phi-3")  # The model card keeps this in the name that it chooses.
            return


def _optional(path: Path) -> JsonValues:
    return JsonValues(path, read_object(path) if path.is_file() else {})


def _read_vocabulary(folder: Path, settings: JsonValues, model: ModelSpec) -> Vocabulary:
    if (folder / "tokenizer.json").is_file():
        vocabulary = read_description(folder / "tokenizer.json", model.architecture == "gemma4")
    elif (folder / "tokenizer.model").is_file():
        vocabulary = read_model(folder / "tokenizer.model")
    elif (folder / "vocab.json").is_file():
        usual = f"{model.config.get('model_type')}Tokenizer"
        vocabulary = read_vocab_and_merges(folder, str(settings.get("tokenizer_class", usual)))
    else:
        raise CheckpointError(
            f"{folder} has no tokenizer.json, tokenizer.model or vocab.json, and a GGUF file "
            "holds its tokenizer; copy the model's tokenizer there"
        )
    for text, number in _optional(folder / "added_tokens.json").values.items():
        vocabulary.add_whole(number, text)
    for key, token in settings.section("added_tokens_decoder").values.items():
        vocabulary.add_whole(int(key) if key.isdecimal() else key, token)
    vocabulary.space_prefix = settings.flag("add_prefix_space", vocabulary.space_prefix)
    if vocabulary.pre_tokenizer and vocabulary.space_prefix:
        vocabulary.refuse(f"add_prefix_space in {settings.path.name}")
    return vocabulary


def _check_merges(vocabulary: Vocabulary) -> None:
    if vocabulary.pre_tokenizer and not vocabulary.merges:
        raise FileFormatError(f"{vocabulary.path} comes with no merges")
    known = set(vocabulary.tokens.values())
    for merge in vocabulary.merges:
        if merge.replace(" ", "") not in known:
            raise FileFormatError(f"{vocabulary.path} lacks the token of the merge {merge!r:.80}")


def _fit(vocabulary: Vocabulary, size: int) -> None:
    """Drop added tokens that the embedding has no row for, which the model cannot take anyway."""
    beyond = sorted(number for number in vocabulary.tokens if number >= size)
    if any(number not in vocabulary.kinds for number in beyond):
        raise CheckpointError(
            f"{vocabulary.path} has ids up to {beyond[-1]}, but the embedding has {size} rows; "
            "is it another model's tokenizer?"
        )
    if dropped := [vocabulary.tokens.pop(number) for number in beyond]:
        vocabulary.notices.append(
            f"Added tokens beyond the embedding's {size} rows are left out: {', '.join(dropped)}"
        )


def _add_tokens(writer: GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    texts, kinds = [], []
    for text, kind in vocabulary.listed(size):
        # llama.cpp matches these tokens in the raw text.
        is_raw = kind == TokenType.USER_DEFINED and not vocabulary.pre_tokenizer
        texts.append(text.replace(SPACE, " ") if is_raw else text)
        is_shown = vocabulary.is_gemma4 and _PARSED.fullmatch(text)
        kinds.append(TokenType.USER_DEFINED.value if is_shown else kind)
    if (commonest := Counter(texts).most_common(1)[0])[1] > 1:
        vocabulary.refuse(f"several ids for the token {commonest[0]!r}")
    if vocabulary.is_gemma4:
        writer.add_tokenizer_model("gemma4")
    else:
        writer.add_tokenizer_model("gpt2" if vocabulary.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(vocabulary.pre_tokenizer or "default")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if vocabulary.pre_tokenizer or vocabulary.is_gemma4:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores([vocabulary.scores.get(text, 0.0) for text in texts])
        writer.add_add_space_prefix(vocabulary.space_prefix)


def _add_special_tokens(
    writer: GGUFWriter, vocabulary: Vocabulary, settings: JsonValues, model: ModelSpec
) -> None:
    """Add the special tokens' ids, and mark those tokens as control tokens in the vocabulary."""
    numbers = {text: number for number, text in vocabulary.tokens.items()}
    usual = {} if vocabulary.pre_tokenizer else _SENTENCE_PIECE_NAMES
    names = {use: _text(settings.get(f"{use}_token", usual.get(use))) for use in _SPECIAL}
    if vocabulary.frame is None:
        bare_model = vocabulary.path.suffix == ".model"
        adds = settings.flag("add_bos_token", bare_model), settings.flag("add_eos_token")
    else:
        adds = bool(vocabulary.frame[0]), bool(vocabulary.frame[1])
        for use, side in zip(("bos", "eos"), vocabulary.frame, strict=True):
            names[use] = side[0] if side else names[use]
    ids = {use: numbers[text] for use, text in names.items() if text in numbers}
    for use in ("bos", "eos"):
        if use not in ids and (stated := _ids(model.config, use, vocabulary)):
            ids[use] = stated[0]
    for number in ids.values():
        if vocabulary.kinds.get(number) != TokenType.UNKNOWN:
            vocabulary.kinds[number] = TokenType.CONTROL

    # llama.cpp also stops at the end-of-turn and end-of-message tokens, so extra stops go there.
    generation = _optional(settings.path.with_name("generation_config.json"))
    stops = _ids(generation, "eos", vocabulary) + _ids(model.config, "eos", vocabulary)
    others = [number for number in dict.fromkeys(stops[::-1]) if number != ids.get("eos")]
    ids |= zip([use for use in ("eos", "eot", "eom") if use not in ids], others, strict=False)
    if "eos" not in ids:
        vocabulary.notices.append("No file names an end-of-text token, so llama.cpp will guess.")
    for use, number in ids.items():
        getattr(writer, f"add_{use}_token_id")(number)
    if vocabulary.is_gemma4 and not adds[0]:
        vocabulary.notices.append("llama.cpp starts every text with BOS, unlike this tokenizer.")
    writer.add_add_bos_token(adds[0] and "bos" in ids)
    writer.add_add_eos_token(adds[1] and "eos" in ids)


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _ids(config: JsonValues, use: str, vocabulary: Vocabulary) -> list[int]:
    stated = config.get(f"{use}_token_id")
    listed = stated if isinstance(stated, list) else [stated]
    return [number for number in listed if type(number) is int and number in vocabulary.tokens]


def _chat_templates(folder: Path, settings: JsonValues) -> dict[str, str]:
    """Return every template. The tokenizer's config gives way to files that hold only templates."""
    if (path := folder / "chat_template.jinja").is_file():
        named = {"default": read_text(path)}
    else:
        named = _templates_in(settings) or _templates_in(_optional(folder / "chat_template.json"))
    return named | {path.stem: read_text(path) for path in sorted(folder.glob(_MORE_TEMPLATES))}


def _templates_in(settings: JsonValues) -> dict[str, str]:
    match template := settings.get("chat_template", ""):
        case str():
            return {"default": template} if template else {}
        case dict() if all(isinstance(text, str) for text in template.values()):
            return dict(template)
        case list() if all(isinstance(entry, dict) for entry in template):
            pairs = [(entry.get("name"), entry.get("template")) for entry in template]
            if all(isinstance(text, str) for pair in pairs for text in pair):
                return dict(pairs)
    raise FileFormatError(f"{settings.path}: chat_template is not a string or a list of templates")
