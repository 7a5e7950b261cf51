"""Verifies outputs of timm and diffusers, by running the lines that the summary prints."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from anyquant_plugins.models.checkpoint.saved_model import load_model
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.libraries.streamed_weights import read_decoded
from anyquant_plugins.models.libraries.torch_verifier import (
    Batches,
    TorchVerifier,
    make_room,
    noise,
)

_LARGEST_SIDE = 64  # Convolutional denoisers and autoencoders take any size, so save time.


class LibraryVerifier(TorchVerifier):
    """``build`` is code that builds the model, and ``load(folder)`` gives code that loads one."""

    def __init__(
        self, source: Checkpoint, name: str, build: str | None, load: Callable[[str], str | None]
    ) -> None:
        super().__init__(source)
        self.name, self._build, self._load = name, build, load

    def run_output(self, output: Checkpoint) -> ModelRun:
        if (path := output.source.path).is_dir():
            return self._run(executed(self._load(str(path))))
        return self._run(load_model(executed(self._build), path))

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        model, unused = executed(self._build), runtime_scales(output)
        held, state = model.state_dict(), {}
        for name in (name for name in output.tensors if name not in unused):
            state[name] = read_decoded(output, name, "cpu")
            if name in held and held[name].shape == state[name].shape:
                state[name] = held[name].copy_(state[name])  # Else the model is in memory twice.
        missing, unexpected = model.load_state_dict(state, strict=False)
        return self._run(model, missing=missing, unexpected=unexpected)

    def _run(self, model: Any, **info: Any) -> ModelRun:
        run = self.run(model.eval(), **info)
        if getattr(model, "num_classes", 0) and "output" in run.outputs:  # It is a timm classifier.
            return replace(run, outputs={"logits": run.outputs["output"]})
        return run

    def candidates(self, model: Any) -> Iterator[Batches]:
        first, *others = inspect.signature(model.forward).parameters
        if hasattr(model, "pretrained_cfg"):
            yield Batches(
                "2 seeded images", [{first: noise(2, *model.pretrained_cfg["input_size"])}]
            )
            return
        config, conditions = model.config, {"timestep": torch.tensor([10])}
        width = config.get("caption_channels") or config.get("cross_attention_dim")
        if isinstance(width, int):
            conditions["encoder_hidden_states"] = noise(1, 8, width)
        if config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
            conditions["class_labels"] = torch.tensor([1])
        conditions = {name: value for name, value in conditions.items() if name in others}
        size = config.get("sample_size") or _LARGEST_SIDE
        sides = (size, size) if isinstance(size, int) else tuple(size)
        for shape in dict.fromkeys([tuple(min(side, _LARGEST_SIDE) for side in sides), sides]):
            sample = noise(1, config.get("in_channels") or 3, *shape)
            yield Batches("a seeded sample", [{first: sample, **conditions}])


def executed(code: str | None) -> Any:
    assert code is not None
    make_room()
    names: dict[str, Any] = {}
    exec(code, names)  # Only a class's name and quoted paths in it come from outside.
    return names["model"]
