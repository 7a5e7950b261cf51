"""Lays out a GGUF file: the header, which the gguf package writes, and each tensor's offset."""

import io
from pathlib import Path

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFWriter,
    Keys,
    LlamaFileType,
    WriterState,
)
from numpy.typing import NDArray

from anyquant import CheckpointError, FileFormatError
from anyquant.extend import FileLayout, Plan, Span, TensorInfo
from anyquant_plugins.files.gguf.families import model_of
from anyquant_plugins.files.gguf.hyperparameters import add_hyperparameters, computed_tensors
from anyquant_plugins.files.gguf.parsing import Stored, parse_header, read_span
from anyquant_plugins.files.gguf.reader import FORMAT
from anyquant_plugins.files.gguf.tensor_names import gguf_names
from anyquant_plugins.files.gguf.tensor_types import DTYPES, type_of
from anyquant_plugins.files.gguf.tokenizer.metadata import add_tokenizer

_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}
# A file's type must be one of llama.cpp's mixes, so these schemes take the nearest one.
_FILE_TYPES = {"q4_k": "q4_k_s", "q5_k": "q5_k_s"}
_ENTRY_COUNT = slice(16, 24)


def stored_type(plan: Plan, info: TensorInfo) -> str:
    if info.scheme is not None:
        return type_of(info.scheme)
    if plan.checkpoint.format == FORMAT:
        return _TYPES[info.dtype]
    if not info.dtype.removeprefix("b").startswith("float") or info.dtype not in _TYPES:
        raise CheckpointError(f"{info.name} is {info.dtype}, and llama.cpp needs floats")
    # llama.cpp adds and multiplies by vectors only in float32.
    return "f32" if len(info.shape) < 2 or info.dtype == "float64" else _TYPES[info.dtype]


class Contents:
    """Everything in the file except the planned tensors' values.

    The constructor raises if the model or its tokenizer cannot be exported.
    """

    def __init__(self, plan: Plan) -> None:
        self.notices: list[str] = []
        self._copied: list[bytearray] = []
        self._computed: dict[str, NDArray[np.float32]] = {}
        self._stored = {i.name: Stored(stored_type(plan, i), i.shape) for i in plan.tensors}
        self._names = {name: name for name in self._stored}
        self._writer = GGUFWriter(None, "")
        if plan.checkpoint.format == FORMAT:
            self._copy_metadata(plan.checkpoint.source.path)
        else:
            self._describe_model(plan)
        kind = type_of(plan.scheme)
        self._writer.add_file_type(LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(kind, kind).upper()}"])
        self._writer.add_quantization_version(GGML_QUANT_VERSION)
        self._source = plan.checkpoint.source.name

    def _copy_metadata(self, path: Path) -> None:
        """Copy the metadata as bytes, as the writer cannot type an empty or nested array."""
        header, own = (
            parse_header(path),
            (Keys.General.FILE_TYPE, Keys.General.QUANTIZATION_VERSION),
        )
        self._copied = [read_span(path, at) for key, at in header.entries.items() if key not in own]
        self._writer.data_alignment = header.alignment

    def _describe_model(self, plan: Plan) -> None:
        model, source = model_of(plan.checkpoint), plan.checkpoint.source
        self._names = gguf_names(plan, model)
        self._writer = writer = GGUFWriter(None, model.architecture)
        writer.add_type("model")
        writer.add_name(Path(source.name).resolve().name.encode(errors="replace").decode())
        self.notices = add_hyperparameters(writer, model) + add_tokenizer(writer, model)
        self._computed = computed_tensors(model)

    def lay_out(self) -> FileLayout:
        """Return the file's layout. This uses up the writer, so call it only once."""
        alignment = self._writer.data_alignment
        computed = {name: Stored("f32", array.shape) for name, array in self._computed.items()}
        planned = {self._names[name]: stored for name, stored in self._stored.items()}
        parts = [self._header(computed | planned), *(a.tobytes() for a in self._computed.values())]
        head = b"".join(part + bytes(-len(part) % alignment) for part in parts)
        spans, position = {}, len(head)
        for name, stored in self._stored.items():
            spans[name] = [Span(position, stored.nbytes)]
            position += GGUFWriter.ggml_pad(stored.nbytes, alignment)
        return FileLayout(head, spans, alignment)

    def _header(self, tensors: dict[str, Stored]) -> bytes:
        writer, buffer = self._writer, io.BytesIO()
        for name, stored in tensors.items():
            kind = GGMLQuantizationType[stored.type.upper()]
            writer.add_tensor_info(name, stored.shape, np.dtype("f4"), stored.nbytes, kind)
        writer.fout, writer.state = [buffer], WriterState.EMPTY
        writer.write_header_to_file()
        buffer.writelines(self._copied)
        try:
            writer.write_kv_data_to_file()
        except UnicodeEncodeError as error:  # JSON can hold a lone surrogate.
            raise FileFormatError(
                f"{self._source}: its tokenizer has text that is not Unicode: {error.object!r:.80}"
            ) from None
        writer.write_ti_data_to_file()
        count = len(writer.kv_data[0]) + len(self._copied)
        buffer.getbuffer()[_ENTRY_COUNT] = count.to_bytes(8, "little")
        return buffer.getvalue()
