"""``anyquant verify`` on bare tensors, and with a runtime that a stranger adds."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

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
    assert "2 rounded" in result.out
    assert "Not run: no plugin knows what runs bare.safetensors" in result.out
    assert result.out.splitlines()[-1].startswith("Not verified: out.safetensors is faithful")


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


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def scale_in_place(path, name, part, factor):
    arrays, metadata = {key: x.copy() for key, x in load_file(path).items()}, metadata_of(path)
    (scale,) = (x for key, x in arrays.items() if key.startswith(name) and "scale" in key)
    scale[part] *= factor
    save_file(arrays, path, metadata)


def test_one_wrong_scale_is_found_in_the_last_piece_of_a_large_tensor(command):
    weight = np.random.default_rng(0).standard_normal((4500, 512), np.float32)
    aq.save("large.safetensors", {"fc.weight": weight})
    aq.quantize_checkpoint("large.safetensors", "out.safetensors", "int4-g32")
    assert command("verify large.safetensors out.safetensors").code == 3
    scale_in_place("out.safetensors", "fc.weight", np.s_[-1, -1], 2)
    result = command("verify large.safetensors out.safetensors")
    assert result.code == 1
    assert "Problem: fc.weight is up to" in result.out


@pytest.mark.parametrize("factor", [0, 0.5, 2])
@pytest.mark.parametrize("part", [np.s_[:20], np.s_[:, 0]], ids=["some rows", "one group a row"])
def test_wrong_scales_in_part_of_a_layer_are_found(command, bare, part, factor):
    aq.quantize_checkpoint("bare.safetensors", "out.safetensors", "int4-g8")
    scale_in_place("out.safetensors", "a.weight", part, factor)
    result = command("verify bare.safetensors out.safetensors --json")
    assert list(json.loads(result.out)["damaged"]) == ["a.weight"]


def test_the_record_has_its_documented_format(command):
    weight = WEIGHTS["a.weight"]
    aq.save("odd.safetensors", {'é;"=.weight': weight, "bias": weight[0]})
    aq.quantize_checkpoint("odd.safetensors", "out.safetensors", "int4-g32")
    errors = np.abs(aq.load("out.safetensors")['é;"=.weight'].dequantize() - weight)
    figures = f"{10 * np.log10(np.mean(errors**2)):.1f},{errors.max():.5e}"
    record = metadata_of("out.safetensors")["anyquant.record"]
    assert record.rstrip() == f"1;%C3%A9%3B%22%3D.weight=rounded,{figures}"
    assert command("verify odd.safetensors out.safetensors").code == 3


def test_a_damaged_record_is_broken(command, bare, tmp_path):
    aq.quantize_checkpoint("bare.safetensors", out := tmp_path / "out.safetensors")
    out.write_bytes(out.read_bytes().replace(b"=rounded,", b"=rounded."))
    result = command("verify bare.safetensors out.safetensors")
    assert (result.code, "record is damaged" in result.out) == (1, True)


def test_a_source_that_differs_by_far_less_than_the_rounding_is_another_one(command, bare):
    aq.quantize_checkpoint("bare.safetensors", "out.safetensors", "int4-g32")
    aq.save("tuned.safetensors", WEIGHTS | {"b.weight": WEIGHTS["b.weight"] + 1e-3})
    result = command("verify tuned.safetensors out.safetensors --json")
    assert list(json.loads(result.out)["damaged"]) == ["b.weight"]


def test_an_output_without_a_record_gets_the_simple_checks(command, bare, plugin):
    aq.save("out.safetensors", {name: aq.quantize(x, "int8-row") for name, x in WEIGHTS.items()})
    result = command("verify bare.safetensors out.safetensors")
    assert (result.code, "Tensors: 2 unchecked" in result.out) == (0, True)
    assert "passes the simple checks" in result.out.splitlines()[-1]
    scale_in_place("out.safetensors", "a.weight", np.s_[:], 2)
    assert command("verify bare.safetensors out.safetensors").code == 4
    scale_in_place("out.safetensors", "a.weight", 0, np.nan)
    assert command("verify bare.safetensors out.safetensors").code == 1


@pytest.mark.parametrize(
    ("scheme", "flags", "code", "words"),
    [
        ("int8-row", "", 0, ("Verified", "is a good model")),
        ("int3-g32", "", 0, ("Verified", "loses some quality")),
        ("int2-row", "", 4, ("Ruined", "loses too much")),
        ("int8-row", "--max-loss 1e-9", 4, ("Ruined", "1e-09 may pass")),
    ],
)
def test_the_last_line_tells_faithful_from_good(command, bare, plugin, scheme, flags, code, words):
    aq.quantize_checkpoint("bare.safetensors", "out.safetensors", scheme)
    result = command(f"verify bare.safetensors out.safetensors {flags}")
    line = result.out.splitlines()[-1]
    assert result.code == code
    assert line.startswith(f"{words[0]}: out.safetensors is faithful to its source")
    assert words[1] in line


def test_a_negative_limit_is_refused(refusal, bare):
    assert "at least 0" in refusal("verify bare.safetensors bare.safetensors --max-loss -1")


def test_a_plugin_adds_a_runtime(command, bare, plugin):
    result = command("quantize bare.safetensors out.safetensors --scheme int8-row --verify --json")
    report = json.loads(result.out)["verification"]
    assert (result.code, report["runtime"], report["inputs"]) == (0, "two layers", "the identity")
    assert 1e-3 < report["from_source"]["y"]["relative"] < 2e-2
