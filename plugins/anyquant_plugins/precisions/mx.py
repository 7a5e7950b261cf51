"""OCP Microscaling (MX) formats: blocks of 32 values under a power-of-two scale."""

from functools import partial

import anyquant as aq
from anyquant.extend import Register

_BLOCK = (32,)
# preset: (element, aliases)
_FLOATS = {
    "mxfp8": ("fp8_e4m3", ["mxfp8_e4m3"]),
    "mxfp8_e5m2": ("fp8_e5m2", []),
    "mxfp6": ("fp6_e2m3", ["mxfp6_e2m3"]),
    "mxfp6_e3m2": ("fp6_e3m2", []),
    "mxfp4": ("fp4_e2m1", ["mxfp4_e2m1"]),
}


def _scheme(element: str, scale: aq.PowerOfTwo) -> aq.Scheme:
    return aq.Scheme(aq.get_format(element), _BLOCK, scale_dtype=scale)


@aq.hookimpl
def anyquant_schemes(register: Register) -> None:
    for name, (element, aliases) in _FLOATS.items():
        register(name, partial(_scheme, element, aq.PowerOfTwo()), aliases=aliases)
    # MXINT8 elements are multiples of 2**-6. Folding that into the scale's bias gives OCP's bytes.
    register("mxint8", partial(_scheme, "int8", aq.PowerOfTwo(bias=127 + 6)))
