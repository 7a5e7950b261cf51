"""Positions beyond 32 bits, which no array on the host shim reaches."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.definition.tiling import tiling_of
from anyquant_backends.kernels.cuda.geometry import divisor, shares_of, walk_of

pytestmark = pytest.mark.needs("cupy")


def test_the_reciprocal_is_at_most_one_short():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        number, value = (int(rng.integers(1, 2 ** rng.integers(1, 63))) for _ in range(2))
        assert number // value - (number * divisor(value).reciprocal >> 64) in (0, 1)


def test_the_quotient_of_small_numbers_needs_no_correction():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        value = int(rng.integers(1, 2 ** rng.integers(1, 32)))
        multiple, by = int(rng.integers(value, 2**31)) // value * value, divisor(value)
        for number in (0, multiple - 1, multiple, 2**31 - 1):
            assert ((number * by.multiplier >> 32) + number) % 2**32 >> by.shift == number // value


@pytest.mark.parametrize("name", ["int8", "int8-row", "int8-g32", "int8-ch0", "int8-128x128"])
def test_the_shares_of_a_huge_tensor_cover_it(name):
    shape = (4, 2**20, 2**14)
    walk = walk_of(tiling_of(aq.get_scheme(name), shape))
    assert walk.layout.count == 2**36
    assert walk.blocks.value * shares_of(walk) * walk.share_items * walk.unit == 2**36
    assert walk.layout.whole_packs == 0, "the fast paths number packs with 32 bits"
