"""transformers as a runtime. It is imported only once a model is loaded."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from anyquant import BackendError
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers.architecture import architecture_of, class_name


def check_installed() -> None:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise BackendError(
            f"running a model needs {' and '.join(missing)}; install anyquant's llm extra"
        )


def _is_ours(config: Mapping[str, Any] | None) -> bool:
    return config is not None and "model_type" in config


class TransformersRuntime(Runtime):
    def loading_code(self, source: Checkpoint, format: str, folder: str) -> str | None:
        config = source.config
        if config is None or not (parts := architecture_of(source.tensors, config).parts):
            return None
        if format == "anyquant":
            return f"import anyquant as aq\nmodel = aq.load_pretrained({folder!r})"
        if format != "compressed-tensors":
            return None
        if is_sentence_transformer(source):
            name = "SentenceTransformer"
            return f"from sentence_transformers import {name}\nmodel = {name}({folder!r})"
        name = saved if (saved := class_name(config)) in parts[0].classes else "AutoModel"
        return f"from transformers import {name}\nmodel = {name}.from_pretrained({folder!r})"

    def caveats(self, source: Checkpoint) -> list[str]:
        doubt = _is_ours(source.config) and architecture_of(source.tensors, source.config).doubt
        if not doubt:
            return []
        return [f"The output is unverified, since layers were told apart by their names: {doubt}."]

    def load(
        self, checkpoint: Checkpoint, model_class: type | None, dtype: str | None, device: Any
    ) -> Any:
        if not _is_ours(checkpoint.config):
            return None
        check_installed()
        from anyquant_plugins.models.libraries.transformers.pretrained import load_packed

        return load_packed(checkpoint, model_class, dtype, device)

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if not _is_ours(source.config) or format not in ("anyquant", "compressed-tensors"):
            return None
        from anyquant_plugins.models.libraries.transformers.verifier import TransformersVerifier

        return TransformersVerifier(source, format)


def is_sentence_transformer(checkpoint: Checkpoint) -> bool:
    return any(path.name == "modules.json" for path in checkpoint.source.side_files)


RUNTIME = TransformersRuntime()
