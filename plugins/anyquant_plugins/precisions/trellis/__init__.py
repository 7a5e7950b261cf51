"""Trellis-coded quantization: ``tcq1`` to ``tcq6``, and ``trellis2`` to ``trellis6``."""

from functools import partial

import anyquant as aq
from anyquant.extend import Register
from anyquant_backends.lazy_kernels import LazyKernels
from anyquant_plugins.precisions.hadamard.rotation import Hadamard
from anyquant_plugins.precisions.trellis.code import CODES


@aq.hookimpl
def anyquant_codecs(register: Register) -> None:
    for name in CODES:
        register(name, partial(CODES.get, name))


@aq.hookimpl
def anyquant_schemes(register: Register) -> None:
    for name, code in CODES.items():
        register(name, partial(_preset, code))


def _preset(code: aq.Codec) -> aq.Scheme:
    """Rotating a whole row makes its values nearly normal, so one scale serves them all."""
    element, scales = aq.get_scheme(code).element, aq.get_format("bf16")
    return aq.Scheme(element, (None,), scale_dtype=scales, transform=Hadamard(None))


@aq.hookimpl
def anyquant_kernels(register: Register) -> None:
    kernels = partial(LazyKernels, f"{__name__}.cpu", "encode_blocks", "decode_blocks")
    register("trellis", kernels, library="numpy")
