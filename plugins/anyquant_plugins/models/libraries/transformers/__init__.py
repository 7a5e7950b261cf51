"""Loads and runs models with transformers."""

from typing import TYPE_CHECKING, Any

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

if TYPE_CHECKING:
    from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel


def load(checkpoint: Checkpoint, device: Any) -> "LanguageModel | None":
    """Return the checkpoint as a model on ``device``, or None if it has no config.json."""
    if checkpoint.config is None:
        return None
    from anyquant_plugins.models.libraries.transformers.runtime import check_installed

    check_installed()
    from anyquant_plugins.models.libraries.transformers import loader

    return loader.load(checkpoint, device)
