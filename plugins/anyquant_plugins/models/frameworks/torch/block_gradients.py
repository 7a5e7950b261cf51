"""Runs a block with other weights and biases, and differentiates it for a block method."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from anyquant.errors import CalibrationError
from anyquant_plugins.models.calibration.block_method import Backward, BlockGradients
from anyquant_plugins.models.frameworks.torch.kinds import channel_axis, shaped_like, weight_of
from anyquant_plugins.models.frameworks.torch.structure import Call, Modules, tensors_in


def prediction(output: Any) -> Tensor:
    """Return the logits of a module's output, or else its first tensor."""
    return tensors_in(getattr(output, "logits", output))[0]


def differentiate(
    block: nn.Module,
    call: Call,
    layers: Modules,
    weights: Mapping[str, Tensor],
    biases: Mapping[str, Tensor],
    present_biases: Mapping[str, Any],
    rough: bool,
) -> tuple[Tensor, Backward]:
    if torch.is_inference_mode_enabled():
        raise CalibrationError("a block method needs gradients; leave torch.inference_mode first")
    weights, biases = (
        {name: x.detach().requires_grad_() for name, x in given.items()}
        for given in (weights, biases)
    )
    paths = {module: f"{path}.weight".lstrip(".") for path, module in block.named_modules()}
    device = weight_of(next(iter(layers.values()))).device.type
    with ExitStack() as stack, torch.enable_grad():
        if rough and _has_fast_bfloat16(device):
            stack.enter_context(torch.autocast(device, torch.bfloat16, cache_enabled=False))
        # A batch norm's mean has no gradient, so every bias acts as a shift of the layer's output.
        for name, bias in biases.items():
            shift = (bias - present_biases[name]).reshape(-1, *[1] * ~channel_axis(layers[name]))
            hook = layers[name].register_forward_hook(lambda _, __, y, x=shift: y + x.to(y.dtype))
            stack.enter_context(hook)
        parameters = {
            paths[layers[name]]: shaped_like(x, layers[name]).to(weight_of(layers[name]).dtype)
            for name, x in weights.items()
        }
        result = torch.func.functional_call(block, parameters, *call, tie_weights=False)
        output = prediction(result).float()

    def backward(gradient: Tensor) -> BlockGradients:
        leaves = [*weights.values(), *biases.values()]
        gradients = [torch.zeros_like(x) for x in leaves if not output.requires_grad]
        if leaves and output.requires_grad:
            gradients += torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
        return BlockGradients(
            dict(zip(weights, gradients, strict=False)),
            dict(zip(biases, gradients[len(weights) :], strict=True)),
        )

    return output.detach(), backward


def _has_fast_bfloat16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features: Any = getattr(torch.cpu, "get_capabilities", dict)() if device == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
