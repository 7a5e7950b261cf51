"""The interface of the libraries and programs that load and run checkpoints."""

from collections.abc import Callable
from typing import Any, TypeVar

from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.registry.entries import registry

Answer = TypeVar("Answer")


class Runtime:
    """What a plugin knows about one model library or inference engine.

    Each method answers only for the models that are the runtime's own, and the defaults answer for
    none. Plugins that were registered later are asked first.
    """

    def loading_code(self, source: Checkpoint, format: str, folder: str) -> str | None:
        """Return Python code that loads ``folder``, once ``source`` is written there in a format.

        The code is shown to the user, so put any text from the files or the user through ``repr``.
        """
        return None

    def caveats(self, source: Checkpoint) -> list[str]:
        """Return what the user should know about loading any output of this source."""
        return []

    def load(
        self, checkpoint: Checkpoint, model_class: type | None, dtype: str | None, device: Any
    ) -> Any:
        """Return the model with its layers packed, for ``aq.load_pretrained``, or else None."""
        return None


def ask_runtimes(question: Callable[[Runtime], Answer]) -> Answer | None:
    """Ask each plugin's runtime, the latest first, and return the first answer that it has."""
    answers = (question(entry.value) for entry in reversed(registry().entries("runtimes")))
    return next((answer for answer in answers if answer not in (None, [])), None)
