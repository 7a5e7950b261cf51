"""The CUDA kernels against a device copy and against torch.compile: python benchmarks/gpu.py

Needs a GPU, CuPy and a CUDA build of Torch. It has not been run yet, for lack of a GPU.

"Share" is the least traffic that an operation needs (its input once, its output once) per second,
over the same figure for a copy. Times are between CUDA events around a batch of calls, so they
include Python's overhead wherever the device has to wait for it.
"""

import argparse
import statistics
import sys
from functools import partial

import torch

import anyquant as aq

CALLS_PER_BATCH = 10
TARGET_SHARE = 0.8


def medians(contenders, runs):
    """Milliseconds per call by name, interleaved, after one batch to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(runs + 1):
        for name, call in contenders.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(CALLS_PER_BATCH):
                call()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / CALLS_PER_BATCH)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def scaled(blocks, axes, largest):
    blocks = blocks.float()
    scale = (blocks.abs().amax(axes, keepdim=True) / largest).clamp_min(2.0**-126)
    return blocks / scale, scale


def to_int8(blocks, axes):
    levels, scale = scaled(blocks, axes, 127)
    return levels.round().clamp(-128, 127).to(torch.int8), scale


def to_int4(blocks, axes):
    levels, scale = scaled(blocks, axes, 7)
    fields = levels.round().clamp(-8, 7).to(torch.int32) & 15
    return (fields[..., ::2] | fields[..., 1::2] << 4).to(torch.uint8), scale


def to_fp8(blocks, axes):
    levels, scale = scaled(blocks, axes, 448)
    return levels.clamp(-448, 448).to(torch.float8_e4m3fn), scale


def from_bytes(codes, scale, dtype):
    return (codes.float() * scale).to(dtype)


def from_int4(data, scale, dtype):
    fields = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).to(torch.int32)
    return from_bytes((fields ^ 8) - 8, scale, dtype)


def cases(size):
    """A scheme, and the same in plain Torch: the cast, its reverse, a view and the block's axes."""
    yield "int8-row", to_int8, from_bytes, (size, size), (1,)
    yield "int4-g128", to_int4, from_int4, (-1, 128), (1,)
    yield "int4-g32", to_int4, from_int4, (-1, 32), (1,)
    if torch.cuda.get_device_capability() >= (8, 9):  # Triton has no e4m3 before that
        yield "fp8_e4m3", to_fp8, from_bytes, (size, size), (0, 1)
        yield "fp8_e4m3-row", to_fp8, from_bytes, (size, size), (1,)
        yield "fp8_e4m3-128x128", to_fp8, from_bytes, (size // 128, 128, size // 128, 128), (1, 3)


def operations(x, scheme, cast, restore, view, axes):
    """Each operation's name, its bytes of traffic, our call, and the call under torch.compile."""

    def quantize(x):
        return cast(x.view(view), axes)

    def fake_quantize(x):
        return restore(*quantize(x), x.dtype)

    torch.compiler.reset()  # or the limit on recompiling would send later cases to eager mode
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    q, stored = aq.quantize(x, scheme), quantize(x)
    for name, traffic, ours, theirs in (
        ("quantize", x.nbytes + q.nbytes, aq.quantize, quantize),
        ("fake_quantize", 2 * x.nbytes, aq.fake_quantize, fake_quantize),
    ):
        call = partial(ours, x, scheme, nonfinite="saturate")
        yield name, traffic, call, partial(compiled(theirs), x)
    theirs = partial(compiled(restore), *stored, x.dtype)
    yield "dequantize", x.nbytes + q.nbytes, q.dequantize, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=16384, help="rows and columns")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    if options.size < 128 or options.size % 128 or options.runs < 1:
        parser.error("--size is a positive multiple of 128, and --runs is at least 1")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of Torch")
    x = torch.randn(options.size, options.size, dtype=getattr(torch, options.dtype), device="cuda")
    if aq.which_kernels(x, "int8") == "reference":
        sys.exit("the CUDA kernels need CuPy; run pip install cupy-cuda13x nvidia-cuda-nvrtc")

    copy = partial(torch.empty_like(x).copy_, x)
    print(f"{torch.cuda.get_device_name()}, Torch {torch.__version__}, {options.dtype}", end=" ")
    print(f"{options.size} x {options.size}; the target share is {TARGET_SHARE:.0%}\n")
    print("| scheme | operation | ms | copy GB/s | share | torch.compile ms | speed-up |")
    print("|---|---|---|---|---|---|---|")
    for scheme, *plain in cases(options.size):
        for name, traffic, ours, theirs in operations(x, scheme, *plain):
            ms = medians({"copy": copy, "ours": ours, "theirs": theirs}, options.runs)
            bandwidth = 2 * x.nbytes / ms["copy"]
            print(
                f"| {scheme} | {name} | {ms['ours']:.3f} | {bandwidth / 1e6:.0f} "
                f"| {traffic / ms['ours'] / bandwidth:.0%} | {ms['theirs']:.3f} "
                f"| {ms['theirs'] / ms['ours']:.2f}x |"
            )


if __name__ == "__main__":
    main()
