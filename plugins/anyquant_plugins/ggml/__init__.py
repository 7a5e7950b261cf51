"""GGUF's block formats: presets, their encoders, and their byte layout."""

from functools import partial

from anyquant import Codec, Scheme, hookimpl
from anyquant.extend import Register
from anyquant_backends.lazy_kernels import LazyKernels
from anyquant_plugins.ggml.iq.types import TYPES
from anyquant_plugins.ggml.layout import from_bytes, to_bytes
from anyquant_plugins.ggml.schemes import SCHEMES, SIMPLE

__all__ = ["from_bytes", "to_bytes"]

_CODECS = (*TYPES, "tq1_0")
_FOR_MIXTURES = ("balanced", "thorough")


def _methods(module: str, minmax: str, mse: str) -> dict[str, str]:
    functions = {"minmax": minmax, "mse": mse, **{name: name for name in _FOR_MIXTURES}}
    return {method: f"{__name__}.{module}:{own}" for method, own in functions.items()}


_FITTED, _SPANNED = partial(_methods, "methods", "fitted"), partial(_methods, "methods", "spanned")
# Plain mse stands in for the types that have no search which favours outliers.
_UNWEIGHTED = dict.fromkeys(_FOR_MIXTURES, "anyquant.methods.mse:mse")
_METHODS = {
    # The core's mse already starts from GGUF's reference scale.
    "q8_0": {"minmax": f"{__name__}.methods:spanned", **_UNWEIGHTED},
    **dict.fromkeys(("q4_0", "q5_0"), _SPANNED("symmetric_mse")),
    **dict.fromkeys(("q4_1", "q5_1"), _SPANNED("offset_mse")),
    **dict.fromkeys(("iq4_nl", "iq4_xs", "q3_k", "q6_k"), _FITTED("symmetric_mse")),
    **dict.fromkeys(("q2_k", "q4_k", "q5_k"), _FITTED("offset_mse")),
    **dict.fromkeys(TYPES, _methods("iq.methods", "fitted", "mse")),
    **dict.fromkeys(("mxfp4", "tq2_0"), _UNWEIGHTED),
    "tq1_0": dict.fromkeys(("minmax", "mse", *_FOR_MIXTURES), f"{__name__}.trits:fitted"),
    "q1_0": dict.fromkeys(_FOR_MIXTURES, "anyquant_plugins.precisions.binary:fitted"),
}


def _coded_scheme(name: str) -> Scheme:
    """Every program loads this plugin, so the codecs are imported only when one is used."""
    from anyquant_plugins.ggml.iq.codec import CODECS
    from anyquant_plugins.ggml.trits import Trits

    return (CODECS[name] if name in CODECS else Trits()).scheme()


def _codec(name: str) -> Codec | None:
    return _coded_scheme(name).codec


@hookimpl
def anyquant_schemes(register: Register) -> None:
    for name in (schemes := SCHEMES | SIMPLE):
        register(name, partial(schemes.get, name))
    for name in _CODECS:
        register(name, partial(_coded_scheme, name))


@hookimpl
def anyquant_codecs(register: Register) -> None:
    for name in _CODECS:
        register(name, partial(_codec, name))


@hookimpl
def anyquant_methods(register: Register) -> None:
    for preset, functions in _METHODS.items():
        for method, function in functions.items():
            register(f"{preset}:{method}", function)


@hookimpl
def anyquant_kernels(register: Register) -> None:
    kernels = partial(LazyKernels, f"{__name__}.cpu.operations", "ggml.", cost=8)
    register("ggml", partial(kernels, reference=f"{__name__}.fit"), library="numpy")
