"""Reading a part of the data, or of the logits, gives what reading all of it would."""

import json
import random
from types import SimpleNamespace

import pytest
import tokenizers
import torch

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.data.corpus import read_corpus, windows_of
from anyquant_plugins.models.evaluation import loss, predictions as evaluating
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

PIECES = ["the", "quant", "ization", "é", "模型", " ", " ", " ", "  ", "\n", ".", "'s", "123"]
TEXT = "".join(random.Random(0).choices(PIECES, k=150_000))


@pytest.fixture(scope="module", params=["ByteLevelBPETokenizer", "SentencePieceUnigramTokenizer"])
def tokenizer(request):
    trained = getattr(tokenizers, request.param)()
    trained.train_from_iterator([TEXT[:9000]], vocab_size=400, show_progress=False)
    return trained


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("start", ["", "the" + " " * 140_000], ids=["prose", "blanks"])
def test_the_first_tokens_are_those_of_the_whole_text(tmp_path, tokenizer, name, start):
    def tokenize(document, closed):
        lengths.append(len(document))
        return tokenizer.encode(document).ids

    text, lengths = start + TEXT, []
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}), "utf-8")
    model, corpus = SimpleNamespace(context=None, tokenize=tokenize), read_corpus(tmp_path / name)
    whole = tokenizer.encode(text).ids
    assert windows_of(corpus, model, 2, 64) == [whole[:64], whole[64:128]]
    assert start or max(lengths) < len(text) / 2
    for count in (len(tokenizer.encode(text[: corpus.longest]).ids), len(whole)):
        assert windows_of(corpus, model, 1, count) == [whole[:count]]
    with pytest.raises(aq.CalibrationError, match=f"has {len(whole):,} tokens"):
        windows_of(corpus, model, 1, len(whole) + 1)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 64}),
        ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 16}),
        ("granite", {"logits_scaling": 3.0}),
        ("mamba", {}),
    ],
)
def test_runs_of_logits_come_from_one_pass(tmp_path, kind, config):
    source, window = write_language_model(tmp_path, kind, **config), list(range(5, 28))
    with torch.no_grad():
        expected = load_float32(source)(torch.tensor([window])).logits[0].log_softmax(-1)
    model, passes, rows = load_model(open_checkpoint(source), None), [], []
    model._model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    head = model._model.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    torch.testing.assert_close(torch.cat(list(model.log_probability_runs(window, 10))), expected)
    assert (passes, rows) == ([1], [10, 10, 3])
    inherited = LanguageModel.log_probability_runs(model, window, 10)
    torch.testing.assert_close(torch.cat(list(inherited)), expected)


@pytest.mark.parametrize("rows", [1, 10, 31])
def test_evaluation_does_not_depend_on_the_length_of_a_run(tmp_path, monkeypatch, rows):
    def evaluated():
        found = evaluating.evaluate_checkpoint(source, out, text, 2, 32, None, lambda *_: None)
        return found.source_perplexity, found.perplexity, found.kl, found.top1

    source, text = str(write_language_model(tmp_path / "source")), write_text(tmp_path / "a.txt")
    aq.quantize_checkpoint(source, out := str(tmp_path / "out"), "int4-g32", method="minmax")
    whole = evaluated()
    monkeypatch.setattr(loss, "_ROWS_AT_ONCE", rows)
    assert evaluated() == pytest.approx(whole, rel=1e-4)
