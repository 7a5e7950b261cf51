"""Rounds a layer's input to integers, so that its product can be one of integers."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import anyquant as aq
from anyquant.dispatch.lookup import accelerated
from anyquant_backends.torch.calls import read_call
from anyquant_backends.torch.cpu import ANY_ARRAY

if TYPE_CHECKING:
    from anyquant_backends.kernels.products.inputs import ByteInputs


def gives_bytes(scheme: aq.Scheme) -> bool:
    """Return whether a scheme has 8-bit integers, with one scale for each row or for all."""
    by_rows = scheme.per_tensor or scheme.block == (None,)
    is_byte = type(scheme.element) is aq.Int and scheme.element.bits == 8
    is_plain = not scheme.preset and scheme.tensor_scale is None and not scheme.has_offset
    is_plain = is_plain and not scheme.has_runs
    return is_byte and by_rows and scheme.scaled and is_plain


class Codes(NamedTuple):
    """Rows of int8 levels. The params are columns, with one entry for each row or for all."""

    levels: Tensor
    scale: Tensor
    zero_point: Tensor | None


class InputRounding(NamedTuple):
    """How an input is rounded, by a scheme for which ``gives_bytes`` holds."""

    call: str  # This comes from ``write_call``.
    scale: Tensor | None
    zero_point: Tensor | None
    nonfinite: str

    @property
    def scheme(self) -> aq.Scheme:
        scheme: aq.Scheme = read_call(self.call)["scheme"]
        return scheme

    def values(self, x: Tensor) -> Tensor:
        rounded: Tensor = aq.fake_quantize(x.detach(), self.scheme, **self._options())
        return rounded

    def codes(self, x: Tensor) -> Codes:
        rows, options = x.reshape(-1, x.shape[-1]), self._options()
        # One scale for all rows would carry a NaN into each, so the scale is marked by row.
        q = aq.quantize(rows, self.scheme, **{**options, "nonfinite": "saturate"})
        levels, params = q.data.view(torch.int8).reshape(q.shape), q.params
        assert params is not None
        zero_point = None if params.zero_point is None else params.zero_point.reshape(-1, 1).int()
        if self.scheme.element.min == 0:
            levels = levels ^ -128
            zero_point = levels.new_tensor(-128).int() if zero_point is None else zero_point - 128
        scale = params.scale.reshape(-1, 1)
        if self.nonfinite == "propagate":
            scale = torch.where(rows.isfinite().all(dim=1, keepdim=True), scale, torch.nan)
        return Codes(levels, scale, zero_point)

    def planned(self) -> "ByteInputs | None":
        """Return this rounding as the CPU kernels take it, or None if they cannot do it."""
        scale = None if self.scale is None else self.scale.item()
        return _planned(
            self.call, scale, None if self.zero_point is None else self.zero_point.item()
        )

    def _options(self) -> dict[str, Any]:
        params = None if self.scale is None else aq.Params(self.scale, self.zero_point)
        return {"params": params, "nonfinite": self.nonfinite, "backend": "torch"}


@lru_cache(maxsize=4096)
def _planned(call: str, scale: float | None, zero_point: float | None) -> "ByteInputs | None":
    scheme, params = read_call(call)["scheme"], None
    with aq.use_backend("numpy"):
        if scale is not None:  # Quantizing gives the params as the scheme stores them.
            given = aq.Params(scale, zero_point)
            params = aq.quantize(np.zeros(1, np.float32), scheme, params=given).params
        found: ByteInputs | None = accelerated("plan_inputs", ANY_ARRAY, scheme, params)
    return found
