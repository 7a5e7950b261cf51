"""Explains the failure of a call on a library that has no backend and departs from the standard."""

from collections.abc import Callable
from typing import Any

from anyquant.common.arrays import Array, device_of, floats, lookup, namespace
from anyquant.errors import AnyquantError, BackendError

_BY_PLUGIN = "or install a backend plugin that supplies this for {library}"
# What the library may lack: (a call that needs it, a remedy)
_PROBES: dict[str, tuple[Callable[[Any, Array], Any], str]] = {
    "astype(copy=)": (lambda xp, x: xp.astype(x, xp.float32, copy=False), _BY_PLUGIN),
    "asarray(device=)": (lambda xp, x: floats([1], x), _BY_PLUGIN),
    "signbit": (lambda xp, x: xp.signbit(xp.asarray([1.0])), _BY_PLUGIN),
    "searchsorted": (lambda xp, x: xp.searchsorted(*[xp.asarray([1.0])] * 2), _BY_PLUGIN),
    "take with int32 indices": (
        lambda xp, x: lookup(xp.asarray([1.0]), xp.asarray([0], dtype=xp.int32)),
        _BY_PLUGIN,
    ),
    "a way to combine this array with a new one": (
        lambda xp, x: x + xp.asarray(0, dtype=x.dtype, device=device_of(x)),
        "or make the array's settings the library's defaults, as cubed.config does for a Spec",
    ),
}


class Diagnosis:
    """A context that yields ``x``, and names what its library lacks if a call fails for that."""

    def __init__(self, x: Array) -> None:
        self._x = x

    def __enter__(self) -> Array:
        return self._x

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, AnyquantError | MemoryError):
            return
        for lack, (probe, remedy) in _PROBES.items():
            try:
                probe(namespace(self._x), self._x)
            except Exception as failure:
                if type(failure) is type(error):  # Another kind of error has another cause.
                    library = type(self._x).__module__.partition(".")[0]
                    raise BackendError(
                        f"{library} lacks {lack}, which anyquant needs of an Array API library; "
                        f"convert the array to NumPy, {remedy.format(library=library)}"
                    ) from error
