"""llama-perplexity's KL from the fp16 file: ours beside llama-quantize's, at equal tensor types.

LLAMA_CPP_PREFIX names a llama.cpp installation. With --calibration, both tools see its first
32 windows of 512 tokens: llama-quantize as an importance matrix.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import anyquant as aq

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama import llama_cpp

SAMPLES, LENGTH = 32, 512


def compare(args, folder):
    base, logits, matrix = folder / "fp16.gguf", folder / "logits", folder / "imatrix.gguf"

    def over_text(program, model, text, chunks, *more):
        sizes = LENGTH, chunks
        return llama_cpp.over_text(program, model, text, *sizes, *more, threads=args.threads)

    def perplexity(model, *more):
        saved = "--kl-divergence-base", logits
        return over_text("perplexity", model, args.text, args.chunks, *saved, *more)

    def kl(model):
        log = perplexity(model, "--kl-divergence")
        return tuple(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log).groups()))

    aq.set_num_threads(args.threads)
    aq.quantize_checkpoint(args.model, base, "fp16")
    print("fp16 perplexity:", re.search(r"estimate: PPL = (\S+)", perplexity(base))[1])
    options, arguments = {}, []
    if args.calibration:
        over_text("imatrix", base, args.calibration, SAMPLES, "--no-ppl", "-o", matrix)
        options = {"calibration": args.calibration, "samples": SAMPLES, "seq_len": LENGTH}
        arguments = ["--imatrix", matrix]

    print("\n| scheme | anyquant | llama-quantize | ratio |\n|---|---|---|---|", flush=True)
    for scheme in args.schemes:
        ours, theirs = folder / f"{scheme}.gguf", folder / f"{scheme}-theirs.gguf"
        aq.quantize_checkpoint(args.model, ours, scheme, **options)
        llama_cpp.quantize(base, theirs, scheme, *arguments, threads=args.threads)
        if llama_cpp.tensor_types(ours) != llama_cpp.tensor_types(theirs):
            raise SystemExit(f"{scheme}: the two files' tensor types differ")
        found = kl(ours), kl(theirs)
        cells = " | ".join(f"{mean:.5f} ± {error:.5f}" for mean, error in found)
        print(f"| `{scheme}` | {cells} | {found[0][0] / found[1][0]:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what the KL is measured on")
    parser.add_argument("--calibration", type=Path, help="other text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["q4_k", "q4_0"])
    parser.add_argument("--chunks", type=int, default=8, help=f"of {LENGTH} tokens")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder for the files")
    args = parser.parse_args()
    if args.calibration and args.calibration.samefile(args.text):
        parser.error("calibrate on other text than the KL is measured on")
    with tempfile.TemporaryDirectory() as folder:
        compare(args, args.keep or Path(folder))


if __name__ == "__main__":
    main()
