"""GGUF's block formats: presets, their encoders, and their byte layout."""

from functools import partial

from anyquant import hookimpl
from anyquant.extend import Register
from anyquant_backends.lazy_kernels import LazyKernels
from anyquant_plugins.ggml.layout import from_bytes, to_bytes
from anyquant_plugins.ggml.schemes import SCHEMES

__all__ = ["from_bytes", "to_bytes"]

# These functions implement minmax and mse. q8_0 uses the core's mse, which already starts from
# GGUF's reference scale.
_METHODS = {
    "q8_0": {"minmax": "spanned"},
    "q4_0": {"minmax": "spanned", "mse": "symmetric_mse"},
    "q5_0": {"minmax": "spanned", "mse": "symmetric_mse"},
    "q4_1": {"minmax": "spanned", "mse": "offset_mse"},
    "q5_1": {"minmax": "spanned", "mse": "offset_mse"},
    "iq4_nl": {"minmax": "fitted", "mse": "symmetric_mse"},
    "iq4_xs": {"minmax": "fitted", "mse": "symmetric_mse"},
    "q2_k": {"minmax": "fitted", "mse": "offset_mse"},
    "q3_k": {"minmax": "fitted", "mse": "symmetric_mse"},
    "q4_k": {"minmax": "fitted", "mse": "offset_mse"},
    "q5_k": {"minmax": "fitted", "mse": "offset_mse"},
    "q6_k": {"minmax": "fitted", "mse": "symmetric_mse"},
}


@hookimpl
def anyquant_schemes(register: Register) -> None:
    for name in SCHEMES:
        register(name, partial(SCHEMES.get, name))


@hookimpl
def anyquant_methods(register: Register) -> None:
    for preset, functions in _METHODS.items():
        for method, function in functions.items():
            register(f"{preset}:{method}", f"{__name__}.methods:{function}")
        for method in ("balanced", "thorough"):
            own = f"{__name__}.methods:{method}"
            # With eight bits, no search clips an outlier by enough to matter.
            register(f"{preset}:{method}", "anyquant.methods.mse:mse" if preset == "q8_0" else own)


@hookimpl
def anyquant_kernels(register: Register) -> None:
    kernels = partial(LazyKernels, f"{__name__}.cpu.operations", "ggml.", cost=8)
    register("ggml", partial(kernels, reference=f"{__name__}.fit"), library="numpy")
