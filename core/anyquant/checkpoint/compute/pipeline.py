"""Reading, computing and writing at the same time, with few pieces in memory."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyquant.checkpoint.sources.pieces import PIECE
from anyquant.dispatch.threads import get_num_threads, use_threads
from anyquant.errors import naming
from anyquant.ops.metrics import ErrorTotals
from anyquant.storage.layout import TensorInfo

_MOST_LANES = 4
_IN_FLIGHT = 6 * PIECE  # values


@dataclass
class Outcome:
    """What a tensor, or a piece of one, lost."""

    errors: ErrorTotals = field(default_factory=ErrorTotals)
    rounded: bool = False  # whether converting it rounded a scale

    def merge(self, other: "Outcome") -> None:
        self.errors.merge(other.errors)
        self.rounded |= other.rounded

    @property
    def record(self) -> "Record":
        return Record(self.errors.report().sqnr_db if self.errors.count else None, self.rounded)


class Record(NamedTuple):
    sqnr_db: float | None
    rounded: bool


class Piece(NamedTuple):
    info: TensorInfo
    size: int
    label: str  # starts the message of an error
    read: Callable[[], Any]
    compute: Callable[[Any], tuple[Any, Outcome]]


# This is called with a tensor's name, the work that is done, and the total.
Progress = Callable[[str, int, int], None]
# A planned tensor's pieces, each a multiple of so many rows; None asks for it whole.
Producer = Callable[[TensorInfo, int | None], Iterable[Piece]]


def results(
    pieces: Iterable[Piece], finish: Callable[[TensorInfo, Any], Any]
) -> Generator[tuple[Piece, Any, Outcome], None, None]:
    """Each piece, computed and finished, in order. The caller writes while the next are made."""
    threads = get_num_threads()
    # Small pieces spread better over cores side by side than each one does on its own.
    lanes = min(threads, _MOST_LANES)
    computing = threading.Semaphore(lanes)

    def run(piece: Piece) -> tuple[Piece, Any, Outcome]:
        value = piece.read()
        share = threads if 2 * piece.size > _IN_FLIGHT else threads // lanes
        with computing, use_threads(share), naming(piece.label):
            value, outcome = piece.compute(value)
            return piece, finish(piece.info, value), outcome

    waiting = deque[tuple[int, Future[tuple[Piece, Any, Outcome]]]]()
    pool = ThreadPoolExecutor(lanes + 1, "anyquant-piece")
    try:
        for piece in pieces:
            while waiting and (
                len(waiting) > 4 * lanes or piece.size + sum(n for n, _ in waiting) > _IN_FLIGHT
            ):
                yield waiting.popleft()[1].result()
            waiting.append((piece.size, pool.submit(contextvars.copy_context().run, run, piece)))
        while waiting:
            yield waiting.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
