"""Multiplies a few vectors by packed integer weights, without dequantizing the matrix first."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyquant import Int, Params, Scheme
from anyquant.extend import Array, Shape
from anyquant_backends.kernels.cpu import views
from anyquant_backends.kernels.cpu.compiling import kernel, record
from anyquant_backends.kernels.cpu.inlining import helper
from anyquant_backends.kernels.cpu.memory import load, load_ints, prefetch
from anyquant_backends.kernels.cpu.tables import among_eight
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    float_sum,
    floats,
    multiply_add,
    to_float,
)

# With more vectors than this, decoding once for a matrix product is faster.
_MOST_VECTORS = 8


@record
class Words(NamedTuple):
    """Describes a row as 32-bit words of codes. A word lies in one group, and fills one lane."""

    length: int
    bits: int
    flip: np.int32  # The sign bits. Flipping them adds ``bias`` to each signed code.
    bias: np.float32
    groups: int
    first_group: Array  # The group of the first word of each vector.
    group: Array  # Each word's group, relative to ``first_group``.
    places: Array  # 1 / the place value of each code in a word, or 1 for the top code.


@lru_cache(maxsize=256)
def _words_of(scheme: Scheme, columns: int) -> Words | None:
    element, (height, width) = scheme.element, scheme.block_shape((1, columns))
    if not isinstance(element, Int) or element.bits not in (2, 4, 8) or height != 1:
        return None
    per_word, width = 32 // element.bits, min(width or columns, columns)
    if columns % per_word or width % per_word:
        return None
    count = columns // per_word
    group = np.minimum(np.arange(-(-count // LANES) * LANES), count - 1) * per_word // width
    first = group[::LANES].copy()
    group = (group - first.repeat(LANES)).astype(np.int32)
    bias = 1 << (element.bits - 1) if element.signed else 0
    places = np.exp2(-element.bits * (np.arange(per_word, dtype=np.float32) % (per_word - 1)))
    flip = np.uint32(bias * (2**32 - 1) // (2**element.bits - 1)).view(np.int32)
    words = Words(
        count, element.bits, flip, np.float32(bias), -(-columns // width), first, group, places
    )
    return words if group.max() < 8 else None


def multiply(
    kernels: ThreadedKernels,
    x: np.ndarray,
    data: np.ndarray,
    shape: Shape,
    scheme: Scheme,
    params: Params,
) -> np.ndarray | None:
    (rows, columns), batch = shape, len(x)
    words = _words_of(scheme, columns)
    if words is None or batch > _MOST_VECTORS or not 8 <= params.scale.size == rows * words.groups:
        return None
    # For each vector of words, the inputs are laid out as their negated sum, which multiplies the
    # zero points, and then as one vector for each code position in a word.
    per_word, peak = 32 // words.bits, float(np.abs(x).max())
    if not 2.0**-40 < peak < 2.0**80:  # The kernel's scaling could underflow or overflow.
        return None
    padded = np.zeros((batch, len(words.group) * per_word), np.float32)
    padded[:, :columns] = x
    ordered = padded.reshape(batch, -1, LANES, per_word).swapaxes(2, 3)
    parts = [-ordered.sum(axis=2, keepdims=True), ordered * words.places[:, None]]
    inputs = np.concatenate(parts, axis=2).reshape(-1)
    scale, zero_point = views.block_params(params)
    packed = views.writable(views.writable(data, np.uint8).view(np.uint32), np.uint32)
    out = np.empty((batch, rows), np.float32)

    def task(start: int, stop: int) -> None:
        span = start // columns, stop // columns
        _multiply_rows(packed, *span, words, scale, zero_point, inputs, out)

    kernels.spread(task, rows * columns, columns)
    return out


@kernel
def _multiply_rows(
    data: np.ndarray,
    start: int,
    stop: int,
    words: Words,
    scale: np.ndarray,
    zero_point: np.ndarray,
    inputs: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(start, stop):
        for vector in range(len(out)):
            # A constant width lets the compiler unroll the loop over a word's codes.
            rest = (data, row, words, scale, zero_point, inputs, vector)
            if words.bits == 8:
                out[vector, row] = _dot(8, rest)
            else:
                out[vector, row] = _dot(4, rest) if words.bits == 4 else _dot(2, rest)


@helper
def _per_word(per_group: np.ndarray, first: int, group: Vector) -> Vector:
    """Return each word's group entry. Eight are read at once, starting earlier near the end."""
    start = min(first, len(per_group) - 8)
    return among_eight(per_group, start, group + (first - start))


@helper
def _dot(bits: int, arguments: Any) -> Any:
    data, row, words, scale, zero_point, inputs, vector = arguments
    total, position = floats(0), vector * len(words.group) * (32 // bits + 1)
    for word in range(0, words.length, LANES):
        prefetch(data, row * words.length + word + 512)
        fields = load_ints(data, row * words.length + word, words.length - word) ^ words.flip
        first = row * words.groups + words.first_group[np.uint64(word >> 4)]
        group, zero = load_ints(words.group, word, LANES), floats(words.bias)
        if len(zero_point):
            zero = zero + _per_word(zero_point, first, group)
        dot = zero * load(inputs, position, LANES)
        for step in range(32 // bits):
            # Codes are masked but not shifted, as their inputs were divided by the place value.
            shift = bits * step
            codes = fields >> shift if shift + bits == 32 else fields & ((1 << bits) - 1 << shift)
            position += LANES
            dot = multiply_add(to_float(codes), load(inputs, position, LANES), dot)
        total = multiply_add(dot, _per_word(scale, first, group), total)
        position += LANES
    return float_sum(total)
