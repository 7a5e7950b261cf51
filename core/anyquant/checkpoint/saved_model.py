"""A quantized model's state in one file, and back into a freshly built model."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from anyquant.checkpoint.dequantize import load
from anyquant.common.arrays import Array, Shape
from anyquant.errors import FileFormatError, naming
from anyquant.models.in_memory.adapter import Phase, adapter_for
from anyquant.scheme import Scheme
from anyquant.storage.descriptions import describe, scheme_from
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import check_version
from anyquant.storage.safetensors import is_shape
from anyquant.storage.saving import save
from anyquant.tensor import QuantizedTensor

Model = TypeVar("Model")

_VERSION = 1


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a quantized model's state to one safetensors file, tied weights once."""
    save(path, adapter_for(model, "save", Phase.QUANTIZED).state())


def load_model(model: Model, source: str | os.PathLike[str] | Mapping[str, Array]) -> Model:
    """Turn a freshly built float model into a saved quantized one, in place.

    ``source`` is a file from ``save_model``, or a quantized model's ``state_dict()``.
    """
    adapter = adapter_for(model, "load into", Phase.FLOAT)
    state = source if isinstance(source, Mapping) else load(source)
    with naming("the state" if isinstance(source, Mapping) else os.fspath(source)):
        if any(isinstance(value, QuantizedTensor) for value in state.values()):
            raise FileFormatError("it is a checkpoint, not the work of aq.save_model; use aq.load")
        adapter.load_state(state)
    return model


def write_header(scheme: Scheme, shape: Shape) -> bytes:
    """What a state says of each quantized tensor, so that it is never read as another."""
    record = {"version": _VERSION, "scheme": describe(scheme), "shape": shape}
    return json.dumps(record, separators=(",", ":"), sort_keys=True).encode()


def read_header(header: bytes) -> tuple[Scheme, Shape]:
    """The scheme and shape that ``write_header`` recorded."""
    record = parse_object(header.decode(errors="replace"), "its header")
    check_version(record, _VERSION)
    if not is_shape(record.get("shape")):
        raise FileFormatError("its header has no shape")
    return scheme_from(record.get("scheme")), tuple(record["shape"])
