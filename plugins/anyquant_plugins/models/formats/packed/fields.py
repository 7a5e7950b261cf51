"""Describes each array that a format stores for a layer, for both reading and writing.

A layer is a matrix of (outputs, inputs), or a stack of them. Each part of it, such as its codes or
its scales, is a matrix of its own. A field says how one part is packed into one array.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

import anyquant as aq
from anyquant.dispatch.permutation import Permutation
from anyquant.formats.packing import packed_size
from anyquant.ops.packing import flip_signs, pack_codes, unpack_codes
from anyquant.storage.layout import TensorInfo, parts_of
from anyquant.storage.safetensors import ArraySpec
from anyquant.storage.spans import Columns
from anyquant_plugins.models.formats.packed import words
from anyquant_plugins.models.formats.packed.words import Matrix

CODES, SCALE, ZERO_POINT, OFFSET = (), ("scale",), ("zero_point",), ("offset",)
TENSOR_SCALE = ("scale", "scale")
_FLOAT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Recoding(NamedTuple):
    """A format's own change to each packed row. ``apply`` is None if it is never written."""

    undo: Callable[[Matrix], Matrix]
    apply: Callable[[Matrix], Matrix] | None = None


@dataclass(frozen=True)
class Field:
    """One stored array.

    Attributes:
        suffix: the end of its name.
        part: the path to the part that it holds. A symmetric layer's zero points are all zero.
        dtype: the dtype of its words, to which each row is padded. The default is the part's own.
        is_signed: whether integers are in two's complement. Otherwise the lowest is stored as 0.
        is_bytes: whether each integer takes a byte, however few bits it has.
        by_outputs: whether each row of words runs along the outputs.
        lanes: the output that each position of such a word holds, if they are not in order.
        recodings: changes to the packed rows, in the order that writing makes them.
        is_transposed: whether the matrix of words is then transposed.
    """

    suffix: str
    part: tuple[str, ...] = CODES
    dtype: str = ""
    is_signed: bool = False
    is_bytes: bool = False
    by_outputs: bool = False
    lanes: tuple[int, ...] = ()
    recodings: tuple[Recoding, ...] = ()
    is_transposed: bool = False

    @property
    def has_columns(self) -> bool:
        """Whether the outputs lie along the array's last axis."""
        return self.by_outputs != self.is_transposed

    def part_of(self, info: TensorInfo) -> TensorInfo:
        """Describe the part. A float32 one has no scheme."""
        for name in self.part:
            assert info.scheme is not None
            grid = info.scheme.scale_shape(info.shape)
            cast = aq.Scheme(info.scheme.element, scale_dtype=None)
            info = parts_of(info).get(name) or TensorInfo(name, grid, "float32", cast)
        return info

    def spec(self, info: TensorInfo) -> ArraySpec:
        part = self.part_of(info)
        dtype = self.dtype or _FLOAT_DTYPES[part.scheme.element.name if part.scheme else "fp32"]
        if not part.shape:
            return ArraySpec(dtype, (1,))
        *stack, lines, count = part.shape[::-1] if self.by_outputs else part.shape
        length = words.words_for(count, self.width(part), ArraySpec(dtype, ()).itemsize)
        return ArraySpec(dtype, (length, lines) if self.is_transposed else (*stack, lines, length))

    def width(self, part: TensorInfo) -> int:
        """Return the bits that each stored number takes."""
        return 8 if self.is_bytes else _bits(part)

    def write(self, q: aq.QuantizedTensor) -> Matrix | Columns:
        """Return the array for a NumPy tensor, which may be only some rows of the layer."""
        info = TensorInfo("", q.shape, q.dtype, q.scheme)
        part, spec = self.part_of(info), self.spec(info)
        (rows, count), bits, data = _matrix_shape(part), _bits(part), _stream(q, self.part, part)
        if self._is_direct(part, spec.itemsize):
            matrix = (flip_signs(data, bits) if self._flips(part) else data).reshape(rows, -1)
            if self.by_outputs:
                matrix = words.transposed_codes(self._in_lanes(matrix, self.lanes), bits)
        else:
            codes = unpack_codes(data, aq.Int(bits, signed=False), part.size).reshape(rows, count)
            if isinstance(order := _transform(part), Permutation):
                codes = np.take(codes, order.positions, axis=1)
            codes = (codes ^ _top_bit(part, is_signed=True)) - self._lowest(part)
            codes &= 2 ** self.width(part) - 1
            if self.by_outputs:
                codes = words.transposed(self._in_lanes(codes, self.lanes))
            matrix = words.pack_rows(codes, self.width(part), spec.itemsize)
        for recoding in self.recodings:
            assert recoding.apply is not None
            matrix = recoding.apply(matrix)
        matrix = matrix.view(f"<u{spec.itemsize}")
        matrix = words.transposed(matrix) if self.is_transposed else matrix
        array = matrix.view(getattr(ml_dtypes, spec.dtype, spec.dtype)).reshape(spec.shape)
        return Columns(array) if self.has_columns else array

    def read(self, array: Matrix, part: TensorInfo) -> Matrix:
        """Return the stream of bytes in which anyquant holds the part that ``array`` stores."""
        (rows, count), bits, word = _matrix_shape(part), _bits(part), array.itemsize
        matrix = np.atleast_2d(array).view(f"<u{word}")
        matrix = words.transposed(matrix) if self.is_transposed else matrix
        matrix = matrix.reshape(count if self.by_outputs else rows, -1).view(np.uint8)
        for recoding in self.recodings[::-1]:
            matrix = recoding.undo(matrix)
        order = tuple(np.argsort(self.lanes))
        if self._is_direct(part, word):
            if self.by_outputs:
                matrix = self._in_lanes(words.transposed_codes(matrix, bits), order)
            data: Matrix = matrix.reshape(-1)
            return flip_signs(data, bits) if self._flips(part) else data
        codes = words.unpack_rows(matrix, self.width(part), rows if self.by_outputs else count)
        if self.by_outputs:
            codes = self._in_lanes(words.transposed(codes), order)
        codes = (codes + self._lowest(part)) & (2 ** self.width(part) - 1)
        if self.width(part) > bits and codes.max() >> bits:
            raise aq.FileFormatError(f"its {self.suffix or 'codes'} do not fit in {bits} bits")
        codes ^= _top_bit(part, is_signed=True)
        if isinstance(permutation := _transform(part), Permutation):
            codes = np.take(codes, permutation.order, axis=1)
        return pack_codes(codes, aq.Int(bits, signed=False))  # type: ignore[no-any-return]

    def _is_direct(self, part: TensorInfo, word: int) -> bool:
        """Return whether the codes can be moved in their words, without being unpacked."""
        (rows, count), bits = _matrix_shape(part), _bits(part)
        if self.width(part) != bits or isinstance(_transform(part), Permutation):
            return False
        if self.by_outputs and (32 % bits or rows * bits % 32):
            return False
        return count * bits % (8 * word) == 0 and not (self._flips(part) and part.size % 8)

    def _flips(self, part: TensorInfo) -> bool:
        return bool(_top_bit(part, is_signed=not self.is_signed))

    def _lowest(self, part: TensorInfo) -> int:
        """Return how far below zero the lowest stored integer is."""
        return (_top_bit(part, True) or _top_bit(part, False)) * self.is_signed

    @staticmethod
    def _in_lanes(matrix: Matrix, lanes: tuple[int, ...]) -> Matrix:
        if not lanes:
            return matrix
        by_word = matrix.reshape(-1, len(lanes), matrix.shape[1])
        return np.take(by_word, lanes, 1).reshape(matrix.shape)


