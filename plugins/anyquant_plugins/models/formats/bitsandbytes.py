"""Reads the NF4, FP4 and int8 layers of bitsandbytes."""

import math
import re
from typing import Any

import numpy as np

import anyquant as aq
from anyquant.common.options import is_integer
from anyquant.errors import naming
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, is_shape
from anyquant_plugins.models.checkpoint.sources.pieces import Rows
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.packed.fields import CODES, SCALE, Field, Recoding
from anyquant_plugins.models.formats.packed.layers import (
    FLOATS,
    Layer,
    check_array,
    checkpoint_of,
    matrix_info,
    read_array,
    stored_layer,
    with_inputs_first,
)
from anyquant_plugins.models.formats.packed.words import Matrix

_NIBBLE_PART = re.compile(r"(.*)\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
_BY_127 = Recoding(lambda data: (data.view("<f4") / 127).view(np.uint8))
_BYTES = Field("weight", CODES, "int8", is_signed=True), Field("SCB", SCALE, recodings=(_BY_127,))


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    if not isinstance(config, dict):
        return None
    is_old = "quant_method" not in config and config.keys() & {"load_in_8bit", "load_in_4bit"}
    if config.get("quant_method") != "bitsandbytes" and not is_old:
        return None
    parts, layers = dict[str, list[str]](), {}
    for array in source.arrays:
        if match := _NIBBLE_PART.fullmatch(array):
            parts.setdefault(match[1], []).append(array)
        elif array.endswith(".SCB"):
            parts.setdefault(f"{array[:-3]}weight", [])
        elif array.endswith(".weight") and source.stored(array).dtype in ("int8", "uint8"):
            parts.setdefault(array, [])
    for name, own in parts.items():
        with naming(f"{source.name}: {name}"):
            is_bytes = source.stored(name).dtype == "int8" and not own
            layers[name] = (
                _byte_layer(source, name) if is_bytes else _nibble_layer(source, name, own)
            )
    return with_inputs_first(checkpoint_of(source, "bitsandbytes", layers))


def _byte_layer(source: Source, name: str) -> Layer:
    stem, shape = name.removesuffix("weight"), matrix_info(source, name, ["int8"]).shape
    check_array(source, f"{stem}SCB", ArraySpec("float32", shape[:1]))
    if (order := f"{name}_format") in source.arrays and read_array(source, order).any():
        raise aq.FileFormatError(
            "its codes are in a GPU's tiles; save it with a newer bitsandbytes"
        )
    info = TensorInfo(name, shape, source.model_dtype, aq.get_scheme("int8-row"))
    layer = stored_layer(source, stem, info, _BYTES, is_checked=True)
    return layer._replace(arrays=[*layer.arrays, order])


def _nibble_layer(source: Source, name: str, parts: list[str]) -> Layer:
    """Blocks run through the flattened weight, and the first of two values is the high nibble."""
    state = _state(source, name, parts)
    shape, size, stored = tuple(state["shape"]), state["blocksize"], source.stored(name)
    count, width = math.prod(shape), shape[-1]
    if stored.nbytes != -(-count // 2):
        raise aq.FileFormatError(f"it has {stored.nbytes} bytes, which do not hold shape {shape}")
    element, table = _element(source, name)
    # A block that reaches into the next row is held as several smaller ones with one scale.
    group = math.gcd(size, width)
    is_nf4 = (element.name, group) == ("nf4", 64)
    scheme = aq.get_scheme("nf4") if is_nf4 else aq.Scheme(element, (group,))
    info, blocks = TensorInfo(name, shape, state["dtype"], scheme), -(-count // size)
    nested = state.get("nested_blocksize")
    check_array(source, f"{name}.absmax", ArraySpec("uint8" if nested else "float32", (blocks,)))
    if nested:
        check_array(source, f"{name}.nested_quant_map", ArraySpec("float32", (256,)))
        check_array(source, f"{name}.nested_absmax", ArraySpec("float32", (-(-blocks // nested),)))

    def read(rows: Rows) -> aq.QuantizedTensor:
        piece = info if rows is None else info.first_rows(len(rows))
        start = 0 if rows is None else rows.start * width
        data = _bytes(source, name, start // 2, -(-(start + piece.size) // 2))
        first, stop = start // size, -(-(start + piece.size) // size)
        scales = source.arrays[f"{name}.absmax"].read(f"{name}.absmax", range(first, stop))
        if nested:
            outer = read_array(source, f"{name}.nested_absmax")[np.arange(first, stop) // nested]
            levels = read_array(source, f"{name}.nested_quant_map")[scales]
            with np.errstate(all="ignore"):
                scales = levels * outer + np.float32(state["nested_offset"])
        if not np.isfinite(scales).all():
            raise aq.ScaleError("a scale is NaN or infinite")
        if group < size:
            scales = scales[np.arange(start, start + piece.size, group) // size - first]
        grid = {"scale": scales.reshape(scheme.scale_shape(piece.shape))}
        return aq.QuantizedTensor(scheme, piece.shape, info.dtype, np.take(table, data), grid)

    return Layer(info, [name, *parts], read)


def _state(source: Source, name: str, parts: list[str]) -> dict[str, Any]:
    states = [part for part in parts if ".quant_state." in part[len(name) :]]
    if len(states) != 1:
        raise aq.FileFormatError(f"it has {len(states)} quant_state arrays, and needs one")
    state = parse_object(read_array(source, states[0]).tobytes(), states[0])
    sizes, shape = (state.get("blocksize"), state.get("nested_blocksize", 1)), state.get("shape")
    offset = state.get("nested_offset", None if "nested_blocksize" in state else 0.0)
    is_matrix = is_shape(shape) and len(state["shape"]) > 1 and min(state["shape"]) > 0
    has_sizes = all(is_integer(size) and 0 < (size or 0) < 2**31 for size in sizes)
    if not (is_matrix and has_sizes and state.get("dtype") in FLOATS and type(offset) is float):
        raise aq.FileFormatError(f"its quant_state is not that of a matrix: {state!r:.200}")
    return state


def _element(source: Source, name: str) -> tuple[aq.Format, Matrix]:
    """Return the codebook, and a table that turns each stored byte into our two codes.

    A codebook ascends, so FP4's codes are renumbered, and its two zeros become one.
    """
    check_array(source, f"{name}.quant_map", ArraySpec("float32", (16,)))
    values, codes = np.unique(read_array(source, f"{name}.quant_map") + 0, return_inverse=True)
    if len(values) <= 8 or not np.isfinite(values).all():
        raise aq.FileFormatError(f"its quant_map is not a 4-bit code: {values.tolist()}")
    element, nf4 = aq.Codebook(tuple(values.tolist()), "bnb_fp4"), aq.get_format("nf4")
    table = (codes[:, None] | codes << 4).astype(np.uint8).reshape(-1)
    return nf4 if element == nf4 else element, table


def _bytes(source: Source, name: str, start: int, stop: int) -> Matrix:
    """Read a range of bytes. For sharding, the array may be a column of wider numbers."""
    file, stored = source.arrays[name], source.stored(name)
    step = stored.nbytes // stored.rows
    rows: Matrix = file.read(name, range(start // step, -(-stop // step)))
    return rows.reshape(-1).view(np.uint8)[start % step :][: stop - start]
