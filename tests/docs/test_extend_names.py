"""Every name for plugins has a use in the manual, besides the generated reference."""

import re

import pytest

from anyquant import extend
from paths import ROOT

PAGES = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", PAGES, re.S))


@pytest.mark.parametrize("name", extend.__all__)
def test_a_page_shows_the_name(name):
    assert re.search(rf"\b{name}\b", CODE)
