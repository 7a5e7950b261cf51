"""Attaches quantizers to a Flax layer, and detaches them.

The layer stays the same object. Its class is replaced by a subclass whose weight is a property, so
every reader gets the quantized values.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import anyquant as aq
from anyquant.common.arrays import Array, is_traced
from anyquant.methods.lookup import without_search
from anyquant.ops.products import take_rows
from anyquant_plugins.models.frameworks.adapter import Activation, Simulation
from anyquant_plugins.models.frameworks.flax import kinds

_CANNOT_BE_SET = "a quantized layer's weight cannot be set; change the float model instead"


class Packed(nnx.Variable[Any]):
    """Holds a ``QuantizedTensor`` of shape (outputs, inputs). It is no ``Param``, so is frozen."""


class Scales(nnx.BatchStat[Any]):
    """Holds scales, zero points or an observer's state, which go wherever batch statistics go."""


class Rounder(nnx.Module):
    """Fake-quantizes activations, with static ``params`` or, without them, dynamically."""

    def __init__(self, scheme: aq.Scheme, params: aq.Params | None) -> None:
        self.scheme = scheme
        self.scale, self.zero_point = (
            None if part is None else Scales(jnp.asarray(part, jnp.float32))
            for part in ((params.scale, params.zero_point) if params else (None, None))
        )

    def params(self) -> aq.Params | None:
        if self.scale is None:
            return None
        return aq.Params(self.scale[...], None if self.zero_point is None else self.zero_point[...])

    def __call__(self, x: Array) -> Array:
        arguments = Activation(self.scheme, self.params()).arguments
        return aq.fake_quantize(x, **arguments, nonfinite="propagate", backend="jax")


@dataclass(frozen=True, eq=False)
class _Fixed:
    """What ``jit`` treats as constant. It is compared by identity, as options may have no hash."""

    options: dict[str, Any]
    observer: aq.Observer | None


class TrainingRounder(Rounder):
    """Fake-quantizes a weight or an input in training. The scale is 0 until data is observed."""

    def __init__(self, plan: Simulation, name: str) -> None:
        blank = aq.Params(0.0, 0.0 if plan.scheme.asymmetric else None)
        super().__init__(plan.scheme, plan.params if plan.observer is None else blank)
        self.name, self.fixed = name, _Fixed(dict(plan.options), plan.observer)
        self.use_running_average = False  # ``train`` and ``eval`` set this, as for a batch norm.
        self.observed = None if plan.observer is None else Scales(plan.observer.init(jnp.zeros(1)))
        # The logarithm of a factor is learned, so one learning rate suits scales of every size.
        self.log_gain = (
            nnx.Param(jnp.zeros_like(self.scale[...]))
            if plan.learned and self.scale is not None
            else None
        )

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Follow ``nnx.view``.

        Args:
          use_running_average: if True, the observer stops.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def params(self) -> aq.Params | None:
        if (params := super().params()) is None:
            return None
        scale = params.scale
        if self.observed is not None:
            if not is_traced(scale) and not scale:
                raise aq.CalibrationError(
                    f"the input of {self.name or 'the model'} has no scale yet; "
                    "run a batch through it in training mode first"
                )
            scale = jnp.where(scale == 0, jnp.nan, scale)  # A compiled call cannot raise.
        gain = 1 if self.log_gain is None else jnp.exp(self.log_gain[...])
        return aq.Params(scale * gain, params.zero_point)

    def __call__(self, x: Array) -> Array:
        if self.fixed.observer is not None and not self.use_running_average and x.size:
            self._observe(self.fixed.observer, jax.lax.stop_gradient(x))
        options = without_search(self.scheme, self.scale is not None)
        options |= {**self.fixed.options, "nonfinite": "propagate"}
        return aq.fake_quantize(x, self.scheme, params=self.params(), backend="jax", **options)

    def _observe(self, observer: aq.Observer, x: Array) -> None:
        assert self.scale is not None
        assert self.observed is not None
        # A batch that overflowed says nothing about the range. A learned scale is set only once.
        counts = jnp.isfinite(x).all() & ((self.log_gain is None) | (self.scale[...] == 0))
        params, state = observer.step(jnp.where(counts, x, 0), self.observed.get_value())

        def advanced(new: Array, old: Array) -> Array:
            return jnp.where(counts, new, old).astype(old.dtype).reshape(old.shape)

        held = self.observed, self.scale, self.zero_point
        for variable, new in zip(held, (state, params.scale, params.zero_point), strict=True):
            if variable is not None:
                variable.set_value(jax.tree.map(advanced, new, variable.get_value()))


