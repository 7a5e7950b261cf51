"""Quantizing under jax.jit, against the same arithmetic written by hand in jax.numpy, and qwix.

python benchmarks/jax_jit.py [--runs 30] [--cpu-time] [--only int8]

Each figure is the other's time divided by anyquant's, so above 1 anyquant is faster. The functions
written by hand skip what anyquant also does: they let NaN and infinity spoil a scale, and XLA
replaces their division by a multiplication, which changes a few codes.
"""

import argparse
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import anyquant as aq
from timing import processor

try:
    import qwix
except ImportError:
    qwix = None

SHAPES = [(256, 1024), (2048, 2048), (4096, 11008)]
TINY = 2.0**-126
FP8, FP4 = jnp.float8_e4m3fn, jnp.float4_e2m1fn


def amax(rows):
    return jnp.max(jnp.abs(rows), axis=1, keepdims=True)


def symmetric(rows, top):
    scale = jnp.maximum(amax(rows) / top, TINY)
    codes = jnp.clip(jnp.round(rows / scale), -top - 1, top)
    return codes.astype(jnp.int8), scale, codes * scale


def asymmetric(rows):
    low = jnp.minimum(rows.min(axis=1, keepdims=True), 0)
    scale = jnp.maximum((jnp.maximum(rows.max(axis=1, keepdims=True), 0) - low) / 255, TINY)
    zero = jnp.round(-low / scale)
    codes = jnp.clip(jnp.round(rows / scale) + zero, 0, 255)
    return codes.astype(jnp.uint8), (scale, zero.astype(jnp.uint8)), (codes - zero) * scale


def fp8(rows):
    scale = jnp.maximum(amax(rows) / 448, TINY)
    codes = jnp.clip(rows / scale, -448, 448).astype(FP8)
    return codes, scale, codes.astype(jnp.float32) * scale


def mxfp4(rows):
    exponent = jnp.clip(jnp.frexp(amax(rows))[1] - 3, -126, 127)
    scale = jnp.ldexp(jnp.float32(1), exponent)
    codes = jnp.clip(rows / scale, -6, 6).astype(FP4)
    return codes.view(jnp.uint4), (exponent + 127).astype(jnp.uint8), codes.astype("f4") * scale


# scheme: (the values per block, the function written by hand, qwix's type)
CASES = {
    "int8": ("all", partial(symmetric, top=127), jnp.int8),
    "int8-row": ("row", partial(symmetric, top=127), jnp.int8),
    "uint8-row": ("row", asymmetric, None),
    "int4-g128": (128, partial(symmetric, top=7), jnp.int4),
    "int4-g32": (32, partial(symmetric, top=7), jnp.int4),
    "fp8_e4m3": ("all", fp8, FP8),
    "fp8_e4m3-row": ("row", fp8, FP8),
    "mxfp4": (32, mxfp4, "mxfp4"),
}


def by_hand(scheme, fake, x):
    block, function, _ = CASES[scheme]
    codes, params, values = function(
        x.reshape(-1, {"all": x.size, "row": x.shape[1]}.get(block, block))
    )
    if fake:
        return values.reshape(x.shape)
    if aq.get_scheme(scheme).element.bits == 4:
        pairs = codes.astype(jnp.uint8).reshape(-1, 2) & 15
        codes = pairs[:, 0] | (pairs[:, 1] << 4)
    return codes, params


def by_qwix(scheme, fake, x):
    block, _, kind = CASES[scheme]
    tiles = {1: block} if isinstance(block, int) else {}
    q = qwix.quantize(x, kind, channelwise_axes=[] if block == "all" else [0], tiled_axes=tiles)
    return qwix.dequantize(q) if fake else q


def by_anyquant(scheme, fake, x):
    return aq.fake_quantize(x, scheme) if fake else aq.quantize(x, scheme)


def median_seconds(functions, x, runs, clock):
    """The calls are interleaved, and the first of each, which compiles, is dropped."""
    times = [[] for _ in functions]
    for _ in range(runs + 1):
        for function, samples in zip(functions, times, strict=True):
            start = clock()
            jax.block_until_ready(function(x))
            samples.append(clock() - start)
    return [statistics.median(samples[1:]) for samples in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--only", default="", help="run the rows that contain this text")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{processor()}, JAX {jax.__version__} on {jax.default_backend()}\n")
    print("| call | scheme | shape | anyquant, ms | by hand / anyquant | qwix / anyquant |")
    print("|---" * 6 + "|")
    for shape in SHAPES:
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
        for fake, scheme in ((fake, scheme) for fake in (False, True) for scheme in CASES):
            row = f"| {'fake_' * fake}quantize | {scheme} | {shape[0]}x{shape[1]} |"
            if options.only not in row:
                continue
            ways = [by_anyquant, by_hand] + [by_qwix] * bool(qwix and CASES[scheme][2])
            functions = [jax.jit(partial(way, scheme, fake)) for way in ways]
            if fake:
                assert jnp.mean(~jnp.isclose(functions[0](x), functions[1](x))) < 1e-3
            ours, *others = median_seconds(functions, x, options.runs, clock)
            ratios = [f"{other / ours:.2f}" for other in others] + [""] * (3 - len(ways))
            print(f"{row} {1e3 * ours:.2f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
