"""The manual's examples that need Torch or transformers."""

from pathlib import Path

import pytest
import torch

from manual import DOCS, blocks, run_command, run_examples, sections
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

TOURS = sections("tours.md")
TEXTS = {
    **{title: TOURS[title] for title in ("A Torch model", "FP8 training")},
    **{
        page: (DOCS / page).read_text(encoding="utf-8")
        for page in ("backends.md", "loading.md", "models.md", "training.md")
    },
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.mark.parametrize("title", TEXTS)
def test_examples(title):
    examples = blocks(TEXTS[title], "py")
    assert examples
    run_examples(examples, title)


def test_the_checkpoint_tour(capsys):
    write_language_model("tiny", hidden_size=64, num_hidden_layers=1)
    for name in ("train.txt", "test.txt"):
        write_text(Path(name))
    tour = TOURS["A checkpoint"].replace("HuggingFaceTB/SmolLM2-135M", "tiny")
    for line in "".join(blocks(tour, "sh")).splitlines():
        run_command(line)
    capsys.readouterr()
    run_examples(blocks(tour, "py"), "the checkpoint tour")
    assert len(capsys.readouterr().out.split()) > 5  # the words of the prompt
