"""Prepares a float model to load a quantized model's state, and checks that the state fits."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.errors import naming
from anyquant_plugins.models.frameworks.torch.kinds import weight_of
from anyquant_plugins.models.frameworks.torch.layers import cache_argument, float_matrix
from anyquant_plugins.models.frameworks.torch.projections import modules_of
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight, Rounder, header_of
from anyquant_plugins.models.frameworks.torch.survey import address_of, find_layers, untie


def aliases_of(state: Mapping[str, Tensor]) -> list[list[str]]:
    """Group the names in a state dict by the tensor that they refer to."""
    groups: dict[object, list[str]] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise aq.DTypeError(f"{name} is not a tensor; use torch.save on the model's state_dict")
        key = (tensor.device, address_of(tensor), tensor.dtype, tensor.shape, tensor.stride())
        groups.setdefault(key if tensor.numel() else name, []).append(name)
    return list(groups.values())


@contextmanager
def untied_like(model: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """Untie the model's head if a rewrite had untied the saved one. An error ties it again."""
    layers = find_layers(model)
    with ExitStack() as undo:
        for name, layer in layers.items():
            kinds = [layers[other].kind for other in layer.tied]
            # A saved model has a shared weight under only one of its names.
            keys = [(f"{n}.weight", f"{n}.weight_quantizer.header") for n in layer.tied]
            is_apart = all(state.keys() & set(own) for own in keys)
            if is_apart and layer.kind == "linear" and sorted(kinds) == ["embedding", "linear"]:
                undo.enter_context(untie(model, name))
        yield
        undo.pop_all()


def blank_quantizers(
    model: nn.Module, state: Mapping[str, Tensor]
) -> dict[tuple[str, str], nn.Module]:
    """Return empty quantizers that match the state's headers, by module name and slot."""
    layers, blanks = find_layers(model), dict[tuple[str, str], nn.Module]()
    for name, module in modules_of(model).items():
        slots = ("weight", "input") if name in layers else ("k", "v")
        for slot in slots:
            prefix = f"{name}.{slot}_quantizer".lstrip(".")
            if f"{prefix}.header" not in state or (name, slot) in blanks:
                continue
            with naming(prefix):
                scheme, shape = header_of(state[f"{prefix}.header"])
            if slot != "weight":
                if slot == "input" or cache_argument(module):
                    static = scheme.scaled and scheme.per_tensor
                    static |= scheme.tensor_scale is not None and f"{prefix}.scale" in state
                    blanks[name, slot] = Rounder(scheme, device_of(module), () if static else None)
                continue
            if layers[name].obstacle:
                raise aq.CheckpointError(f"{name} cannot be quantized: {layers[name].obstacle}")
            matrix = float_matrix(module)
            if shape != matrix.shape and (len(shape) == 2 or shape != weight_of(module).shape):
                raise aq.CheckpointError(
                    f"{name} has shape {shape} in the saved state, "
                    f"but {tuple(matrix.shape)} in the model"
                )
            packed = PackedWeight(scheme, shape, matrix)
            blanks.update({(other, slot): packed for other in layers[name].tied})
    if not any(slot == "weight" for _, slot in blanks):
        raise aq.CheckpointError("it holds no quantized layer that this model has")
    return blanks


def completed(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return ``state`` with tied names filled in. Raise if it does not fit the model's ``own``."""
    if extra := sorted(state.keys() - own.keys()):
        raise aq.CheckpointError(
            f"the model has no place for {extra[0]}; build the model as it was when saved"
        )
    whole = {}
    for names in aliases_of(own):
        given, target = [state[name] for name in names if name in state], own[names[0]]
        if not given:
            raise aq.CheckpointError(f"it lacks {names[0]}; build the model as it was when saved")
        first = given[0]
        if first.shape != target.shape or first.is_floating_point() != target.is_floating_point():
            raise aq.CheckpointError(
                f"{names[0]} is {first.dtype} {tuple(first.shape)} in the saved state, "
                f"but {target.dtype} {tuple(target.shape)} in the model"
            )
        if not all(first is other or torch.equal(first, other) for other in given[1:]):
            raise aq.CheckpointError(f"{' and '.join(names)} differ, but the model ties them")
        whole.update(dict.fromkeys(names, first))
    return whole


def fill(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load a state from ``completed``. A tensor on the meta device is replaced, and stays tied."""
    own, loaded = model.state_dict(keep_vars=True), dict[int, Tensor]()
    copied, assigned = {}, {}
    for name, values in state.items():
        if not (old := own[name]).is_meta:
            copied[name] = values
        elif not values.is_meta:
            if id(old) not in loaded:
                new = values.detach().to(old.dtype, copy=True)
                is_parameter = isinstance(old, nn.Parameter)
                loaded[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            assigned[name] = loaded[id(old)]
    model.load_state_dict(copied, strict=False)
    if assigned:
        model.load_state_dict(assigned, strict=False, assign=True)
        for module in model.modules():
            if isinstance(module, PackedWeight):
                module.like = module.header.new_empty(0, dtype=module.like.dtype)


def rebuild_unsaved_buffers(model: nn.Module) -> None:
    """Give values to the buffers on the meta device that no state holds, such as rotary tables."""
    saved = model.state_dict().keys()
    unsaved = {
        name: buffer
        for name, buffer in model.named_buffers(remove_duplicate=False)
        if buffer.is_meta and buffer.numel() and name not in saved
    }

    def put(name: str, buffer: Tensor) -> None:
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, buffer)

    blanks = {name: _blank_like(buffer) for name, buffer in unsaved.items()}
    for name, blank in blanks.items():
        put(name, blank.clone())
    # transformers computes such buffers with the initial weights, which are still on meta.
    initialize: Any = getattr(model, "initialize_weights", None)
    if unsaved and initialize and all(parameter.is_meta for parameter in model.parameters()):
        initialize()
    for name, blank in blanks.items():
        if torch.equal(model.get_buffer(name), blank):
            for other, buffer in unsaved.items():
                put(other, buffer)
            raise aq.CheckpointError(
                f"{name} is on the meta device, and no saved state holds it; build the model "
                "inside accelerate.init_empty_weights(), which leaves buffers their values"
            )


def _blank_like(buffer: Tensor) -> Tensor:
    """Return values that no real buffer holds, to reveal a buffer that was never filled."""
    value = torch.inf if buffer.is_floating_point() else 101
    return torch.full(buffer.shape, value, dtype=buffer.dtype, device="cpu")


def device_of(module: nn.Module) -> torch.device:
    tensors = (*module.parameters(), *module.buffers())
    return tensors[0].device if tensors else torch.device("cpu")
