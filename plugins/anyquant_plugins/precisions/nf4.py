"""NormalFloat4, from QLoRA (Dettmers et al., 2023): 16 quantiles of the normal distribution."""

import anyquant as aq
from anyquant.extend import Register

# These are the published float32 values. Files store indices into them, so they must be exact.
NF4 = aq.Codebook(
    (
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    ),
    "nf4",
)


@aq.hookimpl
def anyquant_formats(register: Register) -> None:
    register("nf4", lambda: NF4)


@aq.hookimpl
def anyquant_schemes(register: Register) -> None:
    register("nf4", lambda: aq.Scheme(NF4, (64,)))
    # Double quantization stores the block scales in FP8, with one float32 scale per tensor.
    register("nf4_dq", lambda: aq.Scheme(NF4, (64,), scale_dtype=aq.get_scheme("fp8_e4m3")))
