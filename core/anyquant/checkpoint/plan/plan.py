"""What a run will write, as exporters are given it."""

from dataclasses import dataclass
from pathlib import Path

from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.models.layers import Role
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo

SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Samples:
    """Inputs for an exporter that calibrates activations itself."""

    file: Path
    count: int | None  # None for all
    observer: str


@dataclass(frozen=True)
class Plan:
    """What will be written. A tensor with a scheme is quantized; any other is in ``kept``.

    Layers may differ from ``scheme``. Per-tensor ``activations`` are static: ``tensors`` then has
    each layer's ``<module>.input_scale`` and, if asymmetric, ``.input_zero_point``, of shape (1,).
    With ``kv_cache`` it has each attention module's ``.k_scale`` and ``.v_scale``.
    A tensor in ``transposed`` is planned, and arrives, as the transpose of the stored one.
    """

    checkpoint: Checkpoint
    scheme: Scheme
    activations: Scheme | None
    tensors: list[TensorInfo]
    roles: dict[str, Role]
    kept: dict[str, str]  # name: why
    notices: list[str]
    kv_cache: Scheme | None = None
    transposed: frozenset[str] = frozenset()
    samples: Samples | None = None
    shard_bytes: int = SHARD_BYTES

    @property
    def quantized(self) -> list[TensorInfo]:
        return [info for info in self.tensors if info.scheme is not None]
