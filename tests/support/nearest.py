"""Checks a search against all the scores, in float64."""

import numpy as np


def embeddings(count, width, seed=0):
    """Return vectors of several lengths around a common point, as real embeddings are."""
    random = np.random.default_rng(seed)
    spread = random.standard_normal((count, width)) * random.uniform(0.7, 1.3, (count, 1))
    return (spread + np.cos(np.arange(width))).astype(np.float32)


def values_of(q):
    if not isinstance(q, dict):
        return np.asarray(q, np.float64)
    values = values_of(q["vectors"])
    values[:, : len(q["centre"])] += q["centre"]
    return values


def assert_nearest(scores, rows, x, vectors, metric, allowed=None):
    x = np.pad(x.astype(np.float64), ((0, 0), (0, vectors.shape[1] - x.shape[1])))
    every = x @ vectors.T
    if metric == "cosine":
        every /= np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(vectors, axis=1))
    elif metric == "euclidean":
        every, scores = -np.linalg.norm(x[:, None] - vectors, axis=2), -scores
    tolerance = 3e-6 * np.abs(every).max()
    every = every if allowed is None else np.where(allowed, every, -np.inf)
    np.testing.assert_allclose(scores, -np.sort(-every)[:, : rows.shape[1]], 0, tolerance)
    np.testing.assert_allclose(scores, np.take_along_axis(every, rows, 1), 0, tolerance)
    assert all(len(set(own)) == len(own) for own in rows.tolist())
