"""Compares our GGUF files with llama-quantize's of the same name, by size and KL divergence.

LLAMA_CPP_PREFIX names a llama.cpp installation. llama-perplexity measures the KL from the fp16
file. The importance matrix and our calibration see the same 32 windows of 512 tokens.
"""

import argparse
import re
import sys
import tempfile
from itertools import product
from pathlib import Path

import anyquant as aq
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import llama_cpp

SAMPLES, LENGTH = 32, 512
# llama-quantize writes these without data.
PLAIN = [name for name in MIXTURES if re.fullmatch(r"q2_k|q[345]_k_.|iq3_[sm]|iq4_xs", name)]


class Bench:
    """Makes and scores files in a folder. What llama.cpp left there earlier is reused."""

    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.base, self.matrix = folder / "fp16.gguf", folder / "imatrix.gguf"
        if not self.base.exists():
            aq.quantize_checkpoint(args.model, self.base, "fp16")
            for text in args.texts:
                self._perplexity(self.base, text)
        if args.data != ["none"] and not self.matrix.exists():
            saving = "--no-ppl", "-o", self.matrix
            self._over_text("imatrix", self.base, args.calibration, SAMPLES, *saving)

    def _over_text(self, program, model, text, chunks, *more):
        threads = self.args.threads
        return llama_cpp.over_text(program, model, text, LENGTH, chunks, *more, threads=threads)

    def _perplexity(self, model, text, *more):
        saved = "--kl-divergence-base", self.folder / f"{text.name}.logits"
        return self._over_text("perplexity", model, text, self.args.chunks, *saved, *more)

    def _score(self, model):
        """Return the size and each text's KL, which is the running mean on its last line."""
        last = rf"(?m)^ *{self.args.chunks} (?: +\S+ +± +\S+){{2}} +(\S+)"
        logs = [self._perplexity(model, text, "--kl-divergence") for text in self.args.texts]
        size = model.stat().st_size
        model.unlink()
        return size, *(float(re.search(last, log)[1]) for log in logs)

    def theirs(self, scheme, data):
        kept = self.folder / f"{scheme}-{'none' if data == 'none' else 'imatrix'}.txt"
        if not kept.exists():
            output, flags = kept.with_suffix(".gguf"), ["--imatrix", self.matrix] * (data != "none")
            llama_cpp.run("quantize", *flags, self.base, output, scheme, self.args.threads)
            kept.write_text(" ".join(map(str, self._score(output))))
        return tuple(map(float, kept.read_text().split()))

    def ours(self, scheme, data):
        options = {
            "none": {},
            "imatrix": {"imatrix": self.matrix},
            "calibration": {"calibration": self.args.calibration, "samples": SAMPLES},
        }[data]
        options |= {"seq_len": LENGTH} if data == "calibration" else {}
        output = self.folder / f"{scheme}-{data}-ours.gguf"
        aq.quantize_checkpoint(self.args.model, output, scheme, force=True, **options)
        return self._score(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="what the KL is measured on")
    parser.add_argument("calibration", type=Path, help="other text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--schemes", nargs="+", default=[*PLAIN, "q6_k", "q8_0"])
    kinds = ["none", "imatrix", "calibration"]
    parser.add_argument("--data", nargs="+", choices=kinds, default=kinds[:2])
    parser.add_argument("--chunks", type=int, default=8, help=f"of {LENGTH} tokens")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder that keeps llama.cpp's results")
    args = parser.parse_args()
    if any(map(args.calibration.samefile, args.texts)):
        parser.error("calibrate on other text than the KL is measured on")
    aq.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, args.keep or Path(folder))
        print("| name | data | text | bytes | llama-quantize's | KL | llama-quantize's | ratio |")
        for scheme, data in product(args.schemes, args.data):
            size, *ours = bench.ours(scheme, data)
            their_size, *theirs = bench.theirs(scheme, data)
            for text, kl, their_kl in zip(args.texts, ours, theirs, strict=True):
                row = f"{scheme} | {data} | {text.name} | {size} | {their_size:.0f}"
                print(f"| {row} | {kl:.5f} | {their_kl:.5f} | {kl / their_kl:.2f} |", flush=True)


if __name__ == "__main__":
    main()
