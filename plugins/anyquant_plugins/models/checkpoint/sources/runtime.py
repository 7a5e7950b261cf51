"""The interface of the libraries and programs that load and run checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from anyquant.common.arrays import Array
from anyquant.errors import AnyquantError, BackendError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.layers import Role

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class ModelRun:
    """The result of loading one model and running it on a verifier's inputs.

    Attributes:
        outputs: the model's floating-point outputs as NumPy arrays, by name. Logits and
            embeddings have such words in their names, and classes or features on the last axis.
        inputs: a few words that tell the user what the inputs were.
        missing: the tensors that the runtime needed and did not find.
        unexpected: the tensors that it found and had no use for.
        misshapen: the tensors whose shapes it refused.
        rounds_activations: whether the model rounded activations with the file's own schemes. Two
            correct implementations of such a model differ by about the rounding error.
        precise_outputs: for a runtime that rounds activations of its own accord, the outputs with
            that turned off. They take the place of ``outputs`` against the decoded weights.
    """

    outputs: Mapping[str, Array]
    inputs: str
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    misshapen: Sequence[str] = ()
    rounds_activations: bool = False
    precise_outputs: Mapping[str, Array] | None = None


class Verifier(ABC):
    """Runs one source and its quantized output in one runtime, for ``anyquant verify``.

    ``run_source``, ``run_output`` and ``run_decoded`` are called in that order. They use the same
    inputs, and each frees its model before it returns. An exception from ``run_source`` is reported
    as "not run", and one from the others as a broken output.

    Attributes:
        name: the runtime's name, for the report.
        tolerance: the largest relative distance that the runtime's own arithmetic can put between
            the results of ``run_output`` and ``run_decoded``.
        adds_tensors: whether a correct output may hold constants that ``expected`` does not list.
    """

    name: str
    tolerance = 1e-3
    adds_tensors = False

    def __init__(self, source: Checkpoint) -> None:
        self.source = source

    def check_installed(self) -> None:
        """Raise ``BackendError`` if a library or program that the runs need is missing."""
        return

    def expected(self) -> Checkpoint:
        """Return the source's tensors with the names and layout that the output stores them in.

        This must work even where the runtime is not installed.
        """
        return self.source

    def restored(self, output: Checkpoint) -> Checkpoint:
        """Return the output's tensors under the names of the ``expected`` ones."""
        return output

    def is_rounded(self, name: str) -> bool:
        """Return whether the exporter may round an ``expected`` tensor without recording it."""
        return False

    def members(self, name: str) -> Sequence[str]:
        """Return the names of the source's tensors that make up one of the ``expected`` ones."""
        return [name]

    def metadata(self, output: Checkpoint, key: str) -> str | None:
        """Return what the exporter stored under a key of ``record_metadata``, or None."""
        return safetensors_metadata(output, key)

    def differences(self, output: Checkpoint) -> list[str]:
        """Return a sentence for each way in which the tokenizer or a setting is not the source's.

        This is called even where the runtime is not installed.
        """
        return []

    @abstractmethod
    def run_source(self) -> ModelRun:
        """Choose the inputs, and run the source on them.

        Take the weights from ``source.read``: the files alone lack any adapter that was merged.
        """

    @abstractmethod
    def run_output(self, output: Checkpoint) -> ModelRun:
        """Load the output's files as their user would, and run the model."""

    @abstractmethod
    def run_decoded(self, output: Checkpoint) -> ModelRun | None:
        """Run the source's model on the weights that anyquant decodes from the output.

        Return None if the runtime cannot be given weights in that way.
        """


def safetensors_metadata(checkpoint: Checkpoint, key: str) -> str | None:
    with suppress(AnyquantError):  # A plugin's format need not be made of safetensors files.
        shards = checkpoint.source.shards
        return next((shard.metadata[key] for shard in shards if key in shard.metadata), None)
    return None


class Runtime:
    """What a plugin knows about one model library or inference engine.

    ``scheme_problem`` and ``runs_fast`` are asked only of the runtime that the user names, and so
    is ``loading_problem(plan)``, if it has one, which returns why it would not load that plan.

    The other methods answer only for the models that are the runtime's own, and the defaults answer
    for none. Plugins that were registered later are asked first.

    Attributes:
        format: the name of the exporter whose outputs it loads. Without one, it cannot be named.
        needs_folder: whether it loads that format only from a folder.
    """

    format: str | None = None
    needs_folder = False

    def scheme_problem(self, scheme: Scheme, activations: Scheme | None) -> str | None:
        """Return why it loads no layer in these schemes, which its format can hold, or None."""
        return None

    def runs_fast(self, scheme: Scheme, role: Role, activations: Scheme | None) -> bool:
        """Return whether it has a fast kernel for such a tensor, in schemes that it loads.

        Budgets and the default choose only among the format's schemes that pass this.
        """
        return True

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

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        """Return what runs ``source`` and its output in a format, for ``anyquant verify``.

        ``source.roles`` has the role of every tensor. Raise ``BackendError`` if a missing library
        leaves nothing to verify with; the output's tensors are then still checked.
        """
        return None


def ask_runtimes(question: Callable[[Runtime], Answer]) -> Answer | None:
    """Ask each plugin's runtime, the latest first, and return the first answer that it has."""
    answers = (question(entry.value) for entry in reversed(registry().entries("runtimes")))
    return next((answer for answer in answers if answer not in (None, [])), None)


def verifier_of(source: Checkpoint, format: str) -> Verifier:
    """Return the verifier of a source's output in a format, or raise ``BackendError``."""
    if verifier := ask_runtimes(lambda runtime: runtime.verifier(source, format)):
        return verifier
    cause = ", as it has no config.json" if source.config is None else ""
    raise BackendError(
        f"no plugin knows what runs {source.source.name} in the {format} format{cause}"
    )
