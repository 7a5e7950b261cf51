"""Chooses the backend and the kernels for a call."""

import os
import warnings
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from array_api_compat import is_writeable_array

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    NAMESPACE_SOURCES,
    Array,
    DType,
    Shape,
    device_of,
    dtype_name,
    is_lazy,
    is_on_device,
    namespace,
    size_of,
    widen,
)
from anyquant.common.options import is_integer
from anyquant.common.waits import is_unreadable
from anyquant.dispatch.backend import REFERENCE, Backend, HostBackend
from anyquant.dispatch.kernels import DEFINITION, Kernels
from anyquant.dispatch.nested import each_leaf
from anyquant.dispatch.piecewise import PIECE, PIECEWISE
from anyquant.errors import AnyquantWarning, BackendError, PluginError, SchemeError
from anyquant.registry.entries import Entry, registry
from anyquant.scheme import Params, Scheme

_chosen: ContextVar[str | None] = ContextVar("anyquant_backend", default=None)
_UNCHANGED = nullcontext()
# Several libraries may have one device. These are asked for it in this order, and then any others.
_RANKS = {"numpy": -4, "torch": -3, "cupy": -2, "jax": -1}


def get_backend(name: str) -> Backend:
    try:
        return cast(Backend, registry().get("backends", name, BackendError))
    except PluginError as error:
        raise BackendError(f"backend {name!r} is unavailable: {unavailable(error)}") from error


def unavailable(error: PluginError) -> str:
    """Explain why an entry cannot be loaded, and how to install a missing library."""
    cause = error.__cause__
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        return f"{cause}; install it with `pip install {cause.name.partition('.')[0]}`"
    return str(cause)


def host() -> HostBackend:
    return cast(HostBackend, get_backend("numpy"))


def chosen_backend() -> Backend | None:
    """Return the backend set by ``use_backend`` or ``ANYQUANT_BACKEND``, if any."""
    name = _chosen.get() or os.environ.get("ANYQUANT_BACKEND")
    return get_backend(name) if name else None


def use_backend(name: str | None) -> AbstractContextManager[None]:
    """Run the calls in a ``with`` block on one backend, and move their arrays to it.

    The choice applies only to the current thread or asyncio task.

    Args:
        name: a backend such as ``"numpy"``, ``"torch"`` or ``"cupy"``. ``"reference"`` runs the
            reference implementation in each array's own library. None changes nothing.

    Returns:
        A context manager. One that is never entered gives a warning.

    Raises:
        BackendError: on entering the block, if the backend is unknown or cannot be loaded.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> with aq.use_backend("reference"):
        ...     aq.which_kernels(np.ones(64, np.float32), "int8")
        'reference'
    """
    return _UNCHANGED if name is None else _Choice(name)


class _Choice:
    """The result of ``use_backend``, which warns if it is dropped without having been used."""

    _is_used = False

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._is_used = True
        get_backend(self._name)
        self._token = _chosen.set(self._name)

    def __exit__(self, *error: object) -> None:
        _chosen.reset(self._token)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._is_used = True

        @wraps(function)
        def on_backend(*arguments: Any, **options: Any) -> Any:
            with _Choice(self._name):
                return function(*arguments, **options)

        return on_backend

    def __repr__(self) -> str:  # A notebook keeps a cell's result, and shows this instead.
        return (
            f"use_backend({self._name!r}) has no effect outside a `with` statement; write "
            f"`with aq.use_backend({self._name!r}):`, or set ANYQUANT_BACKEND"
        )

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn(repr(self), AnyquantWarning, stacklevel=2)


def backends_for(kind: type) -> list[Entry]:
    """Return the backends of the libraries that define a type or its bases. Import no others."""
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    entries = registry().entries("backends")
    return [
        entry
        for entry in entries
        if (entry.library or "").partition(".")[0] in libraries and _loaded(entry)
    ]


def _supplying_namespaces(kind: type) -> tuple[Backend, ...]:
    return tuple(entry.value for entry in backends_for(kind) if entry.value.namespace is not None)


_supplying_namespaces._dynamo_marked_constant = True  # type: ignore[attr-defined]
NAMESPACE_SOURCES.append(_supplying_namespaces)


