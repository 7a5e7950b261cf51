"""The interface that the exporter of a file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from anyquant.common.arrays import Array
from anyquant.errors import OptionError, PluginError
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.frameworks.adapter import ModelAdapter
from anyquant_plugins.models.policy.layers import Role

Tensors = Iterator[tuple[str, Array | QuantizedTensor]]
"""An iterator of (name, tensor) pairs, which an exporter receives one at a time."""


class Exporter(ABC):
    """Writes one file format.

    ``check``, ``obstacle``, ``amend`` and ``review`` are called in that order, before any tensor is
    quantized.

    Attributes:
        suffix: the file's suffix, if the format is always a single file.
        default_scheme: the scheme or mixture to use when the user names none, if not the usual.
        smaller_flags: the flags that the summary offers for an output smaller than the default,
            if not ``--size``.
        calibrates: whether the exporter calibrates static activations itself, on ``plan.samples``.
        transposes: whether weights that the source stores as (in, out) are given to the exporter as
            (out, in).
        flattens_convolutions: whether a convolution in groups is given to the exporter as a matrix,
            whose ``TensorInfo`` has a ``model_shape``.
        whole_groups: whether the group size must divide each layer's width.
        renames_tensors: whether the format names tensors differently from the source.
        stores_kv_cache: whether the exporter writes the scales of ``plan.kv_cache``.
        mixtures: the main scheme of each named mixture, by a name in lower case that can be given
            as the scheme. ``amend`` applies ``plan.mixture``.
        splits_files: whether a single file can be written in parts, if ``plan.splits_file``.
        stores_transforms: whether it can be given a scheme that has a transform.
        stores_codecs: whether it can be given a scheme that has a codec.
        shares_tied_weights: whether runtimes reuse the stored embedding as a tied output head, so
            that it must stay unquantized.
        traces: whether the format holds a graph, so that ``export_model`` calls ``write_traced``.
    """

    suffix: str | None = None
    default_scheme: str | None = None
    smaller_flags: str | None = None
    calibrates = False
    transposes = False
    flattens_convolutions = False
    whole_groups = False
    renames_tensors = False
    stores_kv_cache = False
    mixtures: Mapping[str, str] = MappingProxyType({})
    splits_files = False
    stores_transforms = False
    stores_codecs = False
    shares_tied_weights = False
    traces = False

    @abstractmethod
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        """Raise if the format cannot store these schemes at ``output``, whatever the model."""

    def check_source(self, source: Source) -> None:  # noqa: B027
        """Raise if a remote model cannot be written. Its folder has no weights yet."""

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        """Return why this tensor must stay unquantized, or None. ``plan`` has no tensors yet."""
        return None

    def default_obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        """Return why a tensor that has no ``obstacle`` is quantized only on request, or None.

        This is asked when the user names no scheme, and the exporter has no ``default_scheme``.
        """
        return str(role) if role is Role.EMBEDDING else None

    def mixture_method(self, has_importances: bool) -> str | None:
        """Return the default method for a mixture without calibration, or None for the usual."""
        return None

    def size_choices(self, role: Role, width: int) -> list[Scheme]:
        """Return the schemes that a size budget may give such a tensor, and runtimes will load."""
        return []

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        """Return the groups of tensors to which a size budget must give one scheme."""
        return []

    def read_importances(self, plan: Plan) -> Mapping[str, Array]:
        """Return the importance of each tensor's columns, from ``plan.importance_file``."""
        raise OptionError("an importance matrix is for GGUF; for this format, give --calibration")

    def as_source(self, output: Checkpoint, source: Checkpoint) -> Checkpoint | None:
        """Return an output of this format under its source's tensor names, if those differ.

        ``source.roles`` has the role of every tensor.
        """
        return None

    def amend(self, plan: Plan) -> Plan:
        """Return the plan with the format's changes: other schemes, fewer tensors, a new order."""
        return plan

    def review(self, plan: Plan) -> list[str]:
        """Raise if the finished plan cannot be written, or return notices for the user."""
        return []

    def loading_problem(self, plan: Plan) -> str | None:
        """Return why the model's own library could not load the finished plan, or None.

        A format with such a problem is written only if the user names it.
        """
        return None

    def earlier_files(self, path: Path) -> list[Path]:
        """Return the files of the output at ``path``, if this exporter wrote it earlier.

        This is called only when an output without a manifest is replaced: a single file with others
        beside it, or a folder from version 0.1.0. The files are removed, so leave out any doubtful
        one.
        """
        return []

    @abstractmethod
    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> list[str] | None:
        """Create ``path`` from the tensors, which arrive one at a time in the plan's order.

        ``as_file`` says that the output's name asks for a single file rather than a folder.
        Files that are made beside ``path`` move with it. Return the names of any tensors whose
        values had to be changed, so that the record does not vouch for their errors.
        """

    def write_traced(self, model: ModelAdapter, example: Any, path: Path) -> list[str]:
        """Create ``path`` from the graph that a quantized model runs on ``example``.

        This returns notices for the user. It is called only if the exporter ``traces``.
        """
        raise PluginError(f"{type(self).__name__} sets traces, but does not define write_traced")
