"""Quantizing each tensor from its own values, without calibration data."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from anyquant.common.arrays import LARGEST_VALUE, Array, namespace
from anyquant.dispatch.lookup import place
from anyquant.errors import naming
from anyquant.methods.lookup import takes_option
from anyquant.ops.conversion import convert
from anyquant.ops.metrics import ErrorTotals
from anyquant.ops.quantization import quantize
from anyquant.ops.representable import check_cast, check_kept
from anyquant.ops.transposition import transpose
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.compute.pipeline import Outcome, Piece
from anyquant_plugins.models.checkpoint.compute.shared_params import SharedParams
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.pieces import (
    Rows,
    cut,
    label,
    read_piece,
    row_multiple,
    spans_rows,
)
from anyquant_plugins.models.policy.scale_rules import DEFAULT_METHOD, method_options_for

# Up to this many values, a tensor whose blocks span its rows is quantized in one piece.
WHOLE = 2**24


class DataFree:
    """Produces each planned tensor by quantizing, converting, decoding or copying the source's."""

    def __init__(
        self, plan: Plan, method: str | None, options: dict[str, Any], device: Any
    ) -> None:
        self._plan, self._options, self._device = plan, options, device
        self._method = method or DEFAULT_METHOD
        self._shared = SharedParams(plan, self._method)
        self._only_decodes = all(info.scheme is None for info in plan.tensors)

    def __call__(self, info: TensorInfo, multiple: int | None) -> Iterator[Piece]:
        pieces = self._cut(info, multiple)
        compute = self._computation(info, in_pieces=len(pieces) > 1)
        for rows in pieces:
            size = info.size if rows is None else len(rows) * info.size // info.rows
            read = partial(self._read, info, rows)
            yield Piece(info, size, label(info.name, rows), read, compute)

    def notices(self, multiple: Callable[[TensorInfo], int | None]) -> list[str]:
        """Return notices about large tensors that are held whole, or are scaled by an observer."""
        whole, observed = [], []
        for info in (info for info in self._plan.tensors if info.size > WHOLE):
            if len(self._cut(info, multiple(info))) == 1:
                whole.append(info)
            elif self._spans_rows(info) and self._method != "minmax":
                observed.append(info)
        notices = []
        if whole:
            largest = max(whole, key=lambda info: info.size)
            notices.append(
                f"{len(whole)} large tensors are held whole, so the largest sets peak memory: "
                f"{largest.name}, with {largest.size:,} values."
            )
        if observed:
            notices.append(
                f"{len(observed)} large tensors, such as {observed[0].name}, take their scale "
                f"from the {self._method} observer."
            )
        return notices

    def _cut(self, info: TensorInfo, multiple: int | None) -> list[Rows]:
        own = row_multiple(info)
        if not own or not multiple or self._is_rearranged(info) or self._is_whole(info):
            return [None]
        return cut(self._plan.checkpoint, info.name, math.lcm(own, multiple))

    def _is_rearranged(self, info: TensorInfo) -> bool:
        stored = self._plan.checkpoint.tensors[info.name]
        return info.name in self._plan.transposed or info.shape != stored.shape

    def _is_whole(self, info: TensorInfo) -> bool:
        """Return whether the tensor must be read whole, because pieces cannot give its scales."""
        scheme = info.scheme
        if scheme is None or not self._chooses_params(info):
            return False
        if self._spans_rows(info):
            options = self._layer_options(scheme)
            return info.size <= WHOLE or not self._shared.can_observe(scheme, options)
        grid = scheme.scale_shape(info.shape)
        return scheme.tensor_scale is None and any(
            part is not None and spans_rows(part, grid) for part in scheme.parts.values()
        )

    def _chooses_params(self, info: TensorInfo) -> bool:
        stored = self._plan.checkpoint.tensors[info.name]
        return info.scheme is not None and info.scheme.scaled and stored.scheme is None

    def _spans_rows(self, info: TensorInfo) -> bool:
        scheme = info.scheme
        return scheme is not None and self._chooses_params(info) and spans_rows(scheme, info.shape)

    def _layer_options(self, scheme: Scheme) -> dict[str, Any]:
        return method_options_for(scheme, self._method, self._options, self._plan.activations)

    def _read(self, info: TensorInfo, rows: Rows) -> Array | QuantizedTensor:
        value = read_piece(self._plan.checkpoint, info.name, rows)
        if info.name in self._plan.transposed:
            return transpose(value)
        if info.model_shape and not isinstance(value, QuantizedTensor) and rows is None:
            return namespace(value).reshape(value, info.shape)
        return value

    def _computation(
        self, info: TensorInfo, in_pieces: bool
    ) -> Callable[[Any], tuple[Any, Outcome]]:
        scheme = info.scheme
        if self._plan.checkpoint.tensors[info.name].scheme is not None:
            return partial(self._convert, info)
        if scheme is None:
            return partial(self._copy, info)
        if not scheme.scaled:
            return partial(self._quantize, scheme, {})
        options = self._layer_options(scheme)
        if info.name in self._plan.importances and takes_option(self._method, scheme, "importance"):
            options.setdefault("importance", self._plan.importances[info.name])
        if scheme.tensor_scale is None and self._shared.is_fused(info):
            own = (self._own_params(each, options) for each in self._shared.fused(info))
            return partial(self._quantize, scheme, {"params": self._shared.largest(info, own)})
        if in_pieces and self._spans_rows(info):
            return partial(self._quantize, scheme, {"params": self._shared.observed(info, options)})
        if scheme.tensor_scale is not None and (in_pieces or self._shared.is_fused(info)):
            options = {"scale_params": self._shared.scale_of_scales(info, options), **options}
        return partial(self._quantize, scheme, {"method": self._method, **options})

    def _own_params(self, info: TensorInfo, options: dict[str, Any]) -> Params | None:
        """Return the per-tensor params that a layer would get if it were not fused with others."""
        assert info.scheme is not None
        if not self._is_whole(info):
            return self._shared.observed(info, options)
        weight: Any = self._read(info, None)  # It is not quantized.
        with naming(info.name):
            placed = place(weight, self._device)
            return quantize(placed, info.scheme, method=self._method, **options).params

    def _copy(self, info: TensorInfo, value: Array) -> tuple[Array, Outcome]:
        if not self._only_decodes:  # Decoding a broken model is a way to inspect it.
            check_kept(info.name, value)
        return value, Outcome()

    def _quantize(
        self, scheme: Scheme, options: dict[str, Any], value: Array
    ) -> tuple[QuantizedTensor, Outcome]:
        weight = place(value, self._device)
        check_cast(weight, scheme)
        q = quantize(weight, scheme, **options)
        return q, Outcome(ErrorTotals().add(weight, q))

    def _convert(self, info: TensorInfo, value: QuantizedTensor) -> tuple[Any, Outcome]:
        value = value._map(partial(place, device=self._device))
        if info.scheme is None:
            if LARGEST_VALUE[info.dtype] < LARGEST_VALUE[value.dtype]:
                check_cast(value.dequantize("float32"), get_scheme(info.dtype))
            return self._copy(info, value.dequantize(info.dtype))
        if value.scheme.scaled:
            with naming("its scales"):
                check_kept(info.name, value.scale)
        converted, rounded = convert(value, info.scheme)
        return converted, Outcome(rounded=rounded)
