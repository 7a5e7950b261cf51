"""Times the CUDA kernels against a device copy and against torch.compile: python benchmarks/gpu.py

It needs a GPU, CuPy and a CUDA build of Torch.

"Share" is an operation's bandwidth divided by a copy's. It counts the input once and the output
once, even for a scheme that has a scale per tensor and so must read its input twice. Times are
between CUDA events around a batch of calls, so they include Python's overhead wherever the device
has to wait for it. The second table measures that overhead, on a tensor too small to matter.
The third gives the speed of packed layers against bfloat16 ones, called from Python and replayed
as a CUDA graph. Several layers run in turn, so that none stays in the cache.
"""

import argparse
import copy
import statistics
import sys
from functools import partial
from itertools import pairwise

import torch

import anyquant as aq

SMALL_SIZE = 256
LAYER_SHAPES, LAYER_ROWS, LAYER_COUNT = ((4096, 4096), (8192, 28672)), (1, 8, 32, 1024), 8
WEIGHT_ONLY = ("int4-g128", "int8-row", "nf4", "nvfp4", "fp8_e4m3-row", "q4_k")
LAYERS = [*((own, None) for own in WEIGHT_ONLY), *((own,) * 2 for own in WEIGHT_ONLY[1::3])]
FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NF4_LEVELS = aq.get_format("nf4").values


