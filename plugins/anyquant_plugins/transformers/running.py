"""Loads and runs a source and its output with transformers or Sentence Transformers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers as hf

from anyquant.extend import Array, Checkpoint, ModelRun
from anyquant_plugins import torch_runs
from anyquant_plugins.sample_inputs import SENTENCES
from anyquant_plugins.transformers import skeleton, survey
from anyquant_plugins.transformers.inputs import candidate_inputs
from anyquant_plugins.transformers.pretrained import load_packed

Loaded = tuple[hf.PreTrainedModel, Mapping[str, Any]]  # A model, and transformers' loading info.

_REPORTING = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}


class Runs:
    """Runs each model in float32, so that two loaders of the same weights agree closely."""

    def __init__(self, source: Checkpoint, embeds_sentences: bool) -> None:
        self._source, self._embeds_sentences = source, embeds_sentences
        self._class = survey.model_class(source.config or {})
        self._batches: torch_runs.Batches | None = None
        self._lacking: Sequence[str] = ()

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
            run = self._run(self._class.from_pretrained(output.source.path, **_REPORTING))  # type: ignore[arg-type]
            return self._with_embeddings(run, output, None)

    def _float_model(self, weights: Checkpoint, cls: type[hf.PreTrainedModel]) -> Loaded:
        config, state = (
            survey.parse_config(self._source.config or {}),
            torch_runs.float_state(weights),
        )
        return cls.from_pretrained(None, config=config, state_dict=state, **_REPORTING)  # type: ignore[arg-type, return-value]

    def _run(self, loaded: Loaded) -> ModelRun:
        model, info = loaded
        missing = sorted(info.get("missing_keys", ()))
        if self._batches is None:
            self._lacking = missing
        torch_runs.fill_missing(model, self._lacking)
        if self._batches is None:
            with skeleton.tidy_folder(self._source) as folder:
                candidates = candidate_inputs(model, folder)
                self._batches, outputs = torch_runs.first_that_runs(model, candidates)
        else:
            outputs = torch_runs.outputs_of(model, self._batches)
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
        from sentence_transformers import SentenceTransformer

        torch_runs.make_room()
        path, options = str(folder.source.path), {"dtype": torch.float32}
        encoder = SentenceTransformer(path, device="cpu", model_kwargs=options)
        if weights is not None:
            classes = {name: type(module) for name, module in encoder.named_modules()}
            name, cls = next(x for x in classes.items() if issubclass(x[1], hf.PreTrainedModel))
            encoder.set_submodule(name, torch.nn.Identity())
            torch_runs.make_room()
            encoder.set_submodule(name, self._float_model(weights, cls)[0])
        return encoder.encode(list(SENTENCES), show_progress_bar=False)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its own table of tensors, which the report replaces."""
    logging: Any = hf.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    torch_runs.make_room()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