def _owner(x: SupportsArrayAPI) -> tuple[Backend, str | None]:
    owner: tuple[Backend, str | None] | None = registry().memo.get(type(x))
    if owner is None:
        namespace(x)
        owner = (REFERENCE, None)
        for entry in backends_for(type(x)):
            if entry.value.owns(x):
                owner = (entry.value, entry.library)
        registry().memo[type(x)] = owner
    return owner


def backend_of(x: SupportsArrayAPI) -> Backend:
    """Return the backend of the library that ``x`` belongs to."""
    return _owner(x)[0]


# Maps an array type to its backend's own ``fake_quantize``. ``wraps_fake_quantize`` fills it.
WRAPPERS: dict[type, Callable[..., Array]] = {}


def wraps_fake_quantize(kind: type) -> bool:
    memo, key = registry().memo, ("wraps", kind)
    if key not in memo:
        memo[key] = False
        for entry in backends_for(kind):
            if entry.value.fake_quantize:
                WRAPPERS[kind], memo[key] = entry.value.fake_quantize, True
    return bool(memo[key])


# This is what torch.compiler.assume_constant_result sets, so that Dynamo does not trace the call.
wraps_fake_quantize._dynamo_marked_constant = True  # type: ignore[attr-defined]


def resolve_dtype(dtype: str | DType, like: SupportsArrayAPI) -> DType:
    """Convert a dtype, or its name, to the dtype object of the library of ``like``."""
    return backend_of(like).dtype(dtype if isinstance(dtype, str) else dtype_name(dtype), like)


def move(x: SupportsArrayAPI, backend: str | None, device: Any = None) -> Array:
    return (backend_of(x) if backend is None else get_backend(backend)).adopt(x, device)


def beside(x: Array, like: SupportsArrayAPI) -> Array:
    """Move ``x`` to the library and device of ``like``, as float32 if that has no float64."""
    xp, device, x = namespace(like), device_of(like), backend_of(x).prepare(x)
    if namespace(x) is xp and device_of(x) == device:
        return x
    backend = backend_of(like)
    if backend is REFERENCE and namespace(x) is not xp:
        return xp.asarray(host().adopt(x), device=device)
    try:
        return backend.adopt(x, device)
    except BackendError:
        if dtype_name(x.dtype) != "float64":
            raise
    return backend.adopt(widen(x), device)


def computed(x: SupportsArrayAPI) -> Array:
    """Compute a lazy array on the host, so that stored state holds no growing task graph."""
    return host().adopt(x) if is_lazy(x) else x


def place(x: SupportsArrayAPI, device: Any = None) -> Array:
    """Prepare ``x`` for computing, and move it to the chosen backend and ``device``, if any.

    Where no backend is chosen, a NumPy array goes to the first one that has the device.
    """
    x = backend_of(x).prepare(x)
    chosen = chosen_backend()
    x = x if chosen is None else chosen.adopt(x)
    if device is None:
        return x
    is_free = chosen in (None, REFERENCE) and _owner(x)[1] == "numpy"
    return (backend_with(device) if is_free else backend_of(x)).adopt(x, device)


def backend_with(device: Any, preferred: Container[str] = ()) -> Backend:
    """Return the first backend that has ``device``. The ``preferred`` libraries are asked first."""
    probe, known = host().from_buffer(bytearray(1), "uint8", ()), {}
    entries = {
        entry.name: entry.library for entry in registry().entries("backends") if entry.library
    }
    for name in sorted(entries, key=lambda n: (entries[n] not in preferred, _RANKS.get(n, 0))):
        try:
            backend = get_backend(name)
            known[name] = backend.devices()
            if isinstance(device, str) or is_device_object(device):
                backend.adopt(probe, device)
                return backend
        except BackendError:
            continue
    choices = "; ".join(f"{name} has {', '.join(own)}" for name, own in known.items() if own)
    raise BackendError(f"no backend has the device {device!r}: {choices}")


def is_device_object(value: object) -> bool:
    kinds = " ".join(kind.__name__.lower() for kind in type(value).__mro__)
    return is_integer(value) or "device" in kinds or "sharding" in kinds


def working_on(x: SupportsArrayAPI) -> AbstractContextManager[Array]:
    """Return a context that yields ``x``, and in which new arrays are made on its device."""
    return backend_of(x).working_on(x)


