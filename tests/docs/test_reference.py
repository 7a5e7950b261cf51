"""Every public name has a docstring and exactly one place in the built manual."""

from importlib import import_module

import griffe
import pytest

from paths import ROOT

pytestmark = [pytest.mark.needs("griffe"), pytest.mark.lint]

PAGES = {
    "anyquant": "anyquant",
    "anyquant.extend": "extend",
    "anyquant.testing": "testing",
    "anyquant_backends.toolkit": "toolkit",
    "anyquant_plugins.models.torch_toolkit": "torch_toolkit",
}


@pytest.fixture(scope="module")
def modules():
    loader = griffe.GriffeLoader(
        extensions=griffe.load_extensions(ROOT / "scripts" / "stub_exports.py"),
        search_paths=[ROOT / "core", ROOT / "backends", ROOT / "plugins"],
    )
    for package in ("anyquant", "anyquant_backends", "anyquant_plugins"):
        loader.load(package)
    return loader.modules_collection


@pytest.mark.parametrize("path", PAGES)
def test_every_public_name_is_in_the_reference(modules, path):
    module = modules[path]
    assert sorted(module.exports) == sorted(import_module(path).__all__)
    page = (ROOT / "site" / "api" / f"{PAGES[path]}.html").read_text(encoding="utf-8")
    assert [name for name in module.exports if not module[name].docstring] == []
    assert [name for name in module.exports if page.count(f'id="{path}.{name}"') != 1] == []
