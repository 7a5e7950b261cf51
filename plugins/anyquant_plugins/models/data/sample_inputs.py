"""The inputs on which the bundled verifiers run models. They are the same on every run."""

import numpy as np
from numpy.typing import NDArray

SENTENCES = (
    "The ferry leaves the harbour at seven, and the crossing takes two hours in calm weather.",
    "Most of the passengers sleep, while a few stand on deck and watch the islands go by.",
    "In winter the timetable changes, because the northern channel is often closed by ice.",
    "A bridge has been planned for many years, but nobody on the island expects to see it built.",
)


def noise(*shape: int) -> NDArray[np.float32]:
    """Return standard normal values, which is the range that processors give images and sound."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(limit: int, *shape: int, least: int = 0) -> NDArray[np.int64]:
    return np.random.default_rng(shape).integers(least, limit, shape, np.int64)
