"""Folds per-channel factors of some layers' input into the module that produces that input."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from anyquant_plugins.models.frameworks.torch.kinds import (
    kind_of,
    matrix_of,
    shaped_like,
    weight_of,
)

_TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.05}
_FLOAT32_TOLERANCE = 1e-3


def candidates(
    earlier: Mapping[str, nn.Module], width: int, layers: Mapping[str, object]
) -> list[tuple[str, float]]:
    """Return the modules that may produce an input of ``width`` channels, nearest first.

    Each comes with a shift: its outputs scale with ``weight + shift``, and some norms have shift 1.
    A layer that stays unquantized is left out, because its dtype would round the folded weight.
    """
    producers = list[tuple[str, float]]()
    for name, module in reversed(list(earlier.items())):
        if kind_of(module) is None and weight_of(module).shape == (width,):
            producers += [(name, 0), (name, 1)]
        elif name in layers and len(matrix_of(module)) == width:
            producers.append((name, 0))
    return producers


def folded(
    module: nn.Module,
    shift: float,
    consumers: list[nn.Module],
    factors: Tensor,
    dtypes: Mapping[str, torch.dtype],
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Return the factors that can be folded, and the new value of each parameter that changes.

    A norm's new weight is rounded to its stored dtype, and the factors are adjusted to match.
    """
    new = {}
    if kind_of(module) is None:
        old: Tensor = weight_of(module).float() + shift
        weight = (old / factors - shift).to(dtypes["weight"]).float()
        lost = ~torch.isfinite(weight) | (weight + shift == 0)
        new[weight_of(module)] = torch.where(lost, weight_of(module), weight)
        factors = torch.where(old == 0, factors, torch.where(lost, 1, old / (weight + shift)))
    else:
        new[weight_of(module)] = shaped_like(matrix_of(module).float() / factors[:, None], module)
    if isinstance(bias := getattr(module, "bias", None), Tensor):
        new[bias] = (bias.float() / factors).to(dtypes["bias"])
    for consumer in consumers:
        matrix = matrix_of(consumer).float()
        columns = factors.repeat_interleave(matrix.shape[1] // len(factors))
        new[weight_of(consumer)] = shaped_like(matrix * columns, consumer)
    return factors, new


def exchange(values: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Give each parameter its new value, and return the old values."""
    old = {parameter: parameter.data for parameter in values}
    for parameter, new in values.items():
        parameter.data = new.to(parameter.dtype).contiguous()
    return old


def leaves_unchanged(
    values: Mapping[Tensor, Tensor], probe: Callable[[], list[Tensor]], before: list[Tensor]
) -> bool:
    """Return whether ``probe`` still gives ``before``, within a tolerance, under ``values``."""
    old = exchange(values)
    try:
        after = probe()
    finally:
        exchange(old)
    return len(after) == len(before) and all(map(_close, after, before))


def _close(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = _TOLERANCE.get(theirs.dtype, _FLOAT32_TOLERANCE)
    if ours.shape != theirs.shape or not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())
