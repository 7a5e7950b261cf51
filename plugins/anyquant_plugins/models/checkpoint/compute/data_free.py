"""Quantizing each tensor from its own values, without calibration data."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from anyquant.common.arrays import LARGEST_VALUE, Array, dtype_name, namespace
from anyquant.definition.ranges import Range
from anyquant.dispatch.lookup import place, resolve_dtype
from anyquant.errors import naming
from anyquant.methods.lookup import takes_option
from anyquant.ops.conversion import convert
from anyquant.ops.metrics import ErrorTotals
from anyquant.ops.quantization import quantize
from anyquant.ops.representable import check_cast
from anyquant.ops.transposition import transpose
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.compute.distances import distance_entry
from anyquant_plugins.models.checkpoint.compute.kept_values import check_kept
from anyquant_plugins.models.checkpoint.compute.observed_params import (
    can_observe,
    observed_params,
    piece_ranges,
)
from anyquant_plugins.models.checkpoint.compute.pipeline import Outcome, PieceTask
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.pieces import (
    Rows,
    cut,
    label,
    read_piece,
    row_multiple,
    spans_rows,
)
from anyquant_plugins.models.policy.scale_rules import DEFAULT_METHOD
from anyquant_plugins.models.policy.settings import Settings
from anyquant_plugins.models.policy.shared_scales import SharedScales, extreme_blocks

# Up to this many values, a tensor whose blocks span its rows is quantized in one piece.
WHOLE = 2**24
_PACKED_PIECES = 4


class DataFree(SharedScales):
    """Produces each planned tensor by quantizing, converting, decoding or copying the source's."""

    def __init__(
        self, plan: Plan, method: str | None, options: dict[str, Any], device: Any
    ) -> None:
        self._plan, self._device, self._method = plan, device, method or DEFAULT_METHOD
        stored = plan.checkpoint.tensors  # A layer that the source has quantized keeps its scales.
        self._layers = {i.name: i for i in plan.quantized if not stored[i.name].scheme}
        schemes = {n: i.scheme for n, i in self._layers.items() if i.scheme and i.scheme.scaled}
        super().__init__(schemes, Settings(None, self._method, options, plan.activations))
        self._only_decodes = all(info.scheme is None for info in plan.tensors)

    @classmethod
    def of(cls, plan: Plan, job: Job) -> "DataFree":
        settings = job.settings
        return cls(plan, settings.data_free_method, settings.without_data.options, job.device)

    def __call__(self, info: TensorInfo, multiple: int | None) -> Iterator[PieceTask]:
        pieces = self._cut(info, multiple)
        compute = self._computation(info, in_pieces=len(pieces) > 1)
        if info.name in self._plan.checkpoint.rewritten:
            compute = partial(self._with_distance, info, compute)
        for rows in pieces:
            size = info.size if rows is None else len(rows) * info.size // info.rows
            read = partial(self._read, info, rows)
            yield PieceTask(info, size, label(info.name, rows), read, compute, self._times(info))

    def _with_distance(
        self, info: TensorInfo, compute: Callable[[Any], tuple[Any, Outcome]], value: Any
    ) -> tuple[Any, Outcome]:
        result, outcome = compute(value)
        outcome.entry = distance_entry(self._plan, info, result)
        return result, outcome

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
        own, is_stack = row_multiple(info), info.name in self._plan.transposed and info.shape[2:]
        if is_stack and multiple and self._plan.checkpoint.read_rows:
            return [range(at, at + info.shape[1]) for at in range(0, info.rows, info.shape[1])]
        if not own or not multiple or self._is_rearranged(info) or self._is_whole(info):
            return [None]
        return cut(self._plan.checkpoint, info.name, math.lcm(own, multiple), self._times(info))

    def _times(self, info: TensorInfo) -> int:
        """Return the factor on the size of a piece. Codes that stay packed need less memory."""
        return _PACKED_PIECES if info.scheme and info.name not in self._layers else 1

    def _is_rearranged(self, info: TensorInfo) -> bool:
        stored = self._plan.checkpoint.tensors[info.name]
        return info.name in self._plan.transposed or info.shape != stored.shape

    def _is_whole(self, info: TensorInfo) -> bool:
        """Return whether the tensor must be read whole, because pieces cannot give its scales."""
        if (scheme := self._schemes.get(info.name)) is None:
            return False
        if self._spans_rows(info):
            arguments = self._settings.quantize_arguments(scheme)
            return info.size <= WHOLE or not can_observe(scheme, **arguments)
        grid = scheme.scale_shape(info.shape)
        return scheme.tensor_scale is None and any(
            part is not None and spans_rows(part, grid) for part in scheme.parts.values()
        )

    def _spans_rows(self, info: TensorInfo) -> bool:
        return info.name in self._schemes and spans_rows(self._schemes[info.name], info.shape)

    def _read(self, info: TensorInfo, rows: Rows) -> Array | QuantizedTensor:
        if rows is not None and info.name in self._plan.transposed:  # The rows are one expert's.
            rows = range(*(end // len(rows) * info.shape[-1] for end in (rows.start, rows.stop)))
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
        if info.name in self._plan.params:
            return partial(self._quantize, scheme, {"params": self._plan.params[info.name]})
        arguments, importances = self.arguments(info.name, in_pieces), self._plan.importances
        if "params" in arguments:
            return partial(self._quantize, scheme, arguments)
        if info.name in importances and takes_option(self._method, scheme, "importance"):
            arguments.setdefault("importance", importances[info.name])
        if in_pieces and self._spans_rows(info):
            arguments = {"params": observed_params(self._plan, info, **arguments)}
        return partial(self._quantize, scheme, arguments)

    def _own_params(self, name: str) -> Params | None:
        info, scheme = self._layers[name], self._schemes[name]
        arguments = self._settings.quantize_arguments(scheme)
        if not self._is_whole(info):
            return observed_params(self._plan, info, **arguments)
        weight: Any = self._read(info, None)  # It is not quantized.
        with naming(name):
            return quantize(self._placed(weight), scheme, **arguments).params

    def _placed(self, weight: Array) -> Array:
        return place(weight, self._device_for(dtype_name(weight.dtype)))

    def _device_for(self, *dtypes: str) -> Any:
        """Return None for float64, which not every device has. No result depends on the device."""
        return None if "float64" in dtypes else self._device

    def _extremes(self, name: str) -> Iterable[Range]:
        return piece_ranges(self._plan, self._layers[name], extreme_blocks)

    def _copy(self, info: TensorInfo, value: Array) -> tuple[Array, Outcome]:
        if not self._only_decodes:  # Decoding a broken model is a way to inspect it.
            check_kept(info.name, value)
        if info.name in self._plan.checkpoint.decoded:
            value = namespace(value).astype(value, resolve_dtype(info.dtype, value))
        return value, Outcome()

    def _quantize(
        self, scheme: Scheme, options: dict[str, Any], value: Array
    ) -> tuple[QuantizedTensor, Outcome]:
        weight = self._placed(value)
        check_cast(weight, scheme)
        q = quantize(weight, scheme, **options)
        return q, Outcome(ErrorTotals().add(weight, q))

    def _convert(self, info: TensorInfo, value: QuantizedTensor) -> tuple[Any, Outcome]:
        value = value._map(partial(place, device=self._device_for(value.dtype, info.dtype)))
        if info.scheme is None:
            if LARGEST_VALUE[info.dtype] < LARGEST_VALUE[value.dtype]:
                check_cast(value.dequantize("float32"), get_scheme(info.dtype))
            return self._copy(info, value.dequantize(info.dtype))
        if value.scheme.scaled:
            with naming("its scales"):
                check_kept(info.name, value.scale)
        converted, rounded = convert(value, info.scheme)
        return converted, Outcome(rounded=rounded)
