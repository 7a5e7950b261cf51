"""GPTQ (Frantar et al., 2022): each column's rounding error is passed on to the later ones.

Scales are searched first and stay fixed. Columns can therefore be rounded in decreasing order of
the Hessian's diagonal (activation order) without a permutation being stored.
"""

from dataclasses import dataclass
from typing import NamedTuple

import anyquant as aq
from anyquant.common.arrays import Array, device_of, namespace
from anyquant.common.options import check_number
from anyquant_plugins.models.calibration.layer_method import LayerMethod, Problem
from anyquant_plugins.models.calibration.methods.grid import SWEEP, WeightGrid, transposed
from anyquant_plugins.models.calibration.methods.run_codes import codes_for

_RETRIES = 4


class Factor(NamedTuple):
    """A damped Hessian, permuted to ``order`` and factored as ``U D U^T``."""

    hessian: Array
    unit: Array  # The median of the diagonal, by which the Hessian was divided.
    order: Array
    feedback: Array  # U, which is upper triangular with a unit diagonal.
    residual: Array  # D's diagonal, in the columns' original order.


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
    unit = energy[int(order[live // 2])]
    order = xp.sort(order) if in_place else order
    identity, backwards = xp.eye(count, dtype=xp.float32, device=device_of(hessian)), xp.flip(order)
    for attempt in range(_RETRIES if live else 0):
        damped = hessian / unit + identity * (damping * 10**attempt)
        try:
            lower = xp.linalg.cholesky(
                xp.take(xp.take(damped, backwards, axis=0), backwards, axis=1)
            )
        except (ValueError, RuntimeError) as error:
            # Each library has its own LinAlgError. Torch's out-of-memory error is a RuntimeError.
            if not type(error).__name__.endswith("LinAlgError"):
                raise
            continue
        if bool(xp.all(xp.isfinite(lower))):
            if attempt:
                notices.append(
                    f"its inputs are degenerate; damping rose to {damping * 10**attempt:g}."
                )
            if live < count:
                notices.append("some input columns are always zero, and are rounded to nearest.")
            feedback = xp.flip(lower / xp.linalg.diagonal(lower), axis=(0, 1))
            residual = xp.take(xp.linalg.diagonal(lower) ** 2, xp.argsort(backwards))
            return Factor(damped, unit, order, feedback, residual)
    notices.append("its inputs are zero or degenerate, so it is rounded to nearest.")
    return None


def round_in_turn(weight: Array, grid: WeightGrid, factor: Factor) -> Array:
    """Round a transposed weight column by column, passing errors on, and return its levels."""
    xp, count, passed = namespace(weight), weight.shape[0], transposed(factor.feedback)
    weight = xp.take(weight, factor.order, axis=0)
    levels, errors = xp.empty_like(weight), xp.zeros_like(weight)
    for start in range(0, count, SWEEP):
        part = slice(start, min(start + SWEEP, count))
        wanted = weight[part, :] + passed[part, :start] @ errors[:start, :]
        levels[part, :], errors[part, :] = grid.sweep(
            factor.order[part], wanted, weight[part, :], passed[part, part]
        )
    return xp.take(levels, xp.argsort(factor.order), axis=0)


@dataclass(frozen=True)
class Gptq(LayerMethod):
    """GPTQ. ``damping`` times the median of the Hessian's diagonal is added to that diagonal."""

    damping: float = 0.01

    def __post_init__(self) -> None:
        check_number("damping", self.damping, lambda share: 0 < share < 1e6, "a positive number")

    def solve(self, problem: Problem) -> aq.QuantizedTensor:
        by_blocks = problem.scheme.codec is not None
        if (factor := factorize(problem.hessian, self.damping, problem.notices, by_blocks)) is None:
            return super().solve(problem)
        if by_blocks:
            return codes_for(problem.weight, problem, factor.feedback, factor.residual).tensor()
        grid = WeightGrid(super().solve(problem))
        return grid.tensor(round_in_turn(transposed(problem.weight), grid, factor))
