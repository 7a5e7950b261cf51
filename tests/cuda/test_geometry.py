"""Positions beyond 32 bits, which no array on the host shim reaches."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import tiling_of
from anyquant_backends.kernels.cuda.geometry import divisor, shares_of, walk_of


def test_the_reciprocal_is_at_most_one_short():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        number, value = (int(rng.integers(1, 2 ** rng.integers(1, 63))) for _ in range(2))
        assert number // value - (number * divisor(value).reciprocal >> 64) in (0, 1)


@pytest.mark.parametrize("name", ["int8", "int8-row", "int8-g32", "int8-ch0", "int8-128x128"])
def test_the_shares_of_a_huge_tensor_cover_it(name):
    shape = (4, 2**20, 2**14)
    walk = walk_of(tiling_of(aq.get_scheme(name), shape))
    assert walk.layout.count == 2**36
    assert walk.blocks.value * shares_of(walk) * walk.share_items * walk.unit == 2**36
