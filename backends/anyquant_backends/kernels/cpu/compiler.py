"""The decorators that declare kernels, the functions that they call, and their records."""

import hashlib
import logging
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event  # Numba documents this module as its Event API.

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.numba_internals import (
    cached_dispatcher,
    compile_for_inlining,
    declare,
    give_type,
)

Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])


def record(kind: type[Record]) -> type[Record]:
    """Declare a NamedTuple that Python passes to kernels, and cache its Numba type.

    Numba would infer the type on every call, which takes longer than a small kernel runs. Array
    fields must be annotated as ``Array``, and hold flat, contiguous, writable arrays.
    """
    arrays = [i for i, hint in enumerate(kind.__annotations__.values()) if hint is Array]
    known: dict[Any, Any] = {}

    def numba_type(self: Any) -> Any:
        key = (type(self), *[self[index].dtype for index in arrays]) if arrays else type(self)
        if key not in known:
            known[key] = numba.types.BaseTuple.from_types(
                tuple(map(numba.typeof, self)), type(self)
            )
        return known[key]

    give_type(kind, numba_type)
    return kind


def kernel(function: Function) -> Function:
    """Compile a function with Numba, as a kernel that Python calls.

    The kernel releases the GIL and cannot allocate arrays. It is compiled on its first call, and
    cached on disk until a Python file in its folder or among the bundled CPU kernels changes.
    """
    # Numba notices edits only to a kernel's own file, but it names its cache after the kernel.
    # A hash of all the sources in that name therefore makes any edit invalidate the cache.
    function.__qualname__ += f"_{_fingerprint(Path(function.__code__.co_filename).parent)}"
    _kernels.add(function)
    return cast(Function, cached_dispatcher(function))


def helper(function: Function) -> Function:
    """Declare a function that is inlined into kernels. They must pass its arguments by position."""
    return _inlined(function, lambda _: function)


def by_record(**variants: Callable[..., Any]) -> Callable[..., Any]:
    """Return a helper that picks the variant named after its first argument's class or a base."""

    def variant(kind: type) -> Callable[..., Any]:
        return next(variants[base.__name__] for base in kind.__mro__ if base.__name__ in variants)

    def dispatch(*arguments: Any) -> Any:
        return variant(type(arguments[0]))(*arguments)

    return _inlined(dispatch, lambda kinds: variant(kinds[0].instance_class))


def _inlined(name: Function, body_for: Callable[[Any], Callable[..., Any]]) -> Function:
    def compiled_for(kinds: Any) -> Any:
        kinds = tuple(map(numba.types.unliteral, kinds))
        return compile_for_inlining(body_for(kinds), kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = compiled_for(signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    declare(name, lambda kinds: compiled_for(kinds).signature, lower)
    return name


def call_known(function: Any, kinds: Hashable, *arguments: Any) -> Any:
    """Call a kernel without Numba's type inference. ``kinds`` must decide the argument types."""
    if (entry := _entries.get((function, kinds))) is None:
        entry = _entries[function, kinds] = entry_point(function, arguments)
    return entry(*arguments)


def entry_point(function: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Return a kernel's code for arguments like these. It does not check their types again."""
    return cast(Callable[..., Any], function.compile(tuple(map(numba.typeof, arguments))))


_entries: dict[Hashable, Callable[..., Any]] = {}


class _Announcer(event.Listener):  # type: ignore[misc]
    """Logs a kernel's name when Numba starts to compile it."""

    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        if dispatcher.py_func in _kernels:
            logging.getLogger("anyquant.compiling").info(dispatcher.py_func.__name__)

    def on_end(self, _: Any) -> None:
        pass


_kernels: set[Callable[..., Any]] = set()
event.register("numba:compile", _Announcer())


@cache
def _fingerprint(folder: Path) -> str:
    paths = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources).hexdigest()[:12]
