"""Helpers that the five quantizers share: building a scheme, sizing it and checking options."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from anyquant.common.array_type import DTypeLike
from anyquant.common.arrays import Array, Shape
from anyquant.common.options import check_flag, is_integer
from anyquant.errors import OptionError, ShapeError
from anyquant.formats.integer import Int
from anyquant.formats.lookup import get_format, name_if_dtype
from anyquant.formats.protocol import Format
from anyquant.methods.lookup import Method
from anyquant.ops.quantization import quantize
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor

Precision = str | Format | Scheme | DTypeLike

# Every usual block size divides this shape, and a scale per row or tensor is negligible in it.
_LARGE_SHAPE = (2**40, 2**40 * 3**4 * 5**3)


def is_whole_scheme(precision: Precision) -> bool:
    """Return whether a precision sets its own blocks and symmetry, as a preset or a cast does."""
    if isinstance(precision := name_if_dtype(precision), str):
        return "-" in precision or registry().find("schemes", precision) is not None
    return isinstance(precision, Scheme)


def scheme_for(precision: Precision, symmetric: bool = True, **blocks: Any) -> Scheme:
    """Return the scheme for a format with this symmetry and these blocks.

    A whole scheme ignores both. A symmetric unsigned integer gets its middle code as zero point.
    """
    if is_whole_scheme(precision):
        return get_scheme(precision)
    assert not isinstance(precision, Scheme)
    element = get_format(precision)
    if symmetric and isinstance(element, Int) and not element.signed:
        return Scheme(element, zero_point=1 << (element.bits - 1), **blocks)
    return Scheme(element, asymmetric=not symmetric, **blocks)


def quantize_by(
    x: Array, scheme: Scheme, method: str | Method, options: Mapping[str, Any]
) -> QuantizedTensor:
    """Quantize with ``method``, which is ignored for a cast, as that has no scales to choose."""
    return quantize(x, scheme, method=method, **options) if scheme.scaled else quantize(x, scheme)


def compression_of(scheme: Scheme, shape: Shape | None = None) -> float:
    """Return the compression ratio against float32.

    Without a shape, only the scales of fixed-size blocks count toward the stored size.
    """
    if shape is None:
        whole = scheme if scheme.axis is None else dataclasses.replace(scheme, axis=None)
        return round(compression_of(whole, _LARGE_SHAPE), 6)
    if not isinstance(shape, Sequence) or not all(
        is_integer(length) and length > 0 for length in shape
    ):
        raise ShapeError(f"a shape must be a sequence of positive integers, not {shape}")
    return 4 * math.prod(shape) / TensorInfo("", tuple(shape), "float32", scheme).nbytes


def check_flags(config: object, *names: str) -> None:
    for name in names:
        check_flag(name, getattr(config, name))


def check_axis(channel_dim: object) -> None:
    if not is_integer(channel_dim):
        raise OptionError(f"channel_dim must be an integer, not {channel_dim!r}")


def check_config(config: object, kind: type) -> None:
    if not isinstance(config, kind):
        raise OptionError(f"expected aq.{kind.__name__}(...), got {type(config).__name__}")
