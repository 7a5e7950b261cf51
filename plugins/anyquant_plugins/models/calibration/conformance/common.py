"""What the checks of layer methods, block methods and rewrites share."""

from collections.abc import Mapping
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_keywords
from anyquant.dispatch.lookup import host
from anyquant.errors import OptionError
from anyquant.methods.lookup import method_name
from anyquant.registry.entries import registry
from anyquant.testing import samples
from anyquant.testing.rules import require, require_same
from anyquant_plugins.models.calibration.chain import Step

SCHEMES = ("int4-g32", "uint3-row", "fp8_e4m3", "int4-row-h32")


def step_of(method: Any, kind: str, member: str, options: Mapping[str, Any]) -> Step:
    """Return the method as a step of a chain. Raise if it is of another kind or lacks an option."""
    step, name = Step(method, dict(options)), method_name(method)
    if not hasattr(step.source, member):
        known = ", ".join(entry.name for entry in registry().entries(kind))
        raise OptionError(f"{name!r} is not one of the {kind.replace('_', ' ')}, such as {known}")
    if isinstance(step.source, type):
        check_keywords(f"method {name!r}", step.source, options)
    elif options:
        raise OptionError(f"give {next(iter(options))!r} to {name} when you create it")
    step.made()
    return step


class Loans:
    """Hands out copies of host arrays on a library, and can tell whether they were changed."""

    def __init__(self, backend: str) -> None:
        self._backend, self._lent = backend, list[tuple[Array, Array, str]]()

    def lend(self, x: Array | None, what: str) -> Array:
        if x is None:
            return None
        self._lent.append((samples.copy_on(self._backend, x), x, what))
        return self._lent[-1][0]

    def take(self, x: Array, what: str) -> Array:
        """Return a method's array on the host. It must be of the library that it was given."""
        given = self._lent[0][0]
        problem = f"{what} is of {namespace(x).__name__}, not of {namespace(given).__name__}"
        require(namespace(x) is namespace(given), problem)
        return host().adopt(x)

    def require_unmodified(self) -> None:
        for given, original, what in self._lent:
            require_same(given, original, what)
