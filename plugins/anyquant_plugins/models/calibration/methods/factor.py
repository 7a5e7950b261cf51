"""Damps a Hessian and factors it, for passing errors on and for solving by it."""

from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.calibration.methods.grid import slices

_RETRIES = 4
_PANEL = 256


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
        x, parts = xp.take(right, self.order, axis=0), slices(right.shape[0], _PANEL)
        inverses = [xp.linalg.inv(upper[part, part]) for part in parts]
        for part, inverse in zip(reversed(parts), reversed(inverses), strict=True):
            later = slice(part.stop, None)
            x[part, :] = inverse @ (x[part, :] - upper[part, later] @ x[later, :])
        x /= xp.take(self.residual, self.order)[:, None] * self.unit
        for part, inverse in zip(parts, inverses, strict=True):
            earlier = slice(part.start)
            x[part, :] = inverse.T @ (x[part, :] - upper[earlier, part].T @ x[earlier, :])
        return xp.take(x, xp.argsort(self.order), axis=0)


def damped(hessian: Array, unit: Array | float, damping: float) -> Array:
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
    for added in (damping * 10**attempt for attempt in range(_RETRIES if live else 0)):
        try:
            feedback, residual = _by_panels(hessian, order, unit, added)
        except (ValueError, RuntimeError) as error:
            # Each library has its own LinAlgError. Torch's out-of-memory error is a RuntimeError.
            if not type(error).__name__.endswith("LinAlgError"):
                raise
            continue
        # Whatever is not finite in a row reaches its diagonal.
        if bool(xp.all(xp.isfinite(residual))):
            if added > damping:
                notices.append(f"its inputs are degenerate; damping rose to {added:g}.")
            if live < count:
                notices.append("some input columns are always zero, and are rounded to nearest.")
            return Factor(unit, added, order, feedback, xp.take(residual, xp.argsort(order)))
    notices.append("its inputs are zero or degenerate, so it is rounded to nearest.")
    return None


def _by_panels(hessian: Array, order: Array, unit: Array, damping: float) -> tuple[Array, Array]:
    """Return U and D's diagonal, from the last columns back. Only U is as large as the Hessian."""
    xp = namespace(hessian)
    upper, residual = xp.zeros_like(hessian), xp.zeros_like(hessian[0, :])
    for part in reversed(slices(hessian.shape[0], _PANEL)):
        earlier, later = slice(part.start), slice(part.stop, None)
        panel = xp.take(xp.take(hessian, order[part], axis=0), order[: part.stop], axis=1) / unit
        panel -= (upper[part, later] * residual[later]) @ upper[: part.stop, later].T
        square = damped(panel[:, part], 1, damping)
        root = xp.flip(xp.linalg.cholesky(xp.flip(square, axis=(0, 1))), axis=(0, 1))
        diagonal = xp.linalg.diagonal(root)
        upper[part, part], residual[part] = root / diagonal, diagonal**2
        if not (part.start and xp.all(xp.isfinite(diagonal))):
            break
        upper[earlier, part] = xp.linalg.solve(root * diagonal, panel[:, earlier]).T
    return upper, residual
