"""Quantized trees in the layers of Equinox, Linen and NNX, and their gradients."""

import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import anyquant as aq
from manual import DOCS, blocks, run_examples
from samples import assert_same_bits, weights

pytestmark = pytest.mark.needs("jax", "equinox", "flax")

KEY, SCHEME = jax.random.key(0), "int4-row"
X, IDS = jnp.asarray(weights((4, 32))), jnp.int32([3, 0, 2])


def converted(convert, tree):
    return jax.tree.map(lambda leaf: convert(leaf) if eqx.is_array(leaf) else leaf, tree)


def check(tree, run, jit=jax.jit):
    """The library's own layer, given the decoded weights, says what is right."""
    on_host = aq.quantize_tree(converted(np.asarray, tree), SCHEME)  # This spares compilations.
    packed, floats = (converted(jnp.asarray, t) for t in (on_host, aq.dequantize_tree(on_host)))
    assert jax.tree.structure(floats) == jax.tree.structure(tree)
    assert any(getattr(leaf, "dtype", None) == np.uint8 for leaf in jax.tree.leaves(packed))
    expected = run(floats)
    for output in (run(packed), jit(run)(packed), run(on_host)):
        assert isinstance(output, jax.Array)
        np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-4)


EQUINOX = {
    "linear": (lambda: eqx.nn.Linear(32, 4, key=KEY), lambda m: jax.vmap(m)(X)),
    "attention": (lambda: eqx.nn.MultiheadAttention(2, 32, key=KEY), lambda m: m(X, X, X)),
    "conv": (lambda: eqx.nn.Conv2d(4, 4, 2, key=KEY), lambda m: m(X.reshape(4, 4, 8))),
    "transposed": (lambda: eqx.nn.ConvTranspose1d(4, 4, 8, key=KEY), lambda m: m(X)),
    "embedding": (lambda: eqx.nn.Embedding(4, 32, key=KEY), lambda m: jax.vmap(m)(IDS) + m(1)),
}
# name: (the arguments in Linen, the class and arguments in NNX, the input)
FLAX = {
    "Dense": ((4,), "Linear", (32, 4), X),
    "DenseGeneral": (((2, 4),), "LinearGeneral", (32, (2, 4)), X),
    "Conv": ((4, (2,)), "Conv", (32, 4, (2,)), X),
    "ConvTranspose": ((4, (2,)), "ConvTranspose", (32, 4, (2,)), X),
    "Embed": ((4, 32), "Embed", (4, 32), IDS),
    "MultiHeadAttention": ((2,), "MultiHeadAttention", (2, 32), X),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox_layers(name):
    build, run = EQUINOX[name]
    check(build(), run, eqx.filter_jit)


@pytest.mark.parametrize("name", FLAX)
def test_linen_layers(name):
    arguments, _, _, x = FLAX[name]
    layer = getattr(linen, name)(*arguments)
    check(layer.init(KEY, x), lambda variables: layer.apply(variables, x))


@pytest.mark.parametrize("name", FLAX)
def test_nnx_layers(name):
    _, kind, arguments, x = FLAX[name]
    options = {"decode": False} if "Attention" in name else {}
    graph, state = nnx.split(getattr(nnx, kind)(*arguments, rngs=nnx.Rngs(0), **options))
    check(state, lambda state: nnx.merge(graph, state)(x))


def test_a_whole_nnx_module_stays_packed():
    layer = aq.quantize_tree(nnx.Linear(32, 4, rngs=nnx.Rngs(0)), SCHEME)
    output = nnx.jit(lambda layer: layer(X))(layer)
    kernel = layer.kernel.get_value()
    assert kernel.data.nbytes == 64
    np.testing.assert_allclose(output, X @ kernel.dequantize(), atol=1e-4)


def test_linen_s_partitioned_parameters():
    init = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    layer = linen.Dense(4, kernel_init=init)
    check(layer.init(KEY, X), lambda variables: layer.apply(variables, X))


def test_linen_scans_layers_that_vmap_quantized():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(32)(x), None

    model = linen.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)()
    variables = jax.jit(model.init)(KEY, X, None)
    packed = jax.jit(jax.vmap(lambda layer: aq.quantize_tree(layer, SCHEME)))(variables)
    floats = jax.jit(jax.vmap(aq.dequantize_tree))(packed)
    output, expected = (jax.jit(model.apply)(tree, X, None)[0] for tree in (packed, floats))
    np.testing.assert_allclose(output, expected, atol=1e-4)


def test_the_manual():
    run_examples(blocks((DOCS / "schemes.md").read_text(encoding="utf-8"), "py"), "schemes.md")


def test_linen_imported_after_anyquant():
    check = "issubclass(anyquant.QuantizedTensor, flax.core.meta.AxisMetadata)"
    subprocess.run([sys.executable, "-c", f"import anyquant, flax; assert {check}"], check=True)


def test_an_equinox_convolution_is_saved_and_pickled(tmp_path):
    build, run = EQUINOX["conv"]
    layer = aq.quantize_tree(converted(np.asarray, build()), SCHEME)
    assert isinstance(layer, eqx.nn.Conv2d)
    aq.save(path := tmp_path / "conv.safetensors", layer)
    for again in (aq.load_tree(path, like=build()), pickle.loads(pickle.dumps(layer))):
        assert isinstance(again.weight, aq.QuantizedTensor)
        assert_same_bits(run(again), run(layer))


def test_jax_numpy_decodes_a_tensor():
    q = aq.quantize(np.asarray(X), SCHEME)
    assert_same_bits(jax.jit(jnp.asarray)(q), q.dequantize())
    # JAX's own operator would promote this to float32, after decoding the whole tensor.
    assert (X.astype(jnp.bfloat16) @ q.T).dtype == jnp.bfloat16


def test_fake_quantize_tree_is_straight_through():
    params, upstream = {"kernel": X, "bias": X[0]}, weights((4, 32), seed=1)

    def loss(params):
        rounded = aq.fake_quantize_tree(params, SCHEME)
        return (rounded["kernel"] * upstream).sum() + rounded["bias"].sum(), rounded

    gradients, rounded = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_same_bits(rounded["kernel"], aq.quantize(np.asarray(X), SCHEME).dequantize())
    assert_same_bits(gradients["kernel"], upstream)
    assert_same_bits(gradients["bias"], np.ones(32, np.float32))


def total(params, x):
    return (aq.dequantize_tree(aq.quantize_tree(params, SCHEME))["kernel"] * x).sum()


def test_the_gradient_of_a_quantized_leaf_is_refused():
    for gradient in (jax.grad(total), jax.jit(jax.grad(total)), jax.grad(jax.jit(total))):
        with pytest.raises(aq.OptionError, match=r"'kernel'.*fake_quantize_tree"):
            gradient({"kernel": X}, X)


def test_other_gradients_pass_a_quantized_tree():
    def scanned(params, x):
        return jax.lax.scan(lambda _, x: (None, total(params, x)), None, x[None])[1][0]

    def frozen(params, x):
        return total(jax.lax.stop_gradient({"kernel": x}), x)

    for function in (total, jax.jit(total), jax.checkpoint(total), scanned, frozen):
        gradient = jax.jit(jax.grad(function, 1))({"kernel": X}, X)
        assert_same_bits(gradient, aq.fake_quantize(np.asarray(X), SCHEME))
