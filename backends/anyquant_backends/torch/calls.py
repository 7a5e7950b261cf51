"""Writes the non-tensor arguments of ``fake_quantize`` as text, which an operator can take."""

import json
import uuid
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

import anyquant as aq
from anyquant.storage.tensor_header import read_header, write_header

Arguments = dict[str, Any]

_DEFAULTS = {
    "method": None,
    "rounding": "nearest_even",
    "overflow": "saturate",
    "seed": None,
    "nonfinite": "raise",
    "backend": "torch",
    "learned_zero": False,
    "outer_scale": False,  # Whether the call's scale tensor is that of ``scale_params``.
}
# These calls hold something that JSON cannot, such as a function, so their text is only a key.
_in_this_process: dict[str, Arguments] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def write_call(*fixed: Any, scheme: Any, scale_dtype: Any = None, **options: Any) -> str:
    """Return the text of a call. ``fixed`` are the fields of its params, with None for tensors."""
    scheme = aq.get_scheme(scheme, scale_dtype=scale_dtype)
    record = {**_DEFAULTS, **options, "params": list(fixed or [None] * 5)}
    if record["nonfinite"] == "raise":  # A graph cannot raise, in any library.
        record["nonfinite"] = "propagate"
    with suppress(TypeError, aq.SchemeError):
        if json.loads(json.dumps(record)) == record:
            return json.dumps({**record, "scheme": write_header(scheme, ()).decode()})
    key = uuid.uuid4().hex
    _in_this_process[key] = {**record, "scheme": scheme}
    return key


@lru_cache(maxsize=1024)
def read_call(text: str) -> Arguments:
    """Return the arguments that ``write_call`` recorded. The caller must not modify them."""
    if text.startswith("{"):
        record = json.loads(text)
        record["scheme"] = read_header(record["scheme"].encode())[0]
    elif (record := _in_this_process.get(text)) is None:
        raise aq.BackendError(
            "this graph quantizes with a Python object of the process that recorded it; register "
            "the method or format with aq.register, pass it by name, and export again"
        )
    *parts, scale_params, offset_params = record["params"]
    params = aq.Params(*parts, scale_params=scale_params, offset_params=offset_params)
    return {**record, "params": params, "scale_dtype": None}
