"""Calibrating on 16M values, update plus params, beside torch.ao and ONNX Runtime."""

import contextlib
import io
import tracemalloc

import numpy as np
import torch
from onnxruntime.quantization.calibrate import HistogramCollector
from torch.ao.quantization import HistogramObserver

import anyquant as aq
from timing import medians, processor


def torch_histogram(x):
    observer = HistogramObserver()
    observer(torch.from_numpy(x))
    return observer.calculate_qparams()


def onnxruntime_entropy(x):
    collector = HistogramCollector("entropy", False, 2048, 128, 99.999, "same")
    with contextlib.redirect_stdout(io.StringIO()):
        collector.collect({"x": [x]})
        return collector.compute_collection_result()


def peak_bytes(name, batch, batches):
    tracemalloc.start()
    observer = aq.observer(name, "uint8")
    for _ in range(batches):
        observer.update(batch)
    observer.params()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main():
    torch.set_num_threads(aq.get_num_threads())
    x = np.random.default_rng(0).standard_t(5, (4096, 4096)).astype(np.float32)
    print(f"{processor()}, {aq.get_num_threads()} threads, {x.size:,} float32 values\n")
    print("| observer | ms | peer | its ms | speed-up | peak MB, 10 and 1,000 batches |")
    print("|---|---|---|---|---|---|")
    for name, label, peer in [
        ("percentile", "torch.ao HistogramObserver", torch_histogram),
        ("mse", "torch.ao HistogramObserver", torch_histogram),
        ("entropy", "ONNX Runtime, 2,048 bins", onnxruntime_entropy),
    ]:
        contenders = {
            "ours": lambda name=name: aq.observer(name, "uint8").update(x).params(),
            "peer": lambda peer=peer: peer(x),
        }
        ours, theirs = medians(contenders, 7).values()
        peaks = ", ".join(f"{peak_bytes(name, x[:16], count) / 1e6:.1f}" for count in (10, 1000))
        print(
            f"| `{name}` | {ours:.1f} | {label} | {theirs:.0f} | {theirs / ours:.0f}x | {peaks} |"
        )


if __name__ == "__main__":
    main()
