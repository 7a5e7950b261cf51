"""Removes the padding from calibration batches, so that it reaches no statistic and no expert."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from anyquant import AnyquantWarning
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.frameworks.torch.structure import Call

_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"


def without_padding(model: nn.Module, calls: list[Call]) -> list[Call]:
    """Split each padded batch into batches of equally long sequences."""
    if not (padded := [call for call in calls if _is_padded(call)]):
        return calls
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    try:
        split = {id(call): _split(call, has_decoder) for call in padded}
        with torch.no_grad():
            next(part for own in split.values() for part in own).on(model)
    except Exception as error:  # The model may take only one length, and can fail in any way.
        if is_out_of_memory(error):
            raise
        message = f"Padded positions count in the calibration, as they cannot be removed: {error!r}"
        warnings.warn(message, AnyquantWarning, stacklevel=2)
        return calls
    return [part for call in calls for part in split.get(id(call), [call])]


def _masks(call: Call) -> dict[str, Tensor]:
    masks = {name: call.keywords.get(name) for name in (_MASK, _DECODER_MASK)}
    return {name: x != 0 for name, x in masks.items() if isinstance(x, Tensor) and x.ndim == 2}


def _is_padded(call: Call) -> bool:
    return not all(mask.all() for mask in _masks(call).values())


def _split(call: Call, has_decoder: bool) -> list[Call]:
    masks, by_lengths = _masks(call), defaultdict(list)
    lengths = zip(*(mask.sum(1).tolist() for mask in masks.values()), strict=True)
    for row, own in enumerate(lengths):
        if all(own):
            by_lengths[own].append(row)
    count = len(next(iter(masks.values())))

    def taken(name: str, value: Any, rows: list[int]) -> Any:
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if len(value) != count:
            raise ValueError(f"{name} has no row for each sequence")
        is_decoders = name.startswith("decoder_") or (has_decoder and name == "labels")
        mask, value = masks.get(_DECODER_MASK if is_decoders else _MASK), value[rows]
        if mask is None or value.shape[1:2] != mask.shape[1:]:
            return value
        return value[mask[rows]].unflatten(0, (len(rows), -1))

    return [
        Call((), {name: taken(name, value, rows) for name, value in call.keywords.items()})
        for rows in by_lengths.values()
    ]
