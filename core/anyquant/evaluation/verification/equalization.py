"""Recovers the factors that AWQ and its relatives moved between tensors. No file records them.

Such a method multiplies a layer's input channels by factors, and divides the norm or the layer that
produces that input by the same ones. So a factor counts only if both tensors show it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from anyquant.common.arrays import Array, clamp, namespace
from anyquant.evaluation.verification.layers import StoredLayer
from anyquant.evaluation.verification.products import Products
from anyquant.models.layers import module_name

Item = TypeVar("Item")
Change = tuple[Array, Array]  # A vector's values in the source and in the output.

_INDEX = re.compile(r"(?<![^.])\d+\.")
_VECTOR_ERROR = 0.1  # A layer does not reveal factors that are nearer to 1 than its noise.


class _ByBlock(Generic[Item]):
    """Files items by their tensor's transformer block, since factors never leave a block."""

    def __init__(self) -> None:
        self._items: dict[tuple[str, int], list[Item]] = defaultdict(list)

    @staticmethod
    def _blocks(name: str) -> list[str]:
        return ["", *(name[: found.end()] for found in _INDEX.finditer(name))]

    def add(self, name: str, width: int, item: Item, outwards: bool = False) -> None:
        for block in self._blocks(name)[0 if outwards else -1 :]:
            self._items[block, width].append(item)

    def near(self, name: str, width: int, outwards: bool = False) -> list[Item]:
        blocks = self._blocks(name)[0 if outwards else -1 :]
        return [item for block in blocks for item in self._items[block, width]]


def recover_factors(layers: Sequence[StoredLayer], vectors: Mapping[str, Change]) -> set[str]:
    """Give the layers their factors, and return the changed vectors that those account for."""
    norms = _ByBlock[Array]()
    for name, (old, new) in vectors.items():
        for shift in () if name.endswith("bias") else _shifts(name):
            norms.add(name, old.shape[0], _ratio(old + shift, new + shift))

    inputs, used, producers = {}, _ByBlock[Array](), _ByBlock[tuple[StoredLayer, Products]]()
    for layer in layers:
        inputs[layer.name] = sums = layer.channels()[0]
        width, ones = sums.shared.shape[0], namespace(sums.shared).ones_like(sums.shared)
        # The cosine ignores the overall gain, which depends on output factors not yet known.
        layer.input_factors = max(
            [ones, *norms.near(layer.name, width, outwards=True)],
            key=lambda factors: float(sums.scaled(factors).total().cosine),
        )
        used.add(layer.name, width, layer.input_factors, outwards=True)
        outputs = layer.channels()[1]
        producers.add(layer.name, outputs.shared.shape[0], (layer, outputs))

    explained = {
        name
        for name, change in vectors.items()
        for factors in used.near(name, change[0].shape[0])
        if _is_divided(name, change, factors, _VECTOR_ERROR)
    }
    for layer in layers:
        sums = inputs[layer.name]
        if producer := _pair_with_producer(layer, sums, producers.near(layer.name, len(sums[0]))):
            bias = f"{module_name(producer.name)}.bias"
            # These factors are estimates, which are as noisy as the layer that they come from.
            noise = max(1 - float(sums.scaled(layer.input_factors).total().cosine) ** 2, 0) ** 0.5
            allowed = _VECTOR_ERROR + noise
            if bias in vectors and _is_divided(bias, vectors[bias], layer.input_factors, allowed):
                explained.add(bias)
    return explained


def _is_divided(name: str, change: Change, factors: Array, allowed: float) -> bool:
    """Return whether a vector was divided by the factors, within a relative error."""
    shifted = ((change[0] + shift, change[1] + shift) for shift in _shifts(name))
    return any(_norm(new * factors - old) <= allowed * _norm(old) for old, new in shifted)


def _pair_with_producer(
    layer: StoredLayer, inputs: Products, producers: Sequence[tuple[StoredLayer, Products]]
) -> StoredLayer | None:
    """Find and return the layer whose output factors, if any, fit this one's input better."""

    def error(factors: Array) -> float:
        return float(inputs.scaled(factors).total().error)

    own = _ratio(inputs.stored, inputs.original) ** 0.5
    options: list[tuple[Array, StoredLayer | None]] = [(layer.input_factors, None)]
    for producer, outputs in producers:
        low, high = outputs.gain_bounds
        if producer is not layer:
            options.append((clamp(own, 1 / high, 1 / low), producer))
    layer.input_factors, chosen = min(options, key=lambda option: error(option[0]))
    if chosen is not None:
        chosen.output_factors = 1 / layer.input_factors
    return chosen


def _shifts(name: str) -> tuple[int, ...]:
    """Return what the model may add to a vector: some norms multiply by 1 + weight."""
    return (0,) if name.endswith("bias") else (0, 1)


def _ratio(above: Array, below: Array) -> Array:
    """Return the positive factors ``above / below``, with 1 where there is no such factor."""
    xp = namespace(above)
    is_known, ones = above * below > 1e-30, xp.ones_like(above)
    return xp.where(is_known, above, ones) / xp.where(is_known, below, ones)


def _norm(vector: Array) -> float:
    return float(namespace(vector).linalg.vector_norm(vector))
