"""Runs a diffusers pipeline on prompts, to record the inputs that it gives its denoiser."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import anyquant as aq
from anyquant_plugins.models.frameworks.torch.structure import copied
from anyquant_plugins.models.libraries.timm_and_diffusers.components import check_no_code

_STEPS = 8  # A short schedule passes through the same range of noise as a long one.


class _RecordedError(Exception):
    """Ends a pipeline's run, once the wanted call has been recorded."""


def pipeline_calls(
    folder: Path, prompts: Sequence[str], shares: Sequence[float], device: torch.device
) -> list[dict[str, Any]]:
    """Return one call of the model in ``folder`` for each prompt, as keyword arguments.

    A prompt's share says how much of the noise is left at that call.
    """
    import diffusers

    check_no_code(folder.parent)
    loader: Any = diffusers.DiffusionPipeline
    pipeline = loader.from_pretrained(folder.parent, dtype=torch.float32, use_safetensors=True)
    pipeline.to(device)
    pipeline.set_progress_bar_config(disable=True)
    denoiser = pipeline.components[folder.name]
    names = inspect.signature(denoiser.forward).parameters
    calls: list[dict[str, Any]] = []
    samples: list[dict[str, Any]] = []

    def record(_: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = dict(zip(names, arguments, strict=False)) | keywords
        calls.append(copied({name: given[name] for name in names if name in given}))
        if len(calls) > (1 - shares[len(samples)]) * _STEPS:
            raise _RecordedError

    denoiser.register_forward_pre_hook(record, with_kwargs=True)
    for seed, prompt in enumerate(prompts):
        calls.clear()
        generator = torch.Generator().manual_seed(seed)
        with suppress(_RecordedError), torch.no_grad():
            pipeline(prompt=prompt, num_inference_steps=_STEPS, generator=generator)
        if not calls:
            raise aq.CalibrationError(f"the pipeline does not use {folder.name} for a prompt")
        samples.append(calls[-1])
    return samples
