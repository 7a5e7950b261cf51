"""Converts between codes as integers and codes in a library's own dtype, such as its FP8."""

from anyquant.common.arrays import Array, dtype_name, is_lazy, namespace, size_of
from anyquant.dispatch.lookup import backend_of, resolve_dtype
from anyquant.errors import DTypeError, OptionError
from anyquant.formats.codebook import Codebook
from anyquant.formats.integer import Int
from anyquant.formats.lookup import native_dtype_name
from anyquant.formats.packing import code_dtype_name
from anyquant.formats.protocol import Format


def to_native(codes: Array, element: Format) -> Array:
    """View a float format's codes as the library's dtype for it. Integers are native already."""
    if isinstance(element, Int):
        return codes
    if (name := native_dtype_name(element)) is None:
        raise DTypeError(f"no 8- or 16-bit dtype stands for {element.name}; use q.codes")
    try:
        dtype = resolve_dtype(name, codes)
    except DTypeError:
        raise DTypeError(f"this array library has no dtype {name}; use q.codes") from None
    return backend_of(codes).reinterpret(codes, dtype)


def checked_codes(codes: Array, element: Format) -> Array:
    """Return a user's codes as integers. Raise if they are not codes of ``element``."""
    xp, name = namespace(codes), dtype_name(codes.dtype)
    if not name.removeprefix("u").startswith("int"):
        native = native_dtype_name(element)
        if name != native:
            allowed = f"integers or {native}" if native else "integers"
            raise DTypeError(f"the codes of {element.name} are {allowed}, not {name}")
        return backend_of(codes).reinterpret(codes, getattr(xp, code_dtype_name(element)))
    if size_of(codes) == 0 or is_lazy(codes):
        return codes
    lowest, highest = 0, 2**element.bits - 1
    if isinstance(element, Int):
        lowest, highest = element.min, element.max
    elif isinstance(element, Codebook):
        highest = len(element.values) - 1
    wide = xp.astype(codes, xp.int32) if name == "uint16" else codes  # Torch has no uint16 max.
    for code in (int(xp.min(wide)), int(xp.max(wide))):
        if not lowest <= code <= highest:
            raise OptionError(f"{code} is not a code of {element.name} ({lowest} to {highest})")
    return codes
