"""Encodes and decodes codebooks. Encoding is a binary search among the midpoints of the values."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from anyquant import Codebook
from anyquant.extend import Array
from anyquant_backends.kernels.cpu.compiler import by_record, record
from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.values import FLOAT, INDEX
from anyquant_backends.kernels.cpu.vectors import (
    FLOATS,
    GIVEN,
    INTS,
    LANES,
    Scalar,
    Vector,
    ints,
    operation,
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
    """A codebook of at most 16 values, which fits in registers.

    Each level of its tree has eight places, so its midpoints are repeated to fill them.
    """


@lru_cache(maxsize=256)
def describe_table(element: Codebook) -> Table:
    depth, given = max(element.bits, 4), np.array(element.values)
    values, ordered = np.full((2, 2**depth), [[np.nan], [np.inf]], np.float32)
    values[: len(given)], ordered[1 : len(given)] = given, (given[:-1] + given[1:]) / 2
    levels = [ordered[2**below :: 2 ** (below + 1)] for below in reversed(range(depth))]
    ends = values[0], values[len(given) - 1]
    if depth > 4:
        return Table(*ends, np.concatenate([ordered[:1], *levels]), values, depth)
    tree = np.concatenate([level.repeat(8 // len(level)) for level in levels])
    return SmallTable(*ends, tree, values, element.bits)


@operation(FLOATS, GIVEN, INTS)
def _gather(array: Array, indices: Vector) -> Vector:
    return indices.gather(lambda index: array.at(index).load(FLOAT))


@operation(FLOATS, GIVEN, types.intp, INTS)
def among_eight(array: Array, start: Scalar, indices: Vector) -> Vector:
    """Return ``array[start + indices % 8]``."""
    if not (has_feature("avx2") or has_feature("neon")):
        return (indices & 7).gather(lambda i: array.at(start + i.convert(INDEX)).load(FLOAT))
    entries = array.at(start).load(ir.VectorType(FLOAT, 8))
    if has_feature("avx512f"):
        return entries.shuffle(range(LANES)).permute(indices)
    low, high = (entries.permute(indices.shuffle(range(at, at + 8))) for at in (0, 8))
    return low.shuffle(range(LANES), high)


def _search_small(element: SmallTable, level: Vector) -> Vector:
    tree = element.midpoints
    if element.depth == 1:
        return select(level > tree[24], ints(1), 0)
    half = select(level > tree[0], ints(4), 0)
    half = select(level > among_eight(tree, 8, half), half + 2, half)
    half = select(level > among_eight(tree, 16, half), half + 1, half)
    return select(level > among_eight(tree, 24, half), half + half + 1, half + half)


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
