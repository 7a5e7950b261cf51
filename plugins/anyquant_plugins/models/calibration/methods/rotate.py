"""Rotations that are folded into the weights, after QuaRot (Ashkboos et al., 2024).

A rotation spreads the few large channels of a stream over all of them, so that one scale for a
token wastes fewer levels.
"""

from dataclasses import dataclass

import numpy as np

import anyquant.extend as ax
from anyquant_plugins.models.calibration.methods.cross_layer import balance


def flat_rotation(size: int, random: np.random.Generator) -> ax.Array:
    """Return an orthogonal matrix with random signs, whose entries are all of about one size.

    It is a Hadamard matrix, times a Hartley matrix for the odd factor of the size.
    """
    odd = size // (size & -size)
    angles = 2 * np.pi / odd * np.outer(np.arange(odd), np.arange(odd))
    matrix = (np.cos(angles) + np.sin(angles)).astype(np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix * random.choice([-1, 1], size).astype(np.float32) / size**0.5


@dataclass(frozen=True)
class Rotate(ax.Rewrite):
    """Rotates the residual stream and each head's values, and balances the layers of each MLP.

    Args:
        seed: the seed of the random signs.
    """

    seed: int = 0

    def __post_init__(self) -> None:
        ax.check_number("seed", self.seed, lambda n: n >= 0 and n.is_integer(), "a whole number")

    def rewrite(self, streams: ax.Streams) -> None:
        random, rotated = np.random.default_rng(int(self.seed)), set[str]()
        for stream in streams.rotatable:
            stream.rotate(flat_rotation(stream.block, random))
            rotated.update(stream.producers)
        if rotated and not any(stream.producers[1:] for stream in streams.rotatable):
            streams.notices.append(
                "The residual stream cannot be rotated in this model, so only its values are."
            )
        # No rotation commutes with an MLP's gate, but a scale for each channel does.
        for stream in streams.scalable if rotated else ():
            is_norm = stream.writing(stream.producers[0]).shape[1] == 1
            if not is_norm and rotated.isdisjoint(stream.producers):
                balance(stream)
