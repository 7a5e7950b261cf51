"""Every lower bound of pyproject.toml is installed by some tox environment."""

import re

import pytest
from packaging.requirements import Requirement

from lower_bounds import PROJECT, ROOT, pinned, requirements_of

pytestmark = pytest.mark.package


def test_tox_pins_the_requirements_of_every_extra():
    named = re.findall(r"lower_bounds\.py (\w.*)", (ROOT / "tox.ini").read_text(encoding="utf-8"))
    tested = set(map(pinned, requirements_of(" ".join(named).split())))
    assert set(map(pinned, requirements_of(PROJECT["optional-dependencies"]))) == tested


@pytest.mark.parametrize(
    ("requirement", "pin"),
    [
        ("numpy>=2.0", "numpy==2.0"),
        ("dask[array,distributed]>=2025.1,<2030", "dask[array,distributed]==2025.1"),
        ('triton>=3; sys_platform == "linux"', 'triton==3; sys_platform == "linux"'),
    ],
)
def test_a_pin_keeps_extras_and_markers(requirement, pin):
    assert pinned(Requirement(requirement)) == pin


@pytest.mark.parametrize("requirement", ["numpy", "numpy<3", "numpy>2"])
def test_a_requirement_without_a_lower_bound_is_refused(requirement):
    with pytest.raises(ValueError, match="needs one lower bound"):
        pinned(Requirement(requirement))
