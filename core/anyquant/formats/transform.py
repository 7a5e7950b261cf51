"""The protocol of a transform, and looking one up by the suffix of a scheme's name."""

from typing import Protocol, runtime_checkable

from anyquant.common.arrays import Array
from anyquant.errors import PluginError, SchemeError
from anyquant.registry.entries import registry


@runtime_checkable
class Transform(Protocol):
    """An invertible linear map of runs of values, which is applied before they are rounded.

    It must be hashable. Write it as a fixed order of additions, with no matrix product or ``sum``,
    so that it gives the same bits in every library.
    """

    @property
    def name(self) -> str:
        """The letters that start its suffix in a scheme's name, such as the h of ``-h128``."""

    @property
    def size(self) -> int | None:
        """The number of values in a run, or None if each row is one run, whatever its width."""

    @property
    def orthogonal(self) -> bool:
        """Whether its inverse is its transpose. Products and gradients are faster if so."""

    def __hash__(self) -> int: ...

    def forward(self, runs: Array) -> Array:
        """Map a float32 matrix with a run in each row to another of the same shape."""

    def inverse(self, runs: Array) -> Array:
        """Undo ``forward``."""


def suffix_of(transform: Transform) -> str:
    return f"-{transform.name}{transform.size or 'row'}"


def get_transform(name: str, size: int | None) -> Transform:
    """Return the registered transform of this name, for runs of ``size`` values or whole rows."""
    transform = registry().get("transforms", name, SchemeError)(size)
    if not isinstance(transform, Transform) or (transform.name, transform.size) != (name, size):
        raise PluginError(
            f"the transform {name!r} was asked for size {size}, and gave {transform!r}"
        )
    return transform
