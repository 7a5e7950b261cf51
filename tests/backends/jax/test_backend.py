"""Placement, pytrees, seeds and state under JAX's transformations."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from manual import DOCS, blocks, run_examples
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = [pytest.mark.needs("jax"), pytest.mark.versions]

W, X = weights((8, 32)), weights((4, 32), seed=1)


def test_tensors_move_to_jax_and_between_devices(tmp_path):
    q, second = aq.quantize(W, "int4-asym-g16"), jax.devices("cpu")[1]
    assert q.to("jax").device == jax.devices()[0]
    aq.save(path := tmp_path / "q.safetensors", {"q": q})
    for moved in (
        q.to("jax", second),
        q.to("jax").to("cpu:1"),
        aq.load(path, backend="jax", device="cpu:1")["q"],
        aq.quantize(jax.device_put(W, second), q.scheme),
    ):
        assert {array.device for array in jax.tree.leaves((moved, moved.dequantize()))} == {second}
        assert_same_tensor(moved, q)
    with pytest.raises(aq.BackendError, match="no device 'tpu:9'; it has cpu:0"):
        q.to("jax", "tpu:9")
    with pytest.raises(aq.DTypeError, match="devices"):
        aq.matmul(jax.device_put(X, jax.devices()[0]), q.to("jax", second))


def test_what_32_bits_cannot_hold_is_refused(tmp_path):
    aq.save(path := tmp_path / "ids.safetensors", {"ids": np.int64([2**40])})
    with pytest.raises(aq.BackendError, match="jax_enable_x64"):
        aq.load(path, backend="jax")
    with pytest.raises(aq.DTypeError, match="jax_enable_x64"):
        aq.quantize(W.astype(np.float64), "int8").to("jax").dequantize()


def test_sharded_arrays():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    x = jax.device_put(W, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    for scheme in ("int8", "nvfp4"):
        assert_same_tensor(aq.quantize(x, scheme), aq.quantize(W, scheme))
    assert aq.fake_quantize(x, "int8-row").sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("place", range(3))
def test_pytrees_whenever_jax_is_imported(place, tmp_path):
    aq.save(tmp_path / "q.safetensors", {"q": aq.quantize(np.float32([[1, 7]]), "int4")})
    lines = ["import anyquant as aq, numpy as np", "q = aq.load('q.safetensors')['q']"]
    lines.insert(place, "import sys; assert 'jax' not in sys.modules; import jax")
    lines.append("assert jax.jit(aq.matmul)(np.float32([1, 1]), q).tolist() == [8]")
    lines.append("assert jax.tree.leaves(aq.Params(2.0, 3)) == [2.0, 3]")
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=tmp_path, check=True)


def test_tensors_and_params_cross_vmap_and_scan(tmp_path):
    layers = np.stack([W, W * 3])
    each = [aq.quantize(layer, "nvfp4") for layer in layers]
    stack = jax.jit(jax.vmap(lambda w: aq.quantize(w, "nvfp4")))(layers)
    assert_same_tensor(jax.tree.map(lambda array: array[1], stack), each[1])
    _, (values, params) = jax.lax.scan(lambda _, q: (None, (q.dequantize(), q.params)), None, stack)
    assert_same_bits(values, np.stack([q.dequantize() for q in each]))
    again = jax.jit(jax.vmap(lambda w, p: aq.fake_quantize(w, "nvfp4", params=p)))(layers, params)
    assert_same_bits(again, values)
    for misuse in (stack.dequantize, lambda: aq.save(tmp_path / "stack", {"q": stack})):
        with pytest.raises(aq.ShapeError, match=r"jax\.vmap"):
            misuse()


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_matmul_under_jit_and_grad(library):
    q = aq.quantize(W, "int4-asym-g16")
    values, q = q.dequantize(), q.to(library)
    for found in (
        jax.jit(aq.matmul)(X, q),
        jax.jit(lambda x: aq.matmul(x, q))(X),
        jax.jit(lambda q: aq.matmul(X, q))(q),
        jax.jit(lambda x, q: x @ q.T)(X, q),
    ):
        np.testing.assert_allclose(found, X @ values.T, atol=1e-4)
    to_x, to_q = jax.jit(jax.grad(lambda x, q: aq.matmul(x, q).sum(), (0, 1), allow_int=True))(X, q)
    np.testing.assert_allclose(to_x, np.ones((4, 8)) @ values, atol=1e-4)
    per_scale = (X.sum(0) * values).reshape(8, 2, 16).sum(2) / q.scale
    np.testing.assert_allclose(to_q.parts["scale"], per_scale, atol=1e-3)


def test_arrays_that_a_jitted_function_closes_over():
    w = jnp.asarray(W)
    assert_same_tensor(jax.jit(lambda: aq.quantize(w, "int8-row"))(), aq.quantize(W, "int8-row"))


def noisy(x, seed=None):
    return aq.fake_quantize(x, "int4", rounding="stochastic", seed=seed)


def test_a_traced_integer_seed_gives_the_noise_of_that_integer():
    for seed, found in zip(
        (0, -5), jax.jit(jax.vmap(noisy, (None, 0)))(W, np.int32([0, -5])), strict=True
    ):
        assert_same_bits(found, noisy(W, seed))
    assert_same_bits(jax.jit(noisy)(W, 2**31 - 1), noisy(W, 2**31 - 1))


def test_a_key_is_a_seed_and_needs_no_host():
    keys, x = jax.random.split(jax.random.key(0), 2000), np.float32([7, 0.25, -2.5])
    found = jax.jit(jax.vmap(noisy, (None, 0)))(x, keys)
    np.testing.assert_allclose(found.mean(0), x, atol=0.05)
    assert_same_bits(jax.jit(noisy)(W, jax.random.PRNGKey(3)), noisy(W, jax.random.key(3)))
    assert "callback" not in str(jax.make_jaxpr(noisy)(x, keys[0]))
    with pytest.raises(aq.OptionError, match="one JAX key"):
        noisy(x, keys)


def test_tracing_asks_for_a_seed():
    x, fp8 = jnp.asarray(W), aq.FP8Quantizer(aq.FP8Config(stochastic_rounding=True))
    for call in (noisy, lambda _: noisy(x), lambda x: fp8.step(x, fp8.init(x))):
        with pytest.raises(aq.OptionError, match="needs a seed"):
            jax.jit(call)(x)
    assert (noisy(x) != noisy(x)).any()
    step = jax.jit(lambda key: fp8.step(x, fp8.init(x), seed=key)[0].data)
    assert (step(jax.random.key(0)) != step(jax.random.key(1))).any()


def test_stateful_calls_point_to_their_functional_forms():
    x, observer, fp8 = jnp.asarray(W), aq.observer("minmax", "int8"), aq.FP8Quantizer()
    model = aq.ModelQuantizer()
    model.start_calibration()
    for call in (observer.update, fp8.quantize, lambda x: model.calibrate("a", x)):
        for traced in (call, lambda _, call=call: call(x)):
            with pytest.raises(aq.BackendError, match=r"init\(.*step\("):
                jax.jit(traced)(x)
    assert (observer.samples, fp8.get_stats()) == (0, None)


@pytest.mark.parametrize(
    "name", ["minmax", "moving_average", "percentile", "mse", "entropy", "cosine"]
)
def test_observers_under_scan(name):
    observer, batches = aq.observer(name, "int8-asym"), weights((5, 32, 128))
    scan = jax.jit(
        lambda state: jax.lax.scan(
            lambda s, x: observer.step(x, s, choose=False)[::-1], state, batches
        )
    )
    state = jax.device_get(scan(observer.init(jnp.asarray(batches[0])))[0])
    for batch in batches:
        observer.update(batch)
    for key, expected in observer.state_dict().items():
        if key != "header":
            np.testing.assert_array_equal(state[key], expected)
    if name in ("mse", "entropy", "cosine"):
        with pytest.raises(aq.BackendError, match="choose=False"):
            jax.jit(observer.step)(batches[0], state)
    else:
        params, _ = jax.jit(observer.step)(batches[0], state)
        assert_same_bits(params.scale, observer.update(batches[0]).params().scale)


def test_traced_counts_do_not_wrap():
    x, top = jnp.float32([448, 1e-9, 1e-9]), 2**31 - 1
    fp8, observer = aq.FP8Quantizer(), aq.observer("percentile", "int8")
    _, state = jax.jit(fp8.step)(x, {**fp8.init(x), "underflows": jnp.int32(top - 1)})
    assert state["underflows"] == top
    step = jax.jit(lambda state: observer.step(x, state, choose=False)[1])
    full = {**step(observer.init(x)), "values_seen": jnp.int32(top - 1)}
    np.testing.assert_array_equal(step(full)["counts"], full["counts"])
    with pytest.raises(aq.CalibrationError, match="cannot count past"):
        observer.step(x, full)
    with pytest.raises(aq.CalibrationError, match="cannot count past"):
        observer.params(state=step(full))
    assert np.isnan(jax.jit(observer.step)(x, full)[0].scale)
    extremes = aq.observer("minmax", "int8")
    endless = {**extremes.step(x, extremes.init(x))[1], "values_seen": jnp.int32(top)}
    assert np.isfinite(jax.jit(extremes.step)(x, endless)[0].scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dense:
    kernel: jax.Array
    bias: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


def test_any_pytree_is_a_tree(tmp_path):
    model = {"layers": [Dense(W, W[0], "first"), Dense(X, X[0], "second")]}
    recipe = aq.Recipe("int8-ch1", {"layers.1.kernel": "int4"})
    tree = jax.jit(lambda model: aq.quantize_tree(model, recipe))(model)
    aq.save(path := tmp_path / "tree.safetensors", tree)
    loaded = aq.load_tree(path, like=model, backend="jax")
    assert_same_tensor(loaded["layers"][1].kernel, aq.quantize(X, "int4"))
    back = jax.jit(aq.dequantize_tree)(loaded)
    assert jax.tree.structure(back) == jax.tree.structure(model)
    assert_same_bits(back["layers"][0].kernel, aq.fake_quantize(W, "int8-ch1"))


@pytest.mark.needs("flax")
def test_flax_models(tmp_path):
    import flax
    from flax import nnx

    dense, layer = flax.linen.Dense(8), nnx.Linear(32, 8, rngs=nnx.Rngs(0))
    variables, (graph, state) = flax.core.freeze(dense.init(jax.random.key(0), X)), nnx.split(layer)
    for params, apply in ((variables, dense.apply), (state, lambda s, x: nnx.merge(graph, s)(x))):
        aq.save(
            tmp_path / "flax", aq.quantize_tree(params, aq.Recipe("int2", {"kernel": "int8-ch1"}))
        )
        tree = aq.load_tree(tmp_path / "flax", like=params, backend="jax")
        assert type(tree) is type(params)
        found = jax.jit(lambda tree, apply=apply: apply(aq.dequantize_tree(tree), X))(tree)
        assert 35 < aq.error(apply(params, X), found).sqnr_db < 60


@pytest.mark.needs("flax")
def test_the_manual():
    run_examples(blocks((DOCS / "jax.md").read_text(encoding="utf-8"), "py"), "jax.md")
