"""Terminal output. Names come from untrusted files, so markup and escapes in them are inert."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from anyquant_plugins.models.printable import printable


def say(text: str = "", stream: TextIO | None = None) -> None:
    """Print a line, escaping control characters and those that the stream cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    encodable = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(encodable, file=stream, flush=True)


def complain(kind: str, text: str) -> None:
    say(f"{kind}: {text}", sys.stderr)


def announce_compiling() -> None:
    """Arrange to print one notice if a kernel has to be compiled, which explains the pause."""

    class Once(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            logger.removeHandler(self)
            say("Compiling kernels for this machine; later runs reuse them.", sys.stderr)

    logger = logging.getLogger("anyquant.compiling")
    logger.setLevel(logging.INFO)
    logger.addHandler(Once())


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print aligned columns, right-aligning those whose indices are in ``right``.

    Lines are never truncated or wrapped, so that they can be searched.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((c.rjust if i in right else c.ljust)(widths[i]) for i, c in enumerate(row))
        say("  " + "  ".join(padded).rstrip())


def print_json(value: Any) -> None:
    # JSON lacks NaN and infinity, which become null. An exact layer's SQNR is infinite.
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    # Flush now: a broken pipe ends the command quietly here, but prints an error at exit.
    print(json.dumps(finite, indent=2), flush=True)


@contextmanager
def progress_display(verb: str) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that draws a bar on a terminal, or else prints a line per 25%.

    Nothing is shown before the first call.
    """
    if not sys.stderr.isatty():
        shown = None

        def log(name: str, done: int, total: int) -> None:
            nonlocal shown
            if (quarter := 4 * done // max(total, 1)) != shown:
                shown = quarter
                say(f"{verb}: {25 * quarter}%", sys.stderr)

        yield log
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        verb,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("")

    def draw(name: str, done: int, total: int) -> None:
        bar.update(task, description=printable(name), completed=done, total=total)
        bar.start()

    try:
        yield draw
    finally:
        if bar.live.is_started:
            bar.stop()
