"""Attaches quantizers to a module, and detaches them.

The module stays the same object, with its own hooks and attributes. Its class is replaced by a
subclass whose ``weight`` is a property, so every reader gets the quantized values.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

import anyquant as aq
from anyquant_backends.torch.internals import children_of, hooks_of, parameters_of, remove_hook
from anyquant_backends.torch.recording import is_recording
from anyquant_plugins.models.frameworks.torch.convolution import convolved
from anyquant_plugins.models.frameworks.torch.fp8 import FP8Cast
from anyquant_plugins.models.frameworks.torch.fp8_linear import fp8_linear
from anyquant_plugins.models.frameworks.torch.kinds import (
    as_matrix,
    channel_axis,
    kind_of,
    weight_of,
)
from anyquant_plugins.models.frameworks.torch.linear import linear
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight, Rounder
from anyquant_plugins.models.frameworks.torch.read_only import CANNOT_BE_SET, read_only
from anyquant_plugins.models.frameworks.torch.stateful import Stateful
from anyquant_plugins.models.frameworks.torch.undecoded import UndecodedMatrix

SLOTS = ("weight", "input", "gradient", "k", "v")
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")
_trained_by_peft = WeakSet[nn.Module]()

# A forward pre-hook returns the positional and the keyword arguments of the call.
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def quantizer_of(module: nn.Module, slot: str) -> nn.Module | None:
    return children_of(module).get(f"{slot}_quantizer")


def _quantize(module: nn.Module, slot: str, *inputs: Tensor) -> Tensor:
    values: Tensor = getattr(module, f"{slot}_quantizer")(*inputs)
    return values


def attach(module: nn.Module, slot: str, quantizer: nn.Module) -> None:
    module.add_module(f"{slot}_quantizer", quantizer.train(module.training))
    if slot == "weight":
        vars(module)["_weight_shape"] = weight_of(module).shape
        base: type = type(module)
        module.__class__ = _quantized_class(base)
        if isinstance(quantizer, PackedWeight):
            del parameters_of(module)["weight"]
    elif slot == "gradient":
        module.register_forward_hook(_round_gradient)
    elif slot in _PRE_HOOKS:
        module.register_forward_pre_hook(_PRE_HOOKS[slot], with_kwargs=True)


def detach(module: nn.Module, slot: str) -> None:
    delattr(module, f"{slot}_quantizer")
    if slot == "weight":
        assert isinstance(module, QuantizedLayer)
        module.__class__ = module._float_class
        del module._weight_shape
    remove_hook(module, _round_gradient if slot == "gradient" else _PRE_HOOKS.get(slot))


def _unpack(module: nn.Module) -> None:
    """Turn a packed layer back into a float one, which holds the decoded weight."""
    weight = nn.Parameter(_weight_values(module))
    for slot in ("weight", "input"):
        if quantizer_of(module, slot) is not None:
            detach(module, slot)
    module.weight = weight


def _unpack_for_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Unpack the copies in peft's ``modules_to_save``, which would have no weights to train."""
    if name == "modules_to_save" and type(child) is nn.ModuleDict:
        _trained_by_peft.add(child)
    elif type(parent) is nn.ModuleDict and parent in _trained_by_peft and child is not None:
        for layer in list(child.modules()):
            if isinstance(quantizer_of(layer, "weight"), PackedWeight):
                _unpack(layer)


def _guard_average(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Keep Torch's ``AveragedModel`` from averaging codes, which rounding errors would lower."""
    if isinstance(parent, AveragedModel) and child is not None and _fixed_buffers(child):
        vars(parent)["update_parameters"] = partial(_update_average, parent)


def _update_average(average: AveragedModel, model: nn.Module) -> None:
    type(average).update_parameters(average, model)
    for ours, theirs in zip(_fixed_buffers(average), _fixed_buffers(model), strict=True):
        ours.copy_(theirs)


def _fixed_buffers(model: nn.Module) -> list[Tensor]:
    fixed = [module for module in model.modules() if type(module) in (PackedWeight, Rounder)]
    return [buffer for module in fixed for buffer in module.buffers()]


nn.modules.module.register_module_module_registration_hook(_unpack_for_peft)
nn.modules.module.register_module_module_registration_hook(_guard_average)


def float_matrix(module: nn.Module) -> Tensor:
    """Return the trainable float weight as an (outputs, inputs) matrix, without detaching it."""
    return as_matrix(parameters_of(module)["weight"], module)


def cache_argument(module: nn.Module) -> str | None:
    """Return the name under which the module's ``forward`` takes a KV cache, if it takes one."""
    arguments = inspect.signature(module.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in arguments), None)


