"""The plan of what a run will write, which exporters are given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anyquant.common.arrays import Array
from anyquant.scheme import Params, Scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.layers import Role

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Samples:
    """The calibration inputs for an exporter that calibrates activations itself.

    Attributes:
        file: the file or folder of data, or of the model's inputs.
        count: how many of the inputs to use, or None for the exporter's default.
        observer: the name of the observer that chooses the scales.
        seq_len: the number of tokens in each input, if the file is text and the user has chosen.
        options: the observer's options.
    """

    file: Path
    count: int | None
    observer: str
    seq_len: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """The tensors that a run will write, and how each one is stored.

    Attributes:
        checkpoint: the source.
        scheme: the main scheme. Single layers may have others.
        activations: the scheme of the layers' inputs, if they are quantized. A per-tensor scheme is
            static. Unless there are ``samples``, ``tensors`` then has each layer's
            ``<module>.input_scale`` and, if it is asymmetric, ``<module>.input_zero_point``, both
            of shape (1,).
        tensors: every tensor to write, in order. Those that have a scheme are quantized.
        roles: the role of each of the source's tensors.
        kept: the reason that each of the source's other tensors is not quantized, by name.
        notices: the messages for the user.
        kv_cache: the scheme of the KV cache, if it is quantized. ``tensors`` then has each
            attention module's ``<module>.k_scale`` and ``<module>.v_scale``.
        transposed: the tensors that are planned, and given to the exporter, as the transpose of the
            source's.
        samples: the calibration inputs, for an exporter that calibrates activations itself.
        shard_bytes: the most bytes of tensors in each shard.
        splits_file: whether a single file is written in parts of ``shard_bytes``.
        mixture: the name of the exporter's mixture that the user chose, if any.
        importance_file: the user's importance matrix, if any.
        importances: a weight for the squared error of each column of a tensor, from that file or
            from the exporter's estimate.
        is_calibrated: whether a model is run on data to choose the codes.
        is_default: whether the user gave no scheme, method, activations or data.
        params: the scales that the exporter has fixed for some tensors, in place of the method's.
    """

    checkpoint: Checkpoint
    scheme: Scheme
    activations: Scheme | None
    tensors: list[TensorInfo]
    roles: dict[str, Role]
    kept: dict[str, str]
    notices: list[str]
    kv_cache: Scheme | None = None
    transposed: frozenset[str] = frozenset()
    samples: Samples | None = None
    shard_bytes: int = SHARD_BYTES
    splits_file: bool = False
    mixture: str | None = None
    importance_file: Path | None = None
    importances: Mapping[str, Array] = field(default_factory=dict)
    is_calibrated: bool = False
    is_default: bool = False
    params: Mapping[str, Params] = field(default_factory=dict)

    @property
    def quantized(self) -> list[TensorInfo]:
        """The planned tensors that have a scheme."""
        return [info for info in self.tensors if info.scheme is not None]
