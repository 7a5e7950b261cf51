"""``Product``, which plans the products by matrices of one scheme and shape."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from anyquant import Params, Scheme
from anyquant.extend import Shape
from anyquant_backends.kernels.cpu.compiling import has_feature
from anyquant_backends.kernels.cpu.views import writable
from anyquant_backends.kernels.products import float_kernels, integer_kernels
from anyquant_backends.kernels.products.integer_kernels import RUN
from anyquant_backends.kernels.products.rows import Layout
from anyquant_backends.kernels.products.teams import Kernel, Team
from anyquant_backends.kernels.products.values import LANES

_MOST_DOTS = 7
_VECTORS = 4
_INPUT_BYTES = 2**19  # The inputs of one integer product must stay in a core's own cache.
_CHUNK_BYTES, _CHUNK_ROWS = 2**18, 8  # A chunk is whole tiles of every kernel.


class Product:
    """The kernels for one layout. They take a matrix as the addresses of its stored arrays.

    Nothing here refers to a matrix, so a plan cannot outlive the memory that it reads.
    """

    most_inputs = 24  # With more inputs than this, decoding for a matrix product is faster.
    has_bfloat16 = has_feature("avx512bf16")  # Whether that product is faster in bfloat16.

    def __init__(self, layout: Layout, shape: Shape) -> None:
        self._layout, (self._rows, self._columns) = layout, shape
        self._per_lane = float_kernels.codes_per_lane(layout, self._columns)
        self._has_integers = integer_kernels.can_multiply(layout, self._columns)
        self._has_dots = self._has_integers and layout.bits == 8 and layout.width is None
        self._longest_chunk = 8 * _CHUNK_BYTES // (self._columns * layout.bits)
        self.decoded_width = float_kernels.decoded_width(self._columns)

    def multiply(self, arrays: Sequence[int], x: int, batch: int, out: int, team: Team) -> None:
        """Write ``x @ matrix.T`` to ``out``. Both are the addresses of contiguous float32 rows."""
        kernel = self._by_one if batch <= 2 else self._by_several
        self._run(kernel, range(self._rows), batch, team, x, batch, out, *arrays)

    def decode(self, arrays: Sequence[int], rows: range, out: int, size: int, team: Team) -> None:
        """Write the rows to ``out``, as ``decoded_width`` floats each, of ``size`` bytes."""
        kernel, stride = float_kernels.decoding(self._layout, size), size * self.decoded_width
        self._run(kernel, rows, 1, team, out - rows.start * stride, stride, *arrays)

    def takes_codes(self, batch: int) -> bool:
        """Return whether ``multiply_codes`` can be used. Otherwise memory is the limit anyway."""
        return self._has_integers if batch > _MOST_DOTS else self._has_dots

    def multiply_codes(
        self, arrays: Sequence[int], codes: np.ndarray, params: Params, out: int, team: Team
    ) -> None:
        """Multiply by rows of int8 or uint8 codes, with params for each row or for all."""
        batch = len(codes)
        scales, zeros = np.empty(batch, np.float32), np.zeros((batch, 1), np.int16)
        scales[:] = params.scale.reshape(-1)
        if params.zero_point is not None:
            zeros[:] = params.zero_point.reshape(-1, 1)
        if batch <= _MOST_DOTS:
            return self._by_dots(arrays, codes, scales, zeros, out, team)
        if codes.dtype == np.int8:
            codes, zeros = codes.view(np.uint8) ^ 128, zeros + 128
        step = max(_INPUT_BYTES // (self._columns * 2 * LANES), 1) * 2 * LANES
        for start in range(0, batch, step):
            part, target = slice(start, start + step), out + 4 * start * self._rows
            self._by_tiles(arrays, codes[part], scales[part], zeros[part], target, team)

    def _by_dots(
        self,
        arrays: Sequence[int],
        codes: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray,
        out: int,
        team: Team,
    ) -> None:
        batch, columns = codes.shape
        x = np.zeros((batch, columns + -columns % RUN), np.int16)
        np.subtract(codes, zeros, out=x[:, :columns])
        sums = np.add.reduce(x, axis=1, dtype=np.int32)
        inputs = map(_address, (x, scales, sums))
        self._run(self._dots, range(self._rows), batch, team, *inputs, batch, out, *arrays)

    def _by_tiles(
        self,
        arrays: Sequence[int],
        codes: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray,
        out: int,
        team: Team,
    ) -> None:
        batch, columns = codes.shape
        lanes = LANES if batch <= LANES else 2 * LANES
        lines, padded = batch + -batch % lanes, columns + -columns % RUN
        zero_points = np.zeros(lines, np.int32)
        zero_points[:batch] = zeros[:, 0]
        x = np.zeros((lines, padded), np.uint8)
        x[:batch, :columns], x[:batch, columns:] = codes, zeros
        starts = np.arange(0, padded, self._layout.width or padded)
        sums = np.add.reduceat(x, starts, axis=1, dtype=np.int32)
        sums -= zero_points[:, None] * np.diff(starts, append=padded).astype(np.int32)
        x, sums = (
            np.ascontiguousarray(each.view(np.int32).reshape(lines // lanes, lanes, -1).mT)
            for each in (x, sums)
        )
        kernel = integer_kernels.tiles(self._layout, lanes // LANES)
        inputs = map(_address, (x, scales, zero_points, sums))
        self._run(kernel, range(self._rows), batch, team, *inputs, batch, out, *arrays)

    @cached_property
    def _by_one(self) -> Kernel:
        return float_kernels.multiplying(self._layout, self._per_lane, 1)

    @cached_property
    def _by_several(self) -> Kernel:
        return float_kernels.multiplying(self._layout, self._per_lane, _VECTORS)

    @cached_property
    def _dots(self) -> Kernel:
        return integer_kernels.dots(self._layout)

    def _run(self, kernel: Kernel, rows: range, batch: int, team: Team, *arguments: int) -> None:
        threads = team.threads_for(len(rows) * self._columns * batch)
        chunk = min(len(rows) // (4 * threads), self._longest_chunk // batch)
        chunk = max(chunk // _CHUNK_ROWS, 1) * _CHUNK_ROWS
        team.run(kernel, rows, chunk, threads, (self._rows, self._columns, *arguments))


def _address(array: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


@lru_cache(maxsize=1024)
def plan_product(scheme: Scheme, shape: Shape, params_decoded: bool = False) -> Product | None:
    """Plan for matrices as they are stored or, if ``params_decoded``, with float32 params."""
    if sys.byteorder != "little" or 0 in shape:
        return None
    layout = Layout.of(scheme, shape)
    if params_decoded:
        layout = layout._replace(parts=tuple((name, Layout()) for name, _ in layout.parts))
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
    parts = (writable(getattr(params, name), np.float32) for name in scheme.parts)
    arrays, inputs = [np.ascontiguousarray(data), *parts], np.require(x, np.float32, ["C", "A"])
    out = np.empty((len(x), shape[0]), np.float32)
    addresses = [each.ctypes.data for each in arrays]
    product.multiply(addresses, inputs.ctypes.data, len(x), _address(out), team or Team())
    return out
