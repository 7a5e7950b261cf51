"""``anyquant verify`` on bare tensors, and with a runtime that a stranger adds."""

import json

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import ModelRun, Runtime, Verifier, use_plugin

WEIGHTS = {
    f"{name}.weight": np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    for seed, name in enumerate("ab")
}


class TwoLayers(Verifier):
    name = "two layers"

    def check_installed(self):
        pass

    def run_source(self):
        return self.run_decoded(self.source)

    def run_output(self, output):
        return self.run_decoded(output)

    def run_decoded(self, output):
        a, b = (output.read(name) for name in WEIGHTS)
        a, b = (x.dequantize() if isinstance(x, aq.QuantizedTensor) else x for x in (a, b))
        return ModelRun({"y": a @ b}, "the identity")


class TwoLayerRuntime(Runtime):
    def verifier(self, source, format):
        return TwoLayers(source) if source.tensors.keys() == WEIGHTS.keys() else None


class Plugin:
    @staticmethod
    @aq.hookimpl
    def anyquant_runtimes(register):
        register("two-layers", TwoLayerRuntime)


@pytest.fixture
def bare(command):
    aq.save("bare.safetensors", WEIGHTS)


@pytest.fixture
def plugin():
    with use_plugin(Plugin(), "two-layers"):
        yield


def test_without_a_runtime_the_tensors_are_checked_and_nothing_passes(command, bare):
    aq.quantize_checkpoint("bare.safetensors", "out.safetensors")
    result = command("verify bare.safetensors out.safetensors")
    assert result.code == 3
    assert "2 rounded to the nearest level" in result.out
    assert "Not run: no plugin knows what runs bare.safetensors" in result.out
    assert result.out.endswith("Not verified: out.safetensors\n")


def test_quantize_refuses_to_start_what_it_cannot_verify(refusal, bare):
    assert "cannot verify" in refusal("quantize bare.safetensors out.safetensors --verify")
    assert "nothing to verify" in refusal("quantize model out --verify --dry-run")


def test_arguments_in_the_wrong_order_are_refused(refusal, bare):
    aq.quantize_checkpoint("bare.safetensors", "out.safetensors")
    assert "holds no quantized tensors" in refusal("verify out.safetensors bare.safetensors")


def test_a_truncated_output_is_broken(command, bare, tmp_path):
    aq.quantize_checkpoint("bare.safetensors", out := tmp_path / "out.safetensors")
    out.write_bytes(out.read_bytes()[:-9])
    result = command("verify bare.safetensors out.safetensors --json")
    assert (result.code, json.loads(result.out)["status"]) == (1, "failed")


def test_one_wrong_scale_is_found_in_the_last_piece_of_a_large_tensor(command):
    weight = np.random.default_rng(0).standard_normal((4500, 512), np.float32)
    q = aq.quantize(weight, "int4-g32")
    scale = q.scale.copy()
    scale[-1, -1] *= 2
    aq.save("large.safetensors", {"fc.weight": weight})
    damaged = aq.QuantizedTensor.from_codes(q.codes, q.scheme, aq.Params(scale))
    aq.save("out.safetensors", {"fc.weight": damaged})
    result = command("verify large.safetensors out.safetensors")
    assert result.code == 1
    assert "in 1 of its 72000 blocks" in result.out


@pytest.mark.parametrize("factor", [0, 0.5, 2])
@pytest.mark.parametrize("part", [np.s_[:20], np.s_[:, 0]], ids=["some rows", "one group a row"])
def test_wrong_scales_in_part_of_a_layer_do_not_pass_as_calibration(command, bare, part, factor):
    tensors = {name: aq.quantize(weight, "int4-g8") for name, weight in WEIGHTS.items()}
    q = tensors["a.weight"]
    scale, codes = q.scale.copy(), q.codes.copy()
    if factor:
        scale[part] *= factor
    else:
        codes.reshape(64, 8, 8)[part] = 0
    tensors["a.weight"] = aq.QuantizedTensor.from_codes(codes, q.scheme, aq.Params(scale))
    aq.save("out.safetensors", tensors)
    result = command("verify bare.safetensors out.safetensors --json")
    assert list(json.loads(result.out)["damaged"]) == ["a.weight"]


def test_a_plugin_adds_a_runtime(command, bare, plugin):
    result = command("quantize bare.safetensors out.safetensors --scheme int8-row --verify --json")
    report = json.loads(result.out)["verification"]
    assert (result.code, report["runtime"], report["inputs"]) == (0, "two layers", "the identity")
    assert 1e-3 < report["from_source"]["y"]["relative"] < 2e-2
