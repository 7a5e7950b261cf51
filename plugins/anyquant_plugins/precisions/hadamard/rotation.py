"""The Hadamard rotation on the Array API, as docs/files.md specifies it.

A sign is applied with ``where``. After a multiplication by -1 or 1, a compiler could fuse an
earlier multiplication with the next addition, which would change the last bit.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from anyquant.extend import Array, floats, namespace


def sign_bytes(count: int) -> bytes:
    """Return a byte for each position. One of 128 or more means that the value is negated."""
    return hashlib.shake_128(b"anyquant hadamard").digest(count)


def window_of(size: int) -> int:
    """Return the largest power of two that fits in a run."""
    return 1 << (size.bit_length() - 1)


@dataclass(frozen=True)
class Hadamard:
    """Negates random values of each run, and multiplies it by Sylvester's Hadamard matrix.

    A run whose length is no power of two is first mixed half with half. The longest power of two
    that fits is then rotated at its start, and again at its end.
    """

    size: int | None
    signed: bool = True
    orthogonal = True

    @property
    def name(self) -> str:
        return "h" if self.signed else "w"

    def forward(self, runs: Array) -> Array:
        def rotated(window: Array) -> Array:
            return _butterflies(self._flipped(window))

        size = runs.shape[1]
        if size == window_of(size):
            return rotated(runs)
        runs = _in_window(rotated, _halves_mixed(self._flipped(runs)), 0)
        return _in_window(rotated, runs, size - window_of(size))

    def inverse(self, runs: Array) -> Array:
        def restored(window: Array) -> Array:
            return self._flipped(_butterflies(window))

        size = runs.shape[1]
        if size == window_of(size):
            return restored(runs)
        runs = _in_window(restored, runs, size - window_of(size))
        return self._flipped(_halves_mixed(_in_window(restored, runs, 0)))

    def butterflies(self, size: int) -> list[tuple[int, int, list[float]]]:
        """Return ``forward`` as steps for a product to run, which may round differently.

        A step is a window's start, a distance, and a factor for each value in the window. After
        that product, values are added and subtracted at that distance and at each double of it.
        """
        signs = [-1 if self.signed and byte >= 128 else 1 for byte in sign_bytes(size)]
        window = window_of(size)
        inner = [sign / math.sqrt(window) for sign in signs[:window]]
        if size == window:
            return [(0, 1, inner)]
        mixing = [sign * math.sqrt(0.5) for sign in signs]
        return [(0, size // 2, mixing), (0, 1, inner), (size - window, 1, inner)]

    def _flipped(self, runs: Array) -> Array:
        if not self.signed:
            return runs
        xp = namespace(runs)
        negative = floats(tuple(sign_bytes(runs.shape[1])), runs) >= 128
        return xp.where(negative, -runs, runs)


def _butterflies(runs: Array) -> Array:
    """Add and subtract values that are 1, 2, 4 and so on apart, and divide by the size's root."""
    xp, (count, size) = namespace(runs), runs.shape
    for level in range(size.bit_length() - 1):
        pairs = xp.reshape(runs, (-1, 2, 2**level))
        first, second = pairs[:, 0, :], pairs[:, 1, :]
        runs = xp.stack([first + second, first - second], axis=1)
    return xp.reshape(runs, (count, size)) * math.sqrt(1 / size)


def _halves_mixed(runs: Array) -> Array:
    half = runs.shape[1] // 2
    first, second = runs[:, :half], runs[:, half : 2 * half]
    odd = [runs[:, -1:]] * (runs.shape[1] % 2)
    mixed = [(first + second) * math.sqrt(0.5), (first - second) * math.sqrt(0.5)]
    return namespace(runs).concat(mixed + odd, axis=1)


def _in_window(function: Callable[[Array], Array], runs: Array, start: int) -> Array:
    stop = start + window_of(runs.shape[1])
    inside = function(runs[:, start:stop])
    parts = [runs[:, :start], inside] if start else [inside, runs[:, stop:]]
    return namespace(runs).concat(parts, axis=1)
