"""What --max-loss gives: the size, the loss on the samples kept aside and on fresh data, the time.

python benchmarks/goals.py EleutherAI/pythia-70m --calibration calibration.txt --fresh eval.txt

With --smaller, a --size run at 95% of each size follows. If it misses the goal, then the output was
within 5% of the smallest. Its time is what the goal's is compared with.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from cpu import head, row
from timing import processor


def bytes_in(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def fresh_loss(model, output, arguments):
    sizes = arguments.fresh_samples, arguments.seq_len
    return evaluate_checkpoint(model, str(output), arguments.fresh, *sizes, None, lambda *_: 0).loss


def run(model, arguments, **budget):
    """Print one run's row, and return the bytes in its files."""
    with TemporaryDirectory() as folder:
        output = Path(folder) / ("out.gguf" if arguments.runtime == "llama.cpp" else "out")
        start = time.process_time()
        report = aq.quantize_checkpoint(
            model,
            output,
            calibration=arguments.calibration,
            samples=arguments.samples,
            seq_len=arguments.seq_len,
            runtime=arguments.runtime,
            **budget,
        )
        seconds = time.process_time() - start
        size, fresh = bytes_in(output), fresh_loss(model, output, arguments)
    ((name, limit),) = budget.items()
    aside = "none" if report.loss is None else f"{report.loss:.4f}"
    row(model, f"{name}={limit}", f"{size / 1e6:.2f}", aside, f"{fresh:.4f}", f"{seconds:.0f}")
    return size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--calibration", required=True, help="a file, a folder, or self")
    parser.add_argument("--fresh", required=True, help="other data of the same kind")
    parser.add_argument("--max-loss", type=float, nargs="*", default=[0.03])
    parser.add_argument("--runtime")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--fresh-samples", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--smaller", action="store_true")
    parser.add_argument("--peers", type=Path, nargs="*", default=[], help="other tools' outputs")
    arguments = parser.parse_args()
    print(f"{processor()}, {aq.get_num_threads()} threads, for {arguments.runtime}")
    head("model", "budget", "MB", "loss aside", "loss on fresh data", "CPU seconds")
    for model in arguments.models:
        open_checkpoint(model)  # The download is not timed.
        for peer in arguments.peers:
            fresh = fresh_loss(model, peer, arguments)
            row(model, peer.name, f"{bytes_in(peer) / 1e6:.2f}", "", f"{fresh:.4f}", "")
        for goal in arguments.max_loss:
            size = run(model, arguments, max_loss=goal)
            if arguments.smaller:
                run(model, arguments, size=int(0.95 * size))
