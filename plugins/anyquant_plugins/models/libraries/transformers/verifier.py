"""Verifies outputs that transformers loads, by ``from_pretrained`` or ``aq.load_pretrained``."""

from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyquant import BackendError
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers.runtime import (
    check_installed,
    is_sentence_transformer,
)

if TYPE_CHECKING:
    from anyquant_plugins.models.libraries.transformers.running import Runs

_HALF_TOLERANCE = 0.03  # compressed-tensors rounds more than once while it decodes to 16 bits.


class TransformersVerifier(Verifier):
    def __init__(self, source: Checkpoint, format: str) -> None:
        super().__init__(source)
        self._is_packed = format == "anyquant"
        self._embeds_sentences = not self._is_packed and is_sentence_transformer(source)
        self.name = "aq.load_pretrained" if self._is_packed else "transformers"
        if self._embeds_sentences:
            self.name = "Sentence Transformers"
        dtypes = {info.dtype for info in source.tensors.values()}
        if not self._is_packed and dtypes & {"float16", "bfloat16"}:
            self.tolerance = _HALF_TOLERANCE

    def check_installed(self) -> None:
        check_installed()
        if not self._is_packed and find_spec("compressed_tensors") is None:
            raise BackendError("the output needs compressed-tensors; install anyquant's llm extra")
        if self._embeds_sentences and find_spec("sentence_transformers") is None:
            raise BackendError("running this model needs sentence-transformers; install it")

    def differences(self, output: Checkpoint) -> list[str]:
        if not output.source.path.is_dir():
            return []
        try:
            check_installed()
        except BackendError:  # The report then says that the model was not run.
            return []
        return self._runs.tokenizer_problems(output)

    @cached_property
    def _runs(self) -> "Runs":
        from anyquant_plugins.models.libraries.transformers.running import Runs

        return Runs(self.source, "float32" if self._is_packed else None, self._embeds_sentences)

    def run_source(self) -> ModelRun:
        return self._runs.of_floats(self.source)

    def run_output(self, output: Checkpoint) -> ModelRun:
        if not self._is_packed:
            return self._runs.of_folder(output)
        if not output.source.path.is_dir():  # A single file borrows the source's config.
            output = replace(output, source=self.source.source)
        return self._runs.of_packed(output)

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        if output.activations or output.kv_cache:
            return replace(self._runs.of_packed(output), rounds_activations=True)
        return self._runs.of_floats(output)
