"""What vLLM 0.35 needs of a compressed-tensors folder.

The expectations were taken from its own layers and kernel choice, run with the kernels mocked.
"""

import itertools
import json
import re

import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.compute import data_free
from anyquant_plugins.models.checkpoint.sources import pieces
from anyquant_plugins.models.formats.compressed_tensors import arguments, in_vllm
from samples import assert_same_tensor, weights, write_model

LAYER = "model.layers.0"


def written(tmp_path, names, scheme, rows=128, **options):
    """Each layer's values are four times as large as those of the one before."""
    tensors = {f"{name}.weight": weights((rows, 128)) * 4**n for n, name in enumerate(names)}
    source = write_model(tmp_path / "source", tensors, tie_word_embeddings=False)
    report = aq.quantize_checkpoint(
        source, tmp_path / "out", scheme, format="compressed-tensors", **options
    )
    return tensors, aq.load(tmp_path / "out"), [each for each in report.notices if "vLLM" in each]


def siblings(parent, names):
    return [f"{LAYER}.{parent}.{name}" for name in names.split()]


def tensor_scale(q):
    return float((q.parts["scale"] if q.scheme.tensor_scale else q).scale)


@pytest.mark.parametrize(
    ("scheme", "activations"), [("nvfp4", None), ("fp8_e4m3", "fp8_e4m3-row")], ids=str
)
@pytest.mark.parametrize(
    ("parent", "fused", "apart"),
    [
        ("self_attn", "q_proj k_proj v_proj", "o_proj"),
        ("self_attn", "q_a_proj kv_a_proj_with_mqa g_proj", "kv_b_proj"),
        ("self_attn", "q_proj b_proj forget_gate.f_a_proj", "f_b_proj"),
        ("encoder_attn", "k_proj v_proj", "q_proj"),
        ("linear_attn", "in_proj_qkv in_proj_z", "in_proj_a"),
        ("linear_attn", "in_proj_b in_proj_a", "out_proj"),
        ("attention.self", "query key value", "dense"),
        ("DenseReluDense", "wi_0 wi_1", "wo"),
        ("mlp", "fc1 fc3", "fc2"),
        ("feed_forward", "w1 w3", "w2"),
        ("mlp.shared_expert", "gate_proj up_proj", "down_proj"),
    ],
)
def test_fused_layers_share_a_tensor_scale(tmp_path, scheme, activations, parent, fused, apart):
    names = siblings(parent, f"{fused} {apart}")
    floats, found, _ = written(tmp_path, names, scheme, activations=activations)
    *shared, own = (tensor_scale(found[name]) for name in floats)
    assert len(set(shared)) == 1
    assert own > 2 * shared[0]
    for name, values in floats.items():
        assert aq.error(values, found[name]).sqnr_db > 18


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_each_fp8_expert_has_one_scale_that_covers_both_parts(
    tmp_path, monkeypatch, method, in_pieces
):
    if in_pieces:
        monkeypatch.setattr(data_free, "WHOLE", 1024)
        monkeypatch.setattr(pieces, "PIECE", 4096)
    names = [name for n in "01" for name in siblings(f"mlp.experts.{n}", "gate_proj up_proj")]
    floats, found, _ = written(
        tmp_path, names, "fp8_e4m3", activations="fp8_e4m3-row", method=method
    )
    scales = [tensor_scale(found[name]) for name in floats]
    assert scales[0] == scales[1] < scales[2] == scales[3]
    for (name, values), scale in zip(floats.items(), scales, strict=True):
        assert abs(values).max() / scale < 1.25 * 448
        assert_same_tensor(found[name], aq.quantize(values, "fp8_e4m3", params=aq.Params(scale)))


@pytest.mark.parametrize(("scheme", "activations"), [("fp8_e4m3", None), ("int8", "int8-row")])
def test_layers_that_vllm_does_not_round_again_keep_their_scales(tmp_path, scheme, activations):
    names = siblings("self_attn", "q_proj k_proj v_proj")
    floats, found, _ = written(tmp_path, names, scheme, activations=activations)
    assert len({tensor_scale(found[name]) for name in floats}) == 3


def test_a_quantized_head_is_a_target_by_name(tmp_path):
    written(tmp_path, [f"{LAYER}.mlp.up_proj", "lm_head"], "int8-row", include="lm_head")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    linear, head = config["config_groups"]["group_0"]["targets"]
    assert linear == "Linear"
    assert all(re.match(head[3:], name) for name in ("lm_head", "language_model.lm_head"))
    assert not re.match(head[3:], f"{LAYER}.mlp.up_proj")


