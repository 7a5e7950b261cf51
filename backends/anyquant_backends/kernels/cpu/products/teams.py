"""Runs a compiled kernel on several threads: ours, or those of another library's OpenMP runtime."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyquant import get_num_threads
from anyquant_backends.kernels.cpu import parallel

CACHE_LINE = 64
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Header(NamedTuple):
    """The start of the array of 64-bit integers that a kernel takes. Its own arguments follow."""

    next_row: int  # The first row that no thread has taken yet.
    stop: int
    chunk: int  # How many rows a thread takes at a time.
    scratch: int  # The first scratch memory that no thread has taken yet, or 0 to ask for its size.
    scratch_size: int  # For one thread.
    failed: int  # A kernel sets this if its input is not one that it can handle.
    numbered: int  # How many threads have taken a number.


_SCRATCH, _SCRATCH_SIZE, _FAILED = map(Header._fields.index, ("scratch", "scratch_size", "failed"))


class Kernel(NamedTuple):
    address: int
    call: Callable[[Any], int]
    library: Any  # This owns the machine code.


class Team:
    """Threads from our own pool."""

    grain = 2**20  # Waking one takes about as long as this many products.

    def __init__(self, size: Callable[[], int] = get_num_threads) -> None:
        self._size = size

    def threads_for(self, products: int) -> int:
        return 1 if products < 2 * self.grain else self._size()

    def run(
        self, kernel: Kernel, rows: range, chunk: int, threads: int, arguments: Sequence[int]
    ) -> bool:
        """Run the kernel on these rows, and return whether it succeeded."""
        values = (rows.start, rows.stop, chunk, 0, 0, 0, 0, *arguments)
        block = (ctypes.c_int64 * len(values))(*values)
        size = kernel.call(block)  # Without scratch memory, it only says how much it needs.
        block[_SCRATCH], block[_SCRATCH_SIZE] = _scratch.at_least(size * threads), size
        if threads == 1:
            kernel.call(block)
        else:
            self._run_together(kernel, block, threads)
        return not block[_FAILED]

    def _run_together(self, kernel: Kernel, block: Any, threads: int) -> None:
        parallel.run(lambda *_: kernel.call(block), [(0, 0)] * threads, threads)


class OpenMPTeam(Team):
    """An OpenMP runtime's threads. They spin between calls, so ours would compete with them."""

    grain = 2**15

    def __init__(self, size: Callable[[], int], library: ctypes.CDLL) -> None:
        super().__init__(size)
        self._parallel = library.GOMP_parallel
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None

    def _run_together(self, kernel: Kernel, block: Any, threads: int) -> None:
        self._parallel(kernel.address, block, threads, 0)

    def call(self, function: Callable[[], None], threads: int) -> None:
        """Call a Python function on each thread, and raise the first error of any."""
        errors: list[BaseException] = []

        def guarded(_: object) -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)

        self._parallel(_CALLBACK(guarded), None, threads, 0)
        if errors:
            raise errors[0]


def aligned_address(memory: np.ndarray) -> int:
    """Return the address of the first whole cache line in an array."""
    start = memory.ctypes.data
    return start + -start % CACHE_LINE


class _Scratch(threading.local):
    """The scratch memory for the calls that one Python thread makes."""

    size = address = 0

    def at_least(self, size: int) -> int:
        if size > self.size:
            self._memory = np.empty(size + CACHE_LINE, np.uint8)
            self.size, self.address = size, aligned_address(self._memory)
        return self.address


_scratch = _Scratch()
