"""Times every registered scheme, method and observer, and the public calls, beside a baseline.

    python benchmarks/sweep.py --libraries numpy torch jax --worst 10

A large array is compared with one read of it, and a small one with `int8-row` written by hand in
the same library. Calls that have a more natural baseline name it. `torch-cuda` and `cupy` need a
GPU. The calls on files and whole models have benchmarks of their own, and are listed last.
"""

import argparse
import copy
import inspect
import itertools
import json
import re
import statistics
import time
import warnings
from functools import partial
from importlib import import_module

import numpy as np

import anyquant as aq
from anyquant.dispatch.lookup import get_backend
from anyquant.extend import entries, namespace
from timing import processor

LIBRARIES = {
    "numpy": ("numpy", None),
    "torch": ("torch", "cpu"),
    "jax": ("jax", None),
    "torch-cuda": ("torch", "cuda"),
    "cupy": ("cupy", None),
}
SMALL = (18, 256)
OTHER_SCHEMES = "int8", "uint8", "fp8_e4m3", "int8-ch1", "int4-g64", "int4-asym-g128"
LAYERS = [
    ("int4-g128", None),
    ("int8-row", None),
    ("nf4", None),
    ("int8-row", "int8-row"),
    ("fp8_e4m3-row", "fp8_e4m3-row"),
]


def waiting_for(library):
    """Return a function that waits until a call's result has been computed."""
    if library == "jax":
        return import_module("jax").block_until_ready
    if library == "torch-cuda":
        return lambda _: import_module("torch").cuda.synchronize()
    if library == "cupy":
        return lambda _: import_module("cupy").cuda.Device().synchronize()
    return lambda _: None


def seconds(call, wait, budget):
    """The median time of a call, after the first, which may compile."""

    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / count

    timed(1)
    if (once := timed(1)) > budget:
        return once
    return statistics.median(timed(max(int(budget / 5 / once), 1)) for _ in range(5))


def int8_by_hand(x):
    xp = namespace(x)
    scale = xp.max(xp.abs(x), axis=-1, keepdims=True) / 127
    return xp.astype(xp.round(x / scale), xp.int8), scale


def array_calls(x):
    """Yield each row's name, a function that builds its call, and any baseline of its own."""
    xp, formats = namespace(x), entries("formats")
    by_rows = [f"{name}-row" for name in formats if name not in ("e8m0", "fp16", "bf16")]
    rotated = [f"int4-g64-{name}64" for name in entries("transforms")]
    copied = "a copy", partial(xp.asarray, x, copy=True)
    for scheme in [*entries("schemes"), *by_rows, *OTHER_SCHEMES, *rotated]:
        yield f"quantize {scheme}", lambda s=scheme: partial(aq.quantize, x, s), None
        yield f"dequantize {scheme}", lambda s=scheme: aq.quantize(x, s).dequantize, copied
    for scheme in OTHER_SCHEMES:
        yield f"fake_quantize {scheme}", lambda s=scheme: partial(aq.fake_quantize, x, s), copied
    for name in entries("methods"):
        scheme, _, method = name.replace("*", "row").rpartition(":")
        scheme = scheme or ("tcq2" if method == "rms" else "int4-asym-g64")
        call = partial(aq.quantize, x, scheme, method=method)
        yield f"quantize {scheme} by {method}", lambda call=call: call, None
    for name in entries("observers"):
        new = partial(aq.observer, name, "uint8")
        yield f"observer {name}: update", lambda new=new: partial(new().update, x), None
        yield f"observer {name}: params", lambda new=new: new().update(x).params, None
    q = aq.quantize(x, "int4-g64")
    for rows in (1, 16):
        floats = "in floats", partial(xp.matmul, x[:rows, :], x.T)
        yield f"matmul, {rows} rows", lambda rows=rows: partial(aq.matmul, x[:rows, :], q), floats
    yield "topk", lambda: partial(aq.topk, x[:1, :], aq.quantize_vectors(x, "int4-row"), 10), None
    yield "quantize_vectors", lambda: partial(aq.quantize_vectors, x), None
    yield "encode", lambda: partial(aq.encode, x, "fp8_e4m3"), None
    yield "decode", lambda: partial(aq.decode, aq.encode(x, "fp8_e4m3"), "fp8_e4m3"), copied
    yield "error", lambda: partial(aq.error, x, q), None
    yield "concat", lambda: partial(aq.concat, [q, q]), None
    yield "quantize_tree", lambda: partial(aq.quantize_tree, {"kernel": x}, "int8-row"), None
    yield "FP8Quantizer", lambda: partial(aq.FP8Quantizer().quantize, x), None


