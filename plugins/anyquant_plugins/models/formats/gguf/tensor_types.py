"""Maps ggml's tensor types, named in lower case, to anyquant's dtypes and schemes."""

from anyquant import Scheme, SchemeError, get_scheme
from anyquant_plugins.ggml.iq.types import TYPES
from anyquant_plugins.ggml.layout import BLOCK_TYPES
from anyquant_plugins.ggml.schemes import record_size

DTYPES = {
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_CASTS = {"fp16": "f16", "bf16": "bf16"}
# llama.cpp falls back to these types for rows whose length is not a multiple of 256.
_NARROWER = {
    **dict.fromkeys(("q1_0", "tq1_0", "tq2_0", "q2_k", "q3_k"), "q4_0"),
    **dict.fromkeys(("iq4_xs", *TYPES), "iq4_nl"),
    **dict.fromkeys(("q4_k", "nvfp4"), "q5_0"),
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}


def type_of(scheme: Scheme) -> str:
    if scheme.preset in BLOCK_TYPES:
        return scheme.preset
    for name, kind in _CASTS.items():
        if scheme == get_scheme(name):
            return kind
    raise SchemeError(f"GGUF cannot hold {scheme}; use one of {', '.join([*BLOCK_TYPES, *_CASTS])}")


def fitting(scheme: Scheme, width: int) -> Scheme:
    """Return the scheme if its blocks fill rows of this width, or else llama.cpp's fallback."""
    if scheme.preset not in BLOCK_TYPES or width % record_size(scheme) == 0:
        return scheme
    return fitting(get_scheme(_NARROWER.get(scheme.preset, "fp16")), width)
