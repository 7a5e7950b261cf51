"""The interface that the exporter of a file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from anyquant.common.arrays import Array
from anyquant.dispatch.permutation import Permutation
from anyquant.errors import SchemeError
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.policy.layers import Role

Tensors = Iterator[tuple[str, Array | QuantizedTensor]]
"""An iterator of (name, tensor) pairs, which an exporter receives one at a time."""


class Exporter(ABC):
    """Writes one file format.

    ``check``, ``obstacle``, ``amend`` and ``review`` are called in that order, before any tensor is
    quantized. What only some formats can do is described in ``abilities``.

    Attributes:
        suffix: the file's suffix, if the format is always a single file.
        default_scheme: the scheme or mixture to use when the user names none, if not the usual.
        smaller_flags: the flags that the summary offers for an output smaller than the default,
            if not ``--size``.
        transposes: whether weights that the source stores as (in, out) are given to the exporter as
            (out, in).
        flattens_convolutions: whether a convolution in groups is given to the exporter as a matrix,
            whose ``TensorInfo`` has a ``model_shape``.
        whole_groups: whether the group size must divide each layer's width.
        replaces_misfits: whether ``amend`` replaces a scheme whose blocks do not fit a layer.
        stores_kv_cache: whether the exporter writes the scales of ``plan.kv_cache``.
        stores_transforms: whether it can be given a scheme that has a transform.
        stores_permutations: whether it can be given one whose transform is an activation order.
        stores_codecs: whether it can be given a scheme that has a codec.
        loads_as_floats: whether its own loader decodes the weights, so that only disk is saved.
        shares_tied_weights: whether runtimes reuse the stored embedding as a tied output head, so
            that it must stay unquantized.
    """

    suffix: str | None = None
    default_scheme: str | None = None
    smaller_flags: str | None = None
    transposes = False
    flattens_convolutions = False
    whole_groups = False
    replaces_misfits = False
    stores_kv_cache = False
    stores_transforms = False
    stores_permutations = False
    stores_codecs = False
    loads_as_floats = True
    shares_tied_weights = False

    @abstractmethod
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        """Raise if the format cannot store these schemes at ``output``, whatever the model."""

    def stored_scheme(self, scheme: Scheme) -> Scheme:
        """Return the scheme that a layer really gets, if the format stores more or other parts."""
        return scheme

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

    def size_choices(self, role: Role, width: int) -> list[Scheme]:
        """Return the schemes that a size budget may give such a tensor, and runtimes will load."""
        return []

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        """Return the groups of tensors to which a size budget must give one scheme."""
        return []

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


def check_runs(exporter: Exporter, format: str, scheme: Scheme) -> None:
    """Raise if the format would drop the scheme's transform or codec."""
    lacks_codec = scheme.codec is not None and not exporter.stores_codecs
    is_order = isinstance(scheme.transform, Permutation)
    is_stored = exporter.stores_permutations if is_order else exporter.stores_transforms
    if lacks_codec or (scheme.transform is not None and not is_stored):
        part = "codec" if lacks_codec else "transform"
        raise SchemeError(f"the {format} format cannot hold the {part} of {scheme}")
