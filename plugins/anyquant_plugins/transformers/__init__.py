"""A loader that runs causal language models with transformers."""

from importlib.util import find_spec
from typing import Any

from anyquant import BackendError, hookimpl
from anyquant.extend import Checkpoint, LanguageModel, Register


@hookimpl
def anyquant_loaders(register: Register) -> None:
    register("transformers", lambda: load)


def load(checkpoint: Checkpoint, device: Any) -> LanguageModel | None:
    """Return the checkpoint as a model on ``device``, or None if it has no config.json."""
    if checkpoint.config is None:
        return None
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise BackendError(
            f"running a model needs {' and '.join(missing)}; install anyquant's llm extra"
        )
    from anyquant_plugins.transformers.model import TransformersModel

    return TransformersModel(checkpoint, device)