@pytest.mark.parametrize(
    ("parent", "scheme", "activations", "notice"),
    [
        ("mlp", "int2-g64", None, None),
        ("mlp", "int3-g32", "int8-row", None),
        ("mlp", "int4-g16", None, None),
        ("mlp", "int4-asym-g32", "int8-row", None),
        ("mlp", "int6-asym-row", None, None),
        ("mlp", "fp8_e4m3", None, None),
        ("mlp", "fp8_e4m3-128x128", "fp8_e4m3-g128", None),
        ("mlp", "mxfp8", "mxfp8", None),
        ("mlp", "nvfp4", None, None),
        ("mlp", "int8", None, "loads is int8-row without"),
        ("mlp", "int4-128x128", None, "loads is int4-row without"),
        ("mlp", "int4-g32", "int8-asym-row", "loads is int4-g32 with int8-row "),
        ("mlp", "int8-g32", "int8-row", "loads is int8-row with int8-row "),
        ("mlp", "int8-asym-row", "int8-row", "loads is int8-row with int8-row "),
        ("mlp", "fp8_e4m3-g32", None, "loads is fp8_e4m3-row without"),
        ("mlp", "fp8_e4m3-128x128", None, "loads is fp8_e4m3-128x128 with fp8_e4m3-g128 "),
        ("mlp", "fp8_e4m3-128x128", "fp8_e4m3-row", "activations as fp8_e4m3-g128"),
        ("mlp", "mxfp8", None, "quantizes the activations too"),
        ("mlp", "mxfp4", None, "Blackwell, vLLM quantizes the activations too"),
        ("mlp.experts.0", "int4-g32", None, None),
        ("mlp.experts.0", "fp8_e4m3-row", "fp8_e4m3-row", None),
        ("mlp.experts.0", "fp8_e4m3-row", None, "experts in .* is fp8_e4m3-row with fp8_e4m3-row "),
        ("mlp.experts.0", "fp8_e4m3", "fp8_e4m3-row", "is fp8_e4m3-row with fp8_e4m3-row "),
        ("mlp.experts.0", "int4-g32", "int8-row", "experts in .* is int4-g32 without"),
    ],
)
def test_a_dry_run_names_the_nearest_scheme_that_loads(
    tmp_path, parent, scheme, activations, notice
):
    tensors = {f"{LAYER}.{parent}.down_proj.weight": weights((128, 128))}
    report = aq.quantize_checkpoint(
        write_model(tmp_path / "source", tensors),
        tmp_path / "out",
        scheme,
        activations=activations,
        format="compressed-tensors",
        dry_run=True,
    )
    found = [each for each in report.notices if "vLLM" in each]
    assert len(found) == (notice is not None)
    assert notice is None or re.search(notice, found[0])


@pytest.mark.parametrize(
    ("scheme", "static", "has_experts", "nearest"),
    [
        ("int4-g32", "int8", False, "int4-g32 int8-row"),
        ("fp8_e4m3-128x128", "fp8_e4m3", False, "fp8_e4m3-128x128 fp8_e4m3-g128"),
        ("fp8_e4m3-row", "fp8_e4m3", True, "fp8_e4m3-row fp8_e4m3-row"),
        ("fp8_e4m3", "fp8_e4m3", True, "fp8_e4m3 fp8_e4m3"),
        ("int8", "int8-asym", False, "int8 int8-asym"),
    ],
)
def test_static_activations(scheme, static, has_experts, nearest):
    found = in_vllm.nearest(aq.get_scheme(scheme), aq.get_scheme(static), has_experts)
    assert found == tuple(map(aq.get_scheme, nearest.split()))


def test_the_nearest_scheme_always_exists_and_can_be_written():
    elements = ["int2", "int4-asym", "uint4", "int8", "int8-asym", "fp8_e4m3"]
    for element, block in itertools.product(elements, ["", "-row", "-g32", "-64x64"]):
        scheme = aq.get_scheme(element + block)
        own = "fp8_e4m3 fp8_e4m3-row" if "fp8" in element else "int8 int8-row int8-asym-row"
        for inputs, has_experts in itertools.product([None, *own.split()], [False, True]):
            found, rounded = in_vllm.nearest(scheme, inputs and aq.get_scheme(inputs), has_experts)
            assert arguments.weight_arguments(found)["num_bits"] == scheme.element.bits
            assert rounded is None or arguments.activation_arguments(rounded, found)


@pytest.mark.parametrize(
    ("scheme", "notice"),
    [
        ("int4-g32", "only some architectures"),
        ("int3-g32", "cannot load an embedding in int3-g32"),
        ("int8-asym-row", "cannot load an embedding"),
        ("fp8_e4m3-row", "cannot load an embedding"),
    ],
)
def test_a_quantized_embedding_gets_a_notice(tmp_path, scheme, notice):
    names = ["model.embed_tokens", f"{LAYER}.mlp.up_proj", "lm_head"]
    (found,) = written(tmp_path, names, scheme, include="embed_tokens")[2]
    assert notice in found


@pytest.mark.parametrize(
    ("names", "options", "notice"),
    [
        ("in_proj_b in_proj_a", {"rows": 32}, "not multiples of 128"),
        ("in_proj_qkv in_proj_z", {"ignore": "in_proj_z"}, "only some of them are quantized"),
        ("q_proj k_proj g_proj", {"ignore": "g_proj"}, None),
        ("q_proj kv_a_proj_with_mqa", {"rows": 32}, None),
    ],
)
def test_parts_that_cannot_be_fused_get_a_notice(tmp_path, names, options, notice):
    layers = siblings("attn", names)
    found = written(tmp_path, layers, "fp8_e4m3-128x128", activations="fp8_e4m3-g128", **options)[2]
    assert [notice in each for each in found] == [True] * (notice is not None)
