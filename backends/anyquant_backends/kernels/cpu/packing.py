"""Packs and unpacks codes of under 8 bits, eight at a time. Unpacked codes take a byte each."""

import numpy as np

from anyquant_backends.kernels.cpu.compiler import helper, kernel
from anyquant_backends.kernels.cpu.memory import (
    load_ints,
    load_pairs,
    load_word,
    lowest_bits,
    pack_nibbles,
    store_ints,
    store_pairs,
    store_word,
)
from anyquant_backends.kernels.cpu.vectors import LANES

_WORD = np.uint64
_EACH_SHORT = _WORD(0x0001000100010001)
_EACH_HALF = _WORD(0x0000000100000001)


@helper
def _ones(count: int) -> np.uint64:
    return _WORD((1 << count) - 1)


@helper
def _squeeze(word: np.uint64, bits: int) -> np.uint64:
    """Pack the low ``bits`` of each byte together, by merging neighbouring fields three times."""
    low = _ones(bits) * _EACH_SHORT
    word = (word & low) | ((word >> _WORD(8) & low) << _WORD(bits))
    low = _ones(2 * bits) * _EACH_HALF
    word = (word & low) | ((word >> _WORD(16) & low) << _WORD(2 * bits))
    return (word & _ones(4 * bits)) | (word >> _WORD(32) << _WORD(4 * bits))


@helper
def _stretch(word: np.uint64, bits: int) -> np.uint64:
    low = _ones(4 * bits)
    word = (word & low) | ((word >> _WORD(4 * bits) & low) << _WORD(32))
    low = _ones(2 * bits) * _EACH_HALF
    word = (word & low) | ((word >> _WORD(2 * bits) & low) << _WORD(16))
    low = _ones(bits) * _EACH_SHORT
    return (word & low) | ((word >> _WORD(bits) & low) << _WORD(8))


@helper
def pack(codes: np.ndarray, count: int, bits: int, data: np.ndarray, position: int) -> None:
    """Pack ``count`` codes of ``bits`` bits (under 8) into the uint8 array ``data``.

    ``codes`` has one code per byte and room for a multiple of 8, and is overwritten. ``position``
    is the index of the first code in the packed stream, and must be a multiple of 8. Only the bytes
    of ``data`` that hold these codes are written.
    """
    groups = (count + 7) // 8
    for index in range(count, groups * 8):
        codes[index] = 0
    start, size = position // 8 * bits, (count * bits + 7) // 8
    if bits == 4:
        whole = size & -(2 * LANES)
        for index in range(0, whole, 2 * LANES):
            pack_nibbles(codes, 2 * index, data, start + index)
        for index in range(whole, size, LANES):
            pairs = load_pairs(codes, 2 * index, size - index)
            store_ints(data, start + index, size - index, (pairs & 15) | (pairs >> 4 & 240))
        return
    if bits == 1 and size % 8 == 0:
        for index in range(0, size, 8):
            store_word(data, start + index, lowest_bits(codes, 8 * index))
        return
    for group in range(groups):
        store_word(codes, group * 8, _squeeze(load_word(codes, group * 8), bits))
    # Each word's unused bytes are overwritten by the next; the last few go byte by byte.
    whole = max((size - 8) // bits + 1, 0)
    for group in range(whole):
        store_word(data, start + group * bits, load_word(codes, group * 8))
    for index in range(whole * bits, size):
        data[start + index] = codes[index // bits * 8 + index % bits]


@helper
def unpack(data: np.ndarray, position: int, count: int, bits: int, codes: np.ndarray) -> None:
    """Reverse ``pack``. The codes are not sign-extended."""
    start, size = position // 8 * bits, (count * bits + 7) // 8
    if bits == 4:
        for index in range(0, size, LANES):
            both = load_ints(data, start + index, size - index)
            store_pairs(codes, 2 * index, size - index, (both | both << 4) & 0x0F0F)
        return
    whole = max((size - 8) // bits + 1, 0)
    for group in range(whole):
        store_word(codes, group * 8, load_word(data, start + group * bits))
    for index in range(whole * bits, size):
        codes[index // bits * 8 + index % bits] = data[start + index]
    for group in range((count + 7) // 8):
        store_word(codes, group * 8, _stretch(load_word(codes, group * 8), bits))


@kernel
def pack_all(codes: np.ndarray, count: int, bits: int, data: np.ndarray) -> None:
    pack(codes, count, bits, data, 0)


@kernel
def unpack_all(data: np.ndarray, count: int, bits: int, codes: np.ndarray) -> None:
    unpack(data, 0, count, bits, codes)
