"""Loads and runs a source and its output with transformers or Sentence Transformers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import transformers as hf

from anyquant.common.arrays import Array
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.libraries import torch_verifier
from anyquant_plugins.models.libraries.transformers import skeleton, survey
from anyquant_plugins.models.libraries.transformers.inputs import candidate_inputs
from anyquant_plugins.models.libraries.transformers.pretrained import load_packed
from anyquant_plugins.models.libraries.transformers.tokenizers import tokenizer_problems

Model = TypeVar("Model", bound=torch.nn.Module)
Loaded = tuple[hf.PreTrainedModel, Mapping[str, Any]]  # A model, and transformers' loading info.

_REPORTING: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}


class Runs:
    """Loads each model in ``dtype``, or in its saved dtype, and runs it in float32.

    In half precision, the rounding of activations would hide small differences between two models.
    """

    def __init__(self, source: Checkpoint, dtype: str | None, embeds_sentences: bool) -> None:
        self._source, self._dtype, self._embeds_sentences = source, dtype, embeds_sentences
        self._class = survey.model_class(source.config or {})
        self._batches: torch_verifier.Batches | None = None
        self._lacking: Sequence[str] = ()

    def tokenizer_problems(self, output: Checkpoint) -> list[str]:
        with _quietly():
            return list(tokenizer_problems(self._source, output))

    def of_floats(self, weights: Checkpoint) -> ModelRun:
        """Run the source's model on the decoded tensors of the source or of the output."""
        with _quietly():
            run = self._run(self._float_model(weights, self._class))
            return self._with_embeddings(run, self._source, weights)

    def of_packed(self, output: Checkpoint) -> ModelRun:
        """Run the model that ``aq.load_pretrained`` gives, which raises if a tensor is missing."""
        with _quietly():
            return self._run((load_packed(output, None, "float32", None), {}))

    def of_folder(self, output: Checkpoint) -> ModelRun:
        with _quietly():
            return self._with_embeddings(self._run(self._decompressed(output)), output, None)

    def _decompressed(self, output: Checkpoint) -> Loaded:
        """Load the folder as a user does, and make the first call, which decodes its weights."""
        assert self._batches is not None
        loaded = cast(Loaded, self._class.from_pretrained(output.source.path, **_REPORTING))
        model, call = loaded[0], self._batches.calls[0]
        call = {n: x.to(model.dtype) if x.is_floating_point() else x for n, x in call.items()}
        torch_verifier.outputs_of(model, self._batches._replace(calls=[call]))
        return loaded

    def _float_model(self, weights: Checkpoint, cls: type[hf.PreTrainedModel]) -> Loaded:
        loaded = cls.from_pretrained(
            None,
            config=survey.parse_config(self._source.config or {}),
            state_dict=torch_verifier.float_state(weights, self._dtype),
            dtype=self._dtype or "auto",
            **_REPORTING,
        )
        return cast(Loaded, loaded)

    def _run(self, loaded: Loaded) -> ModelRun:
        model, info = loaded
        missing = sorted(info.get("missing_keys", ()))
        if self._batches is None:
            self._lacking = missing
        torch_verifier.fill_missing(_as_float32(model), self._lacking)
        if self._batches is None:
            with skeleton.tidy_folder(self._source) as folder:
                candidates = candidate_inputs(model, folder)
                self._batches, outputs = torch_verifier.first_that_runs(model, candidates)
        else:
            outputs = torch_verifier.outputs_of(model, self._batches)
        unexpected = sorted(info.get("unexpected_keys", ()))
        misshapen = sorted(name for name, *_ in info.get("mismatched_keys", ()))
        return ModelRun(outputs, self._batches.description, missing, unexpected, misshapen)

    def _with_embeddings(
        self, run: ModelRun, folder: Checkpoint, weights: Checkpoint | None
    ) -> ModelRun:
        if not self._embeds_sentences:
            return run
        embeddings = self._embeddings(folder, weights)
        return replace(run, outputs={"sentence_embedding": embeddings, **run.outputs})

    def _embeddings(self, folder: Checkpoint, weights: Checkpoint | None) -> Array:
        """Encode sentences with a folder's modules, on its own weights or on those given."""
        torch_verifier.make_room()
        path = str(folder.source.origins[0].path)
        encoder = import_module("sentence_transformers").SentenceTransformer(path, device="cpu")
        if weights is not None:
            classes = {name: type(module) for name, module in encoder.named_modules()}
            name, cls = next(x for x in classes.items() if issubclass(x[1], hf.PreTrainedModel))
            encoder.set_submodule(name, torch.nn.Identity())
            torch_verifier.make_room()
            encoder.set_submodule(name, self._float_model(weights, cls)[0])
        encoder.encode(SENTENCES[0], show_progress_bar=False)
        return _as_float32(encoder).encode(list(SENTENCES), show_progress_bar=False)


def _as_float32(model: Model) -> Model:
    return torch.nn.Module.float(model)  # transformers refuses to cast a model that was quantized.


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its own table of tensors, which the report replaces."""
    logging: Any = hf.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    torch_verifier.make_room()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
