"""Moving per-column factors out of some layers' input, into the module that produces it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyquant_backends.torch.kinds import kind_of, matrix_of, shaped_like

_TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.05}
_FLOAT32_TOLERANCE = 1e-3


class Producer(NamedTuple):
    """A module whose output channels scale with ``weight + shift``: some norms add one."""

    name: str
    shift: float


def candidates(
    earlier: Mapping[str, nn.Module], width: int, layers: Mapping[str, object]
) -> list[Producer]:
    """Nearest first. A matrix that stays unquantized is none, as its dtype would round it."""
    found = []
    for name, module in reversed(list(earlier.items())):
        if kind_of(module) is None and module.weight.shape == (width,):
            found += [Producer(name, 0), Producer(name, 1)]
        elif name in layers and kind_of(module) != "conv" and len(matrix_of(module)) == width:
            found.append(Producer(name, 0))
    return found


def folded(
    module: nn.Module,
    shift: float,
    consumers: list[nn.Module],
    factors: Tensor,
    dtypes: Mapping[str, torch.dtype],
) -> tuple[Tensor, dict[nn.Parameter, Tensor]]:
    """The factors that a norm's dtype lets through exactly, and each parameter's new values."""
    new = {}
    if kind_of(module) is None:
        old = module.weight.float() + shift
        weight = (old / factors - shift).to(dtypes["weight"]).float()
        lost = ~torch.isfinite(weight) | (weight + shift == 0)
        new[module.weight] = torch.where(lost, module.weight, weight)
        factors = torch.where(old == 0, factors, torch.where(lost, 1, old / (weight + shift)))
    else:
        new[module.weight] = shaped_like(matrix_of(module).float() / factors[:, None], module)
    if isinstance(bias := getattr(module, "bias", None), Tensor):
        new[bias] = (bias.float() / factors).to(dtypes["bias"])
    for consumer in consumers:
        new[consumer.weight] = shaped_like(matrix_of(consumer).float() * factors, consumer)
    return factors, new


def exchange(values: Mapping[nn.Parameter, Tensor]) -> dict[nn.Parameter, Tensor]:
    """Put new values in place, and return the old ones."""
    old = {parameter: parameter.data for parameter in values}
    for parameter, new in values.items():
        parameter.data = new.to(parameter.dtype).contiguous()
    return old


def leaves_unchanged(
    values: Mapping[nn.Parameter, Tensor], probe: Callable[[], list[Tensor]], before: list[Tensor]
) -> bool:
    old = exchange(values)
    try:
        after = probe()
    finally:
        exchange(old)
    return len(after) == len(before) and all(map(_close, after, before))


def _close(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = _TOLERANCE.get(theirs.dtype, _FLOAT32_TOLERANCE)
    if ours.shape != theirs.shape or not theirs.is_floating_point():
        return bool(torch.equal(ours, theirs))
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())
