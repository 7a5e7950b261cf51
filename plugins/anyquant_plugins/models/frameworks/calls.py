"""The arguments of a module's call, in any framework, and the way to end a pass early."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self


class EndOfPass(BaseException):
    """Ends a forward pass early. It is not an ``Exception``, so the model will not catch it."""


class Call(NamedTuple):
    """The arguments of one call of a module. The first one is taken to be its input."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def of(cls, batch: Any) -> Self:
        if isinstance(batch, Mapping):
            return cls((), dict(batch))
        return cls(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    @property
    def first(self) -> Any:
        return next(iter((*self.arguments, *self.keywords.values())), None)

    def with_first(self, x: Any) -> Self:
        if self.arguments:
            return self._replace(arguments=(x, *self.arguments[1:]))
        return self._replace(keywords={**self.keywords, next(iter(self.keywords)): x})

    def on(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.keywords)
