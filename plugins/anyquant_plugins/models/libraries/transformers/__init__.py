"""The entries for transformers, which import it only once a model is to be run."""

from typing import Any

from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries import require
from anyquant_plugins.models.libraries.transformers.architecture import (
    architecture_of,
    is_sentence_transformer,
)
from anyquant_plugins.models.libraries.transformers.description import class_name

# transformers loads each of these formats with the help of these packages.
LOADERS = {
    "compressed-tensors": ("compressed_tensors",),
    "gptq": ("gptqmodel", "optimum"),
    "awq": ("gptqmodel",),
}


def load(checkpoint: Checkpoint, device: Any) -> LanguageModel | None:
    """Return the checkpoint as a model on ``device``, or None if it has no config.json."""
    if checkpoint.config is None:
        return None
    require("torch", "transformers")
    from anyquant_plugins.models.libraries.transformers.causal import load_streamed

    return load_streamed(checkpoint, device)


def _is_ours(checkpoint: Checkpoint) -> bool:
    return "model_type" in (checkpoint.config or {})


class TransformersRuntime(Runtime):
    """transformers decodes the weights before it multiplies, so every scheme is equally fast."""

    format = "compressed-tensors"
    needs_folder = True

    def scheme_problem(self, scheme: Scheme, activations: Scheme | None) -> str | None:
        if scheme.transform is None:
            return None
        return f"transformers ignores the rotation of {scheme}, and would compute wrong outputs"

    def loading_problem(self, plan: Plan) -> str | None:
        if not _is_ours(plan.checkpoint):
            return f"transformers cannot load {plan.checkpoint.source.name}: it has no model_type"
        problem: str | None = registry().get("exporters", self.format).loading_problem(plan)
        return problem and f"{problem}; --runtime anyquant loads it"

    def loading_code(self, source: Checkpoint, format: str, folder: str) -> str | None:
        config = source.config
        if config is None or not (parts := architecture_of(source.tensors, config).parts):
            return None
        if format == "anyquant":
            return f"import anyquant as aq\nmodel = aq.load_pretrained({folder!r})"
        if format not in LOADERS:
            return None
        if is_sentence_transformer(source):
            name = "SentenceTransformer"
            return f"from sentence_transformers import {name}\nmodel = {name}({folder!r})"
        name = saved if (saved := class_name(config)) in parts[0].classes else "AutoModel"
        return f"from transformers import {name}\nmodel = {name}.from_pretrained({folder!r})"

    def caveats(self, source: Checkpoint) -> list[str]:
        doubt = _is_ours(source) and architecture_of(source.tensors, source.config).doubt
        if not doubt:
            return []
        return [f"The output is unverified, since layers were told apart by their names: {doubt}."]

    def load(
        self, checkpoint: Checkpoint, model_class: type | None, dtype: str | None, device: Any
    ) -> Any:
        if not _is_ours(checkpoint):
            return None
        require("torch", "transformers")
        from anyquant_plugins.models.libraries.transformers.pretrained import load_packed

        return load_packed(checkpoint, model_class, dtype, device)

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if not _is_ours(source) or format not in ("anyquant", *LOADERS):
            return None
        require("torch", "transformers")
        from anyquant_plugins.models.libraries.transformers.verifier import TransformersVerifier

        return TransformersVerifier(source, format)


RUNTIME = TransformersRuntime()
