"""The transform that holds an activation order."""

import pickle

import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch.permutation import Permutation
from samples import assert_same_tensor, weights

X, ORDER = weights((8, 96)), np.random.default_rng(0).permutation(96)
PLAIN = aq.get_scheme("int4-g32")
SCHEME = PLAIN.with_transform(Permutation.of(ORDER))


def test_groups_are_formed_in_the_order(xp):
    q, expected = aq.quantize(xp(X), SCHEME), aq.quantize(X[:, ORDER], PLAIN)
    np.testing.assert_array_equal(xp.numpy(q.codes), expected.codes)
    np.testing.assert_array_equal(xp.numpy(q.dequantize())[:, ORDER], expected.dequantize())
    product = xp.numpy(aq.matmul(xp(X), q))
    np.testing.assert_allclose(product, X[:, ORDER] @ expected.dequantize().T, 1e-4, 1e-4)


def test_it_is_saved_and_pickled_in_a_version_of_its_own(tmp_path):
    q = aq.quantize(X, SCHEME)
    aq.save(tmp_path / "q.safetensors", {"q": q})
    assert rb"{\"version\":3," in (tmp_path / "q.safetensors").read_bytes()
    assert_same_tensor(aq.load(tmp_path / "q.safetensors")["q"], q)
    assert_same_tensor(pickle.loads(pickle.dumps(q)), q)


@pytest.mark.needs("torch")
def test_torch_loads_it_as_weights(tmp_path):
    import torch

    q = aq.quantize(torch.from_numpy(X), SCHEME)
    torch.save(q, tmp_path / "q.pt")
    assert torch.equal(
        torch.load(tmp_path / "q.pt", weights_only=True).dequantize(), q.dequantize()
    )


@pytest.mark.parametrize("encoded", ["", "AAAAAAAAAAA=", "BQAAAA==", "AAA=", "not base64", None])
def test_what_is_no_permutation_is_refused(encoded):
    with pytest.raises(aq.SchemeError, match="a permutation"):
        Permutation(encoded)
