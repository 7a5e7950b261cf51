"""Converts between quantized tensors and GGUF's byte layout.

A record is one GGUF block. It is a sequence of fields, and each field packs some bits of the codes
of the tensor, its scales or its offsets.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from anyquant import (
    DTypeError,
    Format,
    Int,
    QuantizedTensor,
    Scheme,
    SchemeError,
    ShapeError,
    get_scheme,
)
from anyquant.common.arrays import flatten
from anyquant.dispatch.lookup import place
from anyquant.extend import Array, Shape, dtype_name, namespace, pack_codes
from anyquant_plugins.ggml.assembly import assembled
from anyquant_plugins.ggml.schemes import SCHEMES, record_size
from anyquant_plugins.ggml.shapes import reshaped

# A source is a path of names through a tensor's parts. The empty path means the tensor's own codes.
PartPath = tuple[str, ...]


class Bits(NamedTuple):
    """Bits ``shift`` to ``shift + width - 1`` of ``length`` codes from ``start``, one per byte."""

    source: PartPath
    start: int
    length: int
    shift: int
    width: int


# A field is several runs of equal length that are packed into the same bytes, lowest bits first.
Field = tuple[Bits, ...]

_CODES, _SCALE, _OFFSET = (), ("scale",), ("offset",)
_SCALE_UNIT, _OFFSET_UNIT = ("scale", "scale"), ("offset", "scale")
_HALF_SIGN = 0x8000


def _half(source: PartPath) -> list[Field]:
    return [(Bits(source, 0, 1, shift, 8),) for shift in (0, 8)]


def _planes(
    values: int, run: int, shift: int, width: int, source: PartPath = _CODES
) -> list[Field]:
    """Return fields with ``width`` bits of every code, where codes ``run`` apart share a byte."""
    reach = run * 8 // width
    return [
        tuple(Bits(source, start, run, shift, width) for start in range(first, first + reach, run))
        for first in range(0, values, reach)
    ]


# There are eight 6-bit scales and eight offsets. The first four of each take the low 6 bits of a
# byte. The others are split between those bytes' top 2 bits and a nibble.
_SIX_BIT_HEADER: list[Field] = [
    *_half(_SCALE_UNIT),
    *_half(_OFFSET_UNIT),
    *[(Bits(source, 0, 4, 0, 6), Bits(source, 4, 4, 4, 2)) for source in (_SCALE, _OFFSET)],
    (Bits(_SCALE, 4, 4, 0, 4), Bits(_OFFSET, 4, 4, 0, 4)),
]
_NIBBLES, _FIFTH_BITS = _planes(32, 16, 0, 4), _planes(32, 1, 4, 1)
_RECORDS: dict[str, list[Field]] = {
    "q8_0": _half(_SCALE) + _planes(32, 32, 0, 8),
    "q4_0": _half(_SCALE) + _NIBBLES,
    "q5_0": _half(_SCALE) + _FIFTH_BITS + _NIBBLES,
    "q4_1": _half(_SCALE) + _half(_OFFSET) + _NIBBLES,
    "q5_1": _half(_SCALE) + _half(_OFFSET) + _FIFTH_BITS + _NIBBLES,
    "iq4_nl": _half(_SCALE) + _NIBBLES,
    "iq4_xs": [
        *_half(_SCALE_UNIT),
        *_planes(8, 1, 4, 2, _SCALE),
        *_planes(8, 1, 0, 4, _SCALE),
        *_planes(256, 16, 0, 4),
    ],
    "q2_k": [
        (Bits(_SCALE, 0, 16, 0, 4), Bits(_OFFSET, 0, 16, 0, 4)),
        *_planes(256, 32, 0, 2),
        *_half(_SCALE_UNIT),
        *_half(_OFFSET_UNIT),
    ],
    "q3_k": [
        *_planes(256, 32, 2, 1),
        *_planes(256, 32, 0, 2),
        *_planes(16, 8, 0, 4, _SCALE),
        *_planes(16, 4, 4, 2, _SCALE),
        *_half(_SCALE_UNIT),
    ],
    "q4_k": _SIX_BIT_HEADER + _planes(256, 32, 0, 4),
    "q5_k": _SIX_BIT_HEADER + _planes(256, 32, 4, 1) + _planes(256, 32, 0, 4),
    "q6_k": [
        *_planes(256, 64, 0, 4),
        *_planes(256, 32, 4, 2),
        (Bits(_SCALE, 0, 16, 0, 8),),
        *_half(_SCALE_UNIT),
    ],
}


def to_bytes(q: QuantizedTensor) -> Array:
    """Return a tensor's GGUF bytes: a uint8 array in its library, with a row's bytes last."""
    if not isinstance(q, QuantizedTensor):
        raise DTypeError(f"expected a QuantizedTensor, got {type(q).__name__}")
    xp, count = namespace(q.data), _record_count(q.scheme, q.shape)
    fields, sources = _RECORDS[q.scheme.preset], {}
    for source, length in _lengths(q.scheme.preset).items():
        part = q
        for name in source:
            part = part.parts[name]
        codes = reshaped(part.codes, (count, length))
        codes = xp.astype(codes, xp.int32 if part.scheme.element.bits > 8 else xp.uint8)
        sources[source] = codes ^ _flipped_bit(q.scheme, source)
    columns = [_merged(field, sources) for field in fields]
    row = q.shape[-1] // record_size(q.scheme) * _record_bytes(q.scheme.preset)
    return reshaped(xp.concat(columns, axis=1), (*q.shape[:-1], row))


def _merged(field: Field, sources: dict[PartPath, Array]) -> Array:
    """Return a field's bytes. Steps that change nothing are skipped, as each is a pass."""
    runs, position = [], 0
    for source, start, length, shift, width in field:
        bits = sources[source][:, start : start + length]
        if shift:
            bits = bits >> shift
        if width < 8:  # Otherwise the cast to a byte masks it.
            bits = bits & (2**width - 1)
        runs.append(bits << position if position else bits)
        position += width
    xp = namespace(runs[0])
    return xp.astype(reduce(operator.or_, runs), xp.uint8)


