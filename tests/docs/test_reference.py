"""Every public name has a docstring and exactly one place in the built manual."""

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


@pytest.mark.parametrize("path", PAGES)
def test_every_public_name_is_in_the_reference(path):
    module = griffe.load(path, search_paths=[ROOT / "core", ROOT / "backends"])
    page = (ROOT / "site" / "api" / f"{PAGES[path]}.html").read_text(encoding="utf-8")
    assert module.exports
    assert [name for name in module.exports if not module[name].docstring] == []
    assert [name for name in module.exports if page.count(f'id="{path}.{name}"') != 1] == []
