"""Damps a Hessian and factors it, for passing errors on and for solving by it."""

from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.calibration.methods.grid import slices

_RETRIES = 4
_SOLVED_AT_ONCE = 256


class Factor(NamedTuple):
    """A damped Hessian, permuted to ``order`` and factored as ``U D U^T``."""

    unit: Array  # The median of the diagonal, by which the Hessian was divided.
    damping: float
    order: Array
    feedback: Array  # U, which is upper triangular with a unit diagonal.
    residual: Array  # D's diagonal, in the columns' original order.

    def solve(self, right: Array) -> Array:
        """Multiply ``right`` by the inverse of the damped Hessian, as it was before ``unit``."""
        xp, upper = namespace(right), self.feedback
        x, parts = xp.take(right, self.order, axis=0), slices(right.shape[0], _SOLVED_AT_ONCE)
        inverses = [xp.linalg.inv(upper[part, part]) for part in parts]
        for part, inverse in zip(reversed(parts), reversed(inverses), strict=True):
            later = slice(part.stop, None)
            x[part, :] = inverse @ (x[part, :] - upper[part, later] @ x[later, :])
        x /= xp.take(self.residual, self.order)[:, None] * self.unit
        for part, inverse in zip(parts, inverses, strict=True):
            earlier = slice(part.start)
            x[part, :] = inverse.T @ (x[part, :] - upper[earlier, part].T @ x[earlier, :])
        return xp.take(x, xp.argsort(self.order), axis=0)


def damped(hessian: Array, unit: Array, damping: float) -> Array:
    xp = namespace(hessian)
    flat = xp.reshape(hessian, (-1,)) / unit
    flat[:: hessian.shape[0] + 1] += damping
    return xp.reshape(flat, hessian.shape)


def factorize(
    hessian: Array, damping: float, notices: list[str], in_place: bool = False
) -> Factor | None:
    """Factor the Hessian, or return None if it is degenerate.

    ``damping`` is relative to the diagonal's median, and grows tenfold each time Cholesky fails.
    With ``in_place`` the columns keep their order, as the blocks of a codec must.
    """
    xp, count = namespace(hessian), hessian.shape[0]
    energy = xp.linalg.diagonal(hessian)
    order, live = xp.argsort(-energy, stable=True), int(xp.sum(xp.astype(energy > 0, xp.int32)))
    unit = energy[int(order[live // 2])] * 1
    order = xp.sort(order) if in_place else order
    backwards = xp.flip(order)
    for added in (damping * 10**attempt for attempt in range(_RETRIES if live else 0)):
        try:
            # No copy has a name, so that at most two exist at once.
            lower = xp.linalg.cholesky(
                damped(xp.take(xp.take(hessian, backwards, axis=0), backwards, axis=1), unit, added)
            )
        except (ValueError, RuntimeError) as error:
            # Each library has its own LinAlgError. Torch's out-of-memory error is a RuntimeError.
            if not type(error).__name__.endswith("LinAlgError"):
                raise
            continue
        # Whatever is not finite in a row reaches its diagonal.
        if bool(xp.all(xp.isfinite(roots := xp.linalg.diagonal(lower) * 1))):
            if added > damping:
                notices.append(f"its inputs are degenerate; damping rose to {added:g}.")
            if live < count:
                notices.append("some input columns are always zero, and are rounded to nearest.")
            lower = xp.flip(lower, axis=(0, 1))
            feedback = lower / xp.flip(roots)  # This also lays out what may be a reversed view.
            residual = xp.take(roots**2, xp.argsort(backwards))
            return Factor(unit, added, order, feedback, residual)
    notices.append("its inputs are zero or degenerate, so it is rounded to nearest.")
    return None
