"""A causal language model that keeps only the weights in use in memory."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, cast

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import anyquant as aq
from anyquant.extend import Checkpoint, LanguageModel, Layer, Site, module_name, place
from anyquant_backends.torch_toolkit import TorchRunner
from anyquant_plugins.transformers import activations, logits, skeleton, weights

_WINDOWS_PER_BATCH = 4
_GENERATION_BATCH = 32
# Generation reads every weight for every token, so a model up to this size stays in memory.
_MAX_RESIDENT_PARAMETERS = 500_000_000
_VOCABULARIES = ("tokenizer.", "vocab.", "spiece.", "sentencepiece.", "tekken.")


class TransformersModel(LanguageModel):
    def __init__(self, checkpoint: Checkpoint, device: Any) -> None:
        with aq.use_backend("torch"):
            self._device = place(torch.zeros(1), device).device
        torch.set_num_threads(min(torch.get_num_threads(), aq.get_num_threads()))
        self._checkpoint, self._model = checkpoint, skeleton.build(checkpoint)
        self._config = self._model.config.get_text_config()
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self.context = getattr(self._config, "max_position_embeddings", None)
        self.tensors = skeleton.stored_names(self._model, checkpoint)
        self.layers = self._layers()
        weights.attach(self._model, checkpoint, self.tensors, self._device)
        self._check_causal()
        modules = {module_name(tensor): layer.module for tensor, layer in self.layers.items()}
        parents = {a.rpartition(".")[0]: b.rpartition(".")[0] for a, b in modules.items()}
        self._parents = parents
        activations.round_inputs(self._model, checkpoint, modules)
        self._new_cache = activations.cache_maker(self._model, checkpoint, parents)

    def _layers(self) -> dict[str, Layer]:
        layers: dict[str, Layer] = {}
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
                layer = Layer(name, isinstance(module, Conv1D))
                layers.setdefault(self.tensors[f"{name}.weight"], layer)
        return layers

    def _check_causal(self) -> None:
        """Raise if a later token changes earlier logits, or if the logits are not finite.

        transformers has causal LM classes for encoders too, so the class alone proves nothing.
        """
        name = self._checkpoint.source.name
        with skeleton.failing_as(f"transformers cannot run {name}"), torch.no_grad():
            scores = self._model(self._batch([[3, 4, 5], [3, 4, 6]])).logits[:, :2]
        if not scores.isfinite().all():
            raise aq.NonFiniteError(f"{name} predicts NaN or infinity; check its weights")
        if (scores[0] - scores[1]).abs().max() > 1e-4 * scores.abs().max():
            raise skeleton.not_causal(self._checkpoint)

    def _batch(self, windows: Sequence[list[int]]) -> Tensor:
        return torch.tensor(windows, device=self._device)

    @cached_property
    def _tokenizer(self) -> hf.PreTrainedTokenizerBase:
        source = self._checkpoint.source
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
        token_ids = [getattr(self._config, f"{end}_token_id", None) for end in ("bos", "eos")]
        token_ids = [each[0] if isinstance(each, list) and each else each for each in token_ids]
        start = next((each for each in token_ids if each in range(self._config.vocab_size)), None)
        if start is None:
            raise aq.CheckpointError(
                f"{self._checkpoint.source.name} names no token that starts a text, so it cannot "
                "generate calibration text; give --calibration a file"
            )
        small = (
            sum(parameter.numel() for parameter in self._model.parameters())
            <= _MAX_RESIDENT_PARAMETERS
        )
        generator, windows = torch.Generator().manual_seed(0), list[list[int]]()
        with torch.no_grad(), weights.resident(self._model) if small else nullcontext():
            while count := min(samples - len(windows), _GENERATION_BATCH):
                windows += self._sample(self._batch([[start]] * count), length, generator)
        return windows

    def _sample(self, tokens: Tensor, length: int, generator: torch.Generator) -> list[list[int]]:
        """Extend each row of ``tokens`` to ``length`` by sampling from the model."""
        given: dict[str, Any] = {}
        while tokens.shape[1] < length:
            output = self._model(tokens[:, -1:] if given else tokens, use_cache=True, **given)
            cache = output.get("cache", output.get("past_key_values"))
            # A model that returns no cache is given the whole sequence at every step.
            given = {} if cache is None else {self._cache_keyword: cache}
            probabilities = output.logits[:, -1].softmax(-1).cpu()
            drawn = torch.multinomial(probabilities, 1, generator=generator)
            tokens = torch.cat([tokens, drawn.to(self._device)], dim=1)
        return tokens.tolist()

    def log_probabilities(self, window: list[int]) -> Tensor:
        return self._logits(window).float().log_softmax(-1)

    def log_probability_runs(self, window: list[int], rows: int) -> Iterator[Tensor]:
        runs = logits.in_runs(self._model, partial(self._logits, window), len(window), rows)
        for _ in range(0, len(window), rows):
            yield next(runs).float().log_softmax(-1)

    def _logits(self, window: list[int]) -> Tensor:
        cache = {self._cache_keyword: self._new_cache()} if self._new_cache else {}
        with torch.no_grad():
            scores: Tensor = self._model(self._batch([window]), **cache).logits
        return scores[0]

    def attention(self) -> list[str]:
        return list(self._cache_indices)

    def watch_cache(
        self, watchers: Mapping[Site, Callable[[Tensor], Any]], windows: Sequence[list[int]]
    ) -> None:
        def watched(site: Site, values: Tensor) -> Tensor:
            watchers[site](values)
            return values

        steps = {
            index: [partial(watched, (name, part)) for part in "kv"]
            for name, index in self._cache_indices.items()
        }
        with torch.no_grad():
            for window in windows:
                cache = {self._cache_keyword: activations.cache_through(self._model, steps)}
                self._model.base_model(self._batch([window]), **cache)

    @cached_property
    def _cache_indices(self) -> dict[str, int]:
        """Map the checkpoint's name for each attention module to its index in the KV cache."""
        modules = {name: self._model.get_submodule(path) for name, path in self._parents.items()}
        return {
            name: index
            for name, module in modules.items()
            if "attention" in type(module).__name__.lower()
            and type(index := getattr(module, "layer_idx", None)) is int
        }

    def runner(self, windows: Sequence[list[int]]) -> TorchRunner:
        dtypes = {name: self._checkpoint.tensors[each].dtype for name, each in self.tensors.items()}
        # The runner repeats the first batch to trace the model, so that batch has one window.
        rest = range(1, len(windows), _WINDOWS_PER_BATCH)
        batches = list(self._batch(windows).tensor_split(list(rest)))
        return TorchRunner(self._model, batches, resident=weights.resident, dtypes=dtypes)
