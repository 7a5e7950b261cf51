"""The names, shapes and types that a tower's tensors have in an ``mmproj`` file."""

import math
import re
from functools import cache

import numpy as np
from gguf import MODEL_ARCH, TensorNameMap

from anyquant import CheckpointError
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.conversion import once_per_checkpoint
from anyquant_plugins.models.formats.gguf.vision.towers import DEEPSTACK, TOWERS, Tower
from anyquant_plugins.models.formats.rearranging import PLUS_ONE, Picks, Place

PATCHES = "v.patch_embd.weight"
_MOST_LAYERS = 128
_ENDS = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# llama.cpp adds, convolves or transposes these, which not every backend does in 16 bits.
_FLOAT32 = ("v.position_embd", "v.patch_embd", "mm.input_projection")


def tower_of(source: Checkpoint) -> Tower:
    return TOWERS[(source.config or {})["model_type"]]


def vision_config(source: Checkpoint) -> JsonValues:
    config = JsonValues(source.source.path / "config.json", source.config or {})
    stated = config.section("vision_config").values
    return JsonValues(config.path, {**tower_of(source).defaults, **stated})


@once_per_checkpoint
def names_in_tower(source: Checkpoint) -> dict[str, str]:
    """Return the tensors of a known tower, each with its name in the gguf package's table."""
    tower, names = TOWERS.get(str((source.config or {}).get("model_type"))), {}
    for own in source.tensors:
        name, matches = own.removeprefix("model."), 0
        for pattern, replacement in tower.renames.items() if tower else ():
            name, count = re.subn(pattern, replacement, name)
            matches += count
        if matches and not name.endswith(("inv_freq", "position_ids")):
            names[own] = name
    return names


def places_of(source: Checkpoint, info: TensorInfo) -> list[Place]:
    if info.dtype not in LARGEST_VALUE or not info.size:
        raise CheckpointError(f"{info.name} holds no floats")
    name, shape = _gguf_name(source, info.name), info.shape or (1,)
    if name == PATCHES and len(shape) == 5 and shape[2] == 2:
        # Each of a video's two frames gets a kernel of its own.
        side, kernel = shape[3], shape[:2] + shape[3:]
        return [
            Place(name + end, kernel, picks=Picks(2 * side, range(at * side, (at + 1) * side)))
            for at, end in enumerate(("", ".1"))
        ]
    if name == PATCHES and len(shape) == 2 and shape[1] == 3 * math.isqrt(shape[1] // 3) ** 2:
        # A linear layer over pixels, with the channel last, becomes a convolution.
        side, order = math.isqrt(shape[1] // 3), np.arange(shape[1]).reshape(-1, 3).T.ravel()
        picks = Picks(shape[1], order.tolist(), of_values=True)
        return [Place(name, (shape[0], 3, side, side), picks=picks)]
    if ".attn_qkv." in name and tower_of(source).splits_attention and shape[0] % 3 == 0:
        rows = shape[0] // 3
        thirds = (
            Picks(3 * rows, range(at, at + rows), not shape[1:]) for at in (0, rows, 2 * rows)
        )
        return [
            Place(name.replace("qkv", part), (rows, *shape[1:]), picks=picks)
            for part, picks in zip("qkv", thirds, strict=True)
        ]
    return [Place(name, shape, change=PLUS_ONE if "soft_emb_norm" in name else None)]


def _gguf_name(source: Checkpoint, own: str) -> str:
    name = _names().get_name(names_in_tower(source)[own], _ENDS)
    if name and (merger := re.match(r"v\.deepstack\.(\d+)(.*)", name)):
        # llama.cpp numbers each merger by the layer whose output it takes.
        layer = dict(enumerate(vision_config(source).items(DEEPSTACK))).get(int(merger[1]))
        name = None if layer is None else f"v.deepstack.{layer}{merger[2]}"
    if name is None:
        raise CheckpointError(f"llama.cpp has no place for {own}")
    return str(name)


def type_at(place: Place) -> str:
    """Even bfloat16 matrices become float16, which all of llama.cpp's backends run well."""
    return "f32" if len(place.shape) != 2 or place.name.startswith(_FLOAT32) else "f16"


@cache
def _names() -> TensorNameMap:
    return TensorNameMap(MODEL_ARCH.MMPROJ, _MOST_LAYERS)
