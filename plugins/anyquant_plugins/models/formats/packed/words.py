"""Packs matrices of unsigned codes into little-endian words, lowest bits first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.dispatch.lookup import accelerated
from anyquant.ops.packing import pack_codes, unpack_codes

Matrix = NDArray[Any]


def pack_rows(codes: Matrix, bits: int, word: int = 4) -> Matrix:
    """Return the bytes of each row of uint8 codes, padded to whole words of ``word`` bytes."""
    rows, count = codes.shape
    if spare := -count % (8 * word):
        codes = np.pad(codes, ((0, 0), (0, spare)))
    packed: Matrix = pack_codes(codes, aq.Int(bits, signed=False)).reshape(rows, -1)
    return np.ascontiguousarray(packed[:, : words_for(count, bits, word) * word])


def unpack_rows(data: Matrix, bits: int, count: int) -> Matrix:
    """Return the first ``count`` codes in each row of bytes."""
    if bits == 1:
        return np.unpackbits(data, axis=1, count=count, bitorder="little")
    if spare := -data.shape[1] % bits:
        data = np.pad(data, ((0, 0), (0, spare)))
    codes: Matrix = unpack_codes(
        data.reshape(-1), aq.Int(bits, signed=False), data.size * 8 // bits
    )
    return codes.reshape(len(data), -1)[:, :count]


def words_for(count: int, bits: int, word: int) -> int:
    return -(-count * bits // (8 * word))


def transposed(matrix: Matrix) -> Matrix:
    """Return the transpose with contiguous rows."""
    copy = accelerated("transposed", matrix)
    return np.ascontiguousarray(matrix.T) if copy is None else copy


def transposed_codes(data: Matrix, bits: int) -> Matrix:
    """Transpose a matrix of packed codes, whose rows and columns fill whole 32-bit words.

    Each square of a word's width is transposed by swapping ever smaller quarters.
    """
    side, words = 32 // bits, data.view("<u4")
    lanes = words.reshape(-1, side, words.shape[1]).swapaxes(0, 1).copy()
    spare = np.empty_like(lanes[0])
    for gap in (2**power for power in range(side.bit_length() - 1)):
        shift = gap * bits
        mask = (2**32 - 1) // (2**shift + 1)
        for first, second in ((lanes[i], lanes[i + gap]) for i in range(side) if not i & gap):
            np.right_shift(first, shift, out=spare)
            spare ^= second
            spare &= mask
            second ^= spare
            spare <<= shift
            first ^= spare
    return transposed(lanes.reshape(words.shape)).reshape(-1, len(spare)).view(np.uint8)