def from_bytes(data: Array, name: str | Scheme, shape: Sequence[int]) -> QuantizedTensor:
    """Return the tensor that a uint8 array of GGUF bytes holds.

    ``name`` is the block type, such as ``"q4_k"``. ``shape`` is in C order, the reverse of GGUF's.
    """
    scheme, shape, data = get_scheme(name), tuple(map(int, shape)), place(data)
    xp, count = namespace(data), _record_count(scheme, shape)
    if dtype_name(data.dtype) != "uint8":
        raise DTypeError(f"GGUF's bytes are uint8, not {dtype_name(data.dtype)}")
    size, given = _record_bytes(scheme.preset), math.prod(data.shape)
    if given != count * size:
        raise ShapeError(f"{scheme} of shape {shape} takes {count * size} bytes, not {given}")

    records, first = reshaped(data, (count, size)), 0
    planes: dict[tuple[PartPath, int], dict[int, Array]] = defaultdict(dict)
    for field in _RECORDS[scheme.preset]:
        column, position = records[:, first : first + field[0].length], 0
        for source, start, _, shift, width in field:
            planes[source, shift][start] = (column >> position) & (2**width - 1)
            position += width
        first += field[0].length
    codes: dict[PartPath, Array] = {}
    for (source, shift), runs in planes.items():
        plane = xp.concat([runs[start] for start in sorted(runs)], axis=1)
        if min(runs):  # The earlier codes keep these bits in another plane.
            plane = xp.concat([xp.zeros_like(plane[:, : min(runs)]), plane], axis=1)
        plane = xp.astype(plane, xp.int32 if _element(scheme, source).bits > 8 else xp.uint8)
        codes[source] = (plane << shift) ^ codes.get(source, _flipped_bit(scheme, source))

    def packed(source: PartPath) -> Array:
        if count == 0:
            return flatten(data)
        return pack_codes(codes[source], _element(scheme, source))

    parts = [
        tuple(packed(source) for source in ((part,), (part, "scale")) if source in codes)
        for part in scheme.parts
    ]
    return assembled(scheme, shape, packed(_CODES), *parts)


def _record_count(scheme: Scheme, shape: Shape) -> int:
    if scheme.preset not in SCHEMES:
        raise SchemeError(f"GGUF has no block type {scheme}; use one of {', '.join(SCHEMES)}")
    size = record_size(scheme)
    if not shape or min(shape) < 0 or shape[-1] % size:
        raise ShapeError(
            f"GGUF stores {scheme} in whole blocks of {size} values along the last axis, which "
            f"shape {shape} does not have; pad it, or use a type whose blocks divide it"
        )
    return math.prod(shape) // size


def _record_bytes(preset: str) -> int:
    return sum(field[0].length for field in _RECORDS[preset])


def _lengths(preset: str) -> dict[PartPath, int]:
    """Return how many codes of each source a record holds."""
    runs = sorted(bits for field in _RECORDS[preset] for bits in field)
    return {bits.source: bits.start + bits.length for bits in runs}


def _element(scheme: Scheme, source: PartPath) -> Format:
    for name in source:
        storage = scheme.parts[name]
        assert storage is not None
        scheme = storage
    return scheme.element


def _flipped_bit(scheme: Scheme, source: PartPath) -> int:
    """Return the bit to flip between our codes and GGUF's, or 0.

    GGUF stores signed codes of under 8 bits with a bias, and a K type's offset scale negated.
    """
    element = _element(scheme, source)
    if isinstance(element, Int) and element.signed and element.bits < 8:
        return -element.min
    return _HALF_SIGN if source == _OFFSET_UNIT else 0
