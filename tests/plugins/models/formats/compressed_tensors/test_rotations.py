"""Checkpoints with transforms and codecs, judged by transformers and compressed-tensors."""

import json

import pytest
import torch
import transformers as hf
from compressed_tensors.transform import (
    TransformConfig,
    apply_transform_config,
)
from safetensors.torch import load_file

import anyquant as aq
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "compressed_tensors", "transformers")

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 8]])
WIDE = {"hidden_size": 64, "intermediate_size": 192}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("source"), **WIDE)


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("scheme", ["int4-g32-h64", "trellis4"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 2}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 32}),
    ],
)
def test_a_packed_model_computes_what_the_decoded_one_does(kind, sizes, scheme, tmp_path):
    source = write_language_model(tmp_path / "source", kind, **WIDE | sizes)
    report = aq.quantize_checkpoint(source, tmp_path / "out", scheme)
    assert report.format == "anyquant"
    assert min(layer.sqnr_db for layer in report.layers) > 19
    aq.dequantize_checkpoint(tmp_path / "out", tmp_path / "decoded", dtype="float32")
    packed = aq.load_pretrained(tmp_path / "out", dtype="float32")
    assert aq.error(logits(load_float32(tmp_path / "decoded")), logits(packed)).sqnr_db > 90


@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "trellis3"), ("gpt2", "trellis3"), ("gpt2", "int3-g32-h64")]
)
def test_calibration_lowers_the_error(kind, scheme, tmp_path):
    source, text = (
        write_language_model(tmp_path / "source", kind, **WIDE),
        write_text(tmp_path / "t.txt", 2500),
    )
    aq.quantize_checkpoint(source, tmp_path / "plain", scheme)
    aq.quantize_checkpoint(
        source, tmp_path / "fitted", scheme, calibration=text, samples=32, seq_len=64
    )
    tokens = hf.AutoTokenizer.from_pretrained(source)(
        text.read_text(), return_tensors="pt"
    ).input_ids[:, :64]
    with torch.no_grad():
        expected = load_float32(source)(tokens).logits
        plain, fitted = (
            aq.error(
                expected, aq.load_pretrained(tmp_path / name, dtype="float32")(tokens).logits
            ).mse
            for name in ("plain", "fitted")
        )
    assert fitted < 0.9 * plain


def load_with_rotations(folder):
    """transformers loads the codes, and compressed-tensors adds the rotations of the inputs."""
    config = TransformConfig.model_validate(
        config_of(folder)["quantization_config"]["transform_config"]
    )
    for group in config.config_groups.values():
        group.apply = [step for step in group.apply if step.is_online()]
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits(model)  # The first call decodes the weights.
    apply_transform_config(model, config)
    for name, matrix in load_file(folder / "model.safetensors").items():
        if name.endswith("_input.weight"):
            model.get_parameter(name).data.copy_(matrix)
    return model


@pytest.mark.parametrize(
    ("scheme", "activations"),
    [
        ("int4-g32-h64", None),
        ("int8-row-w32", None),
        ("int8-row-h32", "int8-row-h32"),
        ("fp8_e4m3-row-h32", None),
    ],
)
def test_compressed_tensors_applies_the_rotations_that_we_write(
    source, scheme, activations, tmp_path
):
    out = tmp_path / "out"
    report = aq.quantize_checkpoint(
        source, out, scheme, activations=activations, format="compressed-tensors"
    )
    assert any("transformers ignores a transform_config" in notice for notice in report.notices)
    ours, original = logits(aq.load_pretrained(out, dtype="float32")), logits(load_float32(source))
    damage = aq.error(original, ours).sqnr_db
    assert damage > 5
    # Their activations are scaled by 127.5, so those differ by as much as rounding does.
    assert aq.error(logits(load_with_rotations(out)), ours).sqnr_db > (
        damage - 3 if activations else 35
    )
    assert {q.scheme.transform for q in aq.load(out).values() if hasattr(q, "scheme")} == {
        aq.get_scheme(scheme).transform
    }


def step(location, targets="Linear", **more):
    return {"targets": [targets], "location": location, "ignore": ["lm_head"], **more}


def rotated_by_them(source, tmp_path, groups):
    """Let compressed-tensors rotate the weights, store those, and return both results."""
    model, config = load_float32(source), {"config_groups": groups}
    apply_transform_config(model, TransformConfig.model_validate(config))
    weights = {name: x for name, x in model.state_dict().items() if "_input." not in name}
    plain = load_float32(source)
    plain.load_state_dict(weights, strict=False)
    plain.save_pretrained(tmp_path / "rotated")
    aq.quantize_checkpoint(tmp_path / "rotated", tmp_path / "out", "int8-g32")
    stored = config_of(tmp_path / "out")
    stored["quantization_config"]["transform_config"] = config
    (tmp_path / "out/config.json").write_text(json.dumps(stored))
    return model, tmp_path / "out"


@pytest.mark.parametrize("targets", ["Linear", "re:.*down_proj$"])
def test_their_hadamard_rotations_are_read(source, targets, tmp_path):
    steps = [step("input", targets), step("weight_input", targets, inverse=True)]
    group = {"type": "hadamard", "head_dim": 32, "apply": steps}
    folded = {
        "type": "hadamard",
        "head_dim": 32,
        "apply": [
            step("weight_output", "re:.*v_proj$"),
            step("weight_input", "re:.*o_proj$", inverse=True),
        ],
    }
    model, folder = rotated_by_them(source, tmp_path, {"folded": folded, "v": group})
    assert aq.error(logits(model), logits(aq.load_pretrained(folder))).sqnr_db > 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "random-hadamard"}, "not anyquant's own"),
        ({"randomize": True}, "at random"),
        ({"apply": [step("output")]}, "the output of layers"),
        ({"apply": [step("input", ignore=[])]}, "lm_head, which is not quantized"),
        ({"apply": [step("input"), step("input", "re:.*q_proj$")]}, "twice"),
    ],
)
def test_their_other_transforms_are_refused(source, changes, message, tmp_path):
    group = {"type": "hadamard", "head_dim": 32, "apply": [step("input")], **changes}
    with pytest.raises(aq.FileFormatError, match=message):
        aq.load(rotated_by_them(source, tmp_path, {"v": group})[1])


@pytest.mark.parametrize(
    ("output", "scheme", "options", "message"),
    [
        ("out.gguf", "q4_0-h32", {}, "cannot hold the transform"),
        ("out", "trellis3", {"format": "compressed-tensors"}, "cannot hold the codec"),
        ("out", "int8-row-hrow", {"format": "compressed-tensors"}, "a power of two"),
        (
            "out",
            "int8-row-h32",
            {"format": "compressed-tensors", "activations": "int8-row"},
            "same transform",
        ),
        ("out", "int8-row-h128", {}, "width 192; -h64 fits|width 64; -h64 fits"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_any_work(
    source, output, scheme, options, message, tmp_path
):
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(source, tmp_path / output, scheme, **options)
    assert not list(tmp_path.iterdir())
