"""Calibrated methods, rewrites and budgets on Flax models."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import anyquant as aq
from anyquant_plugins.models.frameworks.adapter import Phase, adapter_for
from flax_models import TOKENS, WIDTH, Block, Transformer, error, filled, stacked
from samples import weights

pytestmark = pytest.mark.needs("jax", "flax")

Shallow = partial(Transformer, depth=1)
run = nnx.jit(lambda model, x: model(x))


def loss(build, *arguments, **options):
    expected = filled(build)(TOKENS[0])
    return error(run(aq.quantize_model(filled(build), *arguments, **options), TOKENS[0]), expected)


def test_blocks_are_chained_and_their_inputs_grouped():
    adapter = adapter_for(filled(Transformer), "run", Phase.FLOAT)
    table, head, *blocks = adapter.runner(TOKENS[:1]).stages(adapter.layers())
    assert (table.groups, head.groups, head.chained) == ([("embed",)], [("head",)], False)
    assert [len(group) for stage in blocks if stage.chained for group in stage.groups] == [
        3,
        1,
        1,
        1,
    ] * 2
    captures = blocks[0].record().values()
    assert [seen.residual is not None for (seen,) in captures] == [False, True, False, True]


@pytest.mark.parametrize(
    "options",
    [{"gradients": True, "row_groups": 2}, {"method": "mse,tuned", "steps": 20, "rate": 0.05}],
    ids=["gradients", "tuned"],
)
def test_data_lowers_the_loss(options):
    tied = partial(Shallow, is_tied=True)
    calibrated = loss(tied, "int3-row", include="embed", calibration=TOKENS, **options)
    assert calibrated < 0.9 * loss(tied, "int3-row", include="embed")


def test_a_loss_goal_is_met():
    assert 1e-4 < loss(Shallow, calibration=TOKENS, max_loss=0.005) < 0.0075


def test_bits_are_shared_out():
    model = aq.quantize_model(filled(Shallow), "int4-row", calibration=TOKENS, bits=5.5)
    held = adapter_for(model, "read", Phase.QUANTIZED).quantization().weights.values()
    assert 5 < 8 * sum(q.nbytes for q in held) / sum(q.size for q in held) <= 5.5


def test_a_rematerialized_block_is_calibrated():
    class Saving(Transformer):
        def __call__(self, tokens):
            return self.head(nnx.remat(Block.__call__)(self.blocks[0], self.embed(tokens)))

    build = partial(Saving, depth=1)
    assert loss(build, "int4-row", calibration=TOKENS, activations="int8") < loss(build, "int4-row")


class Convolutions(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(4, 8, (3, 2), strides=2, padding="CIRCULAR", rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.second = nnx.Conv(8, 8, (3, 3), rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(nnx.relu(self.norm(self.first(x)))))


IMAGES = [weights((4, 8, 8, 4), seed=seed) for seed in range(2)]


def test_calibration_changes_no_statistics_keys_or_modes():
    model, plain = filled(Convolutions, jnp.bfloat16), filled(Convolutions, jnp.bfloat16)
    aq.quantize_model(model, "int8-row", calibration=IMAGES, activations="int8")
    assert not model.norm.use_running_average
    assert not model.dropout.deterministic
    assert model.dropout.rngs.count[...] == 0
    np.testing.assert_array_equal(model.norm.mean[...], plain.norm.mean[...])
    assert (model.norm.scale[...] != plain.norm.scale[...]).any()
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(model, nnx.Param))} == {"bfloat16"}
    model.eval(), plain.eval()
    assert error(run(model, IMAGES[0]), run(plain, IMAGES[0])) < 2e-3


@pytest.mark.parametrize(
    ("build", "shape", "axis"),
    [
        (partial(nnx.Conv, 4, 8, (3, 2), strides=2, padding="CIRCULAR"), (4, 8, 8, 4), -1),
        (partial(nnx.LinearGeneral, (2, 4), WIDTH, axis=(0, -1)), (2, 3, 4), -1),
        (partial(nnx.Einsum, "...ab,bca->c...", (4, 5, 2)), (3, 2, 4), 0),
    ],
    ids=["conv", "general", "einsum"],
)
def test_the_captured_rows_times_the_matrix_are_the_output(build, shape, axis):
    layer, x = filled(lambda rngs: build(rngs=rngs)), weights(shape)
    runner = adapter_for(layer, "run", Phase.FLOAT).runner([x])
    (stage,) = runner.stages([""])
    (seen,), bias = stage.capture(("",)), stage.bias("")
    product = seen.rows @ runner.weight("").T + (0 if bias is None else bias)
    expected = layer(x)
    assert error(product.ravel(), np.moveaxis(np.asarray(expected), axis, -1).ravel()) < 1e-10
    aq.quantize_model(layer, "int8-row", activations="int8-row")
    assert 0 < error(run(layer, x), expected) < 1e-3


class Scanning(nnx.Module):
    def __init__(self, rngs):
        self.cell = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.stack = stacked(rngs)

    def __call__(self, x):
        step = nnx.scan(
            lambda x, own, cell: cell(own(x)), in_axes=(nnx.Carry, 0, None), out_axes=nnx.Carry
        )
        return step(x, self.stack, self.cell)


def test_a_layer_inside_a_scan_is_calibrated_on_every_step():
    x, model = weights((64, WIDTH)), filled(Scanning)
    (stage,) = adapter_for(model, "run", Phase.FLOAT).runner([x]).stages(["cell"])
    assert next(stage.capture(("cell",))).rows.shape == (128, WIDTH)
    with pytest.warns(aq.AnyquantWarning, match="stacked by vmap or scan"):
        aq.quantize_model(model, "int8-row", activations="int8", calibration=[x])
    assert 0 < error(run(model, x), filled(Scanning)(x)) < 2e-3


@pytest.mark.parametrize("prepare", [aq.quantize_model, aq.prepare_qat])
def test_dynamic_activations_span_their_range_below_4_bits_too(prepare):
    layer, x = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), jnp.asarray(weights((5, 32)))
    layer.kernel[...] = jnp.eye(32)
    prepare(layer, "int8-row", activations="int3-row", method="minmax")
    expected = aq.fake_quantize(x, "int3-row", method="minmax")
    np.testing.assert_allclose(layer(x), expected, rtol=1e-5)
