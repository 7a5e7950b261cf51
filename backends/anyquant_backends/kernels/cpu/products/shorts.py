"""Arithmetic on vectors of 16-bit integers, which hold twice as many lanes as float32 does."""

from llvmlite import ir

from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products.registers import FLOATS, HAS_VNNI, LANES, SHORTS, WORDS
from anyquant_backends.kernels.cpu.values import WORD, Value

_WIDE = ir.VectorType(WORD, 2 * LANES)
_ROUNDED, _PAIRS = (
    ("x86.avx512.pmul.hr.sw.512", "x86.avx512.pmaddw.d.512")
    if LANES == 16
    else ("x86.avx2.pmul.hr.sw", "x86.avx2.pmadd.wd")
)


def low(a: Value, b: int) -> Value:
    """Return the low half of each product."""
    return a * ((b + 2**15) % 2**16 - 2**15)


def high(a: Value, b: Value) -> Value:
    """Return the high half of each signed product."""
    return (a.convert(_WIDE) * b.convert(_WIDE) >> 16).convert(SHORTS)


def square(a: Value) -> Value:
    """Return each square over 2**15, rounded."""
    if has_feature("avx2"):
        return a.intrinsic(_ROUNDED, SHORTS, a)
    return (a.convert(_WIDE) * a.convert(_WIDE) + 2**14 >> 15).convert(SHORTS)


def add_products(sums: Value, a: Value, b: Value) -> Value:
    """Add the two products in each 32-bit lane to its sum."""
    if HAS_VNNI:
        return sums.intrinsic(
            f"x86.avx512.vpdpwssd.{32 * LANES}", WORDS, a.view(WORDS), b.view(WORDS)
        )
    if has_feature("avx2"):
        return sums + a.intrinsic(_PAIRS, WORDS, b)
    products = a.convert(_WIDE) * b.convert(_WIDE)
    even, odd = (products.shuffle(range(start, 2 * LANES, 2)) for start in (0, 1))
    return sums + even + odd


def in_pairs(fields: Value, bits: int, state_bits: int) -> tuple[Value, Value]:
    """Split lanes of four codes, which start ``bits`` apart, into codes 0 and 2 and codes 1 and 3.

    Each has its ``state_bits`` in the low bits of a short. The higher bits may hold anything.
    """

    def pair(words: Value) -> Value:
        lanes = (lane + lane % 2 * 2 * LANES for lane in range(2 * LANES))
        return words.view(SHORTS).shuffle(lanes, (words << 16 - 2 * bits).view(SHORTS))

    first = pair(fields)
    return first, first >> bits if bits + state_bits <= 16 else pair(fields >> bits)


def as_floats(pairs: Value) -> tuple[Value, Value]:
    """Return the first short of each pair, and the second."""
    words = pairs.view(WORDS)
    return (words << 16).signed_shift(16).convert(FLOATS), words.signed_shift(16).convert(FLOATS)
