"""A progress bar for one long call, which appears only on a terminal or in a notebook."""

import time
from collections.abc import Iterator
from importlib.util import find_spec

_PATIENCE_SECONDS = 2.0


def steps_of(count: int, step: int, description: str) -> Iterator[slice]:
    """Yield slices of ``range(count)``, and show the progress once they have taken a while."""
    steps = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for done, rows in enumerate(steps):
        if time.monotonic() > deadline and find_spec("rich"):  # A light installation lacks it.
            yield from _with_bar(steps, done, description)
            return
        yield rows


def _with_bar(steps: list[slice], done: int, description: str) -> Iterator[slice]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    options = {"total": len(steps), "completed": done, "transient": True, "disable": not is_seen}
    yield from track(steps[done:], escape(description), console=console, **options)  # type: ignore[arg-type]
