"""Casting values to a format and back, without a scale."""

from anyquant.common.arrays import Array, DType, float_dtype_name, is_lazy, namespace, size_of
from anyquant.dispatch.selection import kernels_for, place, use_backend, working_on
from anyquant.formats.lookup import get_format, holds_nan
from anyquant.formats.protocol import Format
from anyquant.methods.blocks import raise_nonfinite
from anyquant.ops.encoding import rounding_for
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor, assemble, no_data


def encode(
    x: Array,
    format: str | Format,
    *,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | None = None,
    backend: str | None = None,
) -> Array:
    """Cast to a format, without a scale: unpacked codes in the shape of ``x``.

    Infinities count as overflow. NaN becomes the format's NaN, and is an error if it has none.
    """
    scheme = Scheme(get_format(format), scale_dtype=None)
    rule = rounding_for(scheme.element, rounding, overflow, seed, "saturate")
    with use_backend(backend), working_on(place(x)) as x:
        xp, dtype = namespace(x), float_dtype_name(x.dtype)
        if not holds_nan(scheme.element) and not is_lazy(x) and bool(xp.any(xp.isnan(x))):
            raise_nonfinite(
                x, f"{scheme.element.name} has no NaN, so replace it first", only_nan=True
            )
        data = no_data(x)
        if size_of(x):
            data, _ = kernels_for(x, scheme).encode(x, scheme, None, rule)
        return assemble(data, tuple(x.shape), scheme, None, dtype).codes


def decode(
    codes: Array,
    format: str | Format,
    dtype: str | DType = "float32",
    *,
    backend: str | None = None,
) -> Array:
    """The values of a format's unpacked codes."""
    scheme = Scheme(get_format(format), scale_dtype=None)
    with use_backend(backend):
        return QuantizedTensor.from_codes(codes, scheme, dtype=dtype).dequantize()
