"""Exporters whose files can be filled in pieces, in any order and by any process."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from anyquant.common.arrays import Array
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout, write_file
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, Tensors
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.policy.layers import Role


class StreamingExporter(Exporter):
    """An exporter that knows where every byte goes before any tensor is computed.

    Such a format gets bounded memory, exact sizes in a dry run, resuming and clusters.
    """

    @abstractmethod
    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        """Return each file's layout by name, without writing. A single file has the name ``""``.

        Beside a single file, ``{}`` in a name stands for its stem. Such a file is a companion: the
        record leaves out its tensors.
        """

    @abstractmethod
    def arrays(
        self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor
    ) -> Sequence[Array]:
        """Return the arrays to append to the tensor's spans, one for each span.

        ``value`` is the whole tensor, or its next rows as a matrix (a vector, if the tensor is
        one). An array whose span is already full, such as a per-tensor scale, is not written again.
        """

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        """Return the number that each piece's row count must be a multiple of, except the last."""
        return 1

    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        """Write the files of ``lay_out`` one after another, from whole tensors."""
        infos = {info.name: info for info in plan.tensors}
        if not as_file:
            path.mkdir()
        for name, layout in self.lay_out(plan, as_file).items():
            values = (next(tensors) for _ in layout.spans)
            pieces = ((key, self.arrays(plan, infos[key], value)) for key, value in values)
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(path / name, layout, pieces)


def is_sizable(exporter: Exporter) -> bool:
    """Return whether a budget can choose among the format's schemes, and measure the result."""
    has_choices = bool(exporter.size_choices(Role.LINEAR, 4096))
    return has_choices and isinstance(exporter, StreamingExporter)
