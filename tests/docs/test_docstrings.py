"""The main calls are documented in full, and the examples that need no Torch run as written."""

import inspect

import pytest

import anyquant as aq
from docstrings import MAIN_CALLS, examples, run


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_a_main_call_gives_its_arguments_result_errors_and_an_example(name):
    call = getattr(aq, name)
    text, signature = inspect.getdoc(call), inspect.signature(call)
    sections = ["Args:", "Raises:", "Examples:"]
    if signature.return_annotation is not None:
        sections.append("Returns:")
    assert [section for section in sections if section not in text] == []
    assert [argument for argument in signature.parameters if f"{argument}:" not in text] == []


@pytest.mark.parametrize("test", examples(with_torch=False), ids=lambda test: test.name)
def test_examples(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(test)
