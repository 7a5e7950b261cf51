"""The ``mmproj`` file: its metadata, its layout and its bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, Keys, LlamaFileType
from numpy.typing import NDArray

from anyquant import CheckpointError, FileFormatError, get_scheme
from anyquant.common.arrays import LARGEST_VALUE, Shape
from anyquant.ops.representable import check_cast
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.gguf.architectures.parts import GELUS
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.file_layout import layout_of
from anyquant_plugins.models.formats.gguf.header import GgufTensor, parse_header
from anyquant_plugins.models.formats.gguf.tensor_types import DTYPES
from anyquant_plugins.models.formats.gguf.vision.places import (
    PATCHES,
    places_of,
    tower_of,
    type_at,
    vision_config,
)
from anyquant_plugins.models.formats.gguf.vision.towers import DEEPSTACK, Settings
from anyquant_plugins.models.formats.rearranging import Arrangement, split_among
from anyquant_plugins.models.json_files import read_object

NAME = "mmproj-{}.gguf"
# This repeats the file's type. llama-quantize would copy it, and change only the original.
_OURS = "anyquant.tower_type"
_NOMINAL_PATCHES = 40  # llama.cpp wants an image size even from a tower that takes any.


def lay_out(source: Checkpoint, tensors: Iterable[TensorInfo]) -> FileLayout:
    """Lay out a tower's file. Raise if llama.cpp would not run it as transformers does."""
    places = {info: places_of(source, info) for info in tensors}
    stored = {
        place.name: GgufTensor(type_at(place), place.shape)
        for own in places.values()
        for place in own
    }
    writer = GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    for key in (Keys.General.FILE_TYPE, _OURS):
        writer.add_uint32(key, LlamaFileType.MOSTLY_F16)
    _add_metadata(writer, source, {name: own.shape for name, own in stored.items()})
    return layout_of(writer, (), {}, stored, Arrangement(places))


def arrays_of(source: Checkpoint, info: TensorInfo, value: NDArray[Any]) -> list[NDArray[Any]]:
    """Return what goes to each place of a tensor, given all of it or its next rows."""
    places = places_of(source, info)
    dtype = DTYPES[type_at(places[0])]
    if LARGEST_VALUE[dtype] < LARGEST_VALUE[info.dtype]:
        check_cast(value, get_scheme(dtype))
    return split_among(info, places, value.astype(dtype, copy=False))


def written_beside(model: Path) -> list[Path]:
    """Return the file beside the model, if anyquant wrote it there and nothing has changed it."""
    path = model.with_name(NAME.format(model.stem))
    return [path] if path.is_file() and parse_header(path).has_file_type_in(_OURS) else []


def _add_metadata(writer: GGUFWriter, checkpoint: Checkpoint, shapes: Mapping[str, Shape]) -> None:
    tower, vision = tower_of(checkpoint), vision_config(checkpoint)
    layers, heads, activation, epsilon = (
        tower.keys.get(key, key)
        for key in ("num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps")
    )
    tapped = [f"v.deepstack.{layer}.fc2.weight" for layer in vision.items(DEEPSTACK)]
    needs = [PATCHES, "v.blk.0.ffn_up.weight", *tower.needs, *tapped]
    if missing := [name for name in needs if name not in shapes]:
        raise CheckpointError(f"it has no tensor for llama.cpp's {missing[0]}")
    _check_blocks(shapes, vision.count(layers))
    kernel, feed_forward = shapes[PATCHES], shapes["v.blk.0.ffn_up.weight"]
    if len(kernel) != 4 or kernel[1:] != (3, kernel[2], kernel[2]):
        raise CheckpointError("llama.cpp takes only square patches of three colours")
    if feed_forward[0] == kernel[0]:
        raise CheckpointError("llama.cpp would swap the square matrices of its feed-forward layers")
    positions = shapes.get("v.position_embd.weight", ())
    side = math.isqrt(positions[0]) if len(positions) == 2 else _NOMINAL_PATCHES
    processor = _processor(checkpoint.source, tower.pixels)
    model = JsonValues(vision.path, checkpoint.config or {})
    sizes = vision.count(layers), kernel[0], side * kernel[2], kernel[2]
    settings = Settings(model, vision, processor, *sizes)

    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(tower.projector)
    writer.add_vision_projection_dim(model_of(checkpoint).width)
    writer.add_vision_image_size(settings.image_size)
    writer.add_vision_patch_size(settings.patch_size)
    writer.add_vision_embedding_length(settings.width)
    writer.add_vision_feed_forward_length(feed_forward[0])
    writer.add_vision_block_count(settings.layers)
    writer.add_vision_head_count(vision.count(heads))
    writer.add_vision_attention_layernorm_eps(vision.number(epsilon, 1e-6))
    vision.require(activation, "quick_gelu", "silu", *GELUS)
    writer.add_vision_use_gelu(vision.get(activation) in GELUS)
    writer.add_vision_use_silu(vision.get(activation) == "silu")
    processor.require("do_rescale", True)
    if not math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-3):
        processor.refuse("a rescale_factor other than 1/255")
    is_normalized = processor.flag("do_normalize", True)
    writer.add_vision_image_mean(_colours(processor, "image_mean") if is_normalized else [0.0] * 3)
    writer.add_vision_image_std(_colours(processor, "image_std") if is_normalized else [1.0] * 3)
    tower.add_settings(writer, settings)


def _check_blocks(shapes: Mapping[str, Shape], layers: int) -> None:
    """llama.cpp would run a block without a norm or a bias that it does not find."""
    blocks = defaultdict[int, dict[str, Shape]](dict)
    for name, shape in shapes.items():
        if inner := re.fullmatch(r"v\.blk\.(\d+)\.(.*)", name):
            blocks[int(inner[1])][inner[2]] = shape
    if len(blocks) != layers or any(blocks[layer] != blocks[0] for layer in range(layers)):
        raise CheckpointError(f"its config calls for {layers} blocks with the same tensors")


def _processor(source: Source, defaults: Mapping[str, Any]) -> JsonValues:
    """Return the image processor's settings, which transformers 5 nests in the processor's."""
    for name, key in (
        ("processor_config.json", "image_processor"),
        ("preprocessor_config.json", ""),
    ):
        if name in source.names:
            stored = JsonValues(path := source.path / name, read_object(path))
            if values := (stored.section(key) if key else stored).values:
                stated = {key: value for key, value in values.items() if value is not None}
                return JsonValues(path, {**defaults, **stated})
    raise CheckpointError("no preprocessor_config.json says how its images are prepared")


def _colours(processor: JsonValues, key: str) -> list[float]:
    stated = processor.get(key)
    values = stated if isinstance(stated, list) else [stated] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and abs(x) < 1e30 for x in values):
        raise FileFormatError(f"{processor.path}: {key} must be 3 numbers, not {stated!r:.80}")
    return [float(value) for value in values]
