"""Runs any transformers model for calibration and evaluation, with only the weights in use."""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import (
    LanguageModel,
    Layer,
    data_advice,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.torch.float_products import fastest_float_products
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.libraries import failing_as, streamed_weights
from anyquant_plugins.models.libraries.activations import round_activations
from anyquant_plugins.models.libraries.transformers.preprocessor import Arguments, Preprocessor
from anyquant_plugins.models.libraries.transformers.stored_names import locate

_PRODUCTS = (nn.Linear, hf.Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Generation reads every weight for every token, so the host keeps a model up to this size.
_MAX_RESIDENT_PARAMETERS = 500_000_000
_MOST_SPOKEN_TOKENS = 128  # Half a minute of speech has about a hundred.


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
        self.takes = self._preprocessor.takes
        self.context = getattr(self._config, "max_position_embeddings", None)
        has_head = re.search("For[A-Z]|Head|MTModel", type(model).__name__)
        self.measure = "logits" if has_head else "embeddings"
        with self._running():
            _compute_buffers(model)
        self.tensors, self._derived = locate(model, checkpoint)
        self.layers = self._layers()
        streamed_weights.attach(model, checkpoint, self.tensors, self._derived, self._device)
        _report_device(model, self._device)
        round_activations(model, checkpoint, self.layers, self._device)

    def _layers(self) -> dict[str, Layer]:
        """Return each matrix's layer. A tied weight belongs to the head, not the embedding."""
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
            f"calibration text; {data_advice(self.takes)}"
        )

    def log_probabilities(self, window: list[int]) -> Tensor:
        return self.outputs(window).log_softmax(-1)

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        return [self._preprocessor.of_image(path, caption) for path, caption in images]

    def audio_samples(self, files: Sequence[Path]) -> list[Any]:
        samples = [self._preprocessor.of_audio(path) for path in files]
        if "decoder_input_ids" not in self._preprocessor.accepted:
            return samples
        with self._running(), torch.no_grad(), self._generating():
            return [{**sample, "decoder_input_ids": self._transcript(sample)} for sample in samples]

    def _transcript(self, sample: Arguments) -> Tensor:
        """Return the tokens that the decoder chooses greedily, without the one that ends them."""
        config = self._model.config
        tokens, ends = [config.decoder_start_token_id], torch.tensor(config.eos_token_id)
        longest = min(_MOST_SPOKEN_TOKENS, getattr(config, "max_target_positions", sys.maxsize))
        given: dict[str, Any] = {key: x.to(self._device) for key, x in sample.items()}
        while self.measure == "logits" and len(tokens) < longest:
            last = torch.tensor([tokens[-1:]], device=self._device)
            output = self._model(**given, decoder_input_ids=last, use_cache=True)
            if (token := int(output.logits[0, -1].argmax())) in ends:
                break
            tokens.append(token)
            given |= self._cache_of(output)
            given["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        return torch.tensor([tokens])

    def _cache_of(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Return the argument that hands an output's cache back to the model, if it has one."""
        keyword = "cache" if "cache" in self._preprocessor.accepted else "past_key_values"
        caches = [x for name, x in output.items() if name in ("cache", "past_key_values")]
        return {keyword: caches[0]} if caches else {}

    def keeping_weights(self) -> AbstractContextManager[None]:
        return streamed_weights.kept_while_room(self._model)

    def _generating(self) -> AbstractContextManager[None]:
        count = sum(parameter.numel() for parameter in self._model.parameters())
        fits = self._device.type == "cpu" and count <= _MAX_RESIDENT_PARAMETERS
        return streamed_weights.resident(self._model) if fits else self.keeping_weights()

    def outputs(self, sample: Any) -> Tensor:
        return next(iter(self.named_outputs(sample).values()))

    def named_outputs(self, sample: Any) -> Mapping[str, Tensor]:
        with self._running(), torch.no_grad(), fastest_float_products():
            parts = [self._judged(self._model(**batch)) for batch in self._inputs([sample])]
        return {name: torch.cat([part[name] for part in parts]).float() for name in parts[0]}

    def _judged(self, output: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the outputs that the loss compares, as matrices."""
        if self.measure == "embeddings":
            return {"embeddings": _embeddings(output)}
        tensors = {name: x for name, x in output.items() if torch.is_tensor(x)}
        if not any("logits" in name for name in tensors):
            name, values = next(iter(tensors.items()))
            return {name: values.reshape(-1, values.shape[-1])}
        boxes = {"boxes": tensors["pred_boxes"].flatten(0, -2)} if "pred_boxes" in tensors else {}
        return {"logits": _logits(tensors), **boxes}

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


def _report_device(model: hf.PreTrainedModel, device: torch.device) -> None:
    """SmolVLM moves its inputs to its own ``device``, which empty weights would make ``meta``."""
    for part in model.children():
        if isinstance(part, hf.PreTrainedModel) and hasattr(part.config, "vision_config"):
            kind = type(part)
            own = {"device": device, "__module__": kind.__module__}
            part.__class__ = type(kind.__name__, (kind,), own)


def _compute_buffers(model: hf.PreTrainedModel) -> None:
    """Compute the buffers, such as rotary tables, in the way that ``from_pretrained`` does."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # type: ignore[no-untyped-call]


def _logits(output: Mapping[str, Tensor]) -> Tensor:
    """Return the output's logits with the classes along the rows."""
    logits = next(x for name, x in output.items() if "logits" in name)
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
