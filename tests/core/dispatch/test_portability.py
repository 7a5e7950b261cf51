"""Files, threads and moves between libraries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, weights


def test_a_file_has_the_same_bytes_whichever_library_wrote_it(xp, tmp_path):
    ours, theirs, x = (
        tmp_path / "ours.safetensors",
        tmp_path / "theirs.safetensors",
        weights((4, 9)),
    )
    options = {"scheme": "uint4-g8", "scale_dtype": "bf16"}
    aq.save(ours, {"q": aq.quantize(xp(x), **options), "plain": xp(x)})
    aq.save(theirs, {"q": aq.quantize(x, backend="numpy", **options), "plain": x})
    assert ours.read_bytes() == theirs.read_bytes()
    loaded = aq.load(theirs, backend=xp.owner, device=getattr(xp, "device", None))["q"]
    assert type(loaded.data) is (type(xp(x)) if xp.owner else np.ndarray)
    assert_same_tensor(loaded, aq.quantize(xp(x), **options))


def test_params_from_another_library_apply(xp):
    x = weights((4, 9))
    expected = aq.quantize(x, "uint4-row", backend="numpy")
    q = aq.quantize(xp(x), "uint4-row", params=expected.params)
    assert_same_tensor(q, expected)
    assert_same_tensor(aq.quantize(x, "uint4-row", params=q.params), expected)


def test_concurrent_calls(xp):
    arrays = [weights((520, 512), seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: xp.numpy(aq.fake_quantize(xp(x), "int8-row")), arrays))
    for x, values in zip(arrays, results, strict=True):
        assert_same_bits(values, aq.fake_quantize(x, "int8-row"))


def test_an_unknown_backend_is_an_error(xp):
    with pytest.raises(aq.BackendError, match="did you mean 'torch'"):
        aq.quantize(xp([1]), "int8", backend="pytorch")
