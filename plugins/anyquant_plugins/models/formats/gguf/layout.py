"""The metadata and the tensor types of a planned GGUF file, and its division into parts."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFWriter, Keys, LlamaFileType
from numpy.typing import NDArray

from anyquant import CheckpointError, FileFormatError
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.exporters.folder_layout import shards_of
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import record_metadata
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf import parts
from anyquant_plugins.models.formats.gguf.conversion import Naming, names_of, once_per_checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.file_layout import layout_of
from anyquant_plugins.models.formats.gguf.header import GgufTensor, read_span
from anyquant_plugins.models.formats.gguf.hyperparameters import add_hyperparameters
from anyquant_plugins.models.formats.gguf.model_card import add_model_card, is_private
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_scales import check_scales, with_scale
from anyquant_plugins.models.formats.gguf.tensor_types import DTYPES, type_of
from anyquant_plugins.models.formats.gguf.tokenizer.metadata import (
    add_tokenizer,
    check_tokenizer_links,
)
from anyquant_plugins.models.formats.gguf.traits import traits_of

_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}
# A file's type must be one of llama.cpp's mixes, so these schemes take the nearest one.
_FILE_TYPES = {"q3_k": "q3_k_s", "q4_k": "q4_k_s", "q5_k": "q5_k_s", "mxfp4": "mxfp4_moe"}
# llama-quantize copies all metadata, so a record holds only while the file has this type.
RECORDED_FILE_TYPE = "anyquant.file_type"
# llama.cpp routes by the first of these matrices, and convolves with or adds the others.
FLOAT32_MATRICES = re.compile(r"ffn_gate_inp|conv(1d)?\.weight|^token_types|\.bias$|altup_\w+_coef")


def stored_type(plan: Plan, info: TensorInfo) -> str:
    if info.scheme is not None:
        return type_of(info.scheme.plain)
    if plan.checkpoint.format == FORMAT:
        return _TYPES[info.dtype]
    if not info.dtype.removeprefix("b").startswith("float") or info.dtype not in _TYPES:
        raise CheckpointError(f"{info.name} is {info.dtype}, and llama.cpp needs floats")
    # llama.cpp adds and multiplies by vectors only in float32.
    name = names_of(plan.checkpoint).entries[info.name].gguf_name
    is_wide = len(info.shape) < 2 or info.dtype == "float64" or FLOAT32_MATRICES.search(name)
    return "f32" if is_wide else _TYPES[info.dtype]


@once_per_checkpoint
def _described(checkpoint: Checkpoint) -> tuple[dict[str, Any], list[str]]:
    """Return a model's hyperparameters and tokenizer as GGUF entries, and notices for the user.

    This raises if they cannot be exported.
    """
    for origin in checkpoint.source.origins:
        check_tokenizer_links(origin.path)
    model = model_of(checkpoint)
    writer = GGUFWriter(None, model.architecture)
    writer.add_type("model")
    notices = add_hyperparameters(writer, model) + add_tokenizer(writer, model)
    return writer.kv_data[0], notices


class Contents:
    """Everything in the file except the planned tensors' values.

    The constructor raises if the model or its tokenizer cannot be exported.
    """

    def __init__(self, plan: Plan) -> None:
        self.notices: list[str] = []
        self._copied: list[bytearray] = []
        self._computed: dict[str, NDArray[np.float32]] = {}
        self._plan, self._naming = plan, Naming(plan.checkpoint, plan.tensors)
        self._stored = {
            name: GgufTensor(stored_type(plan, own[0]), self._naming.shapes[name])
            for name, own in self._naming.members.items()
        }
        check_scales(self._stored, lambda: traits_of(plan.checkpoint).architecture)
        self._writer = writer = GGUFWriter(None, "")
        source = plan.checkpoint.source
        if plan.checkpoint.format == FORMAT:
            self._copy_metadata(source.path)
        else:
            entries, notices = _described(plan.checkpoint)
            writer.kv_data[0].update(entries)
            parameters = sum(info.size for info in plan.tensors)
            self.notices = notices + add_model_card(writer, source, parameters)
            self._computed = computed_tensors(model_of(plan.checkpoint))
        kind = plan.mixture or type_of(plan.scheme)
        file_type = LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(kind, kind).upper()}"]
        writer.add_file_type(file_type)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        writer.add_uint32(RECORDED_FILE_TYPE, file_type)
        for key, blank in record_metadata(plan).items():
            writer.add_string(key, blank)

    def _copy_metadata(self, path: Path) -> None:
        """Copy the metadata as bytes, as the writer cannot type an empty or nested array."""
        path, header = parts.first_part(path)
        own = (Keys.General.FILE_TYPE, Keys.General.QUANTIZATION_VERSION, *parts.KEYS)
        entries = ((key, read_span(path, span)) for key, span in header.entries.items())
        self._copied = [
            data
            for key, data in entries
            if not (key in own or key.startswith("anyquant.") or is_private(key, data))
        ]
        self._writer.data_alignment = header.alignment

    def lay_out(self) -> dict[str, FileLayout]:
        """Return the layout of the file or of its parts. This uses up the writer."""
        most = self._plan.shard_bytes if self._plan.splits_file else math.inf
        together: dict[str, dict[str, GgufTensor]] = {}  # What one tensor fills is in one part.
        for name, members in self._naming.members.items():
            together.setdefault(members[0].name, {})[name] = self._stored[name]
        names = shards_of(together, lambda x: sum(own.nbytes for own in together[x].values()), most)
        groups = [dict(item for name in own for item in together[name].items()) for own in names]
        count = len(self._computed) + sum(len(with_scale(*own)) for own in self._stored.items())
        layouts = {}
        for number, stored in enumerate(groups):
            writer = GGUFWriter(None, "") if number else self._writer
            first = (self._copied, self._computed) if number == 0 else ([], {})
            if len(groups) > 1:
                parts.mark_as_part(writer, number, len(groups), count)
            name = parts.ending(number, len(groups)) if len(groups) > 1 else ""
            try:
                layouts[name] = layout_of(writer, *first, stored, self._naming)
            except UnicodeEncodeError as error:  # JSON can hold a lone surrogate.
                raise FileFormatError(
                    f"{self._plan.checkpoint.source.name}: its tokenizer has text that is not "
                    f"Unicode: {error.object!r:.80}"
                ) from None
        return layouts
