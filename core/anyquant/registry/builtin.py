"""Registers the core's own entries, through the same hooks that plugins use."""

from functools import partial

from anyquant.formats.floating import BF16, FP16, Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.registry.hookspecs import Register, hookimpl
from anyquant.scheme import Scheme

# name: (exponent bits, mantissa bits, bias, specials), aliases
_MINIFLOATS = {
    "fp8_e4m3": ((4, 3, 7, "fn"), ("fp8", "e4m3", "fp8_e4m3fn", "float8_e4m3fn")),
    "fp8_e5m2": ((5, 2, 15, "ieee"), ("e5m2", "float8_e5m2")),
    "fp8_e4m3fnuz": ((4, 3, 8, "fnuz"), ("e4m3fnuz", "float8_e4m3fnuz")),
    "fp8_e5m2fnuz": ((5, 2, 16, "fnuz"), ("e5m2fnuz", "float8_e5m2fnuz")),
    "fp8_e4m3b11fnuz": ((4, 3, 11, "fnuz"), ("e4m3b11fnuz", "float8_e4m3b11fnuz")),
    # The dtype float8_e4m3 has an infinity and ends at 240, so it is not our fp8_e4m3.
    "fp8_e4m3ieee": ((4, 3, 7, "ieee"), ("e4m3ieee", "float8_e4m3")),
    "fp8_e3m4": ((3, 4, 3, "ieee"), ("e3m4", "float8_e3m4")),
    "fp6_e2m3": ((2, 3, 1, "finite"), ("e2m3", "float6_e2m3fn")),
    "fp6_e3m2": ((3, 2, 3, "finite"), ("e3m2", "float6_e3m2fn")),
    "fp4_e2m1": ((2, 1, 1, "finite"), ("fp4", "e2m1", "float4_e2m1fn")),
}
_HALF_ALIASES = ("f16", "float16", "half")


@hookimpl
def anyquant_formats(register: Register) -> None:
    for bits in (*range(2, 9), 16):
        register(f"int{bits}", partial(Int, bits))
        register(f"uint{bits}", partial(Int, bits, signed=False))
    for name, (layout, aliases) in _MINIFLOATS.items():
        register(name, partial(Float, *layout, name), aliases=aliases)
    register("e8m0", PowerOfTwo, aliases=("float8_e8m0fnu",))
    register("fp16", lambda: FP16, aliases=_HALF_ALIASES)
    register("bf16", lambda: BF16, aliases=("bfloat16",))


@hookimpl
def anyquant_schemes(register: Register) -> None:
    register("fp16", lambda: Scheme(FP16, scale_dtype=None), aliases=_HALF_ALIASES)
    register("bf16", lambda: Scheme(BF16, scale_dtype=None), aliases=("bfloat16",))


@hookimpl
def anyquant_methods(register: Register) -> None:
    register("minmax", "anyquant.methods.minmax:minmax")
    register("mse", "anyquant.methods.mse:mse")
    register("rms", "anyquant.methods.moments:rms")


@hookimpl
def anyquant_observers(register: Register) -> None:
    register("minmax", "anyquant.observers.extremes:MinMax")
    register("moving_average", "anyquant.observers.extremes:MovingAverage")
    register("percentile", "anyquant.observers.percentile:Percentile")
    register("mse", "anyquant.observers.least_error:LeastError")


@hookimpl
def anyquant_backends(register: Register) -> None:
    register("reference", "anyquant.dispatch.backend:REFERENCE")


@hookimpl
def anyquant_tensor_files(register: Register) -> None:
    register("safetensors", "anyquant.storage.loading:read_tensors")
