"""Time the CPU kernels against one read of the array and against peers, on the same threads.

A peer that is not installed is skipped, with a note. Set LLAMA_CPP_PREFIX to include ggml.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np

import anyquant as aq
from peers import PEERS
from timing import medians, processor

OPERATIONS = (
    "int8-row",
    "uint8",
    "fp8_e4m3-row",
    "fp8_e4m3-128x128",
    "delayed cast",
    "int4-asym-g128",
    "q8_0",
    "q4_0",
    "mxfp4",
    "mxfp8",
    "nf4",
    "nvfp4",
    "int8-row, transposed",
    "q4_k",
    "q6_k",
    "q2_k",
    "q3_k",
    "iq4_xs",
    "int4-g64, mse",
    "histogram",
)


def operation(name, x):
    return {
        "delayed cast": partial(aq.FP8Quantizer().quantize, x),
        "int8-row, transposed": partial(aq.quantize, x.T, "int8-row"),
        "int4-g64, mse": partial(aq.quantize, x, "int4-g64", method="mse"),
        "histogram": partial(aq.observer("percentile", "int8").update, x),
    }.get(name, partial(aq.quantize, x, name))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def head(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def quantizing(x, args):
    pool, parts = ThreadPoolExecutor(args.threads), np.array_split(x, args.threads)
    head("operation", "ms", "time in reads", "fastest peer", "its ms", "speed-up")
    drawn, skipped = {}, set()
    for name in args.only or OPERATIONS:
        contenders = {"read": lambda: list(pool.map(np.max, parts)), "ours": operation(name, x)}
        for label, build in {} if args.no_peers else PEERS.get(name, {}).items():
            try:
                contenders[label] = build(x, args.threads)
            except ImportError as error:
                skipped.add(f"{label} ({error})")
        times = medians(contenders, args.runs)
        read, ours = times.pop("read"), times.pop("ours")
        peer = min(times, key=times.get, default=None)
        rival = [peer, f"{times[peer]:.1f}", f"{times[peer] / ours:.1f}"] if peer else [""] * 3
        row(f"`{name}`", f"{ours:.1f}", f"{ours / read:.1f}", *rival)
        drawn[name] = ours / read, times[peer] / read if peer else None
    for peer in sorted(skipped):
        print(f"\nSkipped: {peer}")
    if args.chart:
        chart(drawn, args.chart)


def chart(times, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(times))
    ours, theirs = np.array(list(times.values()), float).T
    axes.barh(places - 0.2, ours, 0.4, label="anyquant", color="#1f6fb2")
    axes.barh(places + 0.2, theirs, 0.4, label="fastest peer", color="#b8b8b8")
    axes.set(xscale="log", xlim=(1, None), xlabel="time, in reads of the array (less is better)")
    axes.set_yticks(places, list(times))
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)


def in_turn(multiply, x, layers):
    return [multiply(x, layer) for layer in layers]


def neighbours(x, args):
    def quantize(x, scheme):
        return partial(aq.quantize, x, scheme)

    half, brain, odd = x.astype(np.float16), x.astype(ml_dtypes.bfloat16), x[:, :-3].copy()
    by_rows, by_groups = quantize(x, "int8-row"), quantize(x, "int4-g128")
    cases = [
        ("bfloat16 input", quantize(brain, "int8-row"), "float32", by_rows),
        ("float16 input", quantize(half, "int8-row"), "float32", by_rows),
        ("a scale per column", quantize(x, "int8-ch1"), "per row", by_rows),
        ("an odd width", quantize(odd, "int4-g128"), "even", by_groups),
        *((f"`int{b}-g128`", quantize(x, f"int{b}-g128"), "4 bits", by_groups) for b in (2, 3, 6)),
    ]
    for scheme in ("int8-row", "int4-asym-g128", "nvfp4", "nf4"):
        decode, fake = aq.quantize(x, scheme).dequantize, partial(aq.fake_quantize, x, scheme)
        cases.append((f"dequantize `{scheme}`", decode, "a copy", x.copy))
        cases.append((f"fake-quantize `{scheme}`", fake, "a copy", x.copy))
    matrices = [x.copy() for _ in range(8)]
    for scheme in ("int8-g128", "int4-g64"):
        for batch in (1, 256):
            # At batch 1, use several layers in turn, as a model does, so that none stays in cache.
            layers = matrices if batch == 1 else matrices[:1]
            ours = partial(in_turn, aq.matmul, x[:batch], [aq.quantize(w, scheme) for w in layers])
            blas = partial(in_turn, np.matmul, x[:batch], [w.T for w in layers])
            name = f"matmul `{scheme}`, batch {batch}" + f", {len(layers)} layers" * (batch == 1)
            cases.append((name, ours, "float32 BLAS", blas))
    head("case", "ms", "baseline", "its ms", "ratio")
    for name, call, label, other in cases:
        pause = 0.15 if "BLAS" in label else 0.02  # its threads spin for longer
        ours, theirs = medians({"ours": call, "other": other}, args.runs, pause).values()
        row(name, f"{ours:.1f}", label, f"{theirs:.1f}", f"{ours / theirs:.2f}")


def tensors(x, args):
    try:
        import torch
    except ImportError:
        print("Skipped: Torch")
        return
    torch.set_num_threads(args.threads)
    inputs = {"torch": torch.from_numpy(x), "numpy": x}
    head("scheme", "Torch, ms", "NumPy, ms", "ratio")
    for scheme in ("int8-row", "fp8_e4m3-row", "int4-asym-g128", "nvfp4"):
        calls = {name: partial(aq.quantize, each, scheme) for name, each in inputs.items()}
        on_torch, on_numpy = medians(calls, args.runs).values()
        ratio = on_torch / on_numpy
        row(f"`{scheme}`", f"{on_torch:.1f}", f"{on_numpy:.1f}", f"{ratio:.2f}")


def symmetric_by_hand(x, top):
    scale = np.abs(x).max(axis=-1, keepdims=True) / np.float32(top)
    return np.clip(np.rint(x / scale), -top - 1, top).astype(np.int8), scale


def int4_by_hand(x):
    codes, scale = symmetric_by_hand(x.reshape(-1, 64), 7)
    return codes[:, ::2] & 15 | codes[:, 1::2] << 4, scale


def fp8_by_hand(x):
    scale = np.abs(x).max(axis=-1, keepdims=True) / np.float32(448)
    return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn), scale


BY_HAND = {
    "int8-row": partial(symmetric_by_hand, top=127),
    "int4-g64": int4_by_hand,
    "fp8_e4m3-row": fp8_by_hand,
}


def overheads(x, args):
    def seconds(setup, statement, **environment):
        code = f"import time\n{setup}\nt = time.time()\n{statement}\nprint(time.time() - t)"
        return float(
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
        )

    small = x.reshape(-1)[:4096].reshape(16, 256)
    head("4,096 values in", "µs", "written in NumPy, µs", "ratio")
    for scheme, by_hand in BY_HAND.items():
        calls = partial(aq.quantize, small, scheme), partial(by_hand, small)
        assert np.array_equal(calls[0]().data, calls[1]()[0].ravel().view(np.uint8))
        ours, theirs = (min(timeit.repeat(each, number=500, repeat=9)) * 2e3 for each in calls)
        row(f"`{scheme}`", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}")
    head("cost", "measured")
    setup = (
        "import numpy, anyquant as aq; x = numpy.ones((4, 256), 'f4'); aq.which_kernels(x, 'int8')"
    )
    for scheme in ("int8-row", "int4-asym-g128", "nvfp4", "nf4", "q4_k"):
        with tempfile.TemporaryDirectory() as cache:
            first = seconds(setup, f"aq.quantize(x, {scheme!r})", NUMBA_CACHE_DIR=cache)
        row(f"first use of `{scheme}`", f"{first:.1f} s")


def main():
    tables = {table.__name__: table for table in (quantizing, neighbours, tensors, overheads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, help="rows of the first table")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--chart", help="draw the first table to this file; needs matplotlib")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=aq.get_num_threads())
    parser.add_argument("--runs", type=int, default=15)
    args = parser.parse_args()
    aq.set_num_threads(args.threads)
    x = np.random.default_rng(0).standard_t(5, (args.size, args.size)).astype(np.float32)
    print(f"{processor()}, {args.threads} threads, {x.shape} float32")
    for name in args.tables:
        tables[name](x, args)


if __name__ == "__main__":
    main()
