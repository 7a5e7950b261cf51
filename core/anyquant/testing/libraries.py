"""Lets a check or a test name any Array API library, whether or not it has a backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.backend import Backend
from anyquant.dispatch.lookup import get_backend, host
from anyquant.errors import BackendError
from anyquant.registry.entries import registry
from anyquant.testing.samples import registered

Arguments = ParamSpec("Arguments")


class PlainLibrary(Backend):
    """Moves arrays to a library that has no backend, where the reference then runs."""

    def __init__(self, name: str) -> None:
        if not (str(name).replace(".", "_").isidentifier() and find_spec(name.partition(".")[0])):
            known = ", ".join(entry.name for entry in registry().entries("backends"))
            raise BackendError(
                f"unknown backend {name!r}; name an installed Array API library, or one of {known}"
            )
        try:
            module = import_module("dask.array" if name == "dask" else name)
            self._xp = namespace(module.asarray([0.0]))
        except (ImportError, AttributeError, TypeError) as error:
            raise BackendError(f"{name} is not an Array API library: {error}") from error
        # NumPy can read arrays on this library's default device, so NumPy calls would go unnoticed.
        self._device = module.Device("device1") if name == "array_api_strict" else None

    def owns(self, x: Array) -> bool:
        return namespace(x) is self._xp

    def adopt(self, x: Array, device: Any = None) -> Array:
        if not self.owns(x):
            x = self._xp.asarray(host().adopt(x), device=self._device)
        return super().adopt(x, device)


@contextmanager
def library(name: str) -> Iterator[Backend]:
    """Yield the backend of this name. A library without one gets one for the duration."""
    if registry().find("backends", name):
        yield get_backend(name)
    else:
        with (
            registered("backends", name, PlainLibrary(name), f"anyquant.testing.{name}"),
            _without_planning() if name == "dask" else nullcontext(),
        ):
            yield get_backend(name)


def _without_planning() -> Any:
    """On arrays this small, Dask's threads and graph optimization cost more than the work."""
    settings = {"scheduler": "synchronous", "array_optimize": lambda graph, keys, **_: graph}
    return import_module("dask").config.set(settings)


def on_any_library(check: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Let the ``backend`` keyword of a check name a library."""

    @wraps(check)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        with library(str(options.get("backend", "numpy"))):
            check(*arguments, **options)

    return run
