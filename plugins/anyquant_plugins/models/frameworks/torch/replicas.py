"""Finds the processes that train copies of a quantizer under DDP or FSDP2, and talks to them."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import distributed, nn

import anyquant as aq
from anyquant_backends.torch.internals import IGNORED_BY_DDP, active_ddp_module


class Replicas:
    """The copies of one quantizer. A pickled or copied quantizer starts without any.

    Attributes:
        mesh: the device mesh over which FSDP2 shards the quantizer's layer, if it does.
        groups: the process groups that take part in the current call.
        bypassed: whether the current call goes around the model's DDP wrapper. Other ranks may not
            be making that call, so it must neither wait for them nor change the state.
    """

    def __init__(self, name: str) -> None:
        self.name, self.bypassed = name, False
        self.mesh: Any = None
        self.groups: list[Any] = []
        self._wrapper: weakref.ref[nn.Module] | None = None
        self._have_met = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self.name,)

    def find(self) -> bool:
        """Set ``groups`` and ``bypassed`` in a forward pass. Return whether copies first meet."""
        wrapper = active_ddp_module()
        groups = [] if self.mesh is None else self.mesh.get_all_groups()
        if wrapper is not None:
            self._wrapper, groups = weakref.ref(wrapper), [*groups, wrapper.process_group]
        self.groups = [group for group in groups if group.size() > 1]
        self.bypassed = wrapper is None and self._wrapper is not None and bool(self._wrapper())
        first = bool(self.groups) and not self._have_met
        self._have_met |= first
        return first

    def gather(self, own: Any) -> list[Any]:
        """Return every copy's value, in the same order on each rank."""
        values = [(self.name, own)]
        for group in self.groups:
            lists: list[Any] = [None] * group.size()
            distributed.all_gather_object(lists, values, group)
            values = [pair for received in lists for pair in received]
        if other := next((name for name, _ in values if name != self.name), None):
            raise aq.CalibrationError(
                f"this rank is at {self.name}, and another is at {other}; every rank must call "
                "the same layers in training, so pass ignore= for layers that only some call"
            )
        return [value for _, value in values]


def set_ignored_by_ddp(model: nn.Module, buffers: Iterable[str], ignored: bool) -> None:
    """Stop DDP from broadcasting these buffers, or let it do so again.

    DDP broadcasts buffers in evaluation too, which would hang a rank that evaluates alone.
    """
    before, buffers = set(getattr(model, IGNORED_BY_DDP, ())), set(buffers)
    vars(model).pop(IGNORED_BY_DDP, None)
    if names := before | buffers if ignored else before - buffers:
        vars(model)[IGNORED_BY_DDP] = sorted(names)
