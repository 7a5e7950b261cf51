"""A product quantizer: each pair of values becomes the nearest of 256 points in the plane."""

import math
from dataclasses import dataclass

import anyquant as aq
from anyquant import extend as ax


def _point(index: int) -> list[float]:
    """Place points as a sunflower does its seeds, with the best density for normal values."""
    radius = math.sqrt(-3.6 * math.log(1 - (index + 0.5) / 256))
    angle = index * math.pi * (3 - math.sqrt(5))
    # Rounding hides the last bits, in which the mathematics libraries of two machines may differ.
    return [round(radius * wave(angle), 3) for wave in (math.cos, math.sin)]


POINTS = [_point(index) for index in range(256)]


@dataclass(frozen=True)
class Sunflower:
    name, size, nbytes = "sunflower", 2, 1

    def encode(self, blocks: ax.Array) -> ax.Array:
        xp, points = ax.namespace(blocks), ax.floats(POINTS, blocks)
        across, up = blocks[:, :1] - points[:, 0], blocks[:, 1:] - points[:, 1]
        return xp.astype(xp.argmin(across * across + up * up, axis=1, keepdims=True), xp.uint8)

    def decode(self, codes: ax.Array) -> ax.Array:
        xp = ax.namespace(codes)
        return xp.take(ax.floats(POINTS, codes), xp.astype(codes[:, 0], xp.int32), axis=0)


@aq.hookimpl
def anyquant_codecs(register: ax.Register) -> None:
    register("sunflower", Sunflower)
