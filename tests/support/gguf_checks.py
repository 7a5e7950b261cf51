"""Compares a GGUF file with its source in transformers, and its types with llama-quantize's."""

import numpy as np
import transformers as hf

import gguf_models
import llama_cpp
from gguf_variants import VARIANTS


def write_variant(folder, name, **changes):
    kind, tokenizer, config = VARIANTS[name]
    return gguf_models.write_model(folder, kind, tokenizer, **config | changes)


def divergences(source, out, text):
    """Return the KL divergence of llama.cpp from transformers at each scored token."""
    scores = llama_cpp.score(out, text)
    _, logs = gguf_models.source_scores(source, scores.tokens)
    return (np.exp(logs) * (logs - scores.log_probabilities)).sum(-1)


def assert_agrees(source, out, text):
    """Rounding may send a token to another expert, which moves the mean but not the median."""
    found = divergences(source, out, text)
    assert abs(found.mean()) < 1e-3
    assert abs(np.median(found)) < 1e-4


def assert_same_tokens(source, out):
    splits_by_case = llama_cpp.metadata(out).get("tokenizer.ggml.pre") in ("tekken", "gpt-4o")
    sample = gguf_models.PLAIN if splits_by_case else gguf_models.VARIED
    expected = hf.AutoTokenizer.from_pretrained(source).encode(sample)
    assert llama_cpp.tokenize(out, sample) == expected
