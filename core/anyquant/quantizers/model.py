"""``ModelQuantizer``: calibrate layers by name, then quantize them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, Self

from anyquant.common.arrays import Array, float_dtype_name, size_of
from anyquant.common.options import check_number
from anyquant.dispatch.selection import place
from anyquant.errors import CalibrationError, FileFormatError, OptionError, ShapeError, naming
from anyquant.observers.moments import Moments
from anyquant.observers.observer import Observer
from anyquant.ops.quantization import quantize
from anyquant.quantizers.config import QuantizationConfig
from anyquant.quantizers.engine import (
    Precision,
    check_config,
    compression_of,
    quantize_by,
)
from anyquant.registry.entries import registry
from anyquant.storage.saving import save
from anyquant.storage.state import pack_state, read_state, unpack_state
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True)
class QuantizationStatsSummary:
    """Of all the values that a layer took in; ``std`` is the population's."""

    layer_name: str
    min_val: float
    max_val: float
    mean: float
    std: float
    dynamic_range: float
    num_samples: int


@dataclass(frozen=True)
class QuantizationMemoryAnalysis:
    """The result of ``ModelQuantizer.estimate_memory_savings``, against float32."""

    original_size_mb: float
    quantized_size_mb: float
    savings_mb: float
    savings_percent: float
    compression_ratio: float
    precision: str


@dataclass(frozen=True)
class _Layer:
    observer: Observer | None  # None where the range is dynamic
    moments: Moments
    batches: int