class Fixed(NamedTuple):
    """An array that follows from a layer's shape and scheme, such as a group for each input."""

    suffix: str
    make: Callable[[TensorInfo], Matrix]

    def spec(self, info: TensorInfo) -> ArraySpec:
        return ArraySpec.of(self.make(info))


Layout = Sequence[Field | Fixed]


def float_scale_dtype(scheme: aq.Scheme) -> str | None:
    """Return the dtype of the scheme's scales, or None unless they are plain floats."""
    return _FLOAT_DTYPES.get(getattr(scheme.scale_dtype, "name", ""))


def specs_of(stem: str, info: TensorInfo, layout: Layout) -> dict[str, ArraySpec]:
    return {stem + field.suffix: field.spec(info) for field in layout}


def arrays_of(q: aq.QuantizedTensor, info: TensorInfo, layout: Layout) -> list[Matrix | Columns]:
    """Return the arrays for ``q``, which holds some or all of the rows of the layer ``info``."""
    with aq.use_backend("numpy"):
        q = q.to("numpy")
        return [
            field.make(info) if isinstance(field, Fixed) else field.write(q) for field in layout
        ]


def _stream(q: aq.QuantizedTensor, path: tuple[str, ...], part: TensorInfo) -> Matrix:
    value = q
    for name in path:
        if name not in value.parts:
            return np.zeros(packed_size(part.size, _bits(part)), np.uint8)
        value = value.parts[name]
    data: Matrix = value.data if part.scheme else np.ascontiguousarray(value, "<f4")
    return data.reshape(-1).view(np.uint8)


def _matrix_shape(part: TensorInfo) -> tuple[int, int]:
    return (part.rows, part.shape[-1]) if part.shape else (1, 1)


def _bits(part: TensorInfo) -> int:
    return part.scheme.element.bits if part.scheme else 32


def _transform(part: TensorInfo) -> aq.Transform | None:
    return part.scheme.transform if part.scheme else None


def _top_bit(part: TensorInfo, is_signed: bool) -> int:
    """Return the top bit of the part's codes if they are integers of this kind, or else 0."""
    element = part.scheme.element if part.scheme else None
    is_alike = isinstance(element, aq.Int) and element.signed == is_signed
    return is_alike << _bits(part) - 1
