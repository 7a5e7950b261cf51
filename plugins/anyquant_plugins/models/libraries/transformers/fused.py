"""The sibling layers that vLLM joins into one matrix, which then has one tensor scale."""

import re

# Every architecture that has the layers of a row joins them.
_ALWAYS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("wq", "wk", "wv"),
    ("wq_a", "wkv", "wkv_a_with_mqa", "wgate"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc11", "fc12"),
)
# Only some architectures join each row to the layer that its key names. Sharing a tensor scale
# without need costs little, whereas a fused layer without a shared scale is decoded wrongly.
_SOMETIMES = {
    "q_proj": (
        *("g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj"),
        *("index_q_proj", "index_k_proj", "q_a_proj", "kv_proj"),
    ),
    "q": ("q", "k", "v"),
    "wq": ("weights_proj",),
    "wq_du": ("attn_sink_proj", "gate_attn"),
    "key_proj": ("key_proj", "value_proj"),
    "key_gate_projection": ("key_gate_projection", "key_value_projection"),
    "block_inject_weight": ("block_inject_weight", "input_mix_weight_down"),
    "gate_proj": ("dense_h_to_4h",),
    "wi_0": ("wi_0", "wi_1"),
}
_FIRST = {name: row[0] for row in _ALWAYS for name in row}
_JOINS = {name: first for first, names in _SOMETIMES.items() for name in names}
# The query of cross-attention has another input than the key and the value, so it stays apart.
_CROSS_QUERY = re.compile(
    r"(encoder_attn|cross_?att\w*(\.self)?|EncDecAttention|second_sub_layer)\.(q|q_proj|query\w*)$"
)
# These are joined only under certain parents. Elsewhere fc3 is a layer that follows fc1.
_BY_PARENT = (
    (re.compile(r"(.*\bmlp)\.fc[13]"), "fc1"),
    (re.compile(r"(.*)\.forget_gate\.f_a_proj"), "q_proj"),
    (re.compile(r"(.*\.(?:compressor|indexer))\.gate_proj"), "q_proj"),
)


def fused_layer(weight: str) -> str | None:
    """Return a key shared by the weights that some architecture joins, or None."""
    parent, name = _split(weight)
    for pattern, partner in _BY_PARENT:
        if match := pattern.fullmatch(f"{parent}.{name}"):
            return f"{match[1]} {partner}"
    first = _FIRST.get(name, name)
    return f"{parent} {_JOINS.get(first, first)}" if name in _FIRST or name in _JOINS else None


def always_fused_layer(weight: str) -> str | None:
    """Return a key shared by the weights that every architecture joins, or None."""
    parent, name = _split(weight)
    return f"{parent} {_FIRST[name]}" if name in _FIRST else None


def _split(weight: str) -> tuple[str, str]:
    """Return the names of a layer's parent and of the layer, or empty ones if it stays apart."""
    module, _, last = weight.rpartition(".")
    if last != "weight" or _CROSS_QUERY.search(module):
        return "", ""
    parent, _, name = module.rpartition(".")
    return parent, name
