"""One scale of scales for the layers that runtimes fuse, whichever shards they lie in."""

import dataclasses

from anyquant.arrays import Array, namespace
from anyquant.blocks import Blocks
from anyquant.checkpoint.exporter import Plan
from anyquant.checkpoint.roles import fused_siblings
from anyquant.definition.ranges import Range
from anyquant.definition.scales import tensor_params
from anyquant.errors import naming
from anyquant.scheme import Params
from anyquant.storage.layout import TensorInfo


class SharedScales:
    """Reads a group's layers for their range when the first of them is asked for."""

    def __init__(self, plan: Plan, headroom: bool) -> None:
        nested = [info for info in plan.quantized if info.scheme and info.scheme.tensor_scale]
        self._groups = {info.name: group for group in fused_siblings(nested) for info in group}
        self._read, self._headroom = plan.checkpoint.read, headroom
        self._found: dict[str, Params] = {}

    def options_for(self, name: str) -> dict[str, Params]:
        if name not in self._groups:
            return {}
        first, *_ = group = self._groups[name]
        if first.name not in self._found:
            assert first.scheme is not None
            lows, highs = zip(*map(self._ends, group), strict=True)
            extent = Range(*(namespace(lows[0]).stack(ends) for ends in (lows, highs)))
            self._found[first.name] = tensor_params(extent, first.scheme, headroom=self._headroom)
        return {"scale_params": self._found[first.name]}

    def _ends(self, info: TensorInfo) -> tuple[Array, Array]:
        assert info.scheme is not None
        whole = dataclasses.replace(info.scheme, block=None, axis=None)
        with naming(info.name):
            return Blocks(self._read(info.name), whole).range