class QuantizedLayer(nn.Module):
    """The mixin whose ``weight`` comes from the layer's weight quantizer."""

    _float_class: type[Any]
    _weight_shape: torch.Size
    _read = _called = False  # Whether the weight has been read, and the layer has been called.

    @property
    def weight(self) -> Tensor:
        if not torch.compiler.is_compiling() and not self._read:
            self._read = True
        own: Tensor = parameters_of(self).get("weight")  # type: ignore[assignment]
        if hasattr(own, "device_mesh"):
            return own  # FSDP2 reads its shard back from here between steps.
        if not is_recording() and (packed := _packed_matrix(self)) is not None:
            return UndecodedMatrix.joining([packed], kind_of(self) == "conv1d")
        return read_only(_weight_values(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        # Only a layer in training has a float weight, which FSDP2 replaces at every step.
        fits = isinstance(value, nn.Parameter) and value.shape == self._weight_shape
        if not fits or name not in parameters_of(self):
            raise aq.OptionError(CANNOT_BE_SET)
        parameters_of(self)[name] = value
        if hasattr(value, "device_mesh"):
            for quantizer in self.children():
                if isinstance(quantizer, Stateful):
                    quantizer.replicas.mesh = value.device_mesh

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._float_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def _weight_values(layer: Any) -> Tensor:
    """Return the decoded or rounded weight, in its own shape."""
    inputs = (float_matrix(layer),) if "weight" in parameters_of(layer) else ()
    matrix = _quantize(layer, "weight", *inputs)
    weight = matrix.T if kind_of(layer) == "conv1d" else matrix
    if weight.ndim != 2 or len(layer._weight_shape) != 2:
        weight = weight.reshape(layer._weight_shape)
    return weight.contiguous()


def _check_whole(layer: nn.Module) -> None:
    """Raise in a layer's call if its weight is still sharded, and so would not be rounded."""
    if hasattr(parameters_of(layer).get("weight"), "device_mesh"):
        raise aq.BackendError(
            "a weight that is sharded during the forward pass, as by tensor parallelism, "
            "cannot be rounded; use DDP or FSDP2"
        )


class _RowLookup(nn.Embedding):
    """An embedding that dequantizes only the rows that it looks up."""

    def forward(self, input: Tensor) -> Tensor:
        if "weight" in parameters_of(self):
            _check_whole(self)
            return super().forward(input)
        return _quantize(self, "weight", input.flatten()).reshape(*input.shape, self.embedding_dim)


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _multiply(
            self, input, lambda x: functional.linear(x, _weight_values(self), self.bias)
        )


class _PackedConv1D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _multiply(self, x, super().forward)


class _PackedConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if (rounder := _own_rounder(self)) is None:
            return super().forward(input)
        weight = children_of(self)["weight_quantizer"]
        out = convolved(self, input, weight, rounder) if type(weight) is PackedWeight else None
        return super().forward(_rounded(self, input)) if out is None else out


def _multiply(layer: nn.Module, x: Tensor, in_floats: Callable[[Tensor], Tensor]) -> Tensor:
    weight, rounder = _packed_matrix(layer), _own_rounder(layer)
    bias: Any = layer.bias
    if weight is not None and (out := linear(x, weight, bias, rounder)) is not None:
        return out
    _check_whole(layer)
    if casts := _own_casts(layer):
        out = fp8_linear(x, float_matrix(layer), bias, casts)
        if out is None and not is_recording():
            casts[1].is_called = True
        return casts[2](in_floats(casts[0](x))) if out is None else out
    return in_floats(x if rounder is None else rounder(x))


def _runs_our_forward(layer: nn.Module) -> bool:
    ours = _PackedLinear.forward, _PackedConv1D.forward, _PackedConv2d.forward
    return type(layer).forward in ours and "forward" not in layer.__dict__


def _own_casts(layer: nn.Module) -> list[Any]:
    """Return the FP8 casts if the layer's products do their work, in place of the hooks."""
    if quantizer_of(layer, "gradient") is None or not _runs_our_forward(layer):
        return []
    if isinstance(layer, nn.Conv2d):
        return []
    return [quantizer_of(layer, slot) for slot in ("input", "weight", "gradient")]


def _packed_matrix(layer: Any) -> PackedWeight | None:
    packed = children_of(layer)["weight_quantizer"]
    is_packed = type(packed) is PackedWeight
    return packed if is_packed and len(layer._weight_shape) == len(packed.shape) == 2 else None


def _own_rounder(layer: nn.Module) -> Rounder | None:
    """Return the input's quantizer if the layer's product does its work, in place of the hook.

    That is only so if no other code could see the input between the two.
    """
    rounder = children_of(layer).get("input_quantizer")
    if type(rounder) is not Rounder or not rounder.joins_product:
        return None
    before, after = hooks_of(layer)
    hooks = [hook for hook in after.values() if hook is not _report_bypassed]
    return rounder if _runs_our_forward(layer) and len(before) == 1 and not hooks else None


_FORWARDS = {nn.Embedding: _RowLookup, nn.Linear: _PackedLinear, nn.Conv2d: _PackedConv2d}


@cache
def _quantized_class(base: type) -> type:
    bases: tuple[type, ...] = (base,)
    for stock, packed in _FORWARDS.items():
        if issubclass(base, stock):
            # A subclass's own forward takes precedence, and reaches ours through super().
            bases = (packed,) if base is stock else (base, packed)
    if (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        bases = (_PackedConv1D, base)
    # The class keeps its name, because libraries recognize some layers by name.
    return type(base.__name__, (QuantizedLayer, *bases), {"_float_class": base})


def _blank(base: type) -> object:
    """Return an empty quantized layer for pickle to fill. Stored pickles name this function."""
    return object.__new__(_quantized_class(base))


def _round_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    is_eager = not torch.compiler.is_compiling()
    if is_eager and isinstance(module, QuantizedLayer) and not module._called:
        module._called = True
    if _own_rounder(module) is not None or _own_casts(module):
        return args, kwargs
    if is_eager and isinstance(cast := quantizer_of(module, "weight"), FP8Cast):
        cast.is_called = True
    first = None if args else next(iter(inspect.signature(module.forward).parameters))
    x = _rounded(module, args[0] if first is None else kwargs[first])
    return ((x, *args[1:]), kwargs) if first is None else (args, {**kwargs, first: x})


def _rounded(module: nn.Module, x: Tensor, slot: str = "input") -> Tensor:
    # Scales per row or group run along the channels, because a convolution sums over those.
    axis = channel_axis(module)
    return _quantize(module, slot, x.movedim(axis, -1)).movedim(-1, axis).contiguous()


def _round_gradient(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    if _own_casts(module):
        return output
    if channel_axis(module) != -1 and children_of(module)["gradient_quantizer"].has_blocks:
        return _rounded(module, output, "gradient")
    return _quantize(module, "gradient", output)


class _RoundingCache:
    """Wraps a transformers KV cache, or None, and quantizes the keys and values put into it."""

    def __init__(self, attention: nn.Module, cache: Any) -> None:
        self._attention, self._cache = attention, cache

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = _quantize(self._attention, "k", keys), _quantize(self._attention, "v", values)
        return rounded if self._cache is None else self._cache.update(*rounded, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _round_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    name = cache_argument(module) or ""
    place = list(inspect.signature(module.forward).parameters).index(name)
    if place < len(args):
        return (*args[:place], _RoundingCache(module, args[place]), *args[place + 1 :]), kwargs
    return args, {**kwargs, name: _RoundingCache(module, kwargs.get(name))}


_PRE_HOOKS = {"input": _round_input, "k": _round_cache}  # The hook for "k" also handles "v".


def audit_first_call(model: nn.Module) -> None:
    """Warn after the model's next call if a layer's weight was used without calling the layer.

    Such a layer's input is not quantized, and only running the model can reveal that.
    """
    if _report_bypassed not in hooks_of(model)[1].values():
        model.register_forward_hook(_report_bypassed)


def stop_auditing(model: nn.Module) -> None:
    remove_hook(model, _report_bypassed)


def _report_bypassed(model: nn.Module, args: Any, output: Any) -> None:
    if is_recording():  # A graph cannot warn, so the audit waits for an eager call.
        return
    stop_auditing(model)
    if bypassed := [
        name
        for name, module in model.named_modules()
        if isinstance(module, QuantizedLayer) and quantizer_of(module, "input") is not None
        if module._read and not module._called
    ]:
        message = (
            f"The weights of {', '.join(bypassed)} were read without a call of the layer, "
            "so their inputs were not quantized."
        )
        warnings.warn(message, aq.AnyquantWarning, stacklevel=2)
