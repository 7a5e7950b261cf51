"""Choosing the backend and the kernels for a call."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, cast

from array_api_compat import is_writeable_array

from anyquant.common.arrays import Array, DType, device_of, dtype_name, is_lazy, namespace, size_of
from anyquant.dispatch.backend import REFERENCE, Backend, HostBackend
from anyquant.dispatch.kernels import DEFINITION, Kernels
from anyquant.dispatch.piecewise import PIECE, PIECEWISE
from anyquant.errors import AnyquantWarning, BackendError, PluginError
from anyquant.registry.entries import Entry, registry
from anyquant.scheme import Scheme

_chosen: ContextVar[str | None] = ContextVar("anyquant_backend", default=None)
_UNCHANGED = nullcontext()


def get_backend(name: str) -> Backend:
    try:
        return cast(Backend, registry().get("backends", name, BackendError))
    except PluginError as error:
        raise BackendError(f"backend {name!r} is unavailable: {unavailable(error)}") from error


def unavailable(error: PluginError) -> str:
    """Why an entry cannot be loaded, with the way to install a library that is missing."""
    cause = error.__cause__
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        return f"{cause}; install it with `pip install {cause.name.partition('.')[0]}`"
    return str(cause)


def host() -> HostBackend:
    return cast(HostBackend, get_backend("numpy"))


def chosen_backend() -> Backend | None:
    """The backend that the user asked for, if any."""
    name = _chosen.get() or os.environ.get("ANYQUANT_BACKEND")
    return get_backend(name) if name else None


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Run this thread's or task's calls on a backend, moving their arrays there.

    ``"reference"`` runs the definition on each array's own library; None changes nothing.
    """
    return _UNCHANGED if name is None else _using(name)


@contextmanager
def _using(name: str) -> Iterator[None]:
    get_backend(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def backends_for(kind: type) -> list[Entry]:
    """Those of the libraries that define this type or a base of it. No other is imported."""
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    entries = registry().entries("backends")
    return [
        entry
        for entry in entries
        if (entry.library or "").partition(".")[0] in libraries and _loaded(entry)
    ]


def _owner(x: Array) -> tuple[Backend, str | None]:
    memo, key = registry().memo, ("owner", type(x))
    if key not in memo:
        namespace(x)
        found: tuple[Backend, str | None] = (REFERENCE, None)
        for entry in backends_for(type(x)):
            if entry.value.owns(x):
                found = (entry.value, entry.library)
        memo[key] = found
    return cast(tuple[Backend, str | None], memo[key])


def backend_of(x: Array) -> Backend:
    """The backend of the library that ``x`` belongs to."""
    return _owner(x)[0]


# By array type: the backend's own ``fake_quantize``, once ``wraps_fake_quantize`` has said so.
WRAPPERS: dict[type, Callable[..., Array]] = {}


def wraps_fake_quantize(kind: type) -> bool:
    memo, key = registry().memo, ("wraps", kind)
    if key not in memo:
        memo[key] = False
        for entry in backends_for(kind):
            if entry.value.fake_quantize:
                WRAPPERS[kind], memo[key] = entry.value.fake_quantize, True
    return bool(memo[key])


# The mark of torch.compiler.assume_constant_result: that tracer calls this without looking inside.
wraps_fake_quantize._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve_dtype(dtype: str | DType, like: Array) -> DType:
    """A dtype, or its name, as the library of ``like`` spells it."""
    return backend_of(like).dtype(dtype if isinstance(dtype, str) else dtype_name(dtype), like)


def move(x: Array, backend: str | None, device: Any = None) -> Array:
    return (backend_of(x) if backend is None else get_backend(backend)).adopt(x, device)


def beside(x: Array, like: Array) -> Array:
    """``x`` in the library of ``like``, and on its device."""
    xp, device, x = namespace(like), device_of(like), backend_of(x).prepare(x)
    if namespace(x) is xp and device_of(x) == device:
        return x
    backend = backend_of(like)
    if backend is REFERENCE and namespace(x) is not xp:
        return xp.asarray(host().adopt(x), device=device)
    return backend.adopt(x, device)


def computed(x: Array) -> Array:
    """``x`` or, if it is lazy, its values on the host: state must not keep a growing graph."""
    return host().adopt(x) if is_lazy(x) else x


def place(x: Array, device: Any = None) -> Array:
    """``x`` ready for use, on the chosen backend if there is one, and on ``device``."""
    x = backend_of(x).prepare(x)
    chosen = chosen_backend()
    x = x if chosen is None else chosen.adopt(x)
    return x if device is None else move(x, None, device)


def working_on(x: Array) -> AbstractContextManager[Array]:
    """A context that gives ``x``, and in which new arrays are made on its device."""
    return backend_of(x).working_on(x)


def check_device(device: Any) -> None:
    """Fail now if files cannot be converted on the chosen backend's ``device``."""
    if device is not None and is_lazy(place(host().from_buffer(bytearray(1), "uint8", ()), device)):
        raise BackendError(f"device {device!r} holds no values, so nothing could be written")


def _candidates(x: Array) -> list[Entry]:
    library = _owner(x)[1]
    if library is None or chosen_backend() is REFERENCE:
        return []
    memo, key = registry().memo, ("kernels", library)
    if key not in memo:
        entries = reversed(registry().entries("kernels"))
        memo[key] = [entry for entry in entries if entry.library == library and _loaded(entry)]
    return cast(list[Entry], memo[key])


def select_kernels(x: Array, scheme: Scheme) -> tuple[str, Kernels]:
    """The name and the kernels that serve an array that is already placed."""
    for entry in _candidates(x):
        if entry.value.accepts(x, scheme):
            return entry.name, entry.value.serving(x, scheme)
    # Packed codes are up to eight times fewer than their values.
    long = 8 * size_of(x) > PIECE and not is_lazy(x) and is_writeable_array(namespace(x).asarray(0))
    return "reference", PIECEWISE if long else DEFINITION


def accelerated(operation: str, x: Array, *arguments: Any) -> Any:
    """The result of a plugin's operation from the first ``Kernels.custom`` that has it, or None.

    Arguments and results are arrays, ``Params``, plain values, and tuples of those.
    """
    results = (entry.value.custom(operation, x, *arguments) for entry in _candidates(x))
    return next((result for result in results if result is not None), None)


def kernels_for(x: Array, scheme: Scheme) -> Kernels:
    """The kernels that serve this array and scheme, or else the reference."""
    return select_kernels(x, scheme)[1]


_unloadable: set[tuple[str, str, str]] = set()


def _loaded(entry: Any) -> bool:
    """Load an entry, or warn once that the definition will do its work."""
    key = (entry.plugin, entry.kind, entry.name)
    if key in _unloadable:
        return False
    try:
        return entry.value is not None
    except PluginError as error:
        _unloadable.add(key)
        message = f"{error}. The reference runs instead: the same results, much more slowly."
        warnings.warn(message, AnyquantWarning, stacklevel=2)
        return False
