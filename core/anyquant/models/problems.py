"""What stands in a run's way."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyquant.errors import AnyquantError


class Problems:
    """A real run stops at the first; a dry run goes on, to list them all."""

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
        try:
            yield
        except AnyquantError as error:
            self.add(error)
