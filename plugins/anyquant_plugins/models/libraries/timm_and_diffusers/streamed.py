"""Runs models of timm and diffusers for calibration and evaluation, with the weights in use."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.language_model import (
    LanguageModel,
    Layer,
    data_advice,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.media import open_image
from anyquant_plugins.models.frameworks.torch.kinds import kind_of
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.frameworks.torch.structure import tensors_in
from anyquant_plugins.models.libraries import failing_as, streamed_weights
from anyquant_plugins.models.libraries.activations import round_activations
from anyquant_plugins.models.libraries.timm_and_diffusers.components import MODEL_INDEX
from anyquant_plugins.models.libraries.timm_and_diffusers.denoiser_inputs import pipeline_calls
from anyquant_plugins.models.libraries.timm_and_diffusers.verifier import executed

Arguments = dict[str, Any]

_LARGEST_SIDE = 256  # Autoencoders take any size, and calibration keeps every activation.
_STEP_STRIDE = 0.618  # Its multiples spread evenly over the noise levels, however few there are.


class _Classified(NamedTuple):
    """An output in which the runner recognizes logits."""

    logits: Tensor


class _LibraryModel(LanguageModel):
    """The model that the code ``build`` makes. A sample is the keyword arguments of one call."""

    context = None

    def __init__(self, checkpoint: Checkpoint, build: str, device: Any) -> None:
        self._checkpoint, self._name = checkpoint, checkpoint.source.name
        self._device = streamed_weights.torch_device(device)
        with (
            failing_as(f"cannot build {self._name}"),
            register_module_parameter_registration_hook(_without_memory),
        ):
            self._model = model = executed(build).eval().requires_grad_(False)
        self._parameters = inspect.signature(model.forward).parameters
        self.tensors = {name: name for name in model.state_dict() if name in checkpoint.tensors}
        if missing := [name for name, _ in model.named_parameters() if name not in self.tensors]:
            raise aq.CheckpointError(f"{self._name} lacks {some_of(missing)}")
        self.layers = {
            f"{name}.weight": Layer(name, False)
            for name, module in model.named_modules()
            if kind_of(module) and f"{name}.weight" in self.tensors
        }
        streamed_weights.attach(model, checkpoint, self.tensors, {}, self._device)
        round_activations(model, checkpoint, self.layers, self._device)

    def _refuse(self, kind: str) -> NoReturn:
        raise aq.CheckpointError(f"{self._name} {kind}; {self._advice()}")

    def _advice(self) -> str:
        return data_advice(self.takes)

    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> list[int]:
        self._refuse("takes no text")

    def generate(self, samples: int, length: int) -> list[list[int]]:
        self._refuse("cannot make its own data")

    def log_probabilities(self, window: list[int]) -> Tensor:
        self._refuse("takes no text")

    def outputs(self, sample: Any) -> Tensor:
        with failing_as(f"cannot run {self._name} on this data"), torch.no_grad():
            output = tensors_in(self._model(**sample))[0]
        return output.flatten(1).float()

    def keeping_weights(self) -> AbstractContextManager[None]:
        return streamed_weights.kept_while_room(self._model)

    def runner(self, windows: Sequence[Any]) -> TorchRunner:
        self.outputs(windows[0])  # This gives a clear error for data that does not fit.
        dtypes = {name: self._checkpoint.tensors[name].dtype for name in self.tensors}
        return TorchRunner(self._model, windows, streamed_weights.resident, dtypes)

    def _call(self, pixels: Tensor, **others: Tensor) -> Arguments:
        arguments = {next(iter(self._parameters)): pixels[None], **others}
        return {name: value.to(self._device) for name, value in arguments.items()}


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Put a parameter on the meta device. Buffers keep their values, as no file may store them."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


class _TimmModel(_LibraryModel):
    takes = ("images",)

    def __init__(self, checkpoint: Checkpoint, build: str, device: Any) -> None:
        super().__init__(checkpoint, build, device)
        self.measure = "logits" if self._model.num_classes else "embeddings"
        if self._model.num_classes:
            self._model.register_forward_hook(lambda _, __, output: _Classified(output))

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        from timm import data

        config = data.resolve_model_data_config(self._model)
        transform, is_gray = data.create_transform(**config), config["input_size"][0] == 1
        opened = (open_image(path).convert("L" if is_gray else "RGB") for path, _ in images)
        return [self._call(transform(image)) for image in opened]


class _DiffusersModel(_LibraryModel):
    """An autoencoder, or a denoiser. One that needs only a timestep takes noised images."""

    measure = "values"

    def __init__(self, checkpoint: Checkpoint, build: str, device: Any) -> None:
        super().__init__(checkpoint, build, device)
        config, (_, *others) = self._model.config, self._parameters.values()
        required = [other.name for other in others if other.default is other.empty]
        is_autoencoder = hasattr(self._model, "decode")
        self._is_denoiser = "timestep" in self._parameters
        self._folder = checkpoint.source.path.absolute()
        self.takes = ()
        if config.get("in_channels") in (1, 3) and (is_autoencoder or required == ["timestep"]):
            self.takes = ("images",)
        elif self._is_denoiser and (self._folder.parent / MODEL_INDEX).is_file():
            self.takes, self.takes_prompts = ("text",), True

    def _advice(self) -> str:
        if self.takes or not self._is_denoiser:
            return super()._advice()
        return (
            "a denoiser needs the inputs that its pipeline gives it, so name the whole pipeline, "
            f"or a local folder beside its {MODEL_INDEX}, and give a text file of prompts"
        )

    def prompt_samples(self, prompts: Sequence[str]) -> list[Any]:
        shares = [_share_of_noise(index) for index in range(len(prompts))]
        with failing_as(f"the pipeline of {self._name} cannot be run on prompts"):
            return pipeline_calls(self._folder, prompts, shares, self._device)

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        if "images" not in self.takes:
            self._refuse("takes no images")
        pixels = (self._pixels(path) for path, _ in images)
        if not self._is_denoiser:
            return list(map(self._call, pixels))
        from diffusers import DDPMScheduler

        schedule: Any = DDPMScheduler()
        samples, generator = [], torch.Generator().manual_seed(0)
        for index, clean in enumerate(pixels):
            timestep = torch.tensor([int(_share_of_noise(index) * len(schedule))])
            noise = torch.randn(clean.shape, generator=generator)
            noised = schedule.add_noise(clean, noise, timestep)
            samples.append(self._call(noised, timestep=timestep))
        return samples

    def _pixels(self, path: Path) -> Tensor:
        """Return an image in the model's size, with values from -1 to 1."""
        from PIL import ImageOps

        config = self._model.config
        size = config.get("sample_size") or _LARGEST_SIDE
        sides = (size, size) if isinstance(size, int) else size
        height, width = (side if self._is_denoiser else min(side, _LARGEST_SIDE) for side in sides)
        image = open_image(path).convert("L" if config["in_channels"] == 1 else "RGB")
        values = np.atleast_3d(np.array(ImageOps.fit(image, (width, height)), np.float32))
        return torch.from_numpy(values).movedim(-1, 0).contiguous() / 127.5 - 1


def _share_of_noise(index: int) -> float:
    return (index + 1) * _STEP_STRIDE % 1


MODELS: dict[str, Callable[[Checkpoint, str, Any], LanguageModel]] = {
    "timm": _TimmModel,
    "diffusers": _DiffusersModel,
}
