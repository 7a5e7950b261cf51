"""Files that earlier releases wrote. Never write a fixture again: add one."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME
from one_bit import Sign
from paths import FIXTURES
from samples import assert_same_bits

pytestmark = pytest.mark.versions


def test_presets_of_version_1_open():
    tensors = aq.load(FIXTURES / "presets-v1.safetensors")
    quantized = {name: q for name, q in tensors.items() if isinstance(q, aq.QuantizedTensor)}
    assert len(quantized) == 22
    for name, q in quantized.items():
        assert str(q.scheme) == name
        assert_same_bits(q.dequantize(backend="reference"), tensors[f"{name} decoded"])


def test_a_format_that_is_code_opens_once_it_is_registered(request):
    with pytest.raises(aq.PluginError, match="format 'sign' needs the plugin"):
        aq.load(FIXTURES / "registered-v1.safetensors")
    request.addfinalizer(lambda: registry().remove(RUN_TIME))
    aq.register("format", "sign", Sign())
    values = aq.load(FIXTURES / "registered-v1.safetensors")["w"].dequantize()
    assert values.tolist() == [[3, -3, 3], [-0.5, 0.5, 0.5]]


def test_a_tree_opens_with_its_containers():
    tree = aq.load_tree(FIXTURES / "tree-3baed95.safetensors")
    (first, second), (steps, nothing) = tree["layers"], tree["state"]
    assert (type(tree["layers"]), type(tree["state"]), nothing) == (list, tuple, None)
    assert (str(first["weight"].scheme), str(second["weight"].scheme)) == ("int4-g32", "nf4")
    for layer in (first, second):
        assert_same_bits(layer["weight"].dequantize(backend="reference"), layer["decoded"])
    assert steps[7].tolist() == [1, 2, 3]


def test_a_moving_average_of_version_1_goes_on():
    observer = aq.load_observer(FIXTURES / "moving-average-v1.safetensors")
    assert observer.params().scale == 2
    assert observer.update(np.float32([6 * 127])).params().scale == 4


@pytest.mark.parametrize(
    ("name", "header", "load"),
    [
        ("observer", "header", aq.load_observer),
        ("fp8", "header", lambda path: aq.FP8Quantizer().load_state_dict(aq.load(path))),
        ("calibration", "header", lambda path: aq.ModelQuantizer().load(path)),
        ("calibration", "0.header", lambda path: aq.ModelQuantizer().load(path)),
    ],
)
def test_newer_state_is_refused(tmp_path, name, header, load):
    state = aq.load(FIXTURES / f"{name}-v1.safetensors")
    newer = bytes(state[header]).replace(b'"version": 1', b'"version": 4')
    aq.save(tmp_path / "newer.safetensors", state | {header: np.frombuffer(newer, np.uint8)})
    with pytest.raises(aq.FileFormatError, match=r"version is 4, .* reads up to 3; upgrade"):
        load(tmp_path / "newer.safetensors")


def test_computed_trellises_open_from_a_folder_that_grew():
    tensors = aq.load(FIXTURES / "appended-v1")
    for bits in range(1, 7):
        q = tensors[f"tcq{bits}"]
        assert (str(q.scheme), q.shape) == (f"tcq{bits}", (3, 64))
        assert_same_bits(q.dequantize(backend="reference"), tensors[f"tcq{bits} decoded"])
