"""A float GGUF file of an architecture that we do not write gets llama-quantize's types."""

import struct

import gguf
import numpy as np
import pytest

import anyquant as aq
import llama_cpp
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES

pytestmark = [pytest.mark.needs("gguf"), pytest.mark.llama_cpp]

ATTENTION, FEED = "attn_q attn_k attn_v attn_output ", "ffn_gate ffn_up ffn_down "
EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps ffn_down_shexp "
COMMON = {
    "context_length": 64,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
RECURRENT = {
    **{f"ssm.{key}": 4 for key in ("conv_kernel", "state_size", "time_step_rank", "group_count")},
    "ssm.inner_size": 16,
    "rope.dimension_sections": [4, 4, 4, 0],
    "attention.head_count_kv": 2,
}


def routed(count):
    return {"expert_count": count, "expert_used_count": 2, "expert_feed_forward_length": 256}


# Each has its architecture, the tensors outside the layers, those of each layer, and metadata.
MODELS = {
    "hybrid": (
        "qwen35",
        "token_embd output",
        (["attn_qkv attn_gate ssm_out ssm_conv1d " + FEED] * 3 + [ATTENTION + FEED]) * 4,
        RECURRENT,
    ),
    "few attention layers": (
        "lfm2",
        "token_embd",
        (["shortconv.in_proj shortconv.conv " + FEED] * 2 + [ATTENTION + FEED]) * 6,
        {"attention.head_count_kv": [0, 0, 2] * 6, "shortconv.l_cache": 3},
    ),
    "embeddings by layer": (
        "gemma3n",
        "token_embd per_layer_token_embd per_layer_model_proj",
        [ATTENTION + FEED + "laurel_l inp_gate"] * 30,
        {"attention.head_count_kv": 2, "attention.sliding_window": 8},
    ),
    "falcon": (
        "falcon",
        "token_embd output",
        ["attn_qkv attn_output ffn_up ffn_down"] * 17,
        {"attention.head_count_kv": 1},
    ),
    "shared experts": ("qwen2moe", "token_embd output", [ATTENTION + EXPERTS] * 17, routed(4)),
    "eight experts": ("llama", "token_embd output", [ATTENTION + EXPERTS] * 17, routed(8)),
    "eighty layers": ("llama", "token_embd", [ATTENTION] * 80, {"attention.head_count_kv": 4}),
}


def write(path, architecture, outer, layers, metadata):
    """Write the model, and return the shape of each tensor."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (COMMON | metadata | {"block_count": len(layers)}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)
    inner = [f"blk.{at}.{name}" for at, names in enumerate(layers) for name in names.split()]
    shapes = {
        f"{name}.weight": (metadata["expert_count"], 2, 256) if "_exps" in name else (2, 256)
        for name in outer.split() + inner
    }
    for name, shape in shapes.items():
        writer.add_tensor(name, np.ones(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return shapes


def write_matrix(path, shapes):
    with path.open("wb") as file:
        file.write(struct.pack("<I", len(shapes)))
        for name, shape in shapes.items():
            values = np.ones(np.prod(shape) // 2, "<f4")
            file.write(struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 1, values.size))
            file.write(values.tobytes())
    return path


@pytest.mark.parametrize("model", MODELS)
def test_every_mixture_has_llama_quantizes_types(model, tmp_path, out):
    shapes = write(floats := tmp_path / "floats.gguf", *MODELS[model])
    matrix = write_matrix(tmp_path / "matrix.dat", shapes)
    # Only these two mixtures have other types with an importance matrix.
    for name, data in [*dict.fromkeys(MIXTURES).items(), ("iq3_xxs", matrix), ("iq4_xs", matrix)]:
        aq.quantize_checkpoint(floats, out, name, imatrix=data, force=True)
        assert llama_cpp.tensor_types(out) == llama_cpp.planned_types(floats, name, data), name


def test_a_matrix_may_lack_the_block_that_predicts_further_tokens(tmp_path, out):
    layers = [ATTENTION] * 2 + [ATTENTION + "nextn.eh_proj"]
    shapes = write(floats := tmp_path / "floats.gguf", "glm4moe", "token_embd", layers, {})
    seen = {name: shape for name, shape in shapes.items() if not name.startswith("blk.2.")}
    report = aq.quantize_checkpoint(floats, out, imatrix=write_matrix(tmp_path / "matrix", seen))
    assert any("no data for blk.2." in notice for notice in report.notices)


def test_an_indexers_projections_stay_floats(tmp_path, out):
    layers = [ATTENTION + "indexer.k_proj indexer.q_proj"]
    write(floats := tmp_path / "floats.gguf", "minimax-m3", "token_embd", layers, {})
    aq.quantize_checkpoint(floats, out, "q4_k_m")
    floating = [name for name, kind in llama_cpp.tensor_types(out).items() if kind == "f16"]
    assert floating == ["blk.0.indexer.k_proj.weight", "blk.0.indexer.q_proj.weight"]
