"""The head of one GGUF file, which the gguf package writes, and the offset of each tensor."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, WriterState
from numpy.typing import NDArray

from anyquant.storage.spans import FileLayout, Span
from anyquant_plugins.models.formats.gguf.header import GgufTensor
from anyquant_plugins.models.formats.gguf.tensor_scales import with_scale
from anyquant_plugins.models.formats.rearranging import Arrangement

_ENTRY_COUNT = slice(16, 24)


def layout_of(
    writer: GGUFWriter,
    copied: Sequence[bytearray],
    computed: Mapping[str, NDArray[np.float32]],
    planned: Mapping[str, GgufTensor],
    arrangement: Arrangement,
) -> FileLayout:
    """Lay out a file with the writer's entries and the ``copied`` ones. This uses up the writer."""
    alignment = writer.data_alignment
    tensors = {name: GgufTensor("f32", array.shape) for name, array in computed.items()}
    groups = {name: with_scale(name, stored) for name, stored in planned.items()}
    tensors |= {name: stored for group in groups.values() for name, stored in group.items()}
    pieces = [_header(writer, copied, tensors), *(array.tobytes() for array in computed.values())]
    head = b"".join(piece + bytes(-len(piece) % alignment) for piece in pieces)
    spans, position = dict[str, list[Span]](), len(head)
    for name, group in groups.items():
        for stored in group.values():
            spans.setdefault(name, []).append(Span(position, stored.nbytes))
            position += GGUFWriter.ggml_pad(stored.nbytes, alignment)
    return FileLayout(head, arrangement.spans(spans), alignment)


def _header(
    writer: GGUFWriter, copied: Sequence[bytearray], tensors: Mapping[str, GgufTensor]
) -> bytes:
    buffer = io.BytesIO()
    for name, stored in tensors.items():
        kind = GGMLQuantizationType[stored.type.upper()]
        writer.add_tensor_info(name, stored.shape, np.dtype("f4"), stored.nbytes, kind)
    writer.fout, writer.state = [buffer], WriterState.EMPTY
    writer.write_header_to_file()
    buffer.writelines(copied)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    count = len(writer.kv_data[0]) + len(copied)
    buffer.getbuffer()[_ENTRY_COUNT] = count.to_bytes(8, "little")
    return buffer.getvalue()
