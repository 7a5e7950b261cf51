"""Loads and runs models with transformers."""

from typing import TYPE_CHECKING, Any

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

if TYPE_CHECKING:
    from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel


@hookimpl
def anyquant_loaders(register: Register) -> None:
    register("transformers", lambda: load)


@hookimpl
def anyquant_runtimes(register: Register) -> None:
    register("transformers", "anyquant_plugins.models.libraries.transformers.runtime:RUNTIME")


def load(checkpoint: Checkpoint, device: Any) -> "LanguageModel | None":
    """Return the checkpoint as a model on ``device``, or None if it has no config.json."""
    if checkpoint.config is None:
        return None
    from anyquant_plugins.models.libraries.transformers.runtime import check_installed

    check_installed()
    from anyquant_plugins.models.libraries.transformers import loader

    return loader.load(checkpoint, device)
