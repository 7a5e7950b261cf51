"""The manual's examples that need Torch or transformers."""

from pathlib import Path

import pytest
import torch
import transformers

import anyquant as aq
from manual import DOCS, blocks, run_command, run_examples
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

PAGES = {page.name: page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md"))}
WITH_EXAMPLES = {name for name, text in PAGES.items() if blocks(text, "py")}
# The tests of JAX and of the example plugins cover the first three, and this file the others.
TESTED_APART = {"jax.md", "schemes.md", "plugins.md", "checkpoints.md", "onnx.md", "search.md"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.mark.needs("peft")
@pytest.mark.parametrize("page", sorted(WITH_EXAMPLES - TESTED_APART))
def test_examples(page):
    run_examples(blocks(PAGES[page], "py"), page)


@pytest.mark.needs("onnxruntime", "onnxscript")
def test_the_export_to_onnx():
    setup = blocks(PAGES["models.md"], "py")[0] + "model = build()"
    run_examples([setup, *blocks(PAGES["onnx.md"], "py")], "onnx.md")
    assert any(isinstance(value, aq.QuantizedTensor) for value in aq.load("model.onnx").values())


@pytest.mark.needs("sentence_transformers")
def test_from_sentences_to_results():
    write_language_model("tiny", "bert", transformers.AutoModel, pad_token_id=0, hidden_size=64)
    transformers.AutoTokenizer.from_pretrained("tiny", pad_token="<end>").save_pretrained("tiny")
    (code,) = blocks(PAGES["search.md"], "py")
    # A random model knows only these words, and finds a sentence only by the same ones.
    words = {"The train": "w1 w2", "Owls hunt": "w5 w6", "Bread needs": "w3 w4"}
    words |= {"How do I bake a loaf?": "w3 w4 flour and yeast.", ".encode(": ".float().encode("}
    for old, new in (words | {"sentence-transformers/all-MiniLM-L6-v2": "tiny"}).items():
        code = code.replace(old, new)
    run_examples([code.replace('"tcq2"', '"tcq6"')], "search.md")
    assert aq.load("notes")["vectors"].shape == (3, 64)


def test_the_first_commands_on_a_checkpoint(capsys):
    write_language_model("tiny", hidden_size=64, num_hidden_layers=1)
    for name in ("train.txt", "test.txt"):
        write_text(Path(name))
    page = PAGES["checkpoints.md"].replace("HuggingFaceTB/SmolLM2-135M", "tiny")
    for line in blocks(page, "sh")[0].splitlines():
        run_command(line)
    capsys.readouterr()
    run_examples(blocks(page, "py"), "checkpoints.md")
    assert len(capsys.readouterr().out.split()) > 5  # the words of the prompt
