"""Collecting the errors that would stop a run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from anyquant.errors import AnyquantError, some_of


class Problems:
    """Raises each error at once in a real run, and collects the messages in a dry run."""

    def __init__(self, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self.messages: list[str] = []

    def add(self, error: AnyquantError) -> None:
        if not self.dry_run:
            raise error
        if str(error) not in self.messages:
            self.messages.append(str(error))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Pass any ``AnyquantError`` that the block raises to ``add``."""
        try:
            yield
        except AnyquantError as error:
            self.add(error)


def merged(notices: Iterable[str]) -> list[str]:
    """Join the notices of the form "layer: remark" that make one remark, in their first order."""
    layers = defaultdict[str, list[str]](list)
    for notice in notices:
        layer, colon, remark = notice.partition(": ")
        is_about_layer = colon and " " not in layer
        layers[remark if is_about_layer else notice] += [layer] if is_about_layer else []
    return [f"{some_of(names)}: {remark}" if names else remark for remark, names in layers.items()]
