import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from samples import INTEGERS, MINIFLOATS, assert_same_bits, weights

pytestmark = [pytest.mark.needs("jax"), pytest.mark.versions]

SUFFIXES = ["", "-asym-row", "-g16", "-asym-4x8", "-ch1"]


@pytest.mark.parametrize(("number", "name"), list(enumerate(INTEGERS + MINIFLOATS)))
def test_jit_gives_the_same_bits(number, name):
    x, scheme = weights((64, 100)), name + SUFFIXES[number % len(SUFFIXES)]

    @jax.jit
    def traced(x):
        q = aq.quantize(x, scheme, method="minmax")
        return q.data, q.scale, q.dequantize()

    q = aq.quantize(x, scheme, method="minmax", backend="reference")
    expected = q.data, q.scale, q.dequantize(backend="reference")
    for ours, theirs in zip(traced(x), expected, strict=True):
        assert_same_bits(ours, theirs)


def test_traced_arrays_propagate_since_they_cannot_raise():
    x = jnp.asarray([7, np.inf, np.nan, -2.2])
    values = jax.jit(lambda x: aq.fake_quantize(x, "int4", nonfinite="raise"))(x)
    np.testing.assert_array_equal(values, [7, np.inf, np.nan, -2])
    saturated = jax.jit(lambda x: aq.fake_quantize(x, "int4", nonfinite="saturate"))(x)
    assert saturated.tolist() == [7, 7, 0, -2]
    with pytest.raises(aq.NonFiniteError):
        aq.fake_quantize(x, "int4")


@pytest.mark.parametrize(
    "scheme", ["int8-row", "fp8", "mxfp4", "nvfp4", "nf4_dq", "q4_0", "int4-g32-h32", "trellis2"]
)
def test_a_traced_tensor_keeps_an_infinity_through_a_product(scheme):
    x = weights((2, 128))
    x[1, 3] = np.inf
    product = jax.jit(lambda x: aq.matmul(jnp.ones(128), aq.quantize(x, scheme)))(x)
    assert np.isnan(product[1])


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "int8"])
def test_a_traced_fp8_step_lets_infinity_reach_the_loss_scaler(name):
    fp8, x = aq.FP8Quantizer(aq.FP8Config(name)), jnp.asarray([1, np.inf])
    q, state = jax.jit(fp8.step)(x, fp8.init(x))
    assert not np.isfinite(q.dequantize()[1])
    q, _ = jax.jit(fp8.step)(jnp.ones(2), state)
    np.testing.assert_allclose(q.dequantize(), 1, rtol=1e-6)


def test_a_learned_scale_that_has_diverged_reaches_the_loss():
    def loss(scale):
        return aq.fake_quantize(jnp.ones(4), "int4", params=aq.Params(scale), scale_dtype="fp16")

    assert np.isnan(jax.jit(loss)(jnp.float32(np.inf))).all()


@pytest.mark.parametrize(
    ("scheme", "value"), [("int8-g32", 1e9), ("q8_0", -1e9), ("q4_1", -1e5), ("q6_k", 1e12)]
)
def test_a_scale_that_overflows_its_format_is_not_hidden(scheme, value):
    x, options = weights((2, 256)), {"scale_dtype": "fp16"} if scheme == "int8-g32" else {}
    x[1, 3] = value
    with pytest.raises(aq.ScaleError):
        aq.quantize(x, scheme, **options)
    values = jax.jit(lambda x: aq.fake_quantize(x, scheme, **options))(x)
    assert values[1, 3] == np.sign(value) * np.inf
    assert np.isfinite(values[0]).all()


@pytest.mark.parametrize("name", ["minmax", "moving_average", "percentile"])
def test_a_traced_observer_does_not_hide_a_nan(name):
    observer, x = aq.observer(name, "int8-row"), weights((2, 8))
    step, state = jax.jit(observer.step), observer.init(jnp.asarray(x))
    params, state = step(x, state)
    assert np.isfinite(params.scale).all()
    for batch in (np.where(x > 0, np.nan, x), x):
        params, state = step(batch, state)
        assert np.isnan(params.scale).all()
    with pytest.raises(aq.NonFiniteError, match="traced step"):
        observer.params(state=state)


def test_a_tree_of_other_leaves_is_a_tensor_until_it_is_used(tmp_path):
    q = aq.quantize(weights((64, 64)), "nvfp4")
    for leaf in (None, "placeholder"):
        other = pickle.loads(pickle.dumps(jax.tree.map(lambda _, leaf=leaf: leaf, q)))
        assert other.data == leaf
    stack = pickle.loads(pickle.dumps(jax.tree.map(lambda array: np.stack([array] * 2), q)))
    assert_same_bits(jax.tree.map(lambda array: array[1], stack).dequantize(), q.dequantize())
    short = jax.tree.map(lambda array: array[:8] if array.ndim == 1 else array, q)
    for broken in (stack, short):
        for use in (
            aq.dequantize,
            lambda q: q.codes,
            lambda q: q[3:9],
            lambda q: q.T.data,
            lambda q: aq.concat([q, q]),
            lambda q: aq.matmul(np.ones(64, np.float32), q),
            lambda q: aq.save(tmp_path / "q.safetensors", {"q": q}),
        ):
            with pytest.raises(aq.ShapeError, match="packed codes"):
                use(broken)


def test_state_refuses_to_be_traced():
    with pytest.raises(aq.BackendError, match="Tracer"):
        jax.jit(aq.observer("minmax", "int8").update)(jnp.ones(3))


def test_float32_subnormals_count_as_zero():
    x = np.float32([1e-38, 1e-37])
    assert aq.quantize(x, "int8").codes.tolist() == [1, 9]
    assert aq.quantize(jnp.asarray(x), "int8").codes.tolist() == [0, 9]


def test_32_bit_counts_do_not_wrap_silently():
    observer = aq.observer("percentile", "int8").update(np.ones(2**11, np.float32))
    for _ in range(20):
        observer.merge(observer)
    with pytest.raises(aq.CalibrationError, match="cannot count past"):
        observer.update(jnp.ones(1))
