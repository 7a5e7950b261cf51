"""Encodes and decodes codebooks. Encoding is a binary search among the midpoints of the values."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from anyquant import Codebook
from anyquant.extend import Array
from anyquant_backends.kernels.cpu.compiler import has_feature, record
from anyquant_backends.kernels.cpu.inlined import by_record
from anyquant_backends.kernels.cpu.memory import address
from anyquant_backends.kernels.cpu.vectors import (
    FLOATS,
    I32,
    INTS,
    LANES,
    Vector,
    call,
    floats,
    ints,
    lane_numbers,
    select,
)


@record
class Table(NamedTuple):
    lowest: np.float32
    highest: np.float32
    midpoints: Array  # A binary tree, in which node n has the children 2n and 2n + 1.
    values: Array
    depth: int


class SmallTable(Table):
    """A codebook of at most 16 values, which fits in registers."""


@lru_cache(maxsize=256)
def describe_table(element: Codebook) -> Table:
    depth, given = max(element.bits, 4), np.array(element.values)
    values, ordered = np.full((2, 2**depth), [[np.nan], [np.inf]], np.float32)
    values[: len(given)], ordered[1 : len(given)] = given, (given[:-1] + given[1:]) / 2
    levels = (ordered[2**below :: 2 ** (below + 1)] for below in reversed(range(depth)))
    ends, tree = (values[0], values[len(given) - 1]), np.concatenate([ordered[:1], *levels])
    return (SmallTable if depth == 4 else Table)(*ends, tree, values, depth)


def _one_by_one(builder: Any, table: Any, indices: Any) -> Any:
    found = ir.Constant(FLOATS.ir, ir.Undefined)
    for lane in map(I32, range(LANES)):
        entry = builder.load(builder.gep(table, [builder.extract_element(indices, lane)]))
        found = builder.insert_element(found, entry, lane)
    return found


@intrinsic  # type: ignore[untyped-decorator]
def _gather(_: Any, array: Any, indices: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _one_by_one(builder, address(context, builder, array, values[0], I32(0)), values[1])

    return FLOATS(array, INTS), lower


@intrinsic  # type: ignore[untyped-decorator]
def among_eight(_: Any, array: Any, start: Any, indices: Any) -> Any:
    """Return ``array[start + indices % 8]``."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        table, indices = address(context, builder, array, *values[:2]), values[2]
        if not has_feature("avx2"):
            return _one_by_one(builder, table, builder.and_(indices, lane_numbers([7] * LANES)))
        eight = ir.VectorType(ir.FloatType(), 8)
        entries = builder.load(builder.bitcast(table, eight.as_pointer()), align=1)
        if has_feature("avx512f"):
            twice = builder.shuffle_vector(entries, entries, lane_numbers(range(LANES)))
            return call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS.ir, twice, indices)
        halves = (
            builder.shuffle_vector(indices, indices, lane_numbers(range(at, at + 8)))
            for at in (0, 8)
        )
        low, high = (call(builder, "llvm.x86.avx2.permps", eight, entries, half) for half in halves)
        return builder.shuffle_vector(low, high, lane_numbers(range(LANES)))

    return FLOATS(array, types.intp, INTS), lower


def _search_small(element: SmallTable, level: Vector) -> Vector:
    tree = element.midpoints
    node = select(level > tree[1], ints(3), 2)
    node = node + node - select(level > select(node == 3, floats(tree[3]), tree[2]), ints(-1), 0)
    node = node + node - select(level > among_eight(tree, 0, node), ints(-1), 0)
    return (node + node - select(level > among_eight(tree, 8, node), ints(-1), 0)) & 15


def _search_large(element: Table, level: Vector) -> Vector:
    node = ints(1)
    for _ in range(element.depth):
        node = node + node + select(level > _gather(element.midpoints, node), ints(1), 0)
    return node - (1 << element.depth)


# Returns the code of the nearest value. A tie goes to the lower one.
nearest_entry = by_record(SmallTable=_search_small, Table=_search_large)


def _value_small(element: SmallTable, code: Vector) -> Vector:
    values = element.values
    return select(code > 7, among_eight(values, 8, code), among_eight(values, 0, code))


def _value_large(element: Table, code: Vector) -> Vector:
    return _gather(element.values, code)


entry_value = by_record(SmallTable=_value_small, Table=_value_large)
