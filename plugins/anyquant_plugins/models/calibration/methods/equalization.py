"""Equalization: scaling weight columns up and their inputs down, which preserves the outputs."""

from dataclasses import dataclass

import anyquant as aq
from anyquant.common.arrays import Array, clamp, namespace
from anyquant.common.options import check_count, check_number
from anyquant_plugins.models.calibration.layer_method import Inputs, LayerMethod, weighted_mse

_WIDEST = 2.0**5  # No factor is more than this many times above or below the geometric mean.
_PROBED_ROWS = 256  # Candidate factors are scored on about this many rows of each layer.


def centred(factors: Array) -> Array:
    """Divide factors by their geometric mean and clamp them. Zero and non-finite ones become 1."""
    xp = namespace(factors)
    usable = xp.isfinite(factors) & (factors > 0)
    logs = xp.log(xp.where(usable, factors, xp.ones_like(factors)))
    middle = xp.sum(logs) / clamp(xp.sum(xp.astype(usable, xp.float32)), low=1)
    return xp.where(usable, clamp(xp.exp(logs - middle), 1 / _WIDEST, _WIDEST), xp.ones_like(logs))


def ratio(above: Array, below: Array) -> Array:
    """Return ``above / below``, or 0 where ``below`` is 0."""
    xp = namespace(above)
    return xp.where(below > 0, above / clamp(below, low=2.0**-60), xp.zeros_like(above))


def best_factors(
    candidates: list[Array], weights: list[Array], schemes: list[aq.Scheme], metric: Array
) -> Array | None:
    """Return the candidate with the least quantization error, or None if no scaling is as good.

    ``metric`` is the Hessian, or a weight for each column's squared error.
    """
    xp = namespace(metric)
    energy = xp.linalg.diagonal(metric) if metric.ndim == 2 else metric
    probes = [weight[:: max(weight.shape[0] // _PROBED_ROWS, 1), :] for weight in weights]

    def cost(factors: Array) -> float:
        total, importance = 0.0, energy / factors**2
        for weight, probe, scheme in zip(weights, probes, schemes, strict=True):
            options = weighted_mse(scheme, importance)
            error = aq.fake_quantize(probe * factors, scheme, **options) / factors - probe
            weighed = error @ metric if metric.ndim == 2 else error * metric
            total += float(xp.mean(error * weighed)) * weight.shape[0]
        return total

    costs = [cost(factors) for factors in (xp.ones_like(energy), *candidates)]
    winner = costs.index(min(costs))
    return candidates[winner - 1] if winner else None


@dataclass(frozen=True)
class Awq(LayerMethod):
    """AWQ (Lin et al., 2023): scales up the columns with large inputs, to round them finely."""

    steps: int = 10  # The number of exponents to try.
    equalizes = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps, most=1000)

    def factors(
        self, weights: list[Array], schemes: list[aq.Scheme], inputs: Inputs
    ) -> Array | None:
        powers = ((step + 1) / (self.steps + 1) for step in range(self.steps))
        candidates = [centred(inputs.mean_abs**power) for power in powers]
        return best_factors(candidates, weights, schemes, inputs.hessian)


@dataclass(frozen=True)
class SmoothQuant(LayerMethod):
    """SmoothQuant (Xiao et al., 2022): moves outliers from the inputs into the weights.

    ``alpha`` is the migration strength: 1 gives every input column the same maximum.
    """

    alpha: float = 0.5
    equalizes = True

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, lambda alpha: 0 <= alpha <= 1, "in [0, 1]")

    def factors(
        self, weights: list[Array], schemes: list[aq.Scheme], inputs: Inputs
    ) -> Array | None:
        xp = namespace(inputs.amax)
        largest = xp.max(xp.abs(xp.concat(weights)), axis=0)
        return centred(ratio(inputs.amax**self.alpha, largest ** (1 - self.alpha)))
