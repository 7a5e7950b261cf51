"""JAX and Torch give the same gradients, and train a model alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import anyquant as aq
from samples import weights

pytestmark = pytest.mark.needs("jax", "torch")


STEPS, RATE = 8, 0.02
LAYERS = [
    (weights(shape, seed=1) / 6, weights(shape[0], seed=2) / 9) for shape in [(24, 32), (8, 24)]
]
INPUTS = [weights((16, 32), seed=10 + step) * (1 + step % 3) for step in range(STEPS)]
BATCHES = [(x, np.tanh(x[:, :8])) for x in INPUTS]


@pytest.mark.parametrize(
    ("scheme", "dtype", "parts"),
    [
        ("int4-row", "bfloat16", {"scale": np.full(6, 0.25)}),
        ("uint4-g8", "float32", {"scale": np.full((6, 3), 0.2), "zero_point": np.array(6.7)}),
        (aq.Scheme("uint3", offset_dtype="fp16"), "float32", {"scale": 0.3, "offset": -1.0}),
        ("mxfp4", "float32", {}),
    ],
    ids=["bfloat16", "zero point", "offset", "chosen scales"],
)
def test_gradients(scheme, dtype, parts):
    given = {name: np.asarray(part, np.float32) for name, part in parts.items()}
    x, upstream = weights((6, 20)), np.round(weights((6, 20), seed=1) * 8)

    def rounded(x, parts):
        return aq.fake_quantize(x, scheme, params=aq.Params(**parts) if parts else None)

    leaves = jax.tree.map(lambda each: torch.tensor(each, requires_grad=True), (x, given))
    (
        rounded(leaves[0].to(getattr(torch, dtype)), leaves[1]) * torch.tensor(upstream)
    ).sum().backward()
    found = jax.jit(jax.grad(lambda x, p: (rounded(x.astype(dtype), p) * upstream).sum(), (0, 1)))(
        x, given
    )
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(leaves), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, rtol=1e-5, atol=1e-4)


def torch_losses(prepare):
    first, second = torch.nn.Linear(32, 24), torch.nn.Linear(24, 8)
    for layer, (weight, bias) in zip((first, second), LAYERS, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    model = prepare(torch.nn.Sequential(first, torch.nn.ReLU(), second))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=RATE), []
    for x, target in BATCHES:
        loss = torch.nn.functional.mse_loss(model(torch.tensor(x)), torch.tensor(target))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def jax_losses(linear, init, advance, caplog):
    """``advance`` gets a layer's state, and the gradient of the zeros that ``linear`` got."""

    def loss_of(layers, zeros, states, x, target):
        hidden, first = linear(*layers[0], x, zeros[0], states[0])
        y, second = linear(*layers[1], jax.nn.relu(hidden), zeros[1], states[1])
        return jnp.mean((y - target) ** 2), [first, second]

    @jax.jit
    def train_step(layers, states, x, target):
        zeros = [jnp.zeros((len(x), len(weight))) for weight, _ in layers]
        gradients = jax.value_and_grad(loss_of, (0, 1), has_aux=True)
        (loss, states), (to_layers, to_outputs) = gradients(layers, zeros, states, x, target)
        layers = jax.tree.map(lambda value, slope: value - RATE * slope, layers, to_layers)
        return loss, layers, list(map(advance, states, to_outputs))

    layers, losses = jax.tree.map(jnp.asarray, LAYERS), []
    states = [init(jnp.zeros(())) for _ in layers]
    with jax.log_compiles():
        for batch in BATCHES:
            loss, layers, states = train_step(layers, states, *batch)
            losses.append(loss.item())
    (compiled,) = [message for message in caplog.messages if message.startswith("Compiling")]
    assert "train_step" in compiled
    return losses


def assert_alike(found, prepare):
    np.testing.assert_allclose(found, torch_losses(prepare), rtol=1e-5)
    assert not np.allclose(found, torch_losses(lambda model: model), rtol=1e-3)


def test_quantization_aware_training(caplog):
    observer = aq.observer("moving_average", "int8-asym")

    def linear(weight, bias, x, zeros, state):
        params, state = observer.step(x, state)
        x = aq.fake_quantize(x, observer.scheme, params=params)
        return x @ aq.fake_quantize(weight, "int4-row").T + bias, state

    found = jax_losses(linear, observer.init, lambda state, _: state, caplog)
    assert_alike(found, lambda model: aq.prepare_qat(model, "int4-row", activations="int8-asym"))


def test_fp8_training_with_delayed_scaling(caplog):
    forward, backward = (
        aq.FP8Quantizer(aq.FP8Config(name, nonfinite="propagate")) for name in ("e4m3", "e5m2")
    )

    def cast(x, state):
        q, state = forward.step(x, state)
        return q.dequantize() + (x - jax.lax.stop_gradient(x)), state

    cast_gradient = jax.custom_vjp(lambda y, zeros, state: y)
    cast_gradient.defvjp(
        lambda y, zeros, state: (y, state),
        lambda state, slope: (backward.step(slope, state)[0].dequantize(), slope, None),
    )

    def linear(weight, bias, x, zeros, state):
        (x, x_state), (weight, weight_state) = cast(x, state[0]), cast(weight, state[1])
        return cast_gradient(x @ weight.T, zeros, state[2]) + bias, (
            x_state,
            weight_state,
            state[2],
        )

    found = jax_losses(
        linear,
        lambda like: (forward.init(like), forward.init(like), backward.init(like)),
        lambda state, slope: (*state[:2], backward.step(slope, state[2])[1]),
        caplog,
    )
    assert_alike(found, aq.prepare_fp8)
