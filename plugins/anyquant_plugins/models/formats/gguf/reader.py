"""Reads a GGUF file as a checkpoint, keeping the GGUF tensor names."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from anyquant import FileFormatError, Int, QuantizedTensor, Scheme, get_scheme, use_backend
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import Span
from anyquant_plugins.ggml import from_bytes
from anyquant_plugins.ggml.layout import BLOCK_TYPES
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.gguf.header import GgufTensor, Header, read_span, read_values
from anyquant_plugins.models.formats.gguf.parts import first_part, headers_of
from anyquant_plugins.models.formats.gguf.tensor_scales import NVFP4, scaled, without_scales
from anyquant_plugins.models.formats.gguf.tensor_types import DTYPES
from anyquant_plugins.models.policy.layers import Role

FORMAT = "gguf"

_ROLES = {
    Role.NORM: re.compile(r"_norm\.weight"),
    Role.ROUTER: re.compile(r"ffn_gate_inp\.weight"),
    # Matrices that llama.cpp adds, convolves or otherwise needs as floats.
    Role.OTHER: re.compile(
        r"(^|\.)position_embd|^token_types\.|altup|laurel|per_layer_model_proj|ssm_conv1d"
        r"|shortconv\.conv\.|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.|attn_rel_b\."
        r"|sam\.(pos_embd|neck\.|net_)|\.(rel_pos|patch_embd|patch_merger)|indexer\.[kq]_proj\."
        r"|^mm\.input_projection\."
    ),
    Role.EMBEDDING: re.compile(r"^(per_layer_)?token_embd\.weight$"),
    Role.HEAD: re.compile(r"^output\.weight$"),
}


@dataclass(frozen=True)
class _UnknownBlocks(Scheme):
    """A placeholder scheme for a quantized ggml type that anyquant can list but not decode."""

    label: str = ""

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class _UnknownInfo(TensorInfo):
    @property
    def nbytes(self) -> int:
        if isinstance(self.scheme, _UnknownBlocks):
            return GgufTensor(self.scheme.label, self.shape).nbytes
        return super().nbytes


@dataclass(frozen=True)
class _File:
    path: Path
    header: Header

    def read(self, name: str, rows: range | None = None) -> NDArray[Any] | QuantizedTensor:
        """Return an array or a quantized tensor. In NVFP4, it has a tensor scale of 1."""
        stored, offset = self.header.tensors[name], self.header.offsets[name]
        if stored.type not in DTYPES and stored.type not in BLOCK_TYPES:
            raise FileFormatError(
                f"{self.path}: tensor {name!r} is of type {stored.type}, which anyquant cannot "
                f"decode; it decodes floats and {', '.join(BLOCK_TYPES)}"
            )
        if rows is not None:
            row = stored.shape[1:][-1:]
            offset += stored.bytes_for(rows.start * math.prod(row))
            stored = stored._replace(shape=(len(rows), *row))
        data = read_span(self.path, Span(offset, stored.nbytes))
        if stored.type in BLOCK_TYPES:
            with use_backend("numpy"):
                scale = 1.0 if stored.type == NVFP4 else None
                return from_bytes(np.frombuffer(data, np.uint8), stored.type, stored.shape, scale)
        dtype = ml_dtypes.bfloat16 if stored.type == "bf16" else DTYPES[stored.type]
        return np.frombuffer(data, dtype).reshape(stored.shape)


def read_checkpoint(source: Source) -> Checkpoint:
    parts = [_File(path, header) for path, header in headers_of(source.path).items()]
    files = {name: file for file in parts for name in file.header.tensors}
    tensors = {name: _info(name, file.header.tensors[name]) for name, file in files.items()}
    tensors, scales = without_scales(tensors, source.name)

    def read(name: str, rows: range | None = None) -> NDArray[Any] | QuantizedTensor:
        value = files[name].read(name, rows)
        if isinstance(value, QuantizedTensor) and (scale := scales.get(name)):
            return scaled(value, tensors[name], np.asarray(files[scale].read(scale)), rows)
        return value

    roles = {name: _role(info) for name, info in tensors.items()}
    size = sum(file.header.file_size for file in parts)
    paths = tuple(file.path for file in parts)
    stored = Checkpoint(
        source, FORMAT, tensors, read, size, read_rows=read, roles=roles, parts=paths
    )

    def as_model() -> Checkpoint:
        from anyquant_plugins.models.formats.gguf.model import model_in

        # llama.cpp loads the scales that ModelOpt gives a layer's inputs, but needs none.
        weights = {name: i for name, i in tensors.items() if not name.endswith(".input_scale")}
        return model_in(
            replace(stored, tensors=weights), read_values(parts[0].path, parts[0].header)
        )

    return replace(stored, as_model=cache(as_model))


def is_embedding_model(path: Path) -> bool:
    return any(key.endswith(".pooling_type") for key in first_part(path)[1].entries)


def _info(name: str, stored: GgufTensor) -> TensorInfo:
    if stored.type in DTYPES:
        return TensorInfo(name, stored.shape, DTYPES[stored.type])
    if stored.type in BLOCK_TYPES:
        return TensorInfo(name, stored.shape, "float32", get_scheme(stored.type))
    return _UnknownInfo(name, stored.shape, "float32", _UnknownBlocks(Int(8), label=stored.type))


def _role(info: TensorInfo) -> Role:
    """Return the tensor's role. LINEAR, EMBEDDING and HEAD are what llama-quantize quantizes."""
    if info.dtype not in LARGEST_VALUE:
        return Role.NOT_FLOAT
    if info.size == 0:
        return Role.EMPTY
    if math.prod(info.shape[:-1]) == 1:
        return Role.NORM if _ROLES[Role.NORM].search(info.name) else Role.VECTOR
    usual = Role.LINEAR if info.name.endswith("weight") else Role.OTHER
    return next((role for role, pattern in _ROLES.items() if pattern.search(info.name)), usual)
