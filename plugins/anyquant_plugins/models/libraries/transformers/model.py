"""Any transformers model that takes text or images. Only the weights in use are in memory."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import anyquant as aq
from anyquant.dispatch.lookup import place
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Layer
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.libraries.transformers import (
    activations,
    model_inputs,
    skeleton,
    weights,
)
from anyquant_plugins.models.libraries.transformers.stored_names import locate
from anyquant_plugins.models.policy.layers import module_name

_VOCABULARIES = ("tokenizer.", "vocab.", "spiece.", "sentencepiece.", "tekken.")
_PRODUCTS = (nn.Linear, Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class TransformersModel(LanguageModel):
    def __init__(self, checkpoint: Checkpoint, model: hf.PreTrainedModel, device: Any) -> None:
        with aq.use_backend("torch"):
            self._device = place(torch.zeros(1), device).device
        torch.set_num_threads(min(torch.get_num_threads(), aq.get_num_threads()))
        self._checkpoint, self._model = checkpoint, model
        self._config = model.config.get_text_config()
        self.context = getattr(self._config, "max_position_embeddings", None)
        has_head = re.search("For[A-Z]|Head|MTModel", type(model).__name__)
        self.measure = "logits" if has_head else "embeddings"
        self.tensors, self._derived = locate(model, checkpoint)
        self.layers = self._layers()
        weights.attach(model, checkpoint, self.tensors, self._derived, self._device)
        modules = {module_name(tensor): layer.module for tensor, layer in self.layers.items()}
        self._parents = {a.rpartition(".")[0]: b.rpartition(".")[0] for a, b in modules.items()}
        activations.round_inputs(model, checkpoint, modules)

    def _layers(self) -> dict[str, Layer]:
        """A tensor that is both an embedding and the head belongs to the head, which has inputs."""
        layers: dict[str, Layer] = {}
        for kinds in (_PRODUCTS, nn.Embedding):
            for name, module in self._model.named_modules():
                if isinstance(module, kinds) and (tensor := self.tensors.get(f"{name}.weight")):
                    layers.setdefault(tensor, Layer(name, isinstance(module, Conv1D)))
        return layers

    @cached_property
    def _tokenizer(self) -> hf.PreTrainedTokenizerBase:
        source = self._checkpoint.source
        if "input_ids" not in model_inputs.arguments_of(self._model):
            raise model_inputs.wrong_data(self._model, source.name, "text")
        # Without a vocabulary file, transformers would silently build an empty tokenizer.
        if not any(path.name.lower().startswith(_VOCABULARIES) for path in source.side_files):
            raise aq.CheckpointError(f"{source.name} has no tokenizer; put its files in the folder")
        problem = f"transformers cannot load the tokenizer of {source.name}"
        with skeleton.failing_as(problem), skeleton.tidy_folder(self._checkpoint) as folder:
            return hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> list[int]:
        tokenizer, is_text = self._tokenizer, isinstance(document, str)
        if not isinstance(document, str):
            if not tokenizer.chat_template:
                raise aq.CheckpointError(
                    'the records are chats, but the model has no chat template; give "text" records'
                )
            with skeleton.failing_as("the model's chat template refuses a chat"):
                document = cast(str, tokenizer.apply_chat_template(document, tokenize=False))
        tokens: list[int] = tokenizer(document, add_special_tokens=is_text, verbose=False).input_ids
        if closed and is_text and tokenizer.eos_token_id not in (None, *tokens[-1:]):
            tokens.append(tokenizer.eos_token_id)
        if max(tokens, default=0) >= self._config.vocab_size:
            raise aq.CheckpointError(
                f"the tokenizer gives token {max(tokens)}, but the model has only "
                f"{self._config.vocab_size}; use the model's own tokenizer"
            )
        return tokens

    def generate(self, samples: int, length: int) -> list[list[int]]:
        raise aq.CheckpointError(
            f"{self._checkpoint.source.name} is not a causal language model, so it cannot generate "
            "calibration text; give --calibration a file"
        )

    def log_probabilities(self, window: list[int]) -> Tensor:
        return self.outputs(window).log_softmax(-1)

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        return model_inputs.of_images(self._model, self._checkpoint, images)

    def outputs(self, sample: Any) -> Tensor:
        with self._running(), torch.no_grad():
            found = [self._rows(self._model(**batch)) for batch in self._inputs([sample])]
        return torch.cat(found).float()

    def _rows(self, output: Any) -> Tensor:
        if self.measure == "embeddings":
            return model_inputs.embeddings_in(output)
        return model_inputs.logits_in(output, self._model)

    def runner(self, windows: Sequence[Any]) -> TorchRunner:
        stored = self._checkpoint.tensors
        dtypes = {name: stored[tensor].dtype for name, tensor in self.tensors.items()}
        batches = self._batches(windows)
        if isinstance(batches[0], dict):
            with self._running(), torch.no_grad():
                self._model(**batches[0])
        return TorchRunner(self._model, batches, weights.resident, dtypes, fixed=self._derived)

    def _batches(self, given: Sequence[Any]) -> list[Any]:
        return self._inputs(given)

    def _inputs(self, given: Sequence[Any]) -> list[model_inputs.Arguments]:
        if isinstance(given[0], list):
            given = model_inputs.of_windows(self._model, self._tokenizer, given)
        return model_inputs.batched(given, self._model, self._device)

    def _running(self) -> Any:
        name = self._checkpoint.source.name
        return skeleton.failing_as(f"transformers cannot run {name} on this kind of data")
