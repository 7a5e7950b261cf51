"""Runs any transformers model for calibration and evaluation, with only the weights in use."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Layer
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.torch.layers import attach
from anyquant_plugins.models.frameworks.torch.quantizers import Rounder
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.libraries import streamed_weights
from anyquant_plugins.models.libraries.transformers.activations import activations_of
from anyquant_plugins.models.libraries.transformers.empty_model import failing_as
from anyquant_plugins.models.libraries.transformers.preprocessor import Arguments, Preprocessor
from anyquant_plugins.models.libraries.transformers.stored_names import locate
from anyquant_plugins.models.policy.layers import module_name

_PRODUCTS = (nn.Linear, hf.Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class StreamedModel(LanguageModel):
    """Makes an empty model compute in float32, with the weights and roundings of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, model: hf.PreTrainedModel, device: Any) -> None:
        streamed_weights.limit_threads()
        self._device = streamed_weights.torch_device(device)
        self._checkpoint, self._model = checkpoint, model
        nn.Module.train(nn.Module.float(model), False).requires_grad_(False)
        self._config = model.config.get_text_config()
        model.config.use_cache = self._config.use_cache = False
        self._preprocessor = Preprocessor(model, checkpoint)
        self.context = getattr(self._config, "max_position_embeddings", None)
        has_head = re.search("For[A-Z]|Head|MTModel", type(model).__name__)
        self.measure = "logits" if has_head else "embeddings"
        with self._running():
            _compute_buffers(model)
        self.tensors, self._derived = locate(model, checkpoint)
        self.layers = self._layers()
        streamed_weights.attach(model, checkpoint, self.tensors, self._derived, self._device)
        self._modules = {module_name(name): [layer.module] for name, layer in self.layers.items()}
        for (path, slot), activation in activations_of(checkpoint, self._modules).items():
            attach(model.get_submodule(path), slot, Rounder.of(activation, self._device))

    def _layers(self) -> dict[str, Layer]:
        """Return each matrix's layer. A tied embedding counts as the head, which has inputs."""
        layers: dict[str, Layer] = {}
        for kinds in (_PRODUCTS, nn.Embedding):
            for name, module in self._model.named_modules():
                if isinstance(module, kinds) and (tensor := self.tensors.get(f"{name}.weight")):
                    layers.setdefault(tensor, Layer(name, isinstance(module, hf.Conv1D)))
        return layers

    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> list[int]:
        return self._preprocessor.tokenize(document, closed)

    def generate(self, samples: int, length: int) -> list[list[int]]:
        raise aq.CheckpointError(
            f"{self._checkpoint.source.name} is not a causal language model, so it cannot generate "
            "calibration text; give --calibration a file"
        )

    def log_probabilities(self, window: list[int]) -> Tensor:
        return self.outputs(window).log_softmax(-1)

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        return [self._preprocessor.of_image(path, caption) for path, caption in images]

    def outputs(self, sample: Any) -> Tensor:
        rows_of = _embeddings if self.measure == "embeddings" else _logits
        with self._running(), torch.no_grad():
            rows = [rows_of(self._model(**batch)) for batch in self._inputs([sample])]
        return torch.cat(rows).float()

    def runner(self, windows: Sequence[Any]) -> TorchRunner:
        stored = self._checkpoint.tensors
        dtypes = {name: stored[tensor].dtype for name, tensor in self.tensors.items()}
        batches = self._batches(windows)
        if isinstance(batches[0], dict):
            with self._running(), torch.no_grad():
                self._model(**batches[0])
        return TorchRunner(
            self._model, batches, streamed_weights.resident, dtypes, fixed=self._derived
        )

    def _batches(self, given: Sequence[Any]) -> list[Any]:
        return self._inputs(given)

    def _inputs(self, given: Sequence[Any]) -> list[Arguments]:
        if isinstance(given[0], list):
            given = self._preprocessor.of_windows(given)
        return self._preprocessor.batched(given, self._device)

    def _running(self) -> Any:
        name = self._checkpoint.source.name
        return failing_as(f"transformers cannot run {name} on this kind of data")


def _compute_buffers(model: hf.PreTrainedModel) -> None:
    """Compute the buffers, such as rotary tables, in the way that ``from_pretrained`` does."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # type: ignore[no-untyped-call]


def _logits(output: Mapping[str, Any]) -> Tensor:
    """Return the output's logits with the classes along the rows."""
    logits = next((x for key, x in output.items() if "logits" in key and torch.is_tensor(x)), None)
    if logits is None:
        raise aq.CheckpointError("the model gives neither logits nor embeddings")
    if "start_logits" in output:  # A span's classes are positions, whose number varies.
        return torch.stack([logits.flatten(), torch.zeros_like(logits).flatten()], dim=1)
    logits = logits.movedim(1, -1) if logits.ndim == 4 else logits
    rows: Tensor = logits.reshape(-1, logits.shape[-1])
    # A single logit, as a reranker gives, is that of yes against no.
    return torch.cat([rows, torch.zeros_like(rows)], dim=1) if rows.shape[1] == 1 else rows


def _embeddings(output: Mapping[str, Any]) -> Tensor:
    """Return one embedding for each sample: the mean over its tokens or its positions."""
    if "image_embeds" in output:
        embeddings: Tensor = output["image_embeds"]
        return embeddings
    states: Tensor = output["last_hidden_state"]
    return states.flatten(2).mean(2) if states.ndim == 4 else states.mean(1)
