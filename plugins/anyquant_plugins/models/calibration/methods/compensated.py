"""The default calibrated method: equalization, error compensation, GPTQ and refinement."""

from dataclasses import dataclass
from functools import partial

import anyquant as aq
from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_flag, check_number
from anyquant_plugins.models.calibration.layer_method import (
    Inputs,
    LayerMethod,
    Problem,
    weighted_mse,
)
from anyquant_plugins.models.calibration.methods.equalization import best_factors, centred, ratio
from anyquant_plugins.models.calibration.methods.factor import Factor, damped, factorize
from anyquant_plugins.models.calibration.methods.gptq import Gptq, round_in_turn
from anyquant_plugins.models.calibration.methods.grid import WeightGrid, transposed
from anyquant_plugins.models.calibration.methods.refinement import Errors, descend, refits, refitted
from anyquant_plugins.models.calibration.methods.run_codes import codes_for
from anyquant_plugins.models.calibration.methods.two_sided import by_row_groups

# Exponents to try for equalization. 0.25 is optimal if all errors in a group have the same size.
_POWERS = (0.125, 0.25)


@dataclass(frozen=True)
class Compensated(Gptq):
    """GPTQ on weights that are first corrected for the quantization error of earlier layers.

    The manual's page on calibrated methods describes each step.

    Args:
        damping: what is added to the Hessian's diagonal, as a fraction of the diagonal's median.
        correction: the fraction of the least-squares step toward the original outputs to take.
        passes: the number of rounds of refitting the scales and re-rounding the columns.
        gradients: weight each token by its gradient, which takes a backward pass.
        row_groups: the number of groups in which the rows are rounded. Above 1, later rows make up
            for the error of earlier ones, which takes a backward pass and more time.
        output_damping: as ``damping``, for the Hessian of the outputs that ``row_groups`` uses.
    """

    damping: float = 0.3
    correction: float = 0.85
    passes: int = 2
    gradients: bool = False
    row_groups: int = 1
    output_damping: float = 0.3
    equalizes = compensates = True
    needs_factors = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("correction", self.correction, lambda share: 0 <= share <= 1, "in [0, 1]")
        check_number("passes", self.passes, lambda n: n in range(101), "a whole number up to 100")
        check_flag("gradients", self.gradients)
        check_number("row_groups", self.row_groups, lambda n: n in range(1, 257), "from 1 to 256")
        check_number("output_damping", self.output_damping, lambda x: 0 < x < 1e6, "positive")
        if self.row_groups == 1 and self.output_damping != Compensated.output_damping:
            raise aq.OptionError("output_damping applies only if row_groups is above 1")
        object.__setattr__(self, "weighs_tokens", self.gradients)
        object.__setattr__(self, "weighs_outputs", self.row_groups > 1)

    def factors(
        self, weights: list[Array], schemes: list[aq.Scheme], inputs: Inputs
    ) -> Array | None:
        xp = namespace(inputs.hessian)
        if (factor := factorize(inputs.hessian, self.damping, [])) is None:
            return None
        # Under GPTQ a column's error costs only what the later columns cannot compensate for.
        energy, spread = factor.residual, xp.mean(xp.concat(weights) ** 2, axis=0)
        candidates = [centred(ratio(energy, spread) ** power) for power in _POWERS]
        return best_factors(candidates, weights, schemes, energy)

    def solve(self, problem: Problem) -> aq.QuantizedTensor:
        by_blocks = problem.scheme.codec is not None
        if (factor := factorize(problem.hessian, self.damping, problem.notices, by_blocks)) is None:
            return LayerMethod.solve(self, problem)
        weight = problem.weight
        if problem.drift is not None:
            weight = weight + self.correction * factor.solve(transposed(problem.drift)).T
        round_rows = partial(self._rounded, problem=problem, factor=factor)
        by_rows = problem.scheme.block_shape((1, 1))[0] == 1 and not problem.scheme.tensor_scale
        if problem.output_hessians and not by_rows:
            problem.notices.append("its rows share scales, so they are rounded in one group.")
        if not (problem.output_hessians and by_rows):
            return round_rows(weight)
        groups = int(self.row_groups)
        return by_row_groups(
            weight, problem.output_hessians, groups, self.output_damping, round_rows
        )

    def _rounded(self, weight: Array, problem: Problem, factor: Factor) -> aq.QuantizedTensor:
        if (scheme := problem.scheme).codec is not None:
            hessian = damped(problem.hessian, factor.unit, factor.damping)
            codes = codes_for(weight, problem, factor.feedback, factor.residual)
            for _ in range(int(self.passes)):
                codes.refit_scales(hessian)
                codes.descend(hessian)
            codes.refit_scales(hessian)
            return codes.tensor()
        options = {**problem.options, **weighted_mse(scheme, factor.residual)}
        q = aq.quantize(weight, scheme, **options)
        grid, weight = WeightGrid(q.scheme, q.shape, q.params), transposed(weight)
        levels, values = round_in_turn(weight, grid, factor)
        errors = Errors(values, problem.hessian, scheme, factor.unit, factor.damping)
        for turn in range(int(self.passes) + 1):
            if turn:
                descend(errors, weight, levels, grid)
            if refits(scheme):
                params = refitted(errors, partial(grid.steps, levels), grid.params, scheme)
                grid = WeightGrid(q.scheme, q.shape, params)
        return grid.tensor(levels)
