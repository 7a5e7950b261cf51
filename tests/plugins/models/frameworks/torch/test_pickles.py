"""Torch objects and models that release 0.1.0 saved still load, and compute the same values."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

import anyquant as aq
import pickled_torch
from pickled import assert_agrees, in_fresh_process, recorded
from pickled_torch import TOKENS, Model, load, outputs, released_state, torch_behaviour

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

EXPECTED = recorded("torch")
RELEASED = json.loads((Path(__file__).parents[1] / "core" / "released_paths.json").read_bytes())


def assert_as_recorded(name, found):
    expected = EXPECTED[name]
    if name == "objects":
        return assert_agrees(found, expected)
    assert found.keys() == expected.keys()
    assert found["state"] == expected["state"]
    # The order in which Torch sums a product depends on the processor.
    for key in expected.keys() - {"state"}:
        torch.testing.assert_close(torch.tensor(found[key]), torch.tensor(expected[key]))


@pytest.mark.parametrize("name", EXPECTED)
def test_released_pickles_compute_the_recorded_values(name):
    assert_as_recorded(name, torch_behaviour(name, load(name)))


@pytest.mark.parametrize("first", ["static", "objects"])
def test_released_pickles_load_before_anyquant_is_imported(first):
    names = [first, *sorted(EXPECTED.keys() - {first})]
    found = in_fresh_process(pickled_torch.__file__, *names)
    for name in names:
        assert_as_recorded(name, found[name])


@pytest.mark.parametrize("name", ["qat", "qat-learned", "fp8"])
def test_a_released_state_dict_resumes_training(name):
    original, resumed = load(name), load(name)
    for parameter in resumed.parameters():
        parameter.data *= 3
    resumed.train()(TOKENS).sum().backward()
    resumed.load_state_dict(released_state(original))
    torch.testing.assert_close(resumed(TOKENS), original.train()(TOKENS), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["packed", "dynamic", "static"])
def test_a_released_model_can_be_saved_and_loaded(name, tmp_path):
    aq.save_model(load(name), tmp_path / "model.safetensors")
    model = aq.load_model(Model(), tmp_path / "model.safetensors")
    torch.testing.assert_close(outputs(model), EXPECTED[name]["outputs"], rtol=1.3e-6, atol=1e-5)


def test_the_released_path_of_the_torch_toolkit_leads_to_the_public_object():
    public = "anyquant_plugins.models.torch_toolkit:TorchRunner"
    assert pkgutil.resolve_name(RELEASED["paths"][public]) is pkgutil.resolve_name(public)
