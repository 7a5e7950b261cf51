"""The fuzz targets on seeded input: the only outcomes are a right result or an AnyquantError."""

import random

import pytest

from fuzz.targets import TARGETS, is_accepted

pytestmark = pytest.mark.needs("onnx")


@pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_a_parser_gives_a_right_result_or_an_anyquant_error(target, tmp_path):
    rng, count = random.Random(0), 80 if target.endswith("state") else 250
    accepted = sum(is_accepted(target, rng.randbytes(120), tmp_path) for _ in range(count))
    # Both, or the inputs have stopped reaching the parser's depths.
    assert count // 25 < accepted < count
