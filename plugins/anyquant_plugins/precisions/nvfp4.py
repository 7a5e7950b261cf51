"""NVFP4: blocks of 16 FP4 values, with an FP8 scale per block and a float32 scale per tensor."""

import anyquant as aq
from anyquant.extend import Register


def _scheme() -> aq.Scheme:
    return aq.Scheme(aq.get_format("fp4_e2m1"), (16,), scale_dtype=aq.get_scheme("fp8_e4m3"))


@aq.hookimpl
def anyquant_schemes(register: Register) -> None:
    register("nvfp4", _scheme)
