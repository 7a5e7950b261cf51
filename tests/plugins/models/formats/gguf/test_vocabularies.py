"""An exported file holds its source's vocabulary. These tests need no llama.cpp."""

import json

import pytest
import sentencepiece
import tokenizers

import anyquant as aq
import gguf_models
from llama_cpp import metadata

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.versions,
]


def test_a_sentencepiece_model_keeps_its_pieces_and_scores(tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", "llama", "sentencepiece")
    (source / "tokenizer.json").unlink()
    aq.quantize_checkpoint(source, out, "q8_0")
    found = metadata(out)
    reference = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    ids = range(len(reference))
    assert found["tokenizer.ggml.model"] == "llama"
    assert found["tokenizer.ggml.tokens"][: len(ids)] == list(map(reference.id_to_piece, ids))
    assert found["tokenizer.ggml.scores"][: len(ids)] == list(map(reference.get_score, ids))


def test_a_byte_level_tokenizer_keeps_its_tokens_and_merges(wide_model, out):
    aq.quantize_checkpoint(wide_model, out, "q8_0")
    found = metadata(out)
    reference = tokenizers.Tokenizer.from_file(str(wide_model / "tokenizer.json"))
    ids = range(reference.get_vocab_size())
    merges = json.loads(reference.to_str())["model"]["merges"]
    assert found["tokenizer.ggml.model"] == "gpt2"
    assert found["tokenizer.ggml.tokens"][: len(ids)] == list(map(reference.id_to_token, ids))
    assert found["tokenizer.ggml.merges"] == list(map(" ".join, merges))
