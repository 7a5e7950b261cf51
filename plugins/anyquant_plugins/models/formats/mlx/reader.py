"""Reads a quantized model folder of mlx-lm, under the tensor names of transformers."""

from dataclasses import replace
from typing import Any

import anyquant as aq
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.mlx import FORMAT
from anyquant_plugins.models.formats.mlx.families import Family, family_of, text_config
from anyquant_plugins.models.formats.mlx.layout import layout_of, scheme_from
from anyquant_plugins.models.formats.mlx.tensor_names import model_tensors, places_of, why_left_out
from anyquant_plugins.models.formats.packed.layers import (
    FLOATS,
    Layer,
    checkpoint_of,
    matrix_info,
    stored_layer,
)
from anyquant_plugins.models.formats.rearranging import Arrangement, Place, flipped_shape
from anyquant_plugins.models.policy.conventions import assign_roles
from anyquant_plugins.models.policy.layers import INPUTS_FIRST


def read_checkpoint(source: Source) -> Checkpoint | None:
    if _settings(source) is None:
        return None
    stored, config = read_stored(source), source.config or {}
    if (family := family_of(config)) is None:
        notice = (
            f"The tensors of {source.name} are as mlx-lm has them, which for the model type "
            f"{config.get('model_type')!r} may not be as transformers has them."
        )
        return replace(stored, notices=(notice,))
    if family.text is not None:
        stored = replace(stored, model_config=text_config(config, family))
    with naming(source.name):
        return _arrangement(stored, family).restored(stored)


def read_stored(source: Source) -> Checkpoint:
    """Return the tensors under mlx-lm's names."""
    settings, layers = _settings(source) or {}, {}
    for name in source.arrays:
        module, _, end = name.rpartition(".")
        if end == "scales" or (end == "weight" and source.stored(name).dtype == "uint32"):
            with naming(f"{source.name}: {module}"):
                layers[f"{module}.weight"] = _layer(source, module, settings)
    return checkpoint_of(source, FORMAT, layers)


def _settings(source: Source) -> dict[str, Any] | None:
    settings = (source.config or {}).get("quantization") or source.quantization
    is_mlx = isinstance(settings, dict) and settings.keys() >= {"bits", "group_size"}
    return settings if is_mlx and "quant_method" not in settings else None


def _layer(source: Source, module: str, settings: dict[str, Any]) -> Layer:
    own = settings.get(module)
    scales = matrix_info(source, f"{module}.scales", (*FLOATS, "uint8"), axes=3)
    dtype = scales.dtype if scales.dtype in FLOATS else source.model_dtype
    scheme = scheme_from(own if isinstance(own, dict) else settings, dtype)
    if f"{module}.global_scale" in source.arrays:
        raise aq.FileFormatError("anyquant cannot read MLX's global_scale for each expert")
    shape = (*scales.shape[:-1], scales.shape[-1] * (scheme.block_shape((1, 1))[1] or 1))
    info = TensorInfo(f"{module}.weight", shape, dtype, scheme)
    return stored_layer(source, module, info, layout_of(scheme))


def _arrangement(stored: Checkpoint, family: Family) -> Arrangement:
    kept = {name: info for name, info in stored.tensors.items() if not why_left_out(name)}
    infos = {info.name: info for info in model_tensors(kept, family)}
    roles, places = assign_roles(infos, stored.config), {}
    for info in infos.values():
        if is_flipped := roles[info.name] in INPUTS_FIRST:
            info = replace(info, shape=flipped_shape(info.shape))
        own = places_of(info, family, is_flipped)
        # mlx-lm also loads tensors that are still as transformers has them.
        is_original = info.name in kept and kept[info.name].shape == info.shape
        is_moved = all(kept[p.name].shape == p.shape for p in own if p.name == info.name)
        is_moved = is_moved and own[0].name in kept
        places[info] = [Place(info.name, info.shape)] if is_original and not is_moved else own
    arrangement = Arrangement(places)
    if lost := kept.keys() - arrangement.stored.keys():
        raise aq.FileFormatError(f"{min(lost)} has no place in a model of this type")
    return arrangement
