"""The examples in docstrings that need Torch run as written."""

import pytest

from docstrings import examples, run

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


@pytest.mark.parametrize("test", examples(with_torch=True), ids=lambda test: test.name)
def test_examples(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(test)
