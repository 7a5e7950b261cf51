"""Exporters whose files can be filled in pieces, in any order and by any process."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from anyquant.checkpoint.exporters.exporter import Exporter, Tensors
from anyquant.checkpoint.plan.plan import Plan
from anyquant.common.arrays import Array
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout, write_file
from anyquant.tensor import QuantizedTensor


class StreamingExporter(Exporter):
    """Knows where every byte goes before any is computed.

    That is all that bounded memory, exact sizes, resuming and clusters ask of a format.
    """

    @abstractmethod
    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        """Each file, by its name in the folder, or the single file under "". Writes nothing."""

    @abstractmethod
    def arrays(
        self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor
    ) -> Sequence[Array]:
        """The next bytes of each of the tensor's spans.

        ``value`` is the tensor, or its next rows: a matrix, or a vector if it is one. An array
        whose span is already full, such as a scale for the whole tensor, is not written again.
        """

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        """What the number of rows in a piece must be a multiple of, but for the last."""
        return 1

    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        infos = {info.name: info for info in plan.tensors}
        if not as_file:
            path.mkdir()
        for name, layout in self.lay_out(plan, as_file).items():
            values = (next(tensors) for _ in layout.spans)
            pieces = ((key, self.arrays(plan, infos[key], value)) for key, value in values)
            write_file(path / name, layout, pieces)
