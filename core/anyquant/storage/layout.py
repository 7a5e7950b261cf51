"""The layout of quantized tensors in a safetensors file, as docs/files.md specifies it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from anyquant.common.arrays import LARGEST_VALUE, Array, Shape
from anyquant.common.options import is_integer
from anyquant.errors import FileFormatError, OptionError, ShapeError, naming
from anyquant.formats.packing import packed_size
from anyquant.scheme import Scheme
from anyquant.storage.descriptions import NEWEST_VERSION, describe, scheme_from, version_for
from anyquant.storage.json_text import parse_object
from anyquant.storage.safetensors import ArraySpec, is_shape
from anyquant.tensor import QuantizedTensor

METADATA_KEY = "anyquant"


@dataclass(frozen=True)
class TensorInfo:
    """Describes a tensor without its data.

    Attributes:
        name: the tensor's name.
        shape: the shape of its values, after decoding if it is quantized.
        dtype: the name of the dtype of those values.
        scheme: its scheme, or None for a plain array.
        model_shape: the shape that the model gives it, if it is stored as a matrix instead. A
            convolution is stored as (out, in * kernel) so that groups run along its inputs.
    """

    name: str
    shape: Shape
    dtype: str
    scheme: Scheme | None = None
    model_shape: Shape | None = None

    @property
    def original_shape(self) -> Shape:
        """The shape of the float tensor that it stands for."""
        return self.model_shape or self.shape

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The number of vectors along the last axis. In a 1-D tensor, each value is a row."""
        return math.prod(self.shape[:-1] if len(self.shape) > 1 else self.shape)

    def first_rows(self, count: int) -> "TensorInfo":
        """Describe the first ``count`` rows as a matrix, or as a vector for a 1-D tensor."""
        return TensorInfo(self.name, (count, *self.shape[1:][-1:]), self.dtype, self.scheme)

    @property
    def nbytes(self) -> int:
        """The stored size in bytes, scales included."""
        return sum(spec.nbytes for spec in array_specs(self).values())


def array_specs(info: TensorInfo) -> dict[str, ArraySpec]:
    """Return the name, dtype and shape of each array that stores a tensor in anyquant's layout."""
    if info.scheme is None:
        return {info.name: ArraySpec(info.dtype, info.shape)}
    size = packed_size(info.size, info.scheme.element.bits)
    specs = {f"{info.name}:codes": ArraySpec("uint8", (size,))}
    for part in parts_of(info).values():
        specs.update(array_specs(part))
    return specs


def arrays_of(name: str, value: Array | QuantizedTensor) -> Iterator[tuple[str, Array]]:
    """Yield the name and the data of each array that stores a tensor in anyquant's layout."""
    if not isinstance(value, QuantizedTensor):
        yield name, value
        return
    yield f"{name}:codes", value.data
    for part, stored in value.parts.items():
        yield from arrays_of(f"{name}:{part}", stored)


def tensor_from(info: TensorInfo, read: Callable[[str], Array]) -> Array | QuantizedTensor:
    """Rebuild a tensor from the arrays of ``arrays_of``. ``read`` returns an array by name."""
    if info.scheme is None:
        return read(info.name)
    parts = {name: tensor_from(part, read) for name, part in parts_of(info).items()}
    return QuantizedTensor(info.scheme, info.shape, info.dtype, read(f"{info.name}:codes"), parts)


def parts_of(info: TensorInfo) -> dict[str, TensorInfo]:
    assert info.scheme is not None
    shape = info.scheme.scale_shape(info.shape)
    return {
        part: TensorInfo(f"{info.name}:{part}", shape, "float32", storage)
        for part, storage in info.scheme.parts.items()
    }


def file_specs(infos: list[TensorInfo]) -> dict[str, ArraySpec]:
    specs: dict[str, ArraySpec] = {}
    for info in infos:
        own = array_specs(info)
        if taken := own.keys() & specs.keys():
            raise OptionError(f"two tensors would be stored as {min(taken)!r}; rename one")
        specs.update(own)
    return specs


def file_metadata(infos: list[TensorInfo]) -> dict[str, str]:
    numbers: dict[Scheme, int] = {}
    tensors = {
        info.name: {
            "scheme": numbers.setdefault(info.scheme, len(numbers)),
            "shape": info.shape,
            "dtype": info.dtype,
            **({"model_shape": info.model_shape} if info.model_shape else {}),
        }
        for info in infos
        if info.scheme is not None
    }
    schemes = list(map(describe, numbers))
    record = {"version": version_for(schemes), "schemes": schemes, "tensors": tensors}
    return {METADATA_KEY: json.dumps(record, separators=(",", ":"))}


def check_version(record: Mapping[str, Any]) -> None:
    version = record.get("version")
    if not is_integer(version) or version < 1:
        raise FileFormatError(f"its layout version is {version!r}, not a positive integer")
    if version > NEWEST_VERSION:
        raise FileFormatError(
            f"its layout version is {version}, and this anyquant reads up to {NEWEST_VERSION}; "
            "upgrade it"
        )


class StoredArrays(Protocol):
    """The header of a safetensors file, or of anything else that holds named arrays."""

    path: Path
    specs: dict[str, ArraySpec]
    metadata: dict[str, str]


def tensors_in(file: StoredArrays) -> list[TensorInfo]:
    """List a file's quantized and plain tensors, and check its metadata against its arrays."""
    plain, quantized = dict(file.specs), []
    if METADATA_KEY in file.metadata:
        with naming(str(file.path)):
            quantized = _quantized(parse_object(file.metadata[METADATA_KEY], "its metadata"))
            for info in quantized:
                for name, spec in array_specs(info).items():
                    if plain.pop(name, None) != spec or info.name in file.specs:
                        raise FileFormatError(f"{name!r} is missing, or is not {spec}")
    return quantized + [TensorInfo(name, spec.shape, spec.dtype) for name, spec in plain.items()]


def _quantized(record: dict[str, Any]) -> list[TensorInfo]:
    check_version(record)
    if not isinstance(record.get("schemes"), list) or not isinstance(record.get("tensors"), dict):
        raise FileFormatError("its metadata lacks the schemes or the tensors")
    schemes = dict(enumerate(map(scheme_from, record["schemes"])))
    infos = []
    for name, entry in record["tensors"].items():
        match entry:
            case {"scheme": int(number), "shape": shape, "dtype": str(dtype)} if (
                number in schemes and is_shape(shape) and dtype in LARGEST_VALUE
            ):
                whole = _model_shape(name, entry)
                infos.append(TensorInfo(name, tuple(shape), dtype, schemes[number], whole))
            case _:
                raise FileFormatError(f"tensor {name!r} has no valid scheme, shape and dtype")
        try:
            schemes[number].check_shape(infos[-1].shape)
            array_specs(infos[-1])
        except ShapeError as error:
            raise FileFormatError(f"tensor {name!r}: {error}") from None
    return infos


def _model_shape(name: str, entry: dict[str, Any]) -> Shape | None:
    if (shape := entry.get("model_shape")) is None:
        return None
    if not is_shape(shape) or [*shape[:1], math.prod(shape[1:])] != entry["shape"]:
        raise FileFormatError(f"tensor {name!r} has a model_shape that does not fit its shape")
    return tuple(shape)
