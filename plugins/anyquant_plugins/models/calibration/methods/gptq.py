"""GPTQ (Frantar et al., 2022): each column's rounding error is passed on to the later ones.

Scales are searched first and stay fixed. Columns can therefore be rounded in decreasing order of
the Hessian's diagonal (activation order) without a permutation being stored.
"""

from dataclasses import dataclass

import anyquant as aq
from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_number
from anyquant_plugins.models.calibration.layer_method import LayerMethod, Problem
from anyquant_plugins.models.calibration.methods.factor import Factor, factorize
from anyquant_plugins.models.calibration.methods.grid import WeightGrid, transposed
from anyquant_plugins.models.calibration.methods.run_codes import codes_for


def round_in_turn(weight: Array, grid: WeightGrid, factor: Factor) -> tuple[Array, Array]:
    """Round a transposed weight column by column, passing errors on. Return levels and errors."""
    xp, back = namespace(weight), namespace(weight).argsort(factor.order)
    weight = xp.take(weight, factor.order, axis=0)
    levels, errors = grid.sweep(factor.order, weight, weight, factor.feedback.T)
    del weight
    levels = xp.take(levels, back, axis=0)
    return levels, xp.take(errors, back, axis=0)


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
        q = super().solve(problem)
        grid = WeightGrid(q.scheme, q.shape, q.params)
        return grid.tensor(round_in_turn(transposed(problem.weight), grid, factor)[0])
