"""The search for the smallest choice of schemes whose measured loss meets a goal.

The costs predict each choice's loss up to a factor, which a calibrated attempt reveals. Attempts
are slow, so the search aims a little below the goal, and stops once little is left to gain.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from anyquant.errors import CalibrationError
from anyquant_plugins.models.policy.budget import Choices, Cost, Costs, Schemes, within_estimate

Result = TypeVar("Result")

FITTED_SHARE = 0.4  # A calibrated method leaves about this share of the loss that rounding has.
_AIM = 0.88  # An attempt aims at this share of the goal.
_EXCESS = 0.05  # A result may be this much too large, and more so after each further attempt.
_MOST_MISSES = 3  # After these, the largest choice shows whether the goal can be met at all.
_LARGEST_STEP = 1000  # One attempt changes the estimate by at most this factor.


class _Attempt(NamedTuple):
    schemes: Schemes
    cost: Cost
    loss: float


@dataclass(frozen=True)
class LossGoal:
    """A goal of ``max_loss``. Until an attempt says more, a loss is ``factor`` times its cost."""

    groups: Choices
    costs: Costs
    max_loss: float
    factor: float

    @property
    def first_choice(self) -> Schemes:
        return self._choice(_AIM * self.max_loss / self.factor)[0]

    def meet(self, attempt: Callable[[Schemes], tuple[float, Result]]) -> Result:
        """Return the smallest result that meets the goal. ``attempt`` gives a loss and a result."""
        attempts: list[_Attempt] = []
        best: tuple[_Attempt, Result] | None = None
        estimate, largest = _AIM * self.max_loss / self.factor, self._choice(0)[0]
        while True:
            schemes, cost = self._choice(estimate)
            if best is not None and cost.size >= best[0].cost.size:
                return best[1]
            if any(schemes == earlier.schemes for earlier in attempts):  # It missed the goal.
                if schemes == largest:
                    least = min(earlier.loss for earlier in attempts)
                    raise CalibrationError(
                        f"no choice of schemes meets a loss of {self.max_loss:g}: the best loss "
                        f"found is {least:.3g}; raise --max-loss (max_loss=)"
                    )
                estimate = _AIM * cost.loss
                continue
            loss, result = attempt(schemes)
            attempts.append(_Attempt(schemes, cost, math.inf if math.isnan(loss) else loss))
            if loss <= self.max_loss:
                best = attempts[-1], result
            del result  # The next attempt needs its memory.
            if best is not None:
                smallest = self._choice(self._estimate_for(self.max_loss, attempts))[1].size
                if smallest >= (1 - _EXCESS * max(len(attempts) - 1, 1)) * best[0].cost.size:
                    return best[1]
            misses = 1 if best else len(attempts)
            estimate = self._estimate_for(_AIM**misses * self.max_loss, attempts)
            if misses >= _MOST_MISSES:
                estimate = 0

    def _choice(self, estimate: float) -> tuple[Schemes, Cost]:
        return within_estimate(self.groups, self.costs, estimate)

    @staticmethod
    def _estimate_for(loss: float, attempts: list[_Attempt]) -> float:
        """Return the estimate at which the measured loss should be ``loss``.

        Between two attempts the loss is taken to follow a power law, and beyond them to be linear.
        """
        points = sorted((attempt.loss, attempt.cost.loss) for attempt in attempts)
        below = [point for point in points if point[0] <= loss][-1:]
        above = [point for point in points if point[0] > loss][:1]
        if below and above and all(0 < x < math.inf for x in (*below[0], *above[0])):
            (low, at_low), (high, at_high) = *below, *above
            return float(at_low * (at_high / at_low) ** (math.log(loss / low, high / low)))
        measured, estimate = below[0] if below else min(points, key=lambda point: point[1])
        step = loss / measured if measured else _LARGEST_STEP
        return estimate * min(max(step, 1 / _LARGEST_STEP), _LARGEST_STEP)
