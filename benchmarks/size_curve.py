"""Plots the KL divergence against the size of the files, for anyquant and its peers.

LLAMA_CPP_PREFIX names a llama.cpp installation. Each --peer is a folder that
llm_compressor_gptq.py wrote. Outputs that are already in FOLDER are reused.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import transformers as hf
from matplotlib.ticker import LogLocator
from safetensors.torch import load_file

import anyquant as aq

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import llama_cpp

WINDOWS, LENGTH = 16, 512
MIXTURES = ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K")


def ours(args):
    runs = {"anyquant --size": ({}, args.sizes)}
    runs["anyquant --size --calibration"] = {"calibration": args.calibration}, args.calibrated_sizes
    for label, (data, sizes) in runs.items():
        for size in sizes:
            output = args.folder / f"{size}{'-calibrated' * bool(data)}"
            if not output.exists():
                aq.quantize_checkpoint(args.model, output, size=size, format="anyquant", **data)
            yield label, output


def llama_quantize(args):
    base, matrix = args.folder / "fp16.gguf", args.folder / "imatrix.gguf"
    if not matrix.exists():
        aq.quantize_checkpoint(args.model, base, "fp16", force=True)
        llama_cpp.over_text("imatrix", base, args.calibration, LENGTH, 32, "--no-ppl", "-o", matrix)
    for mixture in MIXTURES:
        if not (output := args.folder / f"{mixture}.gguf").exists():
            llama_cpp.run("quantize", "--imatrix", matrix, base, output, mixture)
        yield "llama-quantize --imatrix", output


def decoded(path, args):
    """Load an output's decoded weights into a float32 transformers model."""
    load = hf.AutoModelForCausalLM.from_pretrained
    if path.suffix == ".gguf":
        return load(path.parent, gguf_file=path.name, dtype=torch.float32)
    aq.dequantize_checkpoint(path, args.folder / "decoded", dtype="float32", force=True)
    return load(args.folder / "decoded", dtype=torch.float32)


def size_of(path, is_peer):
    """llm-compressor calibrates and saves in float32. Its floats count as 16 bits, as ours do."""
    size = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
    tensors = load_file(path / "model.safetensors").values() if is_peer else ()
    return size - sum(2 * each.numel() for each in tensors if each.dtype == torch.float32)


def draw(points, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for label, own in points.items():
        axes.plot(*zip(*sorted(own), strict=True), marker="o", label=label)
    axes.set(
        xlabel="Size of all the files, MB", ylabel="KL divergence, nats per token", yscale="log"
    )
    axes.grid(which="both", alpha=0.3)
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sizes", nargs="*", default=["65MB", "85MB", "113MB"])
    parser.add_argument("--calibrated-sizes", nargs="*", default=["60MB", "80MB"])
    parser.add_argument("--peer", type=Path, action="append", default=[])
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    outputs = [*ours(args), *llama_quantize(args)]
    outputs += [("llm-compressor, GPTQ", path) for path in args.peer]
    tokens = hf.AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8")).input_ids
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, 1, LENGTH)

    def predictions(model):
        return (model(window).logits[0, :-1].log_softmax(-1) for window in windows)

    source = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    expected, points = list(predictions(source)), defaultdict(list)
    for label, path in outputs:
        pairs = zip(expected, predictions(decoded(path, args)), strict=True)
        kl = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / WINDOWS
        size = size_of(path, is_peer=path in args.peer)
        points[label].append((size / 1e6, kl))
        print(f"| {label} | {path.stem} | {size / 1e6:.1f} | {kl:.4f} |", flush=True)
    draw(points, args.folder / "size.png")


if __name__ == "__main__":
    main()
