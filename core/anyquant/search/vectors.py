"""Quantizes vectors for search, around their centre and with their lengths kept."""

from collections.abc import Mapping
from dataclasses import replace as changed
from typing import Any, NamedTuple

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    FLOAT32_SMALLEST_NORMAL,
    Array,
    clamp,
    divide,
    filled,
    float_dtype_name,
    is_lazy,
    namespace,
    widen,
)
from anyquant.common.progress import steps_of
from anyquant.definition.given_params import settle_params
from anyquant.dispatch.lookup import beside, place, use_backend, working_on
from anyquant.errors import DTypeError, OptionError, ShapeError
from anyquant.formats.floating import Float
from anyquant.methods.blocks import Blocks
from anyquant.methods.moments import folded_sums, mean_magnitude
from anyquant.ops.concatenation import concat
from anyquant.ops.operands import Operand, data_of
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor, assemble

_PIECE = 2**21  # About this many values are quantized at a time.
_SAMPLE = 2**14  # The centre is the mean of at most this many vectors.
# The mean also counts this many zero vectors, since very few vectors give a poor centre.
_PRIOR = 4


class Vectors(NamedTuple):
    """The rows of a matrix plus a centre. Any columns beyond the centre's are padding."""

    matrix: Operand
    centre: Array | None

    @classmethod
    def of(cls, given: Any, what: str) -> "Vectors":
        """Check a matrix or a collection, and put it on the chosen backend."""
        if isinstance(given, Mapping) and "vectors" not in given:
            raise OptionError(f"{what} has no 'vectors'; pass one of {', '.join(map(repr, given))}")
        is_collection = isinstance(given, Mapping)
        matrix, centre = (given["vectors"], given.get("centre")) if is_collection else (given, None)
        if isinstance(matrix, QuantizedTensor):
            matrix._check_before_use()
            matrix = matrix._map(place)
        else:
            float_dtype_name((matrix := place(matrix)).dtype)
        if matrix.ndim != 2:
            raise ShapeError(f"{what} must have a vector in each row, not shape {matrix.shape}")
        if centre is not None:
            centre = widen(beside(centre, data_of(matrix)))
            if centre.ndim != 1 or centre.shape[0] > matrix.shape[1]:
                raise ShapeError(f"a centre of shape {centre.shape} does not fit {matrix.shape}")
        return cls(matrix, centre)

    @property
    def width(self) -> int:
        return int(self.matrix.shape[1] if self.centre is None else self.centre.shape[0])

    @property
    def array(self) -> Array:
        """An array in the library and on the device of the vectors."""
        return data_of(self.matrix)


def padded(x: Array, width: int) -> Array:
    if x.shape[1] == width:
        return x
    return namespace(x).concat([x, filled((x.shape[0], width - x.shape[1]), 0, x)], axis=1)


def quantize_vectors(
    x: SupportsArrayAPI,
    scheme: str | Scheme | None = None,
    *,
    like: Mapping[str, Any] | None = None,
    backend: str | None = None,
) -> dict[str, Any]:
    """Quantize embeddings for ``topk``, with more recall than ``quantize`` gives.

    Each vector is stored as its difference from the centre, padded to the blocks of the scheme.
    If the scheme has a scale for each row, that scale gives the difference its original length.

    Args:
        x: a floating-point matrix with a vector in each row.
        scheme: the scheme, by default ``"tcq4"``.
        like: an earlier result, whose scheme and centre are used, so that rows can be added to it.
        backend: the backend to compute on. By default it is that of ``x``.

    Returns:
        A collection: a dict of the quantized ``"vectors"`` and their float32 ``"centre"``, which
        ``topk``, ``save`` and ``append`` take.

    Raises:
        DTypeError: ``x`` is not a floating-point array.
        ShapeError: ``x`` is not a matrix, or has another width than ``like``.
        NonFiniteError: ``x`` holds a NaN or an infinity.
        OptionError: ``like`` is no collection, or is given with a scheme.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> x = np.random.default_rng(0).standard_normal((100, 128), np.float32)
        >>> collection = aq.quantize_vectors(x, "tcq2")
        >>> collection["vectors"].nbytes // 100, aq.topk(x[7], collection, 1)[1].tolist()
        (34, [7])
    """
    if isinstance(x, QuantizedTensor | Mapping):
        raise DTypeError(f"expected an array of vectors, got a {type(x).__name__}")
    with use_backend(backend), working_on(Vectors.of(x, "x").array) as x:
        count, width = x.shape
        if like is None:
            scheme = get_scheme("tcq4" if scheme is None else scheme)
            centre, stored = _centre(x), width + -width % scheme.run_length(1)
        else:
            matrix, centre = Vectors.of(like, "like")
            if scheme is not None or centre is None or not isinstance(matrix, QuantizedTensor):
                raise OptionError("like= takes a result of quantize_vectors, in place of a scheme")
            if centre.shape[0] != width:
                raise ShapeError(f"like has vectors of {centre.shape[0]} values, not {width}")
            scheme, centre, stored = matrix.scheme, beside(centre, x), matrix.shape[1]
        if not count * width or not _scales_rows(scheme, (count, stored)):
            vectors = quantize(padded(widen(x) - centre, stored), scheme)
            return {"vectors": vectors, "centre": centre}
        step = count if is_lazy(x) else (_PIECE // (8 * stored) + 1) * 8
        pieces = [
            _with_lengths(padded(widen(x[rows, :]) - centre, stored), scheme)
            for rows in steps_of(count, step, "Quantizing vectors")
        ]
        return {"vectors": concat(pieces), "centre": centre}


def _centre(x: Array) -> Array:
    xp, (count, width) = namespace(x), x.shape
    if not count * width:
        return filled((width,), 0, x)
    sample = widen(x[:: -(-count // _SAMPLE), :])
    # A NaN must stay in its own row, where it is reported or propagated.
    sample = xp.where(xp.isfinite(sample), sample, xp.zeros_like(sample))
    return folded_sums(divide(sample, sample.shape[0] + _PRIOR).T)


def _scales_rows(scheme: Scheme, shape: tuple[int, int]) -> bool:
    """Return whether each row has one scale, which is fine enough to set its length."""
    if not scheme.scaled or scheme.has_offset or scheme.tensor_scale or scheme.run_axis != -1:
        return False
    storage = scheme.parts["scale"]
    is_fine = storage is None or (type(storage.element) is Float and storage.element.bits == 16)
    return is_fine and scheme.block_shape(shape) == (1, None)


def _with_lengths(x: Array, scheme: Scheme) -> QuantizedTensor:
    """Quantize ``x``, and adjust the scale of each row so that the row keeps its length."""
    q, rows = quantize(x, scheme), get_scheme("int8-row")
    wanted, held = (
        mean_magnitude(Blocks(own, rows, "saturate", None), squared=True)
        for own in (x, q.dequantize())
    )
    assert q.params is not None
    ratio = clamp(divide(wanted, clamp(held, low=FLOAT32_SMALLEST_NORMAL)), 0.5, 2.0)
    ratio = namespace(x).where(held > 0, ratio, namespace(x).ones_like(ratio))
    params = changed(q.params, scale=q.params.scale * ratio)
    return assemble(q.data, q.shape, scheme, settle_params(params, scheme, q.shape, x), q.dtype)
