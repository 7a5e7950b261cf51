"""Collecting the errors that would stop a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyquant.errors import AnyquantError


class Problems:
    """Raises each error at once in a real run, and collects the messages in a dry run."""

    def __init__(self, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self.found: list[str] = []

    def add(self, error: AnyquantError) -> None:
        if not self.dry_run:
            raise error
        if str(error) not in self.found:
            self.found.append(str(error))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Pass any ``AnyquantError`` that the block raises to ``add``."""
        try:
            yield
        except AnyquantError as error:
            self.add(error)
