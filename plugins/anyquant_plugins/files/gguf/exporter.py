"""Writes a GGUF file from a Hugging Face model or from another GGUF file."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anyquant import OptionError, QuantizedTensor, Scheme, get_scheme, use_backend
from anyquant.extend import (
    Array,
    FileLayout,
    Plan,
    Role,
    StreamingExporter,
    TensorInfo,
    place,
    some_of,
)
from anyquant_plugins.files.gguf import SUFFIX
from anyquant_plugins.files.gguf.families import model_of
from anyquant_plugins.files.gguf.layout import Contents, stored_type
from anyquant_plugins.files.gguf.reader import FORMAT
from anyquant_plugins.files.gguf.tensor_names import is_recomputed, is_rotated
from anyquant_plugins.files.gguf.tensor_types import fitting, type_of
from anyquant_plugins.precisions.ggml import to_bytes

_TABLES = (Role.EMBEDDING, Role.HEAD)
_MATRICES = (Role.LINEAR, Role.CONV1D, Role.ROUTER, *_TABLES)
_NAMED = 4


class GgufExporter(StreamingExporter):
    suffix = SUFFIX
    default_scheme = "q4_k"
    transposes = True
    renames_tensors = True

    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        type_of(scheme)
        if activations is not None:
            raise OptionError("llama.cpp quantizes activations by itself; drop the activations")

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        return None if role in _MATRICES else "llama.cpp needs it as floats"

    def amend(self, plan: Plan) -> Plan:
        kept, tensors = dict(plan.kept), plan.tensors
        if plan.checkpoint.format != FORMAT:
            model_of(plan.checkpoint)
            dropped = [info.name for info in tensors if is_recomputed(info.name)]
            kept |= dict.fromkeys(dropped, "left out, as llama.cpp computes it")
            tensors = [info for info in tensors if info.name not in dropped]
        for_tables = get_scheme("q8_0") if plan.scheme.scaled else plan.scheme
        amended, fallbacks = [], defaultdict(list)
        for info in tensors:
            scheme = info.scheme
            if scheme is None and _is_default_table(info.name, plan):
                scheme = for_tables
                del kept[info.name]
            if scheme is not None and (fits := fitting(scheme, info.shape[-1])) != scheme:
                fallbacks[scheme, info.shape[-1], fits].append(info.name)
                scheme = fits
            amended.append(dataclasses.replace(info, scheme=scheme))
        notices = [
            f"Rows of {width} are not whole blocks of {wanted}, so {fits} is used for "
            f"{some_of(names, _NAMED)}."
            for (wanted, width, fits), names in fallbacks.items()
        ]
        return dataclasses.replace(plan, tensors=amended, kept=kept, notices=plan.notices + notices)

    def review(self, plan: Plan) -> list[str]:
        if plan.kv_cache is not None:
            raise OptionError(
                "llama.cpp chooses its cache's type when it runs (--cache-type-k); "
                "drop the KV cache"
            )
        return Contents(plan).notices

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        return {"": Contents(plan).lay_out()}

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        """Return the head size if the tensor's rows are reordered for RoPE, or else 1."""
        if plan.checkpoint.format == FORMAT or not is_rotated(info.name):
            return 1
        model = model_of(plan.checkpoint)
        return model.head_size if model.family.interleaves else 1

    def arrays(
        self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor
    ) -> Sequence[Array]:
        with use_backend("numpy"):
            if isinstance(value, QuantizedTensor):
                value = value.to("numpy")
                data = to_bytes(value) if value.scheme.scaled else value.data
            else:
                data = place(value)
                if stored_type(plan, info) == "f32":
                    data = data.astype(np.float32, copy=False)
        if (head := self.row_multiple(plan, info)) > 1:
            # llama.cpp's RoPE needs each head's halves interleaved. Moving rows keeps blocks whole.
            data = data.reshape(value.shape[0] // head, 2, head // 2, -1).swapaxes(1, 2)
        return [data]


def _is_default_table(name: str, plan: Plan) -> bool:
    """Return whether this is the token embedding or the head, and no option decides its scheme."""
    role = plan.roles.get(name)
    return role in _TABLES and plan.kept.get(name) == role and not name.endswith("wpe.weight")
