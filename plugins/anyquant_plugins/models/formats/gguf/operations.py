"""The named operations by which a family's tensors get the layout that llama.cpp expects.

Each takes a tensor's place and its layer, and returns the places that it has afterwards.
"""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from anyquant_plugins.models.formats.gguf.family import ModelSpec
from anyquant_plugins.models.formats.rearranging import PLUS_ONE, Change, Picks, Place

_NEGATIVE_EXP = Change(lambda x: -np.exp(x), lambda x: np.log(-x))


def _reordered(place: Place, order: NDArray[np.intp]) -> list[Place]:
    return [place._replace(picks=Picks(order.size, order.ravel().tolist(), len(place.shape) == 1))]


def _interleave(place: Place, layer: ModelSpec) -> list[Place]:
    """llama.cpp's RoPE pairs neighbours, so the halves of each head are interleaved."""
    return _reordered(place, np.arange(layer.head_size).reshape(2, -1).T)


def _group_qkv(place: Place, layer: ModelSpec) -> list[Place]:
    """The source has each head's query, key and value together."""
    return _reordered(place, np.arange(place.shape[0]).reshape(layer.heads, 3, -1).swapaxes(0, 1))


def _tile_value_heads(place: Place, layer: ModelSpec) -> list[Place]:
    """The values of a key head are neighbours in the source, and take turns in llama.cpp."""
    keys, values = layer["linear_num_key_heads"], layer["linear_num_value_heads"]
    heads, rows = np.arange(values).reshape(keys, -1).T.ravel(), np.arange(place.shape[0])
    if keys == values:
        return [place]
    if ".ssm_out." in place.name:
        return [place._replace(columns=heads.tolist())]
    has_keys = re.search("attn_qkv|conv1d", place.name)
    first = 2 * keys * layer["linear_key_head_dim"] if has_keys else 0
    return _reordered(place, np.append(rows[:first], rows[first:].reshape(values, -1)[heads]))


def _split_gate(place: Place, layer: ModelSpec) -> list[Place]:
    """The source has each key head's query, key, values and gates together."""
    count, width = place.shape
    rows = np.arange(count).reshape(layer["linear_num_key_heads"], -1)
    size = layer["linear_key_head_dim"]
    *inputs, gates = np.split(rows, [size, 2 * size, size + rows.shape[1] // 2], axis=1)
    parts = {"attn_qkv": np.concatenate(inputs, axis=None), "attn_gate": gates.ravel()}
    return [
        place._replace(
            name=place.name.replace("ssm_in", part),
            shape=(len(own), width),
            picks=Picks(count, own.tolist()),
        )
        for part, own in parts.items()
    ]


def _split_experts(place: Place, run: int) -> list[Place]:
    """The rows of the gate and of the up projection take turns in runs of this length."""
    experts, height, *width = place.shape
    return [
        place._replace(
            name=place.name.replace("gate_up", part),
            shape=(experts, height // 2, *width),
            picks=Picks(2 * run, range(start, start + run), not width),
        )
        for part, start in (("gate", 0), ("up", run))
    ]


def _split_latent(place: Place, layer: ModelSpec) -> list[Place]:
    """llama.cpp multiplies each query by the transpose of its head's keys, to meet the latents."""
    heads, keys, values = layer.heads, layer["qk_nope_head_dim"], layer["v_head_dim"]
    rank, period = place.shape[1], keys + values
    turned = Change(
        lambda x: x.reshape(heads, keys, rank).swapaxes(1, 2), lambda x: x.swapaxes(1, 2)
    )
    k, v = (place._replace(name=place.name.replace("kv_b", part)) for part in ("k_b", "v_b"))
    return [
        k._replace(shape=(heads, rank, keys), picks=Picks(period, range(keys)), change=turned),
        v._replace(shape=(heads, values, rank), picks=Picks(period, range(keys, period))),
    ]


def _fill_shared_layers(place: Place, layer: ModelSpec) -> list[Place]:
    """llama.cpp loads keys and values for the layers that share them, though it uses none."""
    first = layer.layers - layer.config.count("num_kv_shared_layers", least=0)
    later = range(first, layer.layers) if layer.config.get("layer") == first - 1 else ()
    return [place, *(place._replace(name=re.sub(r"\d+", str(at), place.name)) for at in later)]


OPERATIONS: dict[str, Callable[[Place, ModelSpec], list[Place]]] = {
    "add_one": lambda place, _: [place._replace(change=PLUS_ONE)],
    "negative_exp": lambda place, _: [place._replace(change=_NEGATIVE_EXP)],
    "squeeze": lambda place, _: [place._replace(shape=(place.shape[0], place.shape[-1]))],
    "interleave": _interleave,
    "group_qkv": _group_qkv,
    "tile_value_heads": _tile_value_heads,
    "split_gate": _split_gate,
    "split_halves": lambda place, _: _split_experts(place, place.shape[1] // 2),
    "split_alternate_rows": lambda place, _: _split_experts(place, 1),
    "split_latent": _split_latent,
    "pad_vocabulary": lambda place, layer: [
        place._replace(spare_rows=max(layer.vocabulary - place.shape[0], 0))
    ],
    "fill_shared_layers": _fill_shared_layers,
}
