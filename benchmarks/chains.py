"""What each chain of methods loses on a causal language model, and how long it takes.

python benchmarks/chains.py MODEL int4-g64 compensated rotate,compensated,tuned \\
    --calibration calibration.txt --fresh eval.txt other.txt

A chain may be followed by its options, as in compensated:row_groups=8:damping=0.15.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import anyquant as aq
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from cpu import head, row
from timing import processor


def run(chain, output, arguments):
    method, *pairs = chain.split(":")
    options = {key: json.loads(value) for key, value in (pair.split("=") for pair in pairs)}
    if arguments.calibration:
        options |= {"calibration": arguments.calibration, "samples": arguments.samples}
    start = time.process_time()
    report = aq.quantize_checkpoint(
        arguments.model,
        output,
        arguments.scheme,
        method=method,
        activations=arguments.activations,
        **options,
    )
    seconds, sizes = time.process_time() - start, (arguments.windows, 512)
    losses = [
        evaluate_checkpoint(arguments.model, str(output), text, *sizes, None, lambda *_: 0).loss
        for text in arguments.fresh
    ]
    row(chain, f"{report.output_bytes / 1e6:.0f}", *(f"{x:.4f}" for x in losses), f"{seconds:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scheme")
    parser.add_argument("chains", nargs="+")
    parser.add_argument("--activations")
    parser.add_argument("--calibration")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--fresh", nargs="*", default=[], help="texts to measure the loss on")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--keep", type=Path, help="a folder for the outputs")
    arguments = parser.parse_args()
    print(f"{processor()}, {aq.get_num_threads()} threads, {arguments.model}, {arguments.scheme}")
    head("chain", "MB", *(Path(text).name for text in arguments.fresh), "CPU seconds")
    for chain in arguments.chains:
        with TemporaryDirectory() as folder:
            run(chain, (arguments.keep or Path(folder)) / chain.replace(":", "-"), arguments)
