"""Histograms of many blocks are worked through in runs, which must change no result."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.observers import block_batches
from samples import assert_same_bits, weights

X = weights((10, 48)) * np.logspace(-3, 3, 48, dtype=np.float32)
X[3, 5:30] = np.nan


def observed(xp, name, scheme):
    first, second = (aq.observer(name, scheme, nonfinite="saturate") for _ in range(2))
    first.update(xp(X)).update(xp(X[::-1] * 50))
    first.merge(second.update(xp(X / 7)))
    params = first.params()
    arrays = [*first.state_dict().values(), params.scale, params.zero_point]
    return [xp.numpy(array) for array in arrays if array is not None]


@pytest.mark.in_place  # JAX would compile for minutes; the next test joins its runs
@pytest.mark.parametrize("scheme", ["int8-ch1", "uint4-ch0", "int4-g32"])
@pytest.mark.parametrize("name", ["percentile", "mse", "entropy", "cosine"])
def test_runs_of_blocks_give_the_bits_of_one_pass(xp, monkeypatch, name, scheme):
    expected = observed(xp, name, scheme)
    monkeypatch.setattr(block_batches, "BLOCKS_PER_RUN", 19 if scheme != "uint4-ch0" else 4)
    for ours, theirs in zip(observed(xp, name, scheme), expected, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.eager
def test_a_batch_that_fails_in_its_last_run_changes_nothing(xp, monkeypatch):
    batch = weights((10, 48))
    before = aq.observer("percentile", "int8-ch1").update(xp(batch)).state_dict()
    monkeypatch.setattr(block_batches, "BLOCKS_PER_RUN", 16)
    observer = aq.observer("percentile", "int8-ch1").update(xp(batch))
    batch = batch.copy()
    batch[9, 47] = np.inf
    with pytest.raises(aq.NonFiniteError, match=r"at index \(9, 47\)"):
        observer.update(xp(batch))
    for name, array in observer.state_dict().items():
        assert_same_bits(xp.numpy(array), xp.numpy(before[name]))