def run_on_host(function: Callable[..., Any], x: SupportsArrayAPI, *arguments: Any) -> Any:
    """Return ``function(x, *arguments)``, from NumPy's views of the arrays if there are any.

    It is for work of many steps, each of which is quicker there. Code from outside the package
    must not be run this way, since it may need the user's own arrays.
    """
    backend = backend_of(x)
    if not backend.has_host_views(x, *arguments) or (chosen := chosen_backend()) is REFERENCE:
        return function(x, *arguments)
    with use_backend(None if chosen is None else "numpy"):
        return backend.on_host_views(function, x, *arguments)


def check_device(device: Any) -> None:
    """Raise if ``place`` cannot use ``device``, or if that device holds no values."""
    if device is not None and is_lazy(place(host().from_buffer(bytearray(1), "uint8", ()), device)):
        raise BackendError(f"device {device!r} holds no values, so nothing could be written")


def _candidates(x: SupportsArrayAPI) -> list[Entry]:
    library = _owner(x)[1]
    if library is None or chosen_backend() is REFERENCE:
        return []
    memo, key = registry().memo, ("kernels", library)
    if key not in memo:
        entries = reversed(registry().entries("kernels"))
        memo[key] = [entry for entry in entries if entry.library == library and _loaded(entry)]
    found: list[Entry] = memo[key]
    return found


def select_kernels(x: SupportsArrayAPI, scheme: Scheme) -> tuple[str, Kernels]:
    """Return the name and the kernels for an array that ``place`` has already prepared."""
    if scheme.has_runs:  # A backend's kernels never see a transform or a codec in a scheme.
        from anyquant.dispatch.codecs import CODEC_KERNELS

        if scheme.transform is not None:
            raise SchemeError(f"this call cannot apply the transform of {scheme}")
        return "codec", CODEC_KERNELS
    for entry in _candidates(x):
        if entry.value.accepts(x, scheme):
            return entry.name, entry.value.serving(x, scheme)
    # x may be packed codes, which hold up to eight values per byte.
    long = 8 * size_of(x) > PIECE and not is_lazy(x) and is_writeable_array(namespace(x).asarray(0))
    return "reference", PIECEWISE if long else DEFINITION


def accelerated(operation: str, x: SupportsArrayAPI, *arguments: Any) -> Any:
    """Run a plugin's operation on the first kernels for ``x`` whose ``custom`` implements it.

    Return None if there are none. Arguments and results are arrays, ``Params``, plain values,
    and tuples of those.
    """
    results = (entry.value.custom(operation, x, *arguments) for entry in _candidates(x))
    return next((result for result in results if result is not None), None)


def searched(operation: str, x: SupportsArrayAPI, *arguments: Any) -> Any:
    """Do what ``accelerated`` does, for a search that the host's kernels run faster than a GPU."""
    result = accelerated(operation, x, *arguments)
    if result is not None or not is_on_device(x) or is_unreadable(x):
        return result
    if chosen_backend() is REFERENCE:
        return None
    copies = each_leaf((x, *arguments), lambda v: host().adopt(v) if hasattr(v, "ndim") else v)
    return each_leaf(accelerated(operation, *copies), lambda array: beside(array, x))


def kernel_product(
    x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
) -> Array | None:
    """Return the result of ``Kernels.multiply`` from any kernels that can give it, or None."""
    others = (entry.value.multiply_any for entry in _candidates(x))
    for multiply in (kernels_for(data, scheme).multiply, *others):
        if (product := multiply(x, data, shape, scheme, params)) is not None:
            return product
    return None


def kernels_for(x: SupportsArrayAPI, scheme: Scheme) -> Kernels:
    """Return the kernels that accept this array and scheme, or else the reference kernels."""
    return select_kernels(x, scheme)[1]


_unloadable: set[tuple[str, str, str]] = set()


def _loaded(entry: Any) -> bool:
    """Load an entry and return whether that worked. Warn the first time that it fails."""
    key = (entry.plugin, entry.kind, entry.name)
    if key in _unloadable:
        return False
    try:
        return entry.value is not None
    except PluginError as error:
        _unloadable.add(key)
        message = f"{error}. The reference runs instead. It gives the same results but is slower."
        warnings.warn(message, AnyquantWarning, stacklevel=2)
        return False
