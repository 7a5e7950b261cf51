"""NVFP4: blocks of 16 FP4 values under FP8 scales, and those under one float32 scale."""

import anyquant as aq
from anyquant.extend import Register


def _scheme() -> aq.Scheme:
    return aq.Scheme(aq.get_format("fp4_e2m1"), (16,), scale_dtype=aq.get_scheme("fp8_e4m3"))


@aq.hookimpl
def anyquant_schemes(register: Register) -> None:
    register("nvfp4", _scheme)
