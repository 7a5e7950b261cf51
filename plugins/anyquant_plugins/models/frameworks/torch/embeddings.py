"""The stage that calibrates embeddings, which have no input to take a Hessian from.

An error in a row reaches the loss through the embedding's output. The gradients there take the
place of the inputs, since their mean outer product is the Hessian across the row's columns.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

from torch import Tensor, nn

from anyquant import CalibrationError
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.calibration.runner import Capture, Group, Stage
from anyquant_plugins.models.frameworks.torch import sensitivity
from anyquant_plugins.models.frameworks.torch.structure import Call, Modules


class EmbeddingStage(Stage):
    """``embeddings`` gives, for each name, all the modules that share its weight."""

    chained = foldable = has_inputs = False

    def __init__(
        self,
        model: nn.Module,
        calls: list[Call],
        embeddings: Mapping[str, list[str]],
        blocks: Modules,
    ) -> None:
        self._model, self._calls, self._embeddings, self._blocks = model, calls, embeddings, blocks
        self.groups = [(name,) for name in embeddings]

    def record(self) -> dict[Group, list[Capture]]:
        return {group: list(self.capture(group)) for group in self.groups}

    def capture(self, group: Group) -> Iterator[Capture]:
        for name in self._embeddings[group[0]]:
            for rows in self._gradients.get(name, ()):
                yield Capture(rows, rows.float(), aligned=False)

    def fold(self, group: Group, factors: Tensor) -> None:
        return None

    @cached_property
    def _gradients(self) -> dict[str, list[Tensor]]:
        """This is empty for a model that cannot be differentiated. The driver then says so."""
        modules = {
            n: self._model.get_submodule(n) for own in self._embeddings.values() for n in own
        }
        tapped = {name: each for name, each in modules.items() if isinstance(each, nn.Embedding)}
        try:
            return sensitivity.at_outputs(self._model, self._calls, tapped, self._blocks)
        except (CalibrationError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return {}
