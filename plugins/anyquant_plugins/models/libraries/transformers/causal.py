"""A causal language model, which can also generate text and has a KV cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers import activations, logits, skeleton, weights
from anyquant_plugins.models.libraries.transformers.model import TransformersModel
from anyquant_plugins.models.policy.layers import Site

_WINDOWS_PER_BATCH = 4
_GENERATION_BATCH = 32
# Generation reads every weight for every token, so a model up to this size stays in memory.
_MAX_RESIDENT_PARAMETERS = 500_000_000


class CausalModel(TransformersModel):
    def __init__(self, checkpoint: Checkpoint, model: hf.PreTrainedModel, device: Any) -> None:
        super().__init__(checkpoint, model, device)
        self.measure = "next token"
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self._new_cache = activations.cache_maker(self._model, checkpoint, self._parents)

    def is_causal(self) -> bool:
        """Return whether earlier logits ignore a later token. Raise if they are not finite.

        transformers has causal LM classes for encoders too, so the class alone proves nothing.
        """
        name = self._checkpoint.source.name
        with skeleton.failing_as(f"transformers cannot run {name}"), torch.no_grad():
            scores = self._model(self._batch([[3, 4, 5], [3, 4, 6]])).logits[:, :2]
        if not scores.isfinite().all():
            raise aq.NonFiniteError(f"{name} predicts NaN or infinity; check its weights")
        return bool((scores[0] - scores[1]).abs().max() <= 1e-4 * scores.abs().max())

    def _batch(self, windows: Sequence[list[int]]) -> Tensor:
        return torch.tensor(windows, device=self._device)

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

    def _batches(self, samples: Sequence[Any]) -> list[Any]:
        if not isinstance(samples[0], list):
            return super()._batches(samples)
        # The runner repeats the first batch to trace the model, so that batch has one window.
        rest = range(1, len(samples), _WINDOWS_PER_BATCH)
        return list(self._batch(samples).tensor_split(list(rest)))
