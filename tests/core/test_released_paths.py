"""The module paths and entry points of release 0.1.0 still work.

A pickle records the module that defined a class or function, so a name that moves must stay
importable from there. make.py in tests/files/fixtures/pickles-0.1.0 wrote the list.
"""

import importlib
import json
from importlib.metadata import distribution
from pathlib import Path

import pytest

RELEASED = json.loads(Path(__file__).with_name("released_paths.json").read_bytes())
# tests/pytorch/test_pickles.py checks the toolkit that needs Torch.
PUBLIC = [name for name in RELEASED["paths"] if "torch_toolkit" not in name]


def resolve(path):
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("public", PUBLIC)
def test_a_released_path_leads_to_the_public_object(public):
    assert resolve(RELEASED["paths"][public]) is resolve(public)


@pytest.mark.parametrize("name", RELEASED["entry_points"])
def test_a_released_entry_point_still_loads(name):
    points = distribution("anyquant").entry_points.select(group="anyquant")
    assert name in points.names
    assert any(attribute.startswith("anyquant_") for attribute in dir(points[name].load()))
