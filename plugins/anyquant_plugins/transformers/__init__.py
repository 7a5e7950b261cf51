"""Causal language models, run by transformers."""

from importlib.util import find_spec
from typing import Any

from anyquant import BackendError, hookimpl
from anyquant.extend import Checkpoint, LanguageModel, Register


@hookimpl
def anyquant_loaders(register: Register) -> None:
    register("transformers", lambda: load)


def load(checkpoint: Checkpoint, device: Any) -> LanguageModel | None:
    if checkpoint.config is None:
        return None
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise BackendError(
            f"running a model needs {' and '.join(missing)}; install anyquant's llm extra"
        )
    from anyquant_plugins.transformers.model import TransformersModel

    return TransformersModel(checkpoint, device)
