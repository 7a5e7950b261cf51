"""Packing, training, saving and loading Flax models."""

import copy
import pickle
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import anyquant as aq
from flax_models import TOKENS, Transformer, error, filled, stacked
from samples import weights

pytestmark = pytest.mark.needs("jax", "flax")

X = weights((16, 32))
run = nnx.jit(lambda model, x: model(x))


class Shared(nnx.Module):
    def __init__(self, rngs, outputs=8):
        self.first, self.tied = (nnx.Linear(32, 32, rngs=rngs) for _ in range(2))
        self.again, self.tied.kernel = self.first, self.first.kernel
        self.dropout = nnx.Dropout(0.0, rngs=rngs)
        self.last = nnx.Linear(32, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.tied(self.again(self.first(x)))))


def test_weights_stay_packed_and_cannot_be_set():
    model = filled(partial(Transformer, depth=1, is_tied=True))
    expected, size = model(TOKENS[0]), sum(x.nbytes for x in jax.tree.leaves(nnx.state(model)))
    aq.quantize_model(model, "int8-row", include="embed")
    assert 0 < error(run(model, TOKENS[0]), expected) < 1e-3
    assert sum(x.nbytes for x in jax.tree.leaves(nnx.state(model))) < size / 2.5
    ids = np.int32([0, -1, 1000])
    np.testing.assert_array_equal(run(model.embed, ids), nnx.Embed.__call__(model.embed, ids))
    with pytest.raises(aq.OptionError, match="cannot be set"):
        model.blocks[0].up.kernel[...] = np.zeros((32, 32), np.float32)
    with pytest.raises(aq.OptionError, match="cannot be set"):
        model.blocks[0].up.kernel = nnx.Param(np.zeros((32, 32), np.float32))


def test_a_saved_model_is_restored(tmp_path):
    model, path = filled(Shared), tmp_path / "model.safetensors"
    with pytest.warns(aq.AnyquantWarning, match="without the data"):
        aq.quantize_model(model, "int4-g16", activations="int8-asym", calibration=[X])
    aq.save_model(model, path)
    restored = aq.load_model(nnx.eval_shape(lambda: Shared(nnx.Rngs(0))), path)
    assert vars(restored.tied)["kernel"] is vars(restored.first)["kernel"]
    for other in (restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(run(other, X), run(model, X))

    unfit = filled(Shared)
    unfit.last.bias = nnx.Param(np.zeros(1, np.float32))
    before = unfit(X)
    with pytest.raises(aq.CheckpointError, match=r"last\.bias has the shape"):
        aq.load_model(unfit, path)
    np.testing.assert_array_equal(unfit(X), before)


@pytest.mark.parametrize("learn_scales", [False, True])
def test_training_under_jit_and_converting(learn_scales):
    model = filled(lambda rngs: nnx.Linear(32, 8, rngs=rngs))
    aq.prepare_qat(model, "int4-row", activations="int8-asym", learn_scales=learn_scales)
    with pytest.raises(aq.CalibrationError, match="no scale yet"):
        aq.convert_model(model)

    @nnx.jit
    def step(model, x):
        loss, slopes = nnx.value_and_grad(lambda own: ((own(x) - x[:, :8]) ** 2).mean())(model)
        own = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda x, slope: x - 0.2 * slope, own, slopes))
        return loss

    losses = [step(model, X) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    if learn_scales:
        assert model.weight_quantizer.log_gain[...].any()
    scale = model.input_quantizer.scale[...]
    run(model, X * np.inf)
    assert model.input_quantizer.scale[...] == scale
    run(model, X * 4)
    assert ((advanced := model.input_quantizer.scale[...]) == scale) == learn_scales
    model.eval()
    run(model, X * 8)
    assert model.input_quantizer.scale[...] == advanced
    simulated = run(model, X)
    np.testing.assert_allclose(run(aq.convert_model(model), X), simulated, atol=1e-5)


def test_stacked_layers_and_bare_matrices_stay_with_a_notice():
    def build(rngs):
        model = Shared(rngs)
        model.stack = stacked(rngs)
        model.table = nnx.Param(jax.numpy.ones((4, 4)))
        return model

    with pytest.warns(aq.AnyquantWarning) as caught:
        model = aq.quantize_model(filled(build), "int8-row")
    notices = " ".join(str(warning.message) for warning in caught)
    assert "stacked by vmap or scan" in notices
    assert "as they are: table" in notices
    assert type(model.stack) is nnx.Linear


def test_what_is_not_supported_is_refused(tmp_path):
    model = filled(Shared)
    with pytest.raises(aq.BackendError, match="no Flax model"):
        aq.prepare_fp8(model)
    with pytest.raises(aq.OptionError, match="kv_cache"):
        aq.quantize_model(model, "int8-row", kv_cache="int8", calibration=[X])
    with pytest.raises(aq.CheckpointError, match="save_model"):
        aq.export_model(aq.quantize_model(model), tmp_path / "exported")
