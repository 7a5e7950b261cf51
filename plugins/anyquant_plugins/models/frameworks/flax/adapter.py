"""The adapter through which the toolkit inspects and modifies a ``flax.nnx.Module``."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import host, move
from anyquant.errors import naming, some_of
from anyquant.storage.tensor_header import read_header, write_header
from anyquant_plugins.models.frameworks.adapter import (
    Activation,
    LayerInfo,
    ModelAdapter,
    Phase,
    Quantization,
    Simulation,
    Tied,
    common_phase,
)
from anyquant_plugins.models.frameworks.flax import kinds
from anyquant_plugins.models.frameworks.flax.layers import (
    Packed,
    Rounder,
    TrainingRounder,
    attach,
    detach,
)
from anyquant_plugins.models.frameworks.flax.runner import FlaxRunner
from anyquant_plugins.models.frameworks.fp8_recipes import Operand
from anyquant_plugins.models.policy.layers import Site

_NO_EXPORT = "a Flax model cannot be exported; use aq.save_model"


class FlaxAdapter(ModelAdapter):
    def __init__(self, model: Any) -> None:
        self._model, self._modules = model, kinds.modules_of(model)
        self._layers = {name: own for name, own in self._modules.items() if kinds.kind_of(own)}

    @property
    def phase(self) -> Phase:
        phases = set()
        for layer in self._layers.values():
            if isinstance(kinds.weight_of(layer), Packed):
                phases.add(Phase.QUANTIZED)
            if "weight_quantizer" in vars(layer):
                phases.add(Phase.QAT)
        return common_phase(phases) or Phase.FLOAT

    @property
    def has_config(self) -> bool:
        return False

    def check_loaded(self) -> None:
        for name, x in self._arrays().items():
            if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise aq.DTypeError(f"{name} has no values; load the weights, and leave jit first")

    def _ties(self) -> dict[str, Tied]:
        owners = defaultdict(list)
        for name, layer in self._layers.items():
            owners[id(layer if (weight := kinds.weight_of(layer)) is None else weight)].append(name)
        return {name: tuple(names) for names in owners.values() for name in names}

    def layers(self) -> dict[str, LayerInfo]:
        layers, ties, others = {}, self._ties(), self._other_parameters()
        uses = {id(x): name for name, x in others.items()}
        for name, layer in self._layers.items():
            weight, obstacle = kinds.weight_of(layer), kinds.obstacle_of(layer)
            if len({kinds.axes_of(self._layers[other])[:2] for other in ties[name]}) > 1:
                obstacle = "it shares its weight with a layer that reads it in another shape"
            elif id(weight) in uses:
                obstacle = f"its weight is also used as {uses[id(weight)]}"
            kind, dtype = str(kinds.kind_of(layer)), str(getattr(weight, "dtype", "float32"))
            layers[name] = LayerInfo(kind, dtype, ties[name], obstacle=obstacle)
        return layers

    def _other_parameters(self) -> dict[str, Any]:
        return {
            _joined(name, key): parameter
            for name, module in self._modules.items()
            for key, parameter in kinds.parameters_of(module).items()
            if name not in self._layers or key not in (kinds.weight_key(module), "bias")
        }

    def other_weights(self) -> list[str]:
        return [
            name
            for name, x in self._other_parameters().items()
            if not name.endswith(("bias", "scale"))
            if sum(size > 1 for size in getattr(x, "shape", ())) > 1
        ]

    def attention(self) -> list[str]:
        raise aq.OptionError("kv_cache is not supported for a Flax model")

    def matrix(self, name: str) -> Array:
        return kinds.matrix_of(self._layers[name])

    def runner(self, batches: Sequence[Any]) -> FlaxRunner:
        return FlaxRunner(self._model, batches)

    def watch(
        self, watchers: Mapping[Site, Callable[[Array], Any]], batches: Sequence[Any]
    ) -> None:
        for name, x in self.runner(batches).inputs([name for name, _ in watchers]):
            with naming(f"the input of {name or 'the model'}"):
                watchers[name, "input"](x)

    def install(self, quantization: Quantization) -> None:
        for (name, slot), own in quantization.activations.items():
            attach(self._layers[name], slot, Rounder(own.scheme, own.params))
        for tied, q in quantization.weights.items():
            dtype = str(kinds.weight_of(self._layers[tied[0]]).dtype)
            packed = Packed(replace(q.to("jax"), dtype=dtype))
            for name in tied:
                attach(self._layers[name], "weight", packed)

    def simulate(
        self, weights: Mapping[Tied, Simulation], inputs: Mapping[Site, Simulation]
    ) -> None:
        for (name, slot), plan in inputs.items():
            attach(self._layers[name], slot, TrainingRounder(plan, name))
        for tied, plan in weights.items():
            rounder = TrainingRounder(plan, tied[0])
            for name in tied:
                attach(self._layers[name], "weight", rounder)

    def cast_to_fp8(self, names: Sequence[str], operands: dict[str, Operand]) -> None:
        raise aq.BackendError("prepare_fp8 takes no Flax model; use aq.FP8Quantizer's step instead")

    def quantization(self) -> Quantization:
        weights, activations = {}, {}
        for name, tied in self._ties().items():
            layer = self._layers[name]
            if isinstance(packed := kinds.weight_of(layer), Packed):
                weights[tied] = packed.get_value()
            elif (own := vars(layer).get("weight_quantizer")) and tied not in weights:
                with naming(name):
                    options = {"params": own.params(), **own.fixed.options}
                    weights[tied] = aq.quantize(self.matrix(name), own.scheme, **options)
            if own := vars(layer).get("input_quantizer"):
                activations[name, "input"] = Activation(own.scheme, own.params())
        return Quantization(weights, activations)

    def stop_simulating(self) -> None:
        for layer in self._layers.values():
            if "weight_quantizer" in vars(layer):
                detach(layer)

    def _float_state(self) -> Any:
        return nnx.state(self._model, nnx.Not(Packed))

    def _arrays(self) -> dict[str, Any]:
        """Return the leaves of the state, other than packed weights, in the tree's own order."""
        leaves = jax.tree.leaves_with_path(self._float_state())
        names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves)
        return {n.removesuffix(".value"): x for n, (_, x) in zip(names, leaves, strict=True)}

    def state(self) -> dict[str, Array]:
        """A packed matrix is named ``weight``, as its axes are not those of a ``kernel``."""
        held = self.quantization()
        state = {name: _stored(x) for name, x in self._arrays().items()}
        state |= {_joined(tied[0], "weight"): q.to("numpy") for tied, q in held.weights.items()}
        for (name, _), own in held.activations.items():
            header = np.frombuffer(write_header(own.scheme, ()), np.uint8)
            state[_joined(name, "input_quantizer.header")] = header
        return state

    def load_state(self, state: Mapping[str, Array]) -> None:
        # A copy is loaded first, so that a state that does not fit leaves the model unchanged.
        for model in (nnx.clone(self._model), self._model):
            FlaxAdapter(model)._load(dict(state))

    def load_checkpoint(self, tensors: Mapping[str, Array | aq.QuantizedTensor]) -> None:
        self.load_state(tensors)

    def _load(self, state: dict[str, Any]) -> None:
        weights, activations = {}, {}
        for name, info in self.layers().items():
            layer, key = self._layers[name], _joined(name, "weight")
            if isinstance(state.get(key), aq.QuantizedTensor) and not info.obstacle:
                blank = np.broadcast_to(False, kinds.weight_of(layer).shape)
                _check_shape(key, state[key].shape, kinds.as_matrix(blank, layer).shape)
                weights[info.tied] = state.pop(key)
            if (header := state.pop(_joined(name, "input_quantizer.header"), None)) is not None:
                scheme, _ = read_header(host().adopt(header).tobytes())
                unit = aq.Params(1.0, 0.0 if scheme.asymmetric else None)
                is_static = _joined(name, "input_quantizer.scale") in state
                activations[name, "input"] = Activation(scheme, unit if is_static else None)
        if not weights:
            raise aq.CheckpointError("it has no quantized layer of this model; use aq.save_model")
        self.install(Quantization(weights, activations))
        own = self._arrays()
        if odd := sorted(own.keys() ^ state.keys()):
            raise aq.CheckpointError(f"only one of it and the model has {some_of(odd)}")
        leaves = [_loaded(name, state[name], old) for name, old in own.items()]
        nnx.update(self._model, jax.tree.unflatten(jax.tree.structure(self._float_state()), leaves))

    def float_tensors(self) -> dict[str, Array]:
        raise aq.BackendError(_NO_EXPORT)

    def write_config(self, folder: Path) -> None:
        raise aq.BackendError(_NO_EXPORT)


def _joined(module: str, key: str) -> str:
    return f"{module}.{key}".lstrip(".")


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _stored(x: Any) -> Array:
    return np.asarray(jax.random.key_data(x) if _is_key(x) else x)


def _loaded(name: str, stored: Any, old: Any) -> Array:
    if isinstance(stored, aq.QuantizedTensor):
        raise aq.CheckpointError(f"{name} is quantized, but is not the weight of a layer")
    new = move(stored, "jax")
    if _is_key(old):
        kind = jax.random.key_impl(old) if isinstance(old, jax.Array) else None
        new = jax.random.wrap_key_data(new, impl=kind)
    _check_shape(name, new.shape, getattr(old, "shape", ()))
    return new if _is_key(old) else new.astype(getattr(old, "dtype", new.dtype))


def _check_shape(name: str, stored: tuple[int, ...], own: tuple[int, ...]) -> None:
    if stored != own:
        raise aq.CheckpointError(f"{name} has the shape {stored}, and the model's has {own}")
