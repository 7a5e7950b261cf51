"""The ``fit_scales`` block method: keep the codes, and fit the scales to the block's output."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import anyquant as aq
from anyquant import extend as ax

Tensors = Mapping[str, aq.QuantizedTensor]


@dataclass(frozen=True)
class FitScales(ax.BlockMethod):
    steps: int = 10

    def __post_init__(self) -> None:
        ax.check_count("steps", self.steps, most=1000)

    def tune(self, block: ax.Block) -> Mapping[str, ax.BlockLayer]:
        best = {name: layer.q for name, layer in block.layers.items() if fits(layer.q.scheme)}
        if len(best) < len(block.layers):
            block.notices.append("fit_scales needs plain float scales, so it skips some layers.")
        if not (best and block.inputs):
            return {}
        (least, slopes), rate = measure(block, best), 2.0**-6
        for _ in range(self.steps):
            tried = {name: stepped(q, slopes[name], rate) for name, q in best.items()}
            error, next_slopes = measure(block, tried)
            if error < least:
                best, least, slopes = tried, error, next_slopes
            else:
                rate /= 2
        return {name: replace(block.layers[name], q=q) for name, q in best.items()}


def fits(scheme: aq.Scheme) -> bool:
    """Return whether each block has a fine scale of its own, to which its values are in ratio."""
    is_fine = isinstance(scheme.scale_dtype, aq.Float) and scheme.scale_dtype.mantissa_bits >= 7
    return is_fine and not (scheme.per_tensor or scheme.has_offset or scheme.has_runs)


def measure(block: ax.Block, tensors: Tensors) -> tuple[float, dict[str, ax.Array]]:
    """Return the output's squared error, and how it grows as each weight is stretched."""
    weights = {name: q.dequantize("float32") for name, q in tensors.items()}
    error, slopes = 0.0, {name: 0 * weight for name, weight in weights.items()}
    for batch, target in enumerate(block.outputs):
        output, backward = block.run(batch, weights)
        error += float(ax.namespace(output).sum((output - target) ** 2))
        for name, gradient in backward(output - target).weights.items():
            slopes[name] = slopes[name] + gradient * weights[name]
    return error, slopes


def stepped(q: aq.QuantizedTensor, slopes: ax.Array, rate: float) -> aq.QuantizedTensor:
    """Move each scale downhill by the share ``rate``."""
    assert q.params is not None
    uphill = ax.namespace(slopes).sign(ax.Tiling.of(q.scheme, q.shape).sums(slopes))
    params = replace(q.params, scale=q.params.scale * (1 - rate * uphill))
    return aq.QuantizedTensor.from_codes(q.codes, q.scheme, params)


@aq.hookimpl
def anyquant_block_methods(register: ax.Register) -> None:
    register("fit_scales", lambda: FitScales)
