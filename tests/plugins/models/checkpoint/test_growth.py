"""Work and memory grow no faster than the input. tests/pytorch has the same for models."""

from functools import partial

import numpy as np
import pytest

import anyquant as aq
from anyquant.observers import block_batches
from samples import weights, write_model
from work import assert_linear, peak_bytes

X = weights((8, 32))


def names(count):
    return [f"layers.{number:05}.up_proj.weight" for number in range(count)]


def test_loading_a_calibration_is_linear_in_its_layers(tmp_path):
    def prepare(count):
        quantizer = aq.ModelQuantizer()
        with quantizer.calibration():
            for name in names(count):
                quantizer.calibrate(name, X)
        quantizer.save(tmp_path / "state.safetensors")
        return partial(aq.ModelQuantizer().load, tmp_path / "state.safetensors")

    assert_linear(prepare, 20)


def test_a_rule_for_each_layer_is_looked_up_by_name():
    def prepare(count):
        rules = {name: {"symmetric": False} for name in names(count)[::2]}
        quantizer = aq.ModelQuantizer(aq.QuantizationConfig(layer_configs=rules))
        return lambda: [quantizer.quantize_tensor(X, name) for name in names(count)]

    assert_linear(prepare, 20)


def test_loading_a_checkpoint_with_a_target_for_each_layer_is_linear(tmp_path):
    def prepare(count):
        source = write_model(tmp_path / f"model{count}", dict.fromkeys(names(count), X))
        recipe = aq.Recipe("int8-row", {r"re:.*[02468]\.up": "int4-row"})
        aq.quantize_checkpoint(source, tmp_path / f"q{count}", recipe, method="minmax")
        return partial(aq.load, tmp_path / f"q{count}")

    assert_linear(prepare, 10)
    bits = {name: q.scheme.element.bits for name, q in aq.load(tmp_path / "q10").items()}
    assert bits == dict(zip(names(10), [4, 8] * 5, strict=True))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("percentile", "int8-ch1"),
        ("percentile", "uint8-g16"),
        ("mse", "int8-ch1"),
        ("entropy", "int8-ch1"),
        ("cosine", "int4-ch1"),
    ],
)
def test_a_histogram_of_many_channels_needs_at_most_twice_its_state(monkeypatch, name, scheme):
    if name != "percentile":  # these searches are slow, so runs and channels shrink alike
        monkeypatch.setattr(block_batches, "BLOCKS_PER_RUN", block_batches.BLOCKS_PER_RUN // 8)
    batch = weights((16, 16 * block_batches.BLOCKS_PER_RUN))
    few = batch[:, : 2 * block_batches.BLOCKS_PER_RUN]
    aq.observer(name, scheme).update(few).update(few).params()  # compiles the kernels
    peaks = []
    # The interpreter's own tables can grow during one of the runs.
    for observer in (aq.observer(name, scheme), aq.observer(name, scheme)):
        peaks.append(peak_bytes(lambda o=observer: o.update(batch).update(4 * batch).params()))
    peak = min(peaks)
    assert observer.nbytes < peak <= 2 * observer.nbytes
    assert observer.state_dict()["counts"].dtype == np.int64
