"""A tree's convolutions get a scale per output, and a tree never grows silently."""

import numpy as np
import pytest

import anyquant as aq


@pytest.mark.parametrize(
    ("key", "shape", "scales"),
    [
        ("weight", (16, 32, 3, 3), 16),  # Equinox and Torch put the outputs first.
        ("weight", (16, 256, 1), 16),
        ("kernel", (3, 3, 32, 16), 16),  # Flax puts them last.
        ("weight", (4, 8, 256), 32),  # A stack of matrices keeps its rows.
    ],
)
def test_a_row_of_a_convolution_is_a_whole_output(key, shape, scales):
    weight = np.random.default_rng(0).standard_normal(shape, np.float32)
    q = aq.quantize_tree({key: weight}, "int8-row")[key]
    assert q.nbytes == weight.size + 4 * scales
    assert aq.error(weight, q).sqnr_db > 38


def test_a_tree_that_grows_gives_a_warning():
    with pytest.warns(aq.AnyquantWarning, match="grew from 512 to 1,280 bytes"):
        aq.quantize_tree({"weight": np.ones((16, 16, 1, 1), np.float16)}, "int8-g32")
