"""Compares the tokenizers that transformers loads from a source and from its output."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers as hf

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.libraries.transformers import skeleton
from anyquant_plugins.models.libraries.transformers.inputs import has_vocabulary

_TEXTS = (*SENTENCES, "  Two\tspaces,\nCAPITALS, 12345.6, naïve, 東京 and 🙂. ")


def tokenizer_problems(source: Checkpoint, output: Checkpoint) -> Iterator[str]:
    with skeleton.tidy_folder(source) as folder:
        try:
            expected = _behaviour(folder)
        except aq.CheckpointError:  # The source has no tokenizer that transformers can use.
            return
    try:
        actual = _behaviour(output.source.path)
    except aq.CheckpointError as error:
        yield str(error)
        return
    if changed := [name for name in expected if actual[name] != expected[name]]:
        yield f"The tokenizer differs from the source's in its {' and '.join(changed)}"


def _behaviour(folder: Path) -> dict[str, Any]:
    if not has_vocabulary(folder):
        raise aq.CheckpointError("The tokenizer is missing")
    with skeleton.failing_as("The tokenizer does not load"):
        tokenizer = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return {
            "vocabulary": tokenizer.get_vocab(),
            "special tokens": tokenizer.special_tokens_map,
            "chat template": tokenizer.chat_template,
            "splitting of text": [tokenizer(text).input_ids for text in _TEXTS],
        }
