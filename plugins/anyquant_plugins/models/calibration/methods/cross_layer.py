"""Cross-layer equalization and bias correction (Nagel et al., 2019)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import anyquant.extend as ax
from anyquant_plugins.models.calibration.methods.equalization import centred, ratio


def balance(stream: ax.Stream) -> None:
    """Give each channel the same range in the weights that write it as in those that read it."""
    written = _ranges(map(stream.writing, stream.producers))
    read = _ranges(map(stream.reading, stream.consumers))
    stream.scale(centred(ratio(written, read) ** 0.5))


def _ranges(weights: Iterable[ax.Array]) -> ax.Array:
    ranges = [ax.namespace(weight).max(abs(weight), axis=1) for weight in weights]
    return ax.namespace(ranges[0]).max(ax.namespace(ranges[0]).stack(ranges), axis=0)


@dataclass(frozen=True)
class Equalize(ax.Rewrite, ax.BlockMethod):
    """Balances the ranges of neighbouring layers, and then removes the mean error of each layer.

    Args:
        sweeps: how often each stream is balanced, since that disturbs its neighbours.
    """

    sweeps: int = 2

    def __post_init__(self) -> None:
        ax.check_count("sweeps", self.sweeps, most=100)

    def rewrite(self, streams: ax.Streams) -> None:
        for stream in streams.scalable * self.sweeps:
            balance(stream)

    def tune(self, block: ax.Block) -> Mapping[str, ax.BlockLayer]:
        corrected = {}
        for name, layer in block.layers.items():
            if layer.bias is not None and layer.input_mean is not None:
                error = (layer.q.dequantize("float32") - layer.weight) * layer.input_mean
                shift = ax.namespace(error).sum(error, axis=1)
                corrected[name] = replace(layer, bias=layer.bias - shift)
        return corrected
