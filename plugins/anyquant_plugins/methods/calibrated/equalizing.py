"""Moving magnitude between a layer's input columns and its weights, which changes no output."""

from dataclasses import dataclass

import anyquant as aq
from anyquant.extend import Array, Inputs, LayerMethod, check_count, check_number, clamp, namespace

_WIDEST = 2.0**5  # no factor lies further from the usual one
_PROBED_ROWS = 256  # of each layer


def centred(factors: Array) -> Array:
    """Around 1 and within bounds; 1 for a column without inputs or without weights."""
    xp = namespace(factors)
    usable = xp.isfinite(factors) & (factors > 0)
    logs = xp.log(xp.where(usable, factors, xp.ones_like(factors)))
    middle = xp.sum(logs) / clamp(xp.sum(xp.astype(usable, xp.float32)), low=1)
    return xp.where(usable, clamp(xp.exp(logs - middle), 1 / _WIDEST, _WIDEST), xp.ones_like(logs))


def ratio(above: Array, below: Array) -> Array:
    xp = namespace(above)
    return xp.where(below > 0, above / clamp(below, low=2.0**-60), xp.zeros_like(above))


def best_factors(
    candidates: list[Array], weights: list[Array], schemes: list[aq.Scheme], metric: Array
) -> Array | None:
    """Those whose rounding costs least; None if leaving the columns alone is as good.

    ``metric`` is the Hessian, or a weight for each column's squared error.
    """
    xp = namespace(metric)
    energy = xp.linalg.diagonal(metric) if metric.ndim == 2 else metric
    probes = [weight[:: max(weight.shape[0] // _PROBED_ROWS, 1), :] for weight in weights]

    def cost(factors: Array) -> float:
        total, importance = 0.0, energy / factors**2
        for weight, probe, scheme in zip(weights, probes, schemes, strict=True):
            options = {"method": "mse", "importance": importance} if scheme.scaled else {}
            error = aq.fake_quantize(probe * factors, scheme, **options) / factors - probe
            weighed = error @ metric if metric.ndim == 2 else error * metric
            total += float(xp.mean(error * weighed)) * weight.shape[0]
        return total

    costs = [cost(factors) for factors in (xp.ones_like(energy), *candidates)]
    winner = costs.index(min(costs))
    return candidates[winner - 1] if winner else None


@dataclass(frozen=True)
class Awq(LayerMethod):
    """AWQ (Lin et al., 2023): columns with large inputs are enlarged, so they round more finely."""

    steps: int = 10  # exponents tried
    equalizes = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps)

    def factors(
        self, weights: list[Array], schemes: list[aq.Scheme], inputs: Inputs
    ) -> Array | None:
        powers = ((step + 1) / (self.steps + 1) for step in range(self.steps))
        candidates = [centred(inputs.mean_abs**power) for power in powers]
        return best_factors(candidates, weights, schemes, inputs.hessian)


@dataclass(frozen=True)
class SmoothQuant(LayerMethod):
    """SmoothQuant (Xiao et al., 2022): ``alpha`` of the inputs' outliers moves into the weights."""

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
