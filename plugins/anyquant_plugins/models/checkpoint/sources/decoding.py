"""Presenting a checkpoint's quantized tensors as floats, which are decoded as they are read."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from anyquant.common.arrays import Array, namespace, widen
from anyquant.dispatch.lookup import host, use_backend
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources.pieces import Rows, read_piece, row_multiple
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales

NOT_CARRIED = "The source's quantization of activations is not carried over."


def decoded_checkpoint(checkpoint: Checkpoint, names: Collection[str] | None = None) -> Checkpoint:
    """Return the checkpoint with these tensors, or all, decoded, and with no activation rounded.

    They are read as float32 whatever their dtype, so that no value is rounded twice.
    """
    if not is_quantized(checkpoint):
        return checkpoint
    stored, unused = checkpoint.tensors, runtime_scales(checkpoint)
    schemes = {
        name: info.scheme
        for name, info in stored.items()
        if info.scheme and (names is None or name in names)
    }

    def read(name: str, rows: Rows = None) -> Any:
        if name not in schemes:
            return read_piece(checkpoint, name, rows)
        info, around = stored[name], None
        if rows is not None and not info.model_shape and (unit := row_multiple(info)):
            around = range(rows.start // unit * unit, min(-(-rows.stop // unit) * unit, info.rows))
        q: Any = read_piece(checkpoint, name, around)
        with use_backend("numpy"):
            values = q.dequantize("float32")
        if rows is None:
            return namespace(values).reshape(values, info.original_shape)
        lines = values.reshape(-1, *info.original_shape[1:][-1:])
        return lines[rows.start - (around.start if around else 0) :][: len(rows)]

    tensors = {
        name: TensorInfo(name, info.original_shape, info.dtype) if name in schemes else info
        for name, info in stored.items()
        if name not in unused
    }
    whole = {
        n: tensors[n].rows for n in schemes if stored[n].model_shape or not row_multiple(stored[n])
    }
    return replace(
        checkpoint,
        tensors=tensors,
        read=read,
        read_rows=checkpoint.read_rows and read,
        activations={},
        kv_cache={},
        notices=checkpoint.notices + (NOT_CARRIED,) * bool(unused),
        row_multiples={**checkpoint.row_multiples, **whole},
        decoded={**checkpoint.decoded, **schemes},
    )


def with_tensors_of(
    donor: Checkpoint, checkpoint: Checkpoint, names: Collection[str]
) -> Checkpoint:
    """Return the checkpoint with these tensors as the donor has them."""
    if not names:
        return checkpoint

    def read(name: str, rows: Rows = None) -> Any:
        return read_piece(donor if name in names else checkpoint, name, rows)

    return replace(
        checkpoint,
        tensors=checkpoint.tensors | {n: i for n, i in donor.tensors.items() if n in names},
        read=read,
        read_rows=checkpoint.read_rows and donor.read_rows and read,
        decoded={name: scheme for name, scheme in checkpoint.decoded.items() if name not in names},
    )


def decoded(value: Array | QuantizedTensor) -> Array:
    return value.dequantize("float32") if isinstance(value, QuantizedTensor) else value


def floats_of(value: Array | QuantizedTensor) -> Array:
    """Return a stored tensor's values as float32 on the host."""
    with use_backend("numpy"):
        return widen(host().adopt(decoded(value)))
