"""Torch objects and models that each release saved still load, and compute the same values."""

import pytest
import torch

import anyquant as aq
import pickled_torch
from pickled import RELEASES, assert_agrees, in_fresh_process, recorded
from pickled_torch import TOKENS, Model, load, outputs, released_state, torch_behaviour

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.parametrize("release", RELEASES),
]

NAMES = list(recorded(RELEASES[0], "torch"))


def assert_as_recorded(release, name, found):
    expected = recorded(release, "torch")[name]
    if name == "objects":
        return assert_agrees(found, expected)
    assert found.keys() == expected.keys()
    assert found["state"] == expected["state"]
    # The order in which Torch sums a product depends on the processor.
    for key in expected.keys() - {"state"}:
        torch.testing.assert_close(torch.tensor(found[key]), torch.tensor(expected[key]))


@pytest.mark.parametrize("name", NAMES)
def test_released_pickles_compute_the_recorded_values(release, name):
    assert_as_recorded(release, name, torch_behaviour(name, load(release, name)))


@pytest.mark.parametrize("first", ["static", "objects"])
def test_released_pickles_load_before_anyquant_is_imported(release, first):
    names = [first, *sorted(set(NAMES) - {first})]
    found = in_fresh_process(pickled_torch.__file__, release, *names)
    for name in names:
        assert_as_recorded(release, name, found[name])


@pytest.mark.parametrize("name", ["qat", "qat-learned", "fp8"])
def test_a_released_state_dict_resumes_training(release, name):
    original, resumed = load(release, name), load(release, name)
    for parameter in resumed.parameters():
        parameter.data *= 3
    resumed.train()(TOKENS).sum().backward()
    resumed.load_state_dict(released_state(original))
    torch.testing.assert_close(resumed(TOKENS), original.train()(TOKENS), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["packed", "dynamic", "static"])
def test_a_released_model_can_be_saved_and_loaded(release, name, tmp_path):
    aq.save_model(load(release, name), tmp_path / "model.safetensors")
    model = aq.load_model(Model(), tmp_path / "model.safetensors")
    torch.testing.assert_close(
        outputs(model), recorded(release, "torch")[name]["outputs"], rtol=1.3e-6, atol=1e-5
    )
