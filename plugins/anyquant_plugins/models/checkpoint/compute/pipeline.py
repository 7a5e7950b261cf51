"""A thread pipeline that overlaps reading, computing and writing, with few pieces in memory."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyquant.dispatch.threads import get_num_threads, use_threads
from anyquant.errors import naming
from anyquant.ops.metrics import ErrorTotals
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.record import RecordEntry
from anyquant_plugins.models.checkpoint.sources.pieces import PIECE

_MOST_WORKERS = 4
_IN_FLIGHT = 6 * PIECE  # This is the most values that queued pieces may hold together.


@dataclass
class Outcome:
    """The quantization error of a tensor, or of one piece of it."""

    errors: ErrorTotals = field(default_factory=ErrorTotals)
    rounded: bool = False  # This is true if converting to another scheme rounded a scale.
    # This is the record's entry for a whole tensor that calibration or a rewrite has changed.
    entry: RecordEntry | None = None

    def merge(self, other: "Outcome") -> None:
        self.errors.merge(other.errors)
        self.rounded |= other.rounded
        self.entry = other.entry

    @property
    def summary(self) -> "OutcomeSummary":
        if not self.errors.count:
            return OutcomeSummary(None, self.rounded, str(self.entry or ""))
        error = self.errors.report()
        entry = self.entry or RecordEntry.of("rounded", error.mse, error.max_error)
        return OutcomeSummary(error.sqnr_db, self.rounded, str(entry))


class OutcomeSummary(NamedTuple):
    """What the journal and the report keep of a tensor's ``Outcome``."""

    sqnr_db: float | None
    rounded: bool
    entry: str = ""  # This is the tensor's entry in the output's record. A copy has none.


class PieceTask(NamedTuple):
    """Some rows of a planned tensor, or all of it, with the functions that read and compute it."""

    info: TensorInfo
    size: int
    label: str  # Error messages about the piece start with this.
    read: Callable[[], Any]
    compute: Callable[[Any], tuple[Any, Outcome]]
    packing: int = 1  # This many of its values take the memory of one float.

    @property
    def load(self) -> int:
        return self.size // self.packing


# This is called with a tensor's name, the work that is done, and the total.
Progress = Callable[[str, int, int], None]


def one_of(progress: Progress, number: int, count: int) -> Progress:
    """Return the callback for one of ``count`` equal parts of the work."""
    return lambda name, done, total: progress(name, number * total + done, count * total)


# This returns a tensor's pieces, each a multiple of the given rows. None asks for a single piece.
Producer = Callable[[TensorInfo, int | None], Iterable[PieceTask]]


def results(
    pieces: Iterable[PieceTask], finish: Callable[[TensorInfo, Any], Any]
) -> Generator[tuple[PieceTask, Any, Outcome], None, None]:
    """Yield the pieces' results in order. Later pieces are computed while the caller writes."""
    threads = get_num_threads()
    # Several small pieces at once use the cores better than one piece that is split over threads.
    workers = min(threads, _MOST_WORKERS)
    computing = threading.Semaphore(workers)

    def run(piece: PieceTask) -> tuple[PieceTask, Any, Outcome]:
        value = piece.read()
        share = threads if 2 * piece.load > _IN_FLIGHT else threads // workers
        with computing, use_threads(share), naming(piece.label):
            value, outcome = piece.compute(value)
            return piece, finish(piece.info, value), outcome

    waiting = deque[tuple[int, Future[tuple[PieceTask, Any, Outcome]]]]()
    pool = ThreadPoolExecutor(workers + 1, "anyquant-piece")
    try:
        for piece in pieces:
            while waiting and (
                len(waiting) > 4 * workers or piece.load + sum(n for n, _ in waiting) > _IN_FLIGHT
            ):
                yield waiting.popleft()[1].result()
            waiting.append((piece.load, pool.submit(contextvars.copy_context().run, run, piece)))
        while waiting:
            yield waiting.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
