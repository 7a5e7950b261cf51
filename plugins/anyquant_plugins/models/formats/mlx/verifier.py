"""Verifies an MLX folder in mlx-lm, against its source in transformers."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.formats.mlx.exporter import EXPORTER, config_for
from anyquant_plugins.models.formats.mlx.families import Family, family_of
from anyquant_plugins.models.formats.mlx.tensor_names import places_of
from anyquant_plugins.models.libraries import require, transformers

_LENGTH = 32


class MlxVerifier(Verifier):
    """Runs the source, the output and its decoded weights in float32, so they agree closely."""

    name = "mlx-lm"
    _tokens: list[int] | None = None

    def check_installed(self) -> None:
        require("mlx_lm", remedy="install it")
        require("torch", "transformers")

    def restored(self, output: Checkpoint) -> Checkpoint:
        return EXPORTER.as_source(output, self.source) or output

    def is_rounded(self, name: str) -> bool:
        family = family_of(self.source.config) or Family()
        return any(place.change for place in places_of(self.source.tensors[name], family, False))

    def differences(self, output: Checkpoint) -> list[str]:
        stored = replace(output, model_config=None).config or {}
        expected = config_for(self.source, output.tensors)
        changed = [key for key in expected if repr(stored.get(key)) != repr(expected[key])]
        return [f"config.json differs from the source's in {some_of(changed)}"] if changed else []

    def run_source(self) -> ModelRun:
        return self.run_decoded(self.source)

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        weights = replace(output, source=self.source.source, activations={}, kv_cache={})
        model = transformers.load(weights, None)
        assert model is not None
        if self._tokens is None:
            tokens = model.tokenize(" ".join(SENTENCES), closed=False)
            self._tokens = tokens[:_LENGTH] or list(range(_LENGTH))
        return self._run_of(model.log_probabilities(self._tokens))

    def run_output(self, output: Checkpoint) -> ModelRun:
        mx = import_module("mlx.core")
        model, _ = import_module("mlx_lm.utils").load_model(output.source.path)
        model.set_dtype(mx.float32)
        return self._run_of(model(mx.array([self._tokens]))[0].astype(mx.float32))

    def _run_of(self, scores: Any) -> ModelRun:
        logits = np.asarray(scores)
        return ModelRun(
            {"logits": logits - logits.mean(-1, keepdims=True)}, f"{len(logits)} tokens"
        )