def medians(contenders, runs, calls=20):
    """Milliseconds per call by name, interleaved, after one batch to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(runs + 1):
        for name, call in contenders.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(calls):
                call()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def scaled(blocks, axes, largest):
    blocks = blocks.float()
    scale = (blocks.abs().amax(axes, keepdim=True) / largest).clamp_min(2.0**-126)
    return blocks / scale, scale


def packed(fields):
    return (fields[..., ::2] | fields[..., 1::2] << 4).to(torch.uint8)


def unpacked(data):
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).to(torch.int32)


def nearest(values, levels):
    return sum((values > (low + high) / 2).to(torch.int32) for low, high in pairwise(levels))


def fp4_codes(levels):
    return packed(nearest(levels.abs(), FP4_LEVELS) | (levels < 0).to(torch.int32) << 3)


def to_int8(blocks, axes):
    levels, scale = scaled(blocks, axes, 127)
    return levels.round().clamp(-128, 127).to(torch.int8), scale


def to_int4(blocks, axes):
    levels, scale = scaled(blocks, axes, 7)
    return packed(levels.round().clamp(-8, 7).to(torch.int32) & 15), scale


def to_fp8(blocks, axes):
    levels, scale = scaled(blocks, axes, 448)
    return levels.clamp(-448, 448).to(torch.float8_e4m3fn), scale


def to_nf4(blocks, axes):
    levels, scale = scaled(blocks, axes, 1)
    return packed(nearest(levels, NF4_LEVELS)), scale


def to_mxfp4(blocks, axes):
    amax = blocks.float().abs().amax(axes, keepdim=True)
    exponent = ((amax.view(torch.int32) >> 23) - 2).clamp_min(1)
    return fp4_codes(blocks / (exponent << 23).view(torch.float32)), exponent.to(torch.uint8)


def to_nvfp4(blocks, axes):
    amax = blocks.float().abs().amax(axes, keepdim=True)
    outer = amax.max() / (6 * 448)
    scale = (amax / 6 / outer).clamp(2.0**-6, 448).to(torch.float8_e4m3fn)
    return fp4_codes(blocks / (scale.float() * outer)), scale, outer


def from_bytes(codes, scale):
    return codes.float() * scale


def from_int4(data, scale):
    return ((unpacked(data) ^ 8) - 8) * scale


def from_table(data, levels):
    return torch.tensor(levels, device=data.device)[unpacked(data)]


def from_nf4(data, scale):
    return from_table(data, NF4_LEVELS) * scale


def from_fp4(data):
    return from_table(data, [sign * level for sign in (1, -1) for level in FP4_LEVELS])


def from_mxfp4(data, exponent):
    return from_fp4(data) * (exponent.to(torch.int32) << 23).view(torch.float32)


def from_nvfp4(data, scale, outer):
    return from_fp4(data) * (scale.float() * outer)


def cases(size):
    """Each scheme, with its plain Torch encoder and decoder, a view, and a block's axes in it."""
    yield "int8-row", to_int8, from_bytes, (size, size), (1,)
    yield "int4-g128", to_int4, from_int4, (-1, 128), (1,)
    yield "int4-g32", to_int4, from_int4, (-1, 32), (1,)
    yield "nf4", to_nf4, from_nf4, (-1, 64), (1,)
    yield "mxfp4", to_mxfp4, from_mxfp4, (-1, 32), (1,)
    if torch.cuda.get_device_capability() >= (8, 9):  # Triton has no e4m3 before that
        yield "fp8_e4m3-row", to_fp8, from_bytes, (size, size), (1,)
        yield "fp8_e4m3-128x128", to_fp8, from_bytes, (size // 128, 128, size // 128, 128), (1, 3)
        yield "fp8_e4m3", to_fp8, from_bytes, (size, size), (0, 1)
        yield "nvfp4", to_nvfp4, from_nvfp4, (-1, 16), (1,)


def operations(x, scheme, cast, restore, view, axes):
    """Each operation's name, its bytes of traffic, our call, and the call under torch.compile."""

    def quantize(x):
        return cast(x.view(view), axes)

    def dequantize(*stored):
        return restore(*stored).to(x.dtype)

    def fake_quantize(x):
        return dequantize(*quantize(x))

    torch.compiler.reset()  # or the limit on recompiling would send later cases to eager mode
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    q, stored = aq.quantize(x, scheme), quantize(x)
    difference = (dequantize(*stored).view(x.shape) - q.dequantize()).float().norm()
    if difference > 0.5 * (x - q.dequantize()).float().norm():  # they differ only at ties
        sys.exit(f"the plain Torch version of {scheme} does not compute that scheme")
    for name, traffic, ours, theirs in (
        ("quantize", x.nbytes + q.nbytes, aq.quantize, quantize),
        ("fake_quantize", 2 * x.nbytes, aq.fake_quantize, fake_quantize),
    ):
        call = partial(ours, x, scheme, nonfinite="saturate")
        yield name, traffic, call, partial(compiled(theirs), x)
    yield "dequantize", x.nbytes + q.nbytes, q.dequantize, partial(compiled(dequantize), *stored)


def print_bandwidths(x, runs):
    copied = partial(torch.empty_like(x).copy_, x)
    print("| scheme | operation | ms | copy GB/s | share | torch.compile ms | speed-up |")
    print("|---|---|---|---|---|---|---|")
    for scheme, *plain in cases(len(x)):
        for name, traffic, ours, theirs in operations(x, scheme, *plain):
            ms = medians({"copy": copied, "ours": ours, "theirs": theirs}, runs)
            bandwidth = 2 * x.nbytes / ms["copy"]
            print(
                f"| {scheme} | {name} | {ms['ours']:.3f} | {bandwidth / 1e6:.0f} "
                f"| {traffic / ms['ours'] / bandwidth:.0%} | {ms['theirs']:.3f} "
                f"| {ms['theirs'] / ms['ours']:.2f}x |"
            )


def print_overheads(x, runs):
    print(f"| scheme, {len(x)} x {len(x)} | operation | microseconds | torch.compile |")
    print("|---|---|---|---|")
    scheme, *plain = next(cases(len(x)))
    for name, _, ours, theirs in operations(x, scheme, *plain):
        ms = medians({"ours": ours, "theirs": theirs}, 5 * runs)
        print(f"| {scheme} | {name} | {1000 * ms['ours']:.0f} | {1000 * ms['theirs']:.0f} |")


def layer_times(layers, x, runs):
    def run():
        return [layer(x) for layer in layers]

    run(), run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return list(medians({"eager": run, "graph": graph.replay}, runs, calls=2).values())


@torch.no_grad()
def print_layers(shape, runs):
    def times(layer):
        layers = [copy.deepcopy(layer) for _ in range(LAYER_COUNT)]
        return torch.tensor([layer_times(layers, x[:rows], runs) for rows in LAYER_ROWS])

    floats = torch.nn.Linear(*shape, False, "cuda", torch.bfloat16)
    x = torch.randn(LAYER_ROWS[-1], shape[0], device="cuda", dtype=torch.bfloat16)
    print("| {} to {}: eager, graph |".format(*shape), " | ".join(map(str, LAYER_ROWS)), "rows |")
    print("|---" * (1 + len(LAYER_ROWS)) + "|")
    rows = {"bfloat16, microseconds": (baseline := times(floats)) * 1000 / LAYER_COUNT}
    for scheme, inputs in LAYERS:
        layer = aq.quantize_model(
            copy.deepcopy(floats), scheme, method="minmax", activations=inputs
        )
        rows[scheme + " with inputs" * bool(inputs)] = baseline / times(layer)
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(f"{a:.2f}, {b:.2f}" for a, b in cells.tolist()), "|")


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

    print(f"{torch.cuda.get_device_name()}, Torch {torch.__version__}, {options.dtype}", end=" ")
    print(f"{options.size} x {options.size}\n")
    print_bandwidths(x, options.runs)
    print()
    print_overheads(x.new_empty(SMALL_SIZE, SMALL_SIZE).normal_(), options.runs)
    for shape in LAYER_SHAPES:
        print()
        print_layers(shape, options.runs)


if __name__ == "__main__":
    main()
