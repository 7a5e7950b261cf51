"""Verifies outputs that transformers loads, by ``from_pretrained`` or ``aq.load_pretrained``.

Models run in float32, because in half precision the rounding of activations would hide small
differences between them. Only the output is held in memory, in the form that its runtime gives it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers as hf
from torch import nn

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.libraries import failing_as, require
from anyquant_plugins.models.libraries.torch_verifier import (
    Batches,
    TorchVerifier,
    make_room,
    outputs_of,
)
from anyquant_plugins.models.libraries.transformers import LOADERS, empty_model
from anyquant_plugins.models.libraries.transformers.architecture import is_sentence_transformer
from anyquant_plugins.models.libraries.transformers.preprocessor import Preprocessor, load_tokenizer
from anyquant_plugins.models.libraries.transformers.pretrained import (
    REPORTING,
    Loaded,
    load_on_use,
    load_packed,
)
from anyquant_plugins.models.libraries.transformers.seeded_inputs import candidate_inputs
from anyquant_plugins.models.libraries.widening import widen_on_use

_HALF_TOLERANCE = 0.03  # compressed-tensors rounds more than once while it decodes to 16 bits.
_TEXTS = (*SENTENCES, "  Two\tspaces,\nCAPITALS, 12345.6, naïve, 東京 and 🙂. ")


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its own table of tensors, which the report replaces."""
    logging: Any = hf.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    make_room()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


class TransformersVerifier(TorchVerifier):
    def __init__(self, source: Checkpoint, format: str) -> None:
        super().__init__(source)
        self._is_packed, self._format = format == "anyquant", format
        self._embeds_sentences = not self._is_packed and is_sentence_transformer(source)
        self.name = "aq.load_pretrained" if self._is_packed else "transformers"
        if self._embeds_sentences:
            self.name = "Sentence Transformers"
        dtypes = {info.dtype for info in source.tensors.values()}
        if format in ("gptq", "awq") or (not self._is_packed and dtypes & {"float16", "bfloat16"}):
            self.tolerance = _HALF_TOLERANCE

    def check_installed(self) -> None:
        if self._format == "compressed-tensors":
            require(*LOADERS[self._format])
        elif not self._is_packed:
            require(*LOADERS[self._format], remedy="install them")
        if self._embeds_sentences:
            require("sentence_transformers", remedy="install it")

    def candidates(self, model: hf.PreTrainedModel) -> Iterator[Batches]:
        return candidate_inputs(model, Preprocessor(model, self.source))

    @_quietly()
    def differences(self, output: Checkpoint) -> list[str]:
        if not output.source.path.is_dir():
            return []
        with empty_model.tidy_folder(self.source) as folder:
            try:
                expected = _tokenizer_behaviour(folder)
            except aq.CheckpointError:  # The source has no tokenizer that transformers can use.
                return []
        try:
            actual = _tokenizer_behaviour(output.source.path)
        except aq.CheckpointError as error:
            return [f"The tokenizer does not load: {error}"]
        changed = " and ".join(name for name in expected if actual[name] != expected[name])
        return [f"The tokenizer differs from the source's in its {changed}"] if changed else []

    @_quietly()
    def run_output(self, output: Checkpoint) -> ModelRun:
        if not self._is_packed:
            return self._with_embeddings(self._run(self._decompressed(output)), output, None)
        if not output.source.path.is_dir():  # A single file borrows the source's config.
            output = replace(output, source=self.source.source)
        return self.run(load_packed(output, None, "float32", None))

    @_quietly()
    def run_decoded(self, output: Checkpoint) -> ModelRun:
        if output is not self.source and (output.activations or output.kv_cache):
            return self.run(load_packed(output, None, "float32", None), rounds_activations=True)
        run = self._run(self._decoded(output, self._class()))
        return self._with_embeddings(run, self.source, output)

    def _class(self) -> type[hf.PreTrainedModel]:
        return empty_model.model_class(self.source.config or {})

    def _decoded(self, weights: Checkpoint, cls: type[hf.PreTrainedModel]) -> Loaded:
        config = empty_model.parse_config(self.source.config or {})
        weights = replace(weights, source=self.source.source)
        return load_on_use(cls, config, weights, "float32" if self._is_packed else None)

    def _decompressed(self, output: Checkpoint) -> Loaded:
        """Load the folder as a user does, and make the first call, which decodes its weights."""
        assert self.batches is not None
        # GPTQModel's layers keep to the dtype of their first input.
        dtype = "auto" if self._format == "compressed-tensors" else "float32"
        loaded: Any = self._class().from_pretrained(output.source.path, dtype=dtype, **REPORTING)
        model, call = loaded[0], self.batches.calls[0]
        call = {n: x.to(model.dtype) if x.is_floating_point() else x for n, x in call.items()}
        outputs_of(model, [call])
        widen_on_use(model, {})
        return model, loaded[1]

    def _run(self, loaded: Loaded) -> ModelRun:
        model, info = loaded
        return self.run(
            model,
            sorted(info["missing_keys"]),
            unexpected=sorted(info["unexpected_keys"]),
            misshapen=sorted(name for name, *_ in info["mismatched_keys"]),
        )

    def _with_embeddings(
        self, run: ModelRun, folder: Checkpoint, weights: Checkpoint | None
    ) -> ModelRun:
        """Add what a folder's sentence modules compute, on its own weights or on those given."""
        if not self._embeds_sentences:
            return run
        make_room()
        path = str(folder.source.origins[0].path)
        encoder = import_module("sentence_transformers").SentenceTransformer(path, device="cpu")
        if weights is not None:
            classes = {name: type(module) for name, module in encoder.named_modules()}
            name, cls = next(x for x in classes.items() if issubclass(x[1], hf.PreTrainedModel))
            encoder.set_submodule(name, nn.Identity())
            make_room()
            encoder.set_submodule(name, self._decoded(weights, cls)[0])
        encoder.encode(SENTENCES[0], show_progress_bar=False)  # This decodes compressed weights.
        widen_on_use(encoder, {})
        embeddings = encoder.encode(list(SENTENCES), show_progress_bar=False)
        return replace(run, outputs={"sentence_embedding": embeddings, **run.outputs})


def _tokenizer_behaviour(folder: Path) -> dict[str, Any]:
    tokenizer = load_tokenizer(folder, "the output")
    with failing_as("it fails on text"):
        return {
            "vocabulary": tokenizer.get_vocab(),
            "special tokens": tokenizer.special_tokens_map,
            "chat template": tokenizer.chat_template,
            "splitting of text": [tokenizer(text).input_ids for text in _TEXTS],
        }
