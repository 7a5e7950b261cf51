"""What the GPTQ and AWQ formats hold, and what they refuse."""

import json

import pytest

import anyquant as aq
from other_tools import STORED
from samples import write_model


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("awq", {"scheme": "int3-g32"}, "integers of 4 bits"),
        ("gptq", {"scheme": "nf4"}, "not nf4"),
        ("gptq", {"scheme": "int4-g8"}, "multiple of 16"),
        ("gptq", {"scheme": "int4-g32-h32"}, "transform"),
        ("gptq", {"scheme": "int8-row", "activations": "int8-row"}, "only weights"),
        ("gptq", {"scheme": aq.Recipe("int4-g32", {"down_proj": "int8-row"})}, "one scheme"),
        ("gptq", {"scheme": "int4-g32", "include": "lm_head"}, "need as floats"),
    ],
)
def test_what_cannot_be_held_is_refused(model, format, options, cause, tmp_path):
    with pytest.raises(aq.AnyquantError, match=cause):
        aq.quantize_checkpoint(model, tmp_path / "out", format=format, **options)


@pytest.mark.parametrize(("scheme", "version"), [("int4-g32", "gptq"), ("uint4-g32", "gptq_v2")])
def test_the_first_version_is_written_where_it_is_safe(model, scheme, version, tmp_path):
    aq.quantize_checkpoint(model, tmp_path / "out", scheme, format="gptq")
    settings = json.loads((tmp_path / "out/quantize_config.json").read_text())
    assert settings["checkpoint_format"] == version
    assert settings == json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]


def test_a_size_gives_every_layer_one_scheme(model, tmp_path):
    size = aq.quantize_checkpoint(model, tmp_path / "8", format="gptq").output_bytes
    report = aq.quantize_checkpoint(model, tmp_path / "out", format="gptq", size=size)
    assert {layer.scheme for layer in report.layers} == {"int4-g32 (fp16 scale)"}


def test_the_four_bits_of_awqs_default_get_the_warning(model, tmp_path):
    assert "likely to ruin" in aq.quantize_checkpoint(model, tmp_path / "a", format="awq").warning
    assert aq.quantize_checkpoint(model, tmp_path / "b", format="gptq").warning is None


def test_mixed_widths_fit_in_the_widest(tmp_path):
    with pytest.raises(aq.CheckpointError, match="give one --scheme"):
        aq.quantize_checkpoint(STORED / "gptq-mixed", tmp_path / "out", format="gptq")
    report = aq.quantize_checkpoint(
        STORED / "gptq-mixed", tmp_path / "out", "int8-g32", format="gptq"
    )
    assert "7 layers were quantized already, and keep their codes." in report.notices
