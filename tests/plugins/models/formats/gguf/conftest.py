import importlib
import shutil

import pytest


@pytest.fixture(scope="session")
def gguf_models():
    """Imported on use, because this file is read even where Torch is not installed."""
    return importlib.import_module("gguf_models")


@pytest.fixture(scope="session")
def text(gguf_models, tmp_path_factory):
    return gguf_models.write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="session")
def wide_model(gguf_models, tmp_path_factory):
    """All its layers but the down projections have whole blocks of 256."""
    return gguf_models.write_model(
        tmp_path_factory.mktemp("wide"), hidden_size=256, attention_bias=True
    )


@pytest.fixture
def folder(wide_model, tmp_path):
    return shutil.copytree(wide_model, tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
