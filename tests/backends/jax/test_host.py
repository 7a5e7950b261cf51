"""Outside a trace, work of many steps on a CPU runs in NumPy, and gives JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import params_from_range

pytestmark = pytest.mark.needs("jax")

X = np.random.default_rng(0).standard_normal((8, 256), np.float32)
CALLS = [
    ("int3-g64", None),
    ("q4_k", None),
    pytest.param("iq2_xxs", None, marks=pytest.mark.needs("gguf")),
    ("nvfp4", None),
    ("int8-ch1", None),
    ("tcq2", None),
    ("int4-g64-h64", None),
    ("int4-asym-g64", "hqq"),
    ("uint8", "percentile"),
]


@pytest.fixture
def compilations(caplog):
    with jax.log_compiles():
        yield lambda: [r.message for r in caplog.records if r.message.startswith("Compiling")]


@pytest.mark.parametrize(("scheme", "method"), CALLS)
@pytest.mark.parametrize("place", [None, 1])
def test_a_search_gives_numpy_s_bytes_on_the_array_s_device(scheme, method, place):
    x = jax.device_put(X, place and jax.devices()[place])
    q, expected = (aq.quantize(own, scheme, method=method) for own in (x, X))
    for leaf, theirs in zip(jax.tree.leaves(q), jax.tree.leaves(expected), strict=True):
        assert (leaf.devices(), leaf.committed) == (x.devices(), x.committed)
        np.testing.assert_array_equal(leaf, theirs, strict=True)
    assert q.dequantize().devices() == x.devices()
    np.testing.assert_array_equal(q.dequantize(), expected.dequantize())


def test_a_growing_history_compiles_nothing(compilations):
    x, quantizer, observer = jnp.asarray(X), aq.FP8Quantizer(), aq.observer("percentile", "int8")
    before = compilations()
    for _ in range(3):
        q = quantizer.quantize(x)
        params = observer.update(x).params()
    assert compilations() == before
    assert isinstance(q.data, jax.Array)
    assert isinstance(params.scale, jax.Array)
    jax.jit(lambda x: x + 1)(x)
    assert compilations() != before


def test_a_traced_option_keeps_the_search_in_jax():
    def rounded(importance):
        return aq.fake_quantize(jnp.asarray(X), "int4-g64", method="mse", importance=importance)

    importances = jnp.asarray(np.abs(X[:2]))
    errors = (jax.vmap(rounded)(importances)[1] - X) ** 2, (rounded(importances[1]) - X) ** 2
    np.testing.assert_allclose(*(jnp.sum(own * importances[1]) for own in errors), rtol=1e-4)


def test_a_sharded_array_stays_on_its_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    assert aq.quantize(x, "binary-row").data.devices() == x.devices()


def test_a_plugin_s_method_gets_the_user_s_own_array():
    seen = []

    def widest(blocks):
        seen.append(blocks.values)
        return params_from_range(*blocks.range, blocks.scheme)

    aq.register("method", "widest", widest)
    aq.quantize(jnp.asarray(X), "int4-row", method="widest")
    assert isinstance(seen[0], jax.Array)
