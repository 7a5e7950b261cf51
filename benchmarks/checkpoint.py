"""The whole command beside llm-compressor's model_free_ptq: int4 groups of 64, by min/max.

llm-compressor pins its own transformers, so it is given an interpreter of its own.
"""

import argparse
import statistics
import sys
import tempfile

from huggingface_hub import snapshot_download

from timing import processor, run_process

PEER = """
import sys
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import model_free_ptq
weights = QuantizationArgs(num_bits=4, strategy="group", group_size=64)
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
model_free_ptq(*sys.argv[1:], scheme, ignore=["re:.*embed.*", "lm_head"], device="cpu")
"""


def measure(command):
    with tempfile.TemporaryDirectory() as folder:
        return run_process([*command, f"{folder}/out"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--peer-python", help="an interpreter that has llmcompressor")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    source = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    options = ["--scheme", "int4-g64", "--method", "minmax"]
    commands = {"anyquant": [sys.executable, "-m", "anyquant", "quantize", *options, source]}
    if args.peer_python:
        commands["llm-compressor"] = [args.peer_python, "-c", PEER, source]
    else:
        print("Skipped: llm-compressor (give --peer-python)")
    _, *runs = ([measure(each) for each in commands.values()] for _ in range(args.runs + 1))
    print(f"{processor()}\n\n| tool | seconds | peak MB |\n|---|---|---|")
    for name, samples in zip(commands, zip(*runs, strict=True), strict=True):
        seconds, peaks = zip(*samples, strict=True)
        print(f"| {name} | {statistics.median(seconds):.2f} | {max(peaks):.0f} |")


if __name__ == "__main__":
    main()