def torch_calls(x, is_small):
    import torch
    from torch import nn
    from torch.ao.quantization import HistogramObserver, MinMaxObserver

    def fp8_by_hand(history=torch.ones(16, device=x.device)):  # noqa: B008
        codes = (x / (history.max() / 448)).clamp(-448, 448).to(torch.float8_e4m3fn)
        history[0] = x.abs().max()
        return codes

    def layer(floats, inputs, scheme, **options):
        model = aq.quantize_model(copy.deepcopy(floats), scheme, method="minmax", **options)
        return torch.no_grad()(partial(model, inputs))

    def step(prepare=lambda model: model):
        model = prepare(copy.deepcopy(network))
        return lambda: model(tokens).square().mean().backward()

    yield "FP8Quantizer", lambda: partial(aq.FP8Quantizer().quantize, x), ("by hand", fp8_by_hand)
    for name, peer in (("minmax", MinMaxObserver), ("percentile", HistogramObserver)):
        update = partial(aq.observer(name, "uint8").update, x)
        theirs = "torch.ao's", partial(peer().to(x.device), x)
        yield f"observer {name}: update", lambda update=update: update, theirs
    width = 256 if is_small else x.shape[1]
    for dtype, rows in itertools.product((torch.float32, torch.bfloat16), (1, 32, 128)):
        floats = nn.Linear(width, width, False, x.device, dtype).requires_grad_(False)
        inputs = torch.randn(rows, width, dtype=dtype, device=x.device)
        for scheme, activations in LAYERS:
            name = f"layer {scheme}{' with inputs' * bool(activations)}, {rows} rows of {dtype}"
            build = partial(layer, floats, inputs, scheme, activations=activations)
            yield name, build, ("in floats", partial(floats, inputs))
    width = 16 if is_small else 128
    floats = nn.Conv2d(width, width, 3, padding=1, device=x.device).requires_grad_(False)
    images = torch.randn(8, width, 28, 28, device=x.device)
    build = partial(layer, floats, images, "int8-row", activations="uint8", calibration=[images])
    yield "convolution, static W8A8", build, ("in floats", partial(floats, images))
    width = 192 if is_small else x.shape[1] // 4
    network = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    network, tokens = network.to(x.device), torch.randn(width, width, device=x.device)
    preparations = {
        "prepare_qat, weights": partial(aq.prepare_qat, scheme="int4-g64"),
        "prepare_qat, static": partial(aq.prepare_qat, scheme="int8-row", activations="uint8"),
        "prepare_fp8, delayed": aq.prepare_fp8,
        "prepare_fp8, current": partial(aq.prepare_fp8, recipe="current"),
    }
    for name, prepare in preparations.items():
        yield f"a step after {name}", partial(step, prepare), ("in floats", step())


def measured(library, size, shape, options):
    backend, device = LIBRARIES[library]
    values = np.random.default_rng(0).standard_t(5, shape).astype(np.float32)
    x, is_small = get_backend(backend).adopt(values, device), size == "small"
    timed = partial(seconds, wait=waiting_for(library), budget=options.seconds)
    usual = ("by hand", partial(int8_by_hand, x)) if is_small else ("a read", x.max)
    calls = itertools.chain(array_calls(x), torch_calls(x, is_small) if backend == "torch" else ())
    for name, build, own in calls:
        if re.search(options.only, name):
            (baseline, theirs), row = own or usual, {"library": library, "size": size}
            ours = timed(build())
            ratio = ours / timed(theirs, budget=options.seconds / 4)
            yield {"call": name, **row, "ms": 1e3 * ours, "baseline": baseline, "ratio": ratio}


def show(row):
    cells = (f"{cell:.3g}" if isinstance(cell, float) else cell for cell in row.values())
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=[*LIBRARIES][:3])
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--shape", nargs=2, type=int, default=[1536, 3072], help="the large one")
    parser.add_argument("--only", default="", help="a regular expression for the calls to time")
    parser.add_argument("--seconds", type=float, default=0.1, help="to spend on each row")
    parser.add_argument("--worst", type=int, default=10, help="how many rows to repeat at the end")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{processor()}, {aq.get_num_threads()} threads\n")
    print("| call | library | size | ms | baseline | ratio |\n|---|---|---|---|---|---|")
    rows = []
    for library, size in itertools.product(options.libraries, options.sizes):
        for row in measured(library, size, SMALL if size == "small" else options.shape, options):
            rows.append(row)
            show(row)
    print("\nThe worst:\n")
    for row in sorted(rows, key=lambda row: -row["ratio"])[: options.worst]:
        show(row)
    named = set(re.findall(r"\w+", json.dumps(rows)))
    public = [name for name in aq.__all__ if inspect.isfunction(getattr(aq, name))]
    print("\nNot timed:", ", ".join(name for name in public if name not in named))


if __name__ == "__main__":
    main()
