"""Pickles that each release wrote still load, and compute what they computed there."""

import pytest

import anyquant as aq
import pickled
from pickled import RELEASES, assert_agrees, behaviour, in_fresh_process, load, recorded

pytestmark = [pytest.mark.versions, pytest.mark.parametrize("release", RELEASES)]

OBSERVERS = ["minmax", "moving_average", "percentile", "mse", "cosine", "entropy"]
GROUPS = ["formats", "schemes", "tensors", "quantizers", "errors"]
GROUPS += [pytest.param("results", marks=pytest.mark.needs("anyquant_plugins.models"))]
GROUPS += [f"observer-{name}" for name in OBSERVERS]


@pytest.mark.parametrize("group", GROUPS)
def test_released_pickles_compute_the_recorded_values(release, group):
    assert_agrees(behaviour(load(release, group)), recorded(release, group))


@pytest.mark.parametrize("group", GROUPS)
def test_released_pickles_load_before_anyquant_is_imported(release, group):
    assert_agrees(in_fresh_process(pickled.__file__, release, group), recorded(release, group))


@pytest.mark.parametrize(
    ("group", "lookup"), [("formats", aq.get_format), ("schemes", aq.get_scheme)]
)
def test_released_formats_and_schemes_equal_those_of_today(release, group, lookup):
    for name, value in load(release, group).items():
        if not name.startswith(("own-", "half-")):
            assert value == lookup(name)
            assert hash(value) == hash(lookup(name))


def test_released_tensors_can_be_saved(release, tmp_path):
    tensors = {
        k: q for k, q in load(release, "tensors").items() if isinstance(q, aq.QuantizedTensor)
    }
    aq.save(tmp_path / "tensors.safetensors", tensors)
    found, expected = (
        behaviour(dict(aq.load(tmp_path / "tensors.safetensors"))),
        recorded(release, "tensors"),
    )
    assert_agrees(found, {name: expected[name] for name in tensors})
