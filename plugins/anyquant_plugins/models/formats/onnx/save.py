"""Saves an ONNX model, with an external data file if it exceeds protobuf's size limit."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from google.protobuf.message import Message
from onnx import TensorProto

from anyquant_plugins.models.checkpoint.sources.local_paths import has_local_path
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import SMALL_BYTES, Model, external, inline
from anyquant_plugins.models.formats.onnx.stored import TensorData

# This is protobuf's 2 GiB limit, less a margin for the tensors' other fields.
LARGEST_FILE = 2**31 - 2**24
DATA_SUFFIX = ".data"
# ONNX Runtime can memory-map a page-aligned tensor. Windows needs the largest alignment.
_PAGE, _MAPPED_BYTES, _CACHE_LINE = 2**16, 2**20, 64


def needs_data_file(model: Model) -> bool:
    tensors = graphs.all_initializers(model.skeleton.graph)
    apart = (t for t in tensors if t.data_location == TensorProto.EXTERNAL)
    size = sum(TensorData(t.data_type, tuple(t.dims), b"").nbytes for t in apart)
    return bool(model.skeleton.ByteSize() + size > LARGEST_FILE)


def is_data_file_of(model: Path, file: Path) -> bool:
    """Return whether ``write_model`` could have written ``file`` as the data file of ``model``."""
    pattern = rf"{re.escape(model.name)}(\.quantized)*{re.escape(DATA_SUFFIX)}"
    return file.parent == model.parent and re.fullmatch(pattern, file.name) is not None


def write_model(
    model: Model, tensors: Iterable[tuple[str, TensorData]], path: Path, data_file: bool
) -> None:
    """Fill in the skeleton's initializers, and save the model.

    The data comes from ``tensors`` as they arrive, and from ``model.stored`` for the rest.
    """
    skeleton, data_path = model.skeleton, path.with_name(path.name + DATA_SUFFIX)
    _drop_local_paths(skeleton)
    # A source model that was renamed may keep its data under this name, which must survive.
    while data_path.name in {file.name for file in model.data_files}:
        data_path = data_path.with_suffix(f".quantized{DATA_SUFFIX}")
    waiting = {tensor.name: tensor for tensor in graphs.all_initializers(skeleton.graph)}
    with ExitStack() as stack:
        file = stack.enter_context(data_path.open("wb")) if data_file else None

        def put(name: str, stored: TensorData) -> None:
            if file is None or stored.nbytes <= SMALL_BYTES:
                waiting.pop(name).CopyFrom(inline(name, stored))
                return
            alignment = _PAGE if stored.nbytes > _MAPPED_BYTES else _CACHE_LINE
            file.write(bytes(-file.tell() % alignment))
            place = {"location": data_path.name, "offset": file.tell(), "length": stored.nbytes}
            waiting.pop(name).CopyFrom(external(name, stored, **place))
            file.write(stored.read().data)

        for name, stored in tensors:
            put(name, stored)
        for name, tensor in list(waiting.items()):
            if tensor.data_location == TensorProto.EXTERNAL:
                put(name, model.stored[name])
    path.write_bytes(skeleton.SerializeToString())


def _drop_local_paths(message: Message) -> None:
    """Remove the remarks that name a path, as the stack traces from Torch's exporters do."""
    for field, value in message.ListFields():
        if field.name == "doc_string" and has_local_path(str(value)):
            message.ClearField(field.name)
        elif field.name == "metadata_props":
            graphs.remove(value, lambda entry: has_local_path(str(entry.value)))
        elif field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                _drop_local_paths(part)
