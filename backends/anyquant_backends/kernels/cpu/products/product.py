"""``Product``, which plans the products by matrices of one scheme and shape."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from anyquant import Params, Scheme
from anyquant.extend import Shape
from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products import bfloat16_kernel, float_kernels, integer_kernels
from anyquant_backends.kernels.cpu.products.float_inputs import Rotation
from anyquant_backends.kernels.cpu.products.inputs import ByteInputs, InputRule
from anyquant_backends.kernels.cpu.products.registers import LANES, RUN
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout
from anyquant_backends.kernels.cpu.products.teams import CACHE_LINE, Kernel, Team, aligned_address

_MOST_DOTS = 7
_VECTORS = 4
_MOST_VALUES = 2**19  # The inputs of one product by tiles must stay in a core's own cache.
_CHUNK_BYTES, _CHUNK_ROWS = 2**18, 8  # A chunk is whole tiles of every kernel.
# With AMX, Torch's product in bfloat16 is much faster than one by pairs.
_HAS_PAIRS = has_feature("avx512bf16") and not has_feature("amx-bf16")
_LEAST_BY_PAIRS = 13


class Product:
    """The kernels for one layout. They take a matrix as the addresses of its stored arrays.

    Nothing here refers to a matrix, so a plan cannot outlive the memory that it reads.
    """

    # With more inputs than this, decoding for a matrix product is faster. AVX-512 has registers for
    # twice the rows, and decodes most formats in one instruction.
    most_inputs = 128 if LANES == 16 else 32
    has_bfloat16 = has_feature("avx512bf16")  # Whether that product is faster in bfloat16.
    most_bfloat16_inputs = 128 if _HAS_PAIRS else 24

    def __init__(self, layout: MatrixLayout, shape: Shape) -> None:
        self.layout, (self._rows, self._columns) = layout, shape
        self._all = range(self._rows)
        self._dots: dict[InputRule, Kernel] = {}  # This spares each call from hashing the layout.
        self._floats: dict[tuple[int, bool], Kernel] = {}
        self._most_alone = 1 if layout.ring else 2
        if layout.ring:  # Its inputs share each decoded tile, on any processor.
            self.most_inputs = 128
        self._per_lane = float_kernels.codes_per_lane(layout, self._columns)
        self._has_integers = integer_kernels.can_multiply(layout, self._columns)
        self._has_dots = self._has_integers and layout.bits == 8 and layout.width is None
        self._longest_chunk = 8 * _CHUNK_BYTES // (self._columns * layout.bits)
        self.decoded_width = float_kernels.decoded_width(self._columns)

    def multiply(
        self,
        arrays: Sequence[int],
        x: int,
        batch: int,
        out: int,
        team: Team,
        rotation: Rotation | None = None,
        in_bfloat16: bool = False,
    ) -> None:
        """Write ``x @ matrix.T`` to ``out``. Both are the addresses of contiguous float32 rows.

        With ``in_bfloat16``, the operands may be rounded to that dtype.
        """
        rest = *(rotation.arguments if rotation else ()), *arrays
        if in_bfloat16 and _HAS_PAIRS and batch >= _LEAST_BY_PAIRS:
            for start, count in _parts(batch, self._columns):
                source, target = x + 4 * start * self._columns, out + 4 * start * self._rows
                variant = 1 if count <= LANES else 2, rotation is not None
                by_pairs = bfloat16_kernel.multiplying(self.layout, self._per_lane, *variant)
                self._run(by_pairs, self._all, count, team, target, source, count, *rest)
            return
        variant = 1 if batch <= self._most_alone else _VECTORS, rotation is not None
        if (kernel := self._floats.get(variant)) is None:
            kernel = float_kernels.multiplying(self.layout, self._per_lane, *variant)
            self._floats[variant] = kernel
        self._run(kernel, self._all, batch, team, out, x, batch, *rest)

    def decode(self, arrays: Sequence[int], rows: range, out: int, size: int, team: Team) -> None:
        """Write the rows to ``out``, as ``decoded_width`` floats each, of ``size`` bytes."""
        kernel, stride = float_kernels.decoding(self.layout, size), size * self.decoded_width
        self._run(kernel, rows, 1, team, out - rows.start * stride, stride, *arrays)

    def takes_bytes(self, batch: int) -> bool:
        """Return whether ``multiply_bytes`` can be used. Otherwise memory is the limit anyway."""
        return self._has_integers if batch > _MOST_DOTS else self._has_dots

    def multiply_bytes(
        self, arrays: Sequence[int], x: int, batch: int, inputs: ByteInputs, out: int, team: Team
    ) -> bool:
        """Do the work of ``multiply`` after rounding ``x``. Return False if it is not finite."""
        if batch <= _MOST_DOTS:
            if (kernel := self._dots.get(inputs.rule)) is None:
                kernel = self._dots[inputs.rule] = integer_kernels.dots(self.layout, inputs.rule)
            return self._run(kernel, self._all, batch, team, out, x, batch, *inputs[1:], *arrays)
        for start, count in _parts(batch, self._columns):
            source, target = x + 4 * start * self._columns, out + 4 * start * self._rows
            if not self._by_tiles(arrays, source, count, inputs, target, team):
                return False
        return True

    def _by_tiles(
        self, arrays: Sequence[int], x: int, batch: int, inputs: ByteInputs, out: int, team: Team
    ) -> bool:
        lanes, width = LANES if batch <= LANES else 2 * LANES, self.layout.width
        lines, padded = batch + -batch % lanes, self._columns + -self._columns % RUN
        # These are the sizes of the codes, scales, zero points and sums.
        sizes = [lines * size for size in (padded, 4, 4, 4 * -(-padded // (width or padded)))]
        memory = np.empty(sum(sizes) + CACHE_LINE, np.uint8)
        arranged = list(accumulate(sizes[:-1], initial=aligned_address(memory)))
        arguments = (self._columns, *arranged, x, batch, *inputs[1:])
        kernel = integer_kernels.arranging(inputs.rule, width, lanes)
        if not team.run(kernel, range(lines), LANES, team.threads_for(lines * padded), arguments):
            return False
        kernel = integer_kernels.tiles(self.layout, lanes // LANES)
        return self._run(kernel, self._all, batch, team, *arranged, batch, out, *arrays)

    def _run(self, kernel: Kernel, rows: range, batch: int, team: Team, *arguments: int) -> bool:
        threads = team.threads_for(len(rows) * self._columns * batch)
        chunk = min(len(rows) // (4 * threads), self._longest_chunk // batch)
        chunk = max(chunk // _CHUNK_ROWS, 1) * _CHUNK_ROWS
        return team.run(kernel, rows, chunk, threads, (self._rows, self._columns, *arguments))


def _parts(batch: int, columns: int) -> list[tuple[int, int]]:
    """Return the start and length of each part of a batch that stays in the cache."""
    step = max(_MOST_VALUES // (columns * 2 * LANES), 1) * 2 * LANES
    return [(start, min(step, batch - start)) for start in range(0, batch, step)]


@lru_cache(maxsize=1024)
def plan_product(scheme: Scheme, shape: Shape, params_decoded: bool = False) -> Product | None:
    """Plan for matrices as they are stored or, if ``params_decoded``, with float32 params."""
    if sys.byteorder != "little" or 0 in shape:
        return None
    layout = MatrixLayout.of(scheme, shape)
    if scheme.run_axis != -1 or (scheme.codec and not layout.ring):
        return None
    if params_decoded:
        layout = layout._replace(parts=tuple((name, MatrixLayout()) for name, _ in layout.parts))
    return Product(layout, shape)


def multiply(
    x: np.ndarray,
    data: np.ndarray,
    shape: Shape,
    scheme: Scheme,
    params: Params | None,
    team: Team | None = None,
) -> np.ndarray | None:
    """Do the work of ``Kernels.multiply``, for any format."""
    product = plan_product(scheme, shape, params_decoded=True)
    if product is None or len(x) > product.most_inputs:
        return None
    parts = (np.require(getattr(params, name), np.float32, ["C", "A"]) for name in scheme.parts)
    arrays, inputs = [np.ascontiguousarray(data), *parts], np.require(x, np.float32, ["C", "A"])
    out = np.empty((len(x), shape[0]), np.float32)
    addresses = [array.ctypes.data for array in arrays]
    product.multiply(addresses, inputs.ctypes.data, len(x), out.ctypes.data, team or Team())
    return out
