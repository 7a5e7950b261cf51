"""Loads and runs models with transformers."""

from typing import TYPE_CHECKING, Any

from anyquant import hookimpl
from anyquant.extend import Checkpoint, Register

if TYPE_CHECKING:
    from anyquant.extend import LanguageModel


@hookimpl
def anyquant_loaders(register: Register) -> None:
    register("transformers", lambda: load)


@hookimpl
def anyquant_runtimes(register: Register) -> None:
    register("transformers", "anyquant_plugins.transformers.runtime:RUNTIME")


def load(checkpoint: Checkpoint, device: Any) -> "LanguageModel | None":
    """Return the checkpoint as a model on ``device``, or None if it has no config.json."""
    if checkpoint.config is None:
        return None
    from anyquant_plugins.transformers.runtime import check_installed

    check_installed()
    from anyquant_plugins.transformers import loader

    return loader.load(checkpoint, device)
