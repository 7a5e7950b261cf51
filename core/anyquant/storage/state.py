"""Stores state as a flat mapping of arrays, which ``aq.save`` can write. See docs/files.md."""

import json
import os
from collections.abc import Mapping
from typing import Any

from anyquant.common.arrays import Array, Shape, dtype_name, namespace, size_of
from anyquant.common.text_files import user_path
from anyquant.dispatch.lookup import beside, host, working_on
from anyquant.errors import FileFormatError, OptionError
from anyquant.storage.descriptions import version_for
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import check_version
from anyquant.storage.safetensors import SafetensorsFile

_HEADER = "header"

State = dict[str, Array]


def pack_state(kind: str, fields: Mapping[str, Any], arrays: Mapping[str, Array]) -> State:
    """Return copies of ``arrays``, with a header array that holds ``fields`` as JSON bytes."""
    try:
        text = json.dumps({"kind": kind, "version": version_for(dict(fields)), **fields}).encode()
    except TypeError as error:
        raise OptionError(f"{kind} state cannot be saved, as it is not JSON: {error}") from None
    header = host().from_buffer(bytearray(text), "uint8", (len(text),))
    copies = {name: _copy(array) for name, array in arrays.items()}
    return {_HEADER: beside(header, next(iter(copies.values()), header)), **copies}


def unpack_state(kind: str, state: Mapping[str, Array]) -> tuple[dict[str, Any], State]:
    header = state.get(_HEADER) if isinstance(state, Mapping) else None
    if dtype_name(getattr(header, "dtype", None)) != "uint8":
        raise FileFormatError(f"this is not {kind} state: it has no header")
    fields = parse_object(bytes(host().to_buffer(host().adopt(header))), "the state's header")
    if fields.get("kind") != kind:
        raise FileFormatError(f"this is {fields.get('kind')} state, not {kind} state")
    check_version(fields)
    return fields, {name: _copy(array) for name, array in state.items() if name != _HEADER}


def read_state(path: str | os.PathLike[str]) -> State:
    file = SafetensorsFile(user_path(path))
    return {name: file.read(name) for name in file.specs}


def check_arrays(arrays: State, expected: Mapping[str, tuple[str, Shape]]) -> None:
    """Raise unless each array has the ``dtype_kind`` and shape that ``expected`` gives it."""
    actual = {name: (dtype_kind(array), tuple(array.shape)) for name, array in arrays.items()}
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            raise FileFormatError(
                f"the state's {name!r} is {actual.get(name, 'missing')}, "
                f"but should be {expected.get(name, 'absent')}"
            )


def check_range(name: str, array: Array, lowest: float, highest: float) -> None:
    values = host().adopt(array)
    if size_of(values) and not lowest <= values.min().item() <= values.max().item() <= highest:
        raise FileFormatError(f"the state's {name!r} has values outside [{lowest:g}, {highest:g}]")


def dtype_kind(array: Array) -> str:
    name = dtype_name(array.dtype)
    return "int" if name in ("int32", "int64") else name


def _copy(array: Array) -> Array:
    with working_on(array):
        return namespace(array).astype(array, array.dtype, copy=True)