class _Decoded(nnx.Param[Any]):
    """A copy of a weight's quantized values, so a change to it would be lost."""

    def set_value(self, *_: Any, **__: Any) -> None:
        raise aq.OptionError(_CANNOT_BE_SET)


def _weight(layer: Any) -> Any:
    stored, rounder = kinds.weight_of(layer), vars(layer).get("weight_quantizer")
    if isinstance(stored, Packed):
        matrix = stored.get_value().dequantize(backend="jax")
    elif rounder is not None:
        matrix = rounder(kinds.as_matrix(stored[...], layer))
    else:
        raise AttributeError(kinds.weight_key(layer))  # Flax is still rebuilding the layer.
    return _Decoded(kinds.as_weight(matrix, layer, layer.weight_shape))


def _set_weight(layer: Any, variable: Any) -> None:
    if isinstance(kinds.weight_of(layer), Packed) and not isinstance(variable, Packed):
        raise aq.OptionError(_CANNOT_BE_SET)
    vars(layer)[kinds.weight_key(layer)] = variable


@cache
def _quantized_class(base: Any) -> type:
    key = "embedding" if issubclass(base, nnx.Embed) else "kernel"

    def call(layer: Any, inputs: Array, *arguments: Any, **keywords: Any) -> Any:
        if (rounder := vars(layer).get("input_quantizer")) is not None:
            axes = kinds.axes_of(layer).inputs
            last = tuple(range(-len(axes), 0))
            x = jnp.moveaxis(inputs, axes, last)
            x = rounder(kinds.channels_last(x, last)).reshape(x.shape)
            inputs = jnp.moveaxis(x, last, axes)
        is_lookup = base.__call__ is nnx.Embed.__call__ and not (arguments or keywords)
        if is_lookup and isinstance(stored := kinds.weight_of(layer), Packed):
            # Only the rows that are looked up are decoded. Beyond the table, Flax gives NaN.
            q, ids = stored.get_value(), jnp.ravel(inputs)
            if len(q) > 1 and jnp.issubdtype(ids.dtype, jnp.integer):
                places = jnp.take(jnp.arange(len(q)), ids, fill_value=-1)
                rows = take_rows(q, jnp.maximum(places, 0), q.dtype)
                rows = jnp.where(places[:, None] < 0, jnp.nan, rows).astype(layer.dtype)
                return rows.reshape(*inputs.shape, q.shape[1])
        return base.__call__(layer, inputs, *arguments, **keywords)

    members = {
        "__call__": call,
        "__reduce_ex__": lambda layer, _: (_blank, (base,), layer.__getstate__()),
        "float_class": base,
        key: property(_weight, _set_weight),
    }
    return type(base.__name__, (base,), members)


def _blank(base: type) -> object:
    """Return an empty quantized layer for pickle to fill. Stored pickles name this function."""
    return object.__new__(_quantized_class(base))


def attach(layer: Any, slot: str, quantizer: Rounder | Packed) -> None:
    if slot == "weight":
        layer.weight_shape = tuple(kinds.weight_of(layer).shape)
    key = kinds.weight_key(layer) if isinstance(quantizer, Packed) else f"{slot}_quantizer"
    setattr(layer, key, nnx.data(quantizer))
    if slot == "weight":
        object.__setattr__(layer, "__class__", _quantized_class(layer.__class__))


def detach(layer: Any) -> None:
    """Make a layer that was prepared for training a plain one again."""
    object.__setattr__(layer, "__class__", layer.float_class)
    for key in vars(layer).keys() & {"weight_shape", "weight_quantizer", "input_quantizer"}:
        delattr(layer, key)
