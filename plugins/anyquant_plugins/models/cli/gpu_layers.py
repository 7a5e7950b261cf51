"""The part of ``anyquant list --check`` that runs Torch's layers, to reach their products."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant_plugins.models.cli.gpu_timing import microseconds
from anyquant_plugins.models.frameworks.fp8_recipes import RECIPES as ALL_RECIPES

# The schemes of a layer's weight and input.
LAYERS = [("int4-g128", None), ("int8-row", "int8-row"), ("fp8_e4m3-row", "fp8_e4m3-row")]
RECIPES = list(ALL_RECIPES)


def name_of(device: str) -> str:
    if not device.startswith("cuda"):
        return "not a CUDA device"
    found = torch.cuda.get_device_properties(device)
    return f"{found.name}, capability {found.major}.{found.minor}"


def steps(device: str, timed_size: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    for scheme, activations in LAYERS:
        yield f"A layer of {scheme}", partial(_infer, device, scheme, activations)
    for recipe in RECIPES:
        yield f"Training by {recipe}", partial(_train, device, recipe)
    yield "Timing a layer", partial(time_int4_layer, device, timed_size)


def _layer(device: str, size: int = 128, rows: int = 32) -> tuple[nn.Module, Tensor]:
    model = nn.Sequential(nn.Linear(size, size, False, device, torch.bfloat16))
    return model, torch.randn(rows, size, device=device, dtype=torch.bfloat16)


def _infer(device: str, scheme: str, activations: str | None) -> None:
    model, x = _layer(device)
    aq.quantize_model(model, scheme, method="minmax", activations=activations)(x).cpu()


def _train(device: str, recipe: str) -> None:
    model, x = _layer(device)
    output = aq.prepare_fp8(model, recipe=recipe)(x.requires_grad_())
    output.square().sum().backward()


@torch.no_grad()
def time_int4_layer(device: str, size: int) -> dict[str, str]:
    model, x = _layer(device, size, rows=1)
    floats = microseconds(partial(model, x), x)
    packed = microseconds(partial(aq.quantize_model(model, "int4-g128", method="minmax"), x), x)
    speed = f"{floats / packed:.2f}x bfloat16's speed ({packed:.0f} and {floats:.0f} microseconds)"
    return {f"an int4-g128 layer of {size} x {size} at batch 1": speed}
