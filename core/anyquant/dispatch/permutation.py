"""The transform that holds GPTQ's activation order: each row's values in another order."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anyquant.common.arrays import Array, device_of, is_lazy, is_on_device, namespace
from anyquant.dispatch.lookup import beside, host
from anyquant.errors import SchemeError


@dataclass(frozen=True, repr=False)
class Permutation:
    """Position i of a row takes the value at ``order[i]``, so that scattered groups become blocks.

    Args:
        encoded: the order as little-endian int32 in base64, which is how files store it.
    """

    encoded: str

    name = "p"
    orthogonal = True

    def __post_init__(self) -> None:
        try:
            xp, order = namespace(self.order), self.order
        except (TypeError, ValueError) as error:
            raise SchemeError(f"a permutation is int32 in base64: {error}") from None
        if not self.size or not xp.all(xp.sort(order) == xp.arange(self.size)):
            raise SchemeError("a permutation must hold each position once")

    @classmethod
    def of(cls, order: Array) -> "Permutation":
        """Return the permutation of a vector of integers on the host."""
        xp = namespace(order)
        return cls(b64encode(host().to_buffer(xp.astype(order, xp.int32))).decode())

    def __reduce__(self) -> tuple[Any, ...]:
        return Permutation, (self.encoded,)

    def __repr__(self) -> str:
        return f"<Permutation of {self.size} values>"

    @cached_property
    def order(self) -> Array:
        return host().from_buffer(bytearray(b64decode(self.encoded, validate=True)), "int32", (-1,))

    @cached_property
    def positions(self) -> Array:
        """The position that each value moves to."""
        xp = namespace(self.order)
        return xp.astype(xp.argsort(self.order), xp.int32)

    @property
    def size(self) -> int:
        return len(self.order)

    def forward(self, runs: Array) -> Array:
        return self._taken(runs, "order")

    def inverse(self, runs: Array) -> Array:
        return self._taken(runs, "positions")

    def _taken(self, runs: Array, which: str) -> Array:
        key = which, namespace(runs), str(device_of(runs))
        if (indices := self._uploaded.get(key)) is None:
            indices = beside(getattr(self, which), runs)
            if is_on_device(runs) and not is_lazy(runs):  # A tracer must not outlive its trace.
                self._uploaded[key] = indices
        return namespace(runs).take(runs, indices, axis=1)

    @cached_property
    def _uploaded(self) -> dict[tuple[Any, ...], Array]:
        return {}
