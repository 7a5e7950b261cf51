"""Makes a Torch model compute in float32, with one module's matrices widened at a time."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from anyquant_backends.torch.internals import parameters_of, replace_parameters

_Reads = Mapping[str, Callable[[], Tensor]]


class _WidenedOnUse(dict[str, nn.Parameter | None]):
    """A module's parameters, of which those in ``reads`` are read and widened when they are used.

    They stay in ``latest`` until another module runs, as each expert accesses the whole stack.
    """

    def __init__(
        self,
        held: Mapping[str, nn.Parameter | None],
        reads: _Reads,
        latest: dict[tuple[int, str], nn.Parameter],
    ) -> None:
        super().__init__(held)
        self._reads, self._latest = reads, latest

    def __getitem__(self, name: str) -> nn.Parameter | None:
        if name not in self._reads:
            return super().__getitem__(name)
        if any(owner != id(self) for owner, _ in self._latest):
            self._latest.clear()
        if (key := (id(self), name)) not in self._latest:
            self._latest[key] = nn.Parameter(self._reads[name]().float(), requires_grad=False)
        return self._latest[key]


def widen_on_use(model: nn.Module, reads: _Reads) -> None:
    """Change the model. ``reads`` gives the parameters that are on the meta device, by name."""
    named = model.named_parameters(remove_duplicate=False)
    by_parameter = {id(value): reads[name] for name, value in named if name in reads}
    latest: dict[tuple[int, str], nn.Parameter] = {}
    for module in model.modules():
        # This works on a copy, as compressed-tensors' own dict would overwrite the stored values.
        parameters, own = dict(parameters_of(module)), {}
        for name, value in parameters.items():
            if value is None or not (value.is_meta or _is_narrow_matrix(value)):
                continue
            own[name] = by_parameter[id(value)] if value.is_meta else value.detach
            # Unlike a meta tensor, this one lets the model tell its device, and be moved to it.
            stand_in = torch.full((), torch.nan, dtype=torch.float32).expand(value.shape)
            parameters[name] = nn.Parameter(stand_in, requires_grad=False)
        if own:
            replace_parameters(module, _WidenedOnUse(parameters, own, latest))
    nn.Module.float(model)  # transformers' own method refuses a model that was quantized.


def _is_narrow_matrix(value: Tensor) -> bool:
    return value.ndim > 1 and value.is_floating_point() and value.itemsize < 4
