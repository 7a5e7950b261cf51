"""Converts between quantized tensors and GGUF's byte layout.

A record is one GGUF block. It is a sequence of fields, and each field packs some bits of the codes
of the tensor, its scales or its offsets.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import NamedTuple

from anyquant import (
    DTypeError,
    Format,
    Int,
    OptionError,
    QuantizedTensor,
    Scheme,
    SchemeError,
    ShapeError,
    get_scheme,
)
from anyquant.common.arrays import flatten
from anyquant.common.options import is_integer
from anyquant.dispatch.lookup import place
from anyquant.extend import Array, Shape, device_of, dtype_name, namespace, pack_codes, unpack_codes
from anyquant.formats.codec import Coded
from anyquant_plugins.ggml.assembly import assembled
from anyquant_plugins.ggml.bit_moves import Move, Moves, moved_bits, reversed_moves, stream_moves
from anyquant_plugins.ggml.iq.types import TYPES
from anyquant_plugins.ggml.schemes import record_size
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
    "mxfp4": [(Bits(_SCALE, 0, 1, 0, 8),), *_NIBBLES],
    "nvfp4": [(Bits(_SCALE, 0, 4, 0, 8),), *_planes(64, 8, 0, 4)],
    "q1_0": _half(_SCALE) + _planes(128, 1, 0, 1),
    "tq1_0": _planes(52, 52, 0, 8) + _half(_SCALE),
    "tq2_0": _planes(256, 32, 0, 2) + _half(_SCALE),
}
BLOCK_TYPES = (*_RECORDS, *TYPES)


def to_bytes(q: QuantizedTensor) -> Array:
    """Return a tensor's GGUF bytes: a uint8 array in its library, with a row's bytes last.

    They lack NVFP4's tensor scale, ``q.parts["scale"].scale``, which GGUF stores separately.
    """
    if not isinstance(q, QuantizedTensor):
        raise DTypeError(f"expected a QuantizedTensor, got {type(q).__name__}")
    xp, count, preset = namespace(q.data), _record_count(q.scheme, q.shape), q.scheme.preset
    shape = (*q.shape[:-1], q.shape[-1] // record_size(q.scheme) * _record_bytes(preset))
    if count == 0:
        return xp.reshape(q.data, shape)
    sources = []
    for source, length in _lengths(preset).items():
        part = reduce(lambda part, name: part.parts[name], source, q)
        narrow = _narrow_codes(part.scheme.element)
        codes = part.data if narrow is None else unpack_codes(part.data, narrow, part.size)
        sources.append((reshaped(codes, (count, length)), _moves(preset, source, True)))
    return reshaped(moved_bits(*sources), shape)


def from_bytes(
    data: Array, name: str | Scheme, shape: Sequence[int], tensor_scale: float | None = None
) -> QuantizedTensor:
    """Return the tensor that a uint8 array of GGUF bytes holds.

    ``name`` is the block type, such as ``"q4_k"``. ``shape`` is in C order, the reverse of GGUF's.
    ``"nvfp4"`` also needs its ``tensor_scale``.
    """
    if not isinstance(shape, Iterable) or not all(map(is_integer, shape := tuple(shape))):
        raise ShapeError(f"a shape is a sequence of integers, not {shape!r}")
    scheme, shape, data = get_scheme(name), tuple(map(int, shape)), place(data)
    count = _record_count(scheme, shape)
    if (tensor_scale is None) != (scheme.tensor_scale is None):
        raise OptionError("give a tensor_scale for nvfp4, and for no other block type")
    if dtype_name(data.dtype) != "uint8":
        raise DTypeError(f"GGUF's bytes are uint8, not {dtype_name(data.dtype)}")
    size, given = _record_bytes(scheme.preset), math.prod(data.shape)
    if given != count * size:
        raise ShapeError(f"{scheme} of shape {shape} takes {count * size} bytes, not {given}")
    packed = dict.fromkeys(_lengths(scheme.preset), flatten(data))
    for source in packed if count else ():
        codes = moved_bits((reshaped(data, (count, size)), _moves(scheme.preset, source, False)))
        narrow = _narrow_codes(_element(scheme, source))
        packed[source] = flatten(codes) if narrow is None else pack_codes(codes, narrow)
    if tensor_scale is not None:
        xp = namespace(data)
        packed[_SCALE_UNIT] = xp.asarray(tensor_scale, dtype=xp.float32, device=device_of(data))
    parts = [
        tuple(packed[source] for source in ((part,), (part, "scale")) if source in packed)
        for part in scheme.parts
    ]
    return assembled(scheme, shape, packed[_CODES], *parts)


@cache
def _moves(preset: str, source: PartPath, to_record: bool) -> Moves:
    """Return the moves from one source's codes to a record, or back."""
    moves = tuple(move for own, move in _runs(preset) if own == source)
    return moves if to_record else reversed_moves(moves)


def _runs(preset: str) -> Iterator[tuple[PartPath, Move]]:
    """Yield each run of bits as a move from its source, where a 16-bit code is two bytes."""
    if preset in TYPES:  # The codec's bytes are the record without its scale.
        fields = TYPES[preset].fields
        stream = tuple(("scale" if name == "scale" else "", width) for name, width in fields)
        for name, moves in stream_moves(stream, {}).items():
            yield from ((_SCALE if name else _CODES, move) for move in moves)
    first = 0
    for field in _RECORDS.get(preset, ()):
        position = 0
        for source, start, length, shift, width in field:
            mask = 2**width - 1
            flip = _flipped_bit(get_scheme(preset), source) >> shift & mask
            yield source, Move(start + shift // 8, length, shift % 8, mask, flip, first, position)
            position += width
        first += field[0].length


def _record_count(scheme: Scheme, shape: Shape) -> int:
    if scheme.preset not in BLOCK_TYPES:
        raise SchemeError(f"GGUF has no block type {scheme}; use one of {', '.join(BLOCK_TYPES)}")
    size = record_size(scheme)
    if not shape or min(shape) < 0 or shape[-1] % size:
        raise ShapeError(
            f"GGUF stores {scheme} in whole blocks of {size} values along the last axis, which "
            f"shape {shape} does not have; pad it, or use a type whose blocks divide it"
        )
    return math.prod(shape) // size


@cache
def _record_bytes(preset: str) -> int:
    return max(move.to + move.length for _, move in _runs(preset))


@cache
def _lengths(preset: str) -> dict[PartPath, int]:
    """Return how many bytes each source's codes for one record take, once they are unpacked."""
    return {source: move.start + move.length for source, move in sorted(_runs(preset))}


def _element(scheme: Scheme, source: PartPath) -> Format:
    for name in source:
        storage = scheme.parts[name]
        assert storage is not None
        scheme = storage
    return scheme.element


def _narrow_codes(element: Format) -> Format | None:
    """Return a format whose codes are the element's bits, or None if those are whole bytes."""
    if isinstance(element, Coded) or element.bits >= 8:
        return None
    return Int(element.bits, signed=False) if isinstance(element, Int) else element


def _flipped_bit(scheme: Scheme, source: PartPath) -> int:
    """Return the bit to flip between our codes and GGUF's, or 0.

    GGUF stores signed codes of under 8 bits with a bias, and a K type's offset scale negated.
    """
    element = _element(scheme, source)
    if isinstance(element, Int) and element.signed and element.bits < 8:
        return -element.min
    return _HALF_SIGN if source == _OFFSET_UNIT else 0