class ModelQuantizer:
    """Streams statistics per layer, then quantizes tensors with the calibrated ranges.

    With a ``device``, statistics and results live there; without, where each tensor is.
    """

    def __init__(self, config: QuantizationConfig | None = None, device: Any = None) -> None:
        self._config = QuantizationConfig() if config is None else config
        check_config(self._config, QuantizationConfig)
        self._device = device
        self._layers: dict[str, _Layer] = {}
        self._quantized: dict[str, tuple[int, Precision | None]] = {}
        self._calibrating = False

    @property
    def config(self) -> QuantizationConfig:
        return self._config

    def __repr__(self) -> str:
        config = self._config
        scheme = "mixed" if config._mixed else config._scheme()
        seen = f"{len(self._layers)} layers {'calibrating' if self._calibrating else 'calibrated'}"
        return f"<ModelQuantizer {scheme} by {config._method[0]}, {seen}>"

    def start_calibration(self) -> None:
        """Clear the statistics, and begin to take batches."""
        if self._calibrating:
            raise CalibrationError("calibration has begun already; call finish_calibration() first")
        self._layers, self._calibrating = {}, True

    def finish_calibration(self) -> None:
        """Stop taking batches, so that tensors can be quantized."""
        if not self._calibrating:
            raise CalibrationError("calibration has not begun; call start_calibration() first")
        self._calibrating = False

    @contextmanager
    def calibration(self) -> Iterator[Self]:
        """A ``with`` block that starts calibration, and finishes it."""
        self.start_calibration()
        try:
            yield self
        finally:
            self._calibrating = False

    def calibrate(self, layer_name: str, tensor: Array) -> None:
        """Add a batch to a layer's statistics, unless it has had ``calibration_samples``."""
        if not self._calibrating:
            raise CalibrationError(
                "calibrate() is for the calibration phase; call start_calibration() first"
            )
        with self._layer(layer_name) as config:
            layer = self._layers.get(layer_name) or _Layer(_observer_for(config), Moments(), 0)
            tensor = self._placed(tensor)
            if size_of(tensor) == 0 or layer.batches >= (config.calibration_samples or math.inf):
                return
            moments = layer.moments + Moments.of(tensor)
            if layer.observer is not None:
                layer.observer.update(tensor)
            self._layers[layer_name] = _Layer(layer.observer, moments, layer.batches + 1)

    def quantize_tensor(
        self, tensor: Array, layer_name: str, precision: Precision | None = None
    ) -> QuantizedTensor:
        """Quantize with the layer's calibrated range.

        The tensor's own range is used if the layer has none, if ``dynamic`` is set, and for a
        precision that has small blocks of its own.
        """
        if self._calibrating:
            raise CalibrationError("calibration is going on; call finish_calibration() first")
        with self._layer(layer_name) as config:
            scheme, tensor = config._scheme(precision), self._placed(tensor)
            observer = self._layers[layer_name].observer if layer_name in self._layers else None
            if observer is not None and scheme.scaled and scheme.block is None:
                params, grid = observer.params(scheme), scheme.scale_shape(tuple(tensor.shape))
                if size_of(params.scale) != math.prod(grid):
                    raise ShapeError(
                        f"the tensor has {math.prod(grid)} channels, but calibration saw "
                        f"{size_of(params.scale)}; check channel_dim"
                    )
                result = quantize(tensor, scheme, params=params)
            else:
                result = quantize_by(tensor, scheme, *config._method)
        self._quantized[layer_name] = result.size, precision
        return result

    def get_stats_summary(self) -> dict[str, QuantizationStatsSummary]:
        """The statistics of each calibrated layer, by its name."""
        return {
            name: QuantizationStatsSummary(
                name, m.low, m.high, m.mean, m.std, m.high - m.low, m.count
            )
            for name, m in ((name, layer.moments) for name, layer in self._layers.items())
        }

    def estimate_memory_savings(self, original_model_size_mb: float) -> QuantizationMemoryAnalysis:
        """For a float32 model of that size. Layers seen so far weigh in by their own size."""
        original = check_number(
            "the model's size", original_model_size_mb, lambda mb: 0 <= mb < 2**80, "at least 0"
        )
        seen = {name: (x.moments.count // x.batches, None) for name, x in self._layers.items()}
        layers = {name: each for name, each in {**seen, **self._quantized}.items() if each[0]}
        if layers and (self._config.layer_configs or any(own for _, own in layers.values())):
            stored = sum(
                size / compression_of(self._config._for_layer(name)._scheme(own))
                for name, (size, own) in layers.items()
            )
            ratio = sum(size for size, _ in layers.values()) / stored
        elif self._config._mixed:
            raise CalibrationError(
                "a mixed model's size depends on its layers; quantize them first"
            )
        else:
            ratio = compression_of(self._config._scheme())
        saved, precision = 1 - 1 / ratio, self._config.precision
        name = precision if isinstance(precision, str) else precision.name
        return QuantizationMemoryAnalysis(
            original, original / ratio, original * saved, 100 * saved, ratio, name
        )

    def state_dict(self) -> dict[str, Array]:
        """The calibration as arrays, which ``aq.save`` can write."""
        layers, arrays = [], {}
        for number, (name, layer) in enumerate(self._layers.items()):
            layers.append([name, layer.batches, *astuple(layer.moments)])
            state = {} if layer.observer is None else layer.observer.state_dict()
            arrays.update({f"{number}.{key}": array for key, array in state.items()})
        return pack_state("calibration", {"layers": layers}, arrays)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Replace the calibration with one made under the same config."""
        fields, arrays = unpack_state("calibration", state)
        records, layers = fields.get("layers"), {}
        by_layer: dict[str, dict[str, Array]] = defaultdict(dict)
        for key, array in arrays.items():
            prefix, _, statistic = key.partition(".")
            by_layer[prefix][statistic] = array
        for number, record in enumerate(records if isinstance(records, list) else [None]):
            name, batches, moments = _read_layer(record)
            own = {
                key: self._placed(array, floating=False)
                for key, array in by_layer[str(number)].items()
            }
            with self._layer(name) as config:
                if (observer := _observer_for(config)) is not None:
                    if not own:
                        raise CalibrationError("it was saved as dynamic, without a range")
                    observer.load_state_dict(own)
            layers[name] = _Layer(observer, moments, batches)
        self._layers = layers

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration as a safetensors file."""
        save(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the calibration with one that ``save`` wrote."""
        state = read_state(path)
        with naming(os.fspath(path)):
            self.load_state_dict(state)

    @contextmanager
    def _layer(self, name: str) -> Iterator[QuantizationConfig]:
        if not isinstance(name, str):
            raise OptionError(f"a layer's name is a string, not a {type(name).__name__}")
        with naming(f"layer {name!r}"):
            yield self._config._for_layer(name)

    def _placed(self, array: Array, floating: bool = True) -> Array:
        array = place(array, self._device)
        if floating:
            float_dtype_name(array.dtype)
        return array


def _observer_for(config: QuantizationConfig) -> Observer | None:
    if config.dynamic:
        return None
    name, options = config._method
    # Statistics suit any element, so int8 stands in where the precision has no range to calibrate.
    scheme = config._scheme("int8" if config._mixed else None)
    if registry().find("observers", name) is None:
        if scheme.block is not None:  # small blocks take their range from the tensor at hand
            return None
        raise OptionError(f"{name} needs the whole tensor, so cannot calibrate; set dynamic=True")
    if scheme.block is not None or not scheme.scaled:
        scheme = config._scheme("int8")
    return Observer(name, scheme, **options)


def _read_layer(record: Any) -> tuple[str, int, Moments]:
    match record:
        case [str(name), int(batches), int(count), float(), float(), float(), float(squares)] if (
            0 < batches <= count < 2**63
            and squares >= 0
            and record[3] <= record[4]
            and all(map(math.isfinite, record[3:]))
        ):
            return name, batches, Moments(*record[2:])
    raise FileFormatError("the calibration's header is incomplete")
