"""The constants and structs that Python and the kernels share. The C declarations are generated."""

from ctypes import Array, Structure, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from anyquant.formats.rounding import HASH_MULTIPLIERS, MODES

THREADS = 256  # The number of threads in a thread block.
PACK = 8  # A thread takes this many values at once, the fewest whose codes fill whole bytes.
BATCH = 4  # A thread loads this many packs before it uses any.
TABLE_SIZE = 256  # The most values that a codebook may have.
CELLS = 32  # The grid over a codebook has one cell for each bank of shared memory.

DTYPES = ("float32", "float16", "bfloat16")
SCALED_FAMILIES = ("integer", "floating", "codebook")
FAMILIES = (*SCALED_FAMILIES, "power")
HARDWARE = ("no_hardware", "fp8_e4m3", "fp8_e5m2")  # The formats that a GPU may encode natively.


class FloatPointer(c_void_p):
    pass


class IndexPointer(c_void_p):
    pass


class FlagPointer(c_void_p):
    pass


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Divisor(Structure):
    """A number, with the constants that divide by it through a multiplication."""

    _fields_ = (
        ("value", c_int64),
        ("reciprocal", c_uint64),  # for 64-bit numbers
        *_fields(c_uint32, "multiplier shift"),  # for numbers under 2**31
    )


class Layout(Structure):
    """``count`` values in batches of ``rows`` by ``columns``, tiled ``height`` by ``width``."""

    _fields_ = (
        *_fields(Divisor, "rows columns height width"),
        *_fields(Divisor, "row_packs run_packs"),  # ``columns`` and ``width``, in packs
        ("count", c_int64),
        ("whole_packs", c_int64),  # the leading packs that are full and lie within one block
        ("band_blocks", c_int64),  # the number of blocks across a row
        ("batch_blocks", c_int64),  # how far the block number moves per batch
    )


class Walk(Structure):
    """How the blocks of a layout are divided among teams of threads."""

    _fields_ = (
        ("layout", Layout),
        *_fields(Divisor, "blocks band_blocks bands line_items"),
        *_fields(c_int64, "tasks lines line_stride share_items"),
        *_fields(c_uint32, "unit team team_shift"),
    )


class Element(Structure):
    _fields_ = (
        *_fields(c_uint32, "bits sign_bit"),
        *_fields(c_float, "lowest highest"),
        *_fields(c_float, "reach scale_cap"),  # the bounds that keep a quotient finite
        ("least_fast_scale", c_float),  # the smallest scale whose reciprocal may replace division
        *_fields(c_float, "grid_factor grid_start"),  # these map a codebook's midpoints into 0..1
        # The rest is for floats and, in part, for powers of two.
        ("hardware", c_uint32),  # an index into HARDWARE
        ("dropped", c_uint32),  # float32 mantissa bits that the format lacks
        *_fields(c_uint32, "lowest_field highest_field"),  # its binades, as float32 exponents
        *_fields(c_uint32, "max_code nan_code has_infinity unsigned_zero"),
        ("steps", c_float),  # the number of levels in a binade
        ("ceiling", c_float),  # a magnitude that overflows in every mode
        ("rebias", c_float),
        ("largest_kept", c_float),  # the last magnitude that rounds to nearest without overflow
    )


class Codebook(Structure):
    _fields_ = (
        *_fields(c_float * TABLE_SIZE, "levels midpoints"),
        # For each cell of the grid: its lowest code, and the midpoint above that code.
        ("cell_codes", c_uint32 * (CELLS + 1)),
        ("cell_midpoints", c_float * (CELLS + 1)),
    )


class Rule(Structure):
    _fields_ = _fields(c_uint32, "mode nonsaturating keep_infinity first_key second_key")


class BlockParams(Structure):
    _fields_ = _fields(FloatPointer, "scale zero")


class Cast(Structure):
    _fields_ = (
        ("out", c_void_p),
        ("element", Element),
        ("rule", Rule),
        ("fast", c_uint32),  # whether ``nearest`` may round the finite values
        ("largest", c_float),
    )


class Portion(Structure):
    """A scale is a width, clamped to ``widest``, divided by a ``count`` of levels."""

    _fields_ = _fields(c_float, "count widest")


class Fit(Structure):
    _fields_ = (
        ("params", BlockParams),
        ("fits", FlagPointer),  # if given, cleared when a scale is too large for ``storage``
        ("tensor_scale", FloatPointer),  # if given, ``storage`` holds each scale divided by this
        *_fields(Portion, "below above"),
        ("storage", Element),
        *_fields(c_uint32, "asymmetric signed_extreme rounded"),
        *_fields(c_float, "fixed_zero smallest"),
        # For scales that are powers of two; otherwise the limit is 0.
        ("top_exponent", c_int32),
        ("mantissa_limit", c_float),
    )


class Bins(Structure):
    _fields_ = (
        ("slots", IndexPointer),
        *_fields(c_uint32, "slot_stride depth mantissa_bits"),
    )


_RECORDS = (Divisor, Layout, Walk, Element, Codebook, Rule, BlockParams, Cast, Portion, Fit, Bins)
_INTEGERS = {
    "u8": "unsigned char",
    "u16": "unsigned short",
    "u32": "unsigned int",
    "u64": "unsigned long long",
    "i64": "long long",
}
_C_NAMES: dict[Any, str] = {
    c_float: "float",
    c_int32: "int",
    c_int64: "i64",
    c_uint32: "u32",
    c_uint64: "u64",
    c_void_p: "void*",
    FloatPointer: "float*",
    IndexPointer: "const u32*",
    FlagPointer: "bool*",
    **{record: record.__name__ for record in _RECORDS},
}


def _member(name: str, kind: Any) -> str:
    if issubclass(kind, Array):
        return f"{_C_NAMES[kind._type_]} {name}[{kind._length_}];"
    return f"{_C_NAMES[kind]} {name};"


def declarations() -> str:
    """Return the constants and structs of this module, as C source."""
    constants: dict[str, object] = {
        "THREADS": THREADS,
        "PACK": PACK,
        "BATCH": BATCH,
        "TABLE_SIZE": TABLE_SIZE,
        "CELLS": CELLS,
    }
    for name, multiplier in zip(("FIRST", "SECOND"), HASH_MULTIPLIERS, strict=True):
        constants[f"{name}_MULTIPLIER"] = f"{multiplier % 2**32}u"
    for names in (DTYPES, FAMILIES, MODES, HARDWARE):
        constants |= {name.upper(): index for index, name in enumerate(names)}
    lines = [f"typedef {spelled} {name};" for name, spelled in _INTEGERS.items()]
    lines += [f"#define {name} {value}" for name, value in constants.items()]
    for record in _RECORDS:
        members = " ".join(_member(field[0], field[1]) for field in record._fields_)
        lines.append(f"struct {record.__name__} {{ {members} }};")
    return "\n".join(lines)
