"""Runs a causal language model, which can also generate text and has a KV cache."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.torch.adapter import TorchAdapter
from anyquant_plugins.models.frameworks.torch.float_products import fastest_float_products
from anyquant_plugins.models.libraries import failing_as
from anyquant_plugins.models.libraries.activations import modules_of, parents_of
from anyquant_plugins.models.libraries.transformers import empty_model, logits
from anyquant_plugins.models.libraries.transformers.architecture import is_sentence_transformer
from anyquant_plugins.models.libraries.transformers.description import class_name
from anyquant_plugins.models.libraries.transformers.stored_names import REMEDY
from anyquant_plugins.models.libraries.transformers.streamed import StreamedModel
from anyquant_plugins.models.policy.layers import Site

_WINDOWS_PER_BATCH = 4
_GENERATION_BATCH = 32


def load_streamed(checkpoint: Checkpoint, device: Any) -> StreamedModel:
    """Run a language model as a causal one, even if it was saved without its tied head."""
    stored = checkpoint.config or {}
    config = empty_model.parse_config(stored, REMEDY)
    saved, kind = class_name(stored) or "", type(config)
    generates = saved.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if not config.is_encoder_decoder and (generates or _may_be_decoder(checkpoint, kind, saved)):
        make: Any = partial(hf.AutoModelForCausalLM.from_config, trust_remote_code=False)
        if kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "vision_config"):
            make = empty_model.model_class(stored)
        with suppress(*() if generates or not saved else (aq.CheckpointError,)):
            model = CausalModel(checkpoint, empty_model.build_empty(make, config), device)
            if model.is_causal():
                return model
    empty = empty_model.build_empty(empty_model.model_class(stored), config)
    return StreamedModel(checkpoint, empty, device)


def _may_be_decoder(checkpoint: Checkpoint, kind: type, saved: str) -> bool:
    is_bare = not re.search("For[A-Z]", saved) and not is_sentence_transformer(checkpoint)
    is_encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING
    return is_bare and kind in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder


class CausalModel(StreamedModel):
    def __init__(self, checkpoint: Checkpoint, model: hf.PreTrainedModel, device: Any) -> None:
        super().__init__(checkpoint, model, device)
        self.measure = "next token"

    def is_causal(self) -> bool:
        """Return whether earlier logits ignore a later token. Raise if they are not finite.

        transformers has causal LM classes for encoders too, so the class alone proves nothing.
        """
        name = self._checkpoint.source.name
        with failing_as(f"transformers cannot run {name}"), torch.no_grad():
            scores = self._model(self._batch([[3, 4, 5], [3, 4, 6]])).logits[:, :2]
        if not scores.isfinite().all():
            raise aq.NonFiniteError(f"{name} predicts NaN or infinity; check its weights")
        return bool((scores[0] - scores[1]).abs().max() <= 1e-4 * scores.abs().max())

    def _batch(self, windows: Sequence[list[int]]) -> Tensor:
        return torch.tensor(windows, device=self._device)

    def generate(self, samples: int, length: int) -> list[list[int]]:
        token_ids = [getattr(self._config, f"{end}_token_id", None) for end in ("bos", "eos")]
        token_ids = [ids[0] if isinstance(ids, list) and ids else ids for ids in token_ids]
        start = next(
            (token for token in token_ids if token in range(self._config.vocab_size)), None
        )
        if start is None:
            raise aq.CheckpointError(
                f"{self._checkpoint.source.name} names no token that starts a text, so it cannot "
                "generate calibration text; give it a file of text"
            )
        generator, windows = torch.Generator().manual_seed(0), list[list[int]]()
        with torch.no_grad(), self._generating():
            while count := min(samples - len(windows), _GENERATION_BATCH):
                windows += self._sample(self._batch([[start]] * count), length, generator)
        return windows

    def _sample(self, tokens: Tensor, length: int, generator: torch.Generator) -> list[list[int]]:
        """Extend each row of ``tokens`` to ``length`` by sampling from the model."""
        given: dict[str, Any] = {}
        while tokens.shape[1] < length:
            output = self._model(tokens[:, -1:] if given else tokens, use_cache=True, **given)
            # A model that returns no cache is given the whole sequence at every step.
            given = self._cache_of(output)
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
        with torch.no_grad(), fastest_float_products():
            scores: Tensor = self._model(self._batch([window])).logits
        return scores[0]

    def attention(self) -> list[str]:
        return list(self._attention_paths())

    def watch_cache(
        self, watchers: Mapping[Site, Callable[[Tensor], Any]], windows: Sequence[list[int]]
    ) -> None:
        paths = self._attention_paths()
        sites = {(paths[name], slot): watcher for (name, slot), watcher in watchers.items()}
        TorchAdapter(self._model.base_model).watch(sites, torch.split(self._batch(windows), 1))

    def _attention_paths(self) -> dict[str, str]:
        """Map the checkpoint's name for each attention module to its name in the base model."""
        base = self._model.base_model
        paths = {base.get_submodule(path): path for path in TorchAdapter(base).attention()}
        return {
            name: paths[module]
            for name, path in parents_of(modules_of(self.layers)).items()
            if (module := self._model.get_submodule(path)) in paths
        }

    def _batches(self, samples: Sequence[Any]) -> list[Any]:
        if not isinstance(samples[0], list):
            return super()._batches(samples)
        # The runner repeats the first batch to trace the model, so that batch has one window.
        rest = range(1, len(samples), _WINDOWS_PER_BATCH)
        return list(self._batch(samples).tensor_split(list(rest)))
