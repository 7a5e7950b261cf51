"""``ModelQuantizer``: calibrate layers by name, then quantize them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, Self

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, float_dtype_name, size_of
from anyquant.common.options import NameIndex, check_number
from anyquant.dispatch.devices import check_some_backend_has
from anyquant.dispatch.lookup import place
from anyquant.errors import (
    CalibrationError,
    FileFormatError,
    OptionError,
    ShapeError,
    naming,
    warn_of,
)
from anyquant.formats.lookup import name_if_dtype
from anyquant.observers.moments import Moments
from anyquant.observers.observer import Observer
from anyquant.ops.quantization import quantize
from anyquant.quantizers.config import QuantizationConfig, is_mixed
from anyquant.quantizers.engine import Precision, check_config, compression_of, quantize_by
from anyquant.registry.entries import registry
from anyquant.storage.saving import save
from anyquant.storage.state import pack_state, read_state, unpack_state
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True)
class QuantizationStatsSummary:
    """Statistics of all the values that a layer saw during calibration.

    ``std`` is the population standard deviation, ``dynamic_range`` is ``max_val - min_val``, and
    ``num_samples`` counts values, not batches.
    """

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
    observer: Observer | None  # It is None if the range is dynamic.
    moments: Moments
    batches: int


class ModelQuantizer:
    """Gathers statistics per layer, then quantizes tensors with the calibrated ranges.

    Args:
        config: the settings; by default symmetric int8 with one scale per tensor.
        device: where statistics and results are kept; by default on each tensor's own device.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> quantizer = aq.ModelQuantizer(aq.QuantizationConfig("int8"))
        >>> with quantizer.calibration():
        ...     quantizer.calibrate("fc1", np.float32([-254, 3, 80]))
        >>> quantizer.quantize_tensor(np.float32([10, 1000]), "fc1").dequantize().tolist()
        [10.0, 254.0]
    """

    _names: NameIndex | None = None  # It indexes the calibrated layers, once a name is missed.

    def __init__(self, config: QuantizationConfig | None = None, device: Any = None) -> None:
        self._config = QuantizationConfig() if config is None else config
        check_config(self._config, QuantizationConfig)
        check_some_backend_has(device)
        self._device = device
        self._layers: dict[str, _Layer] = {}
        self._quantized: dict[str, tuple[int, Precision | None]] = {}
        self._calibrating = False

    @property
    def config(self) -> QuantizationConfig:
        """The quantizer's settings, which cannot be replaced."""
        return self._config

    def __repr__(self) -> str:
        config = self._config
        scheme = "mixed" if config._mixed else config._scheme()
        seen = f"{len(self._layers)} layers {'calibrating' if self._calibrating else 'calibrated'}"
        return f"<ModelQuantizer {scheme} by {config._method[0]}, {seen}>"

    def start_calibration(self) -> None:
        """Clear the statistics, and start accepting batches."""
        if self._calibrating:
            raise CalibrationError("calibration has begun already; call finish_calibration() first")
        self._layers, self._names, self._calibrating = {}, None, True

    def finish_calibration(self) -> None:
        """Stop accepting batches, so that tensors can be quantized."""
        if not self._calibrating:
            raise CalibrationError("calibration has not begun; call start_calibration() first")
        self._calibrating = False

    @contextmanager
    def calibration(self) -> Iterator[Self]:
        """Start calibration on entering a ``with`` block, and finish it on leaving."""
        self.start_calibration()
        try:
            yield self
        finally:
            self._calibrating = False

    def calibrate(self, layer_name: str, tensor: SupportsArrayAPI) -> None:
        """Add a batch to a layer's statistics, up to ``calibration_samples`` batches a layer."""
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
        self, tensor: SupportsArrayAPI, layer_name: str, precision: Precision | None = None
    ) -> QuantizedTensor:
        """Quantize a tensor with the layer's calibrated range, in ``precision`` if that is given.

        The tensor's own range is used if the layer was not calibrated, if ``dynamic`` is set, or if
        the precision has blocks of its own. In the first case there is a warning if other layers
        were calibrated. The precision ``"mixed"`` means the layer's own.
        """
        if self._calibrating:
            raise CalibrationError("calibration is in progress; call finish_calibration() first")
        precision = None if is_mixed(precision) else precision
        with self._layer(layer_name) as config:
            scheme, tensor = config._scheme(precision), self._placed(tensor)
            observer = self._layers[layer_name].observer if layer_name in self._layers else None
            static = scheme.scaled and scheme.block is None and not config.dynamic
            if static and self._layers and layer_name not in self._layers:
                warn_of([self._not_calibrated(layer_name)])
            if static and observer is not None:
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
        """Return the statistics of each calibrated layer, by layer name."""
        return {
            name: QuantizationStatsSummary(
                name, m.low, m.high, m.mean, m.std, m.high - m.low, m.count
            )
            for name, m in ((name, layer.moments) for name, layer in self._layers.items())
        }

    def estimate_memory_savings(self, original_model_size_mb: float) -> QuantizationMemoryAnalysis:
        """Estimate the quantized size of a float32 model of this many megabytes.

        If the config gives layers different precisions, those seen so far are weighted by their
        number of values. A precision passed to ``quantize_tensor`` counts only where it gives none.
        """
        original = check_number(
            "the model's size", original_model_size_mb, lambda mb: 0 <= mb < 2**80, "at least 0"
        )
        seen = {name: (x.moments.count // x.batches, None) for name, x in self._layers.items()}
        layers = {name: record for name, record in {**seen, **self._quantized}.items() if record[0]}
        if layers and (self._config.layer_configs or self._config._mixed):
            stored = 0.0
            for name, (size, own) in layers.items():
                config = self._config._for_layer(name)
                stored += size / compression_of(config._scheme(own if config._mixed else None))
            ratio = sum(size for size, _ in layers.values()) / stored
        elif self._config._mixed:
            raise CalibrationError(
                "a mixed model's size depends on its layers; quantize them first"
            )
        else:
            ratio = compression_of(self._config._scheme())
        saved, precision = 1 - 1 / ratio, name_if_dtype(self._config.precision)
        name = precision if isinstance(precision, str) else precision.name
        return QuantizationMemoryAnalysis(
            original, original / ratio, original * saved, 100 * saved, ratio, name
        )

    def state_dict(self) -> dict[str, Array]:
        """Return the calibration as arrays that ``aq.save`` can write."""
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
            own = {key: place(array, self._device) for key, array in by_layer[str(number)].items()}
            with self._layer(name) as config:
                if (observer := _observer_for(config)) is not None:
                    if not own:
                        raise CalibrationError("the layer was saved as dynamic, so it has no range")
                    observer.load_state_dict(own)
            layers[name] = _Layer(observer, moments, batches)
        self._layers, self._names = layers, None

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
        config = self._config._for_layer(name)
        with naming(f"layer {name!r}"):
            yield config

    def _not_calibrated(self, name: str) -> str:
        self._names = self._names or NameIndex(self._layers)
        return (
            f"layer {name!r} was not calibrated, so the tensor's own range is used; "
            f"the nearest calibrated name is {self._names.nearest(name)!r}"
        )

    def _placed(self, array: Array) -> Array:
        array = place(array, self._device)
        float_dtype_name(array.dtype)
        return array


def _observer_for(config: QuantizationConfig) -> Observer | None:
    if config.dynamic:
        return None
    name, options = config._method
    # Statistics suit any element format, so int8 is used if the precision has no range to observe.
    scheme = config._scheme("int8" if config._mixed else None)
    if registry().find("observers", name) is None:
        if scheme.block is not None:  # Blocks always take their range from the tensor itself.
            return None
        raise OptionError(
            f"{name} needs the whole tensor, so it cannot calibrate on batches; set dynamic=True"
        )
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
