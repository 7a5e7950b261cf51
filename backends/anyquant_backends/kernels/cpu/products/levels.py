"""Turns codes into their levels. A format without arithmetic of its own here uses a table."""

import math
from functools import lru_cache

import numpy as np
from llvmlite import ir

from anyquant import Float, Format, Int, PowerOfTwo
from anyquant.formats.packing import code_dtype_name
from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import BYTES, FLOATS, LANES, SHORTS, WORDS
from anyquant_backends.kernels.cpu.values import BYTE, FLOAT, INDEX, Value

_MANTISSA_BITS, _BIAS = 23, 127  # These are float32's.


@lru_cache(maxsize=256)
def level_table(element: Format) -> np.ndarray:
    """Return the level of every bit pattern, by the format's own ``decode``."""
    sign = 1 << (element.bits - 1) if code_dtype_name(element).startswith("int") else 0
    return np.asarray(element.decode((np.arange(2**element.bits, dtype=np.int32) ^ sign) - sign))


def is_looked_up_by_bytes(element: Format) -> bool:
    return has_feature("neon") and element.bits <= 4 and type(element) is not Int


def levels(program: Program, element: Format, fields: Value, step: int) -> Value:
    """Return the level of each lane's code number ``step``. The other bits may hold anything."""
    if is_looked_up_by_bytes(element):
        return _from_bytes(level_table(element), fields, step * element.bits)
    fields >>= step * element.bits
    registers = 2**element.bits / LANES if has_feature("avx2") else math.inf
    if type(element) is Int and registers > 1:
        spare = 32 - element.bits
        top = fields << spare
        return (top.signed_shift(spare) if element.signed else top >> spare).convert(FLOATS)
    if registers <= 4:
        return _from_registers(level_table(element), fields)
    if type(element) is Float:
        return _floats(element, fields)
    codes = fields & ((1 << element.bits) - 1)
    if type(element) is PowerOfTwo:
        return _powers(element, codes)
    return from_memory(program, level_table(element), codes)


def from_memory(program: Program, table: np.ndarray, codes: Value) -> Value:
    address = program.table(table.astype(np.float32).tobytes())
    return codes.gather(lambda code: (address + code.convert(INDEX) * 4).load(FLOAT))


def _from_registers(table: np.ndarray, fields: Value) -> Value:
    if len(table) <= LANES:
        return fields.of(FLOATS, np.resize(table, LANES).tolist()).permute(fields)
    low, high = (_from_registers(half, fields) for half in np.split(table, 2))
    return (fields << (33 - len(table).bit_length()) < 0).select(high, low)


def _from_bytes(table: np.ndarray, fields: Value, first_bit: int) -> Value:
    """Look up each of a level's four bytes in a register of its own, on Arm.

    A lookup serves all four bytes of a lane. LLVM shares it among the steps that need it.
    """
    place, shift = divmod(first_bit, 8)
    codes = (fields >> shift).view(BYTES) & 15
    planes = np.resize(table, 16).astype("<f4").view(np.int8).reshape(16, 4).T.tolist()
    a, b, c, d = (fields.of(ir.VectorType(BYTE, 16), plane).look_up(codes) for plane in planes)
    low, high = (_paired(*pair, place % 2).view(SHORTS) for pair in ((a, b), (c, d)))
    return _paired(low, high, place // 2).view(FLOATS)


def _paired(first: Value, second: Value, start: int) -> Value:
    """Interleave every other lane of two vectors, from the lane ``start``."""
    count = first.raw.type.count
    return first.shuffle((at + n for at in range(start, count, 2) for n in (0, count)), second)


def _floats(element: Float, fields: Value) -> Value:
    dropped = _MANTISSA_BITS - element.mantissa_bits
    magnitude = (fields << dropped) & ((element.sign_bit - 1) << dropped)
    value = (magnitude + ((_BIAS - element.bias) << _MANTISSA_BITS)).view(FLOATS)
    if element.bias != _BIAS:
        # A subnormal code was read with an implicit one. Only for those is this the smaller value.
        value = value.multiply_add(2.0, -(2.0**element.min_exponent)).minimum(value)
    if element.specials in ("ieee", "fn"):
        value = (magnitude > element.max_code << dropped).select(value.like(math.nan), value)
    if element.specials == "ieee":
        is_infinite = magnitude == (element.max_code + 1) << dropped
        value = is_infinite.select(value.like(math.inf), value)
    top = fields << (32 - element.bits)
    value = (value.view(WORDS) | (top & -(2**31))).view(FLOATS)
    if element.specials == "fnuz":
        value = (top == -(2**31)).select(value.like(math.nan), value)
    return value


def _powers(element: PowerOfTwo, codes: Value) -> Value:
    # The power may be subnormal in float32, but its two factors are not.
    exponent = codes - element.bias
    half = exponent.signed_shift(1)
    first, second = (
        ((power + _BIAS) << _MANTISSA_BITS).view(FLOATS) for power in (half, exponent - half)
    )
    return (codes != element.nan_code).select(first * second, math.nan)
