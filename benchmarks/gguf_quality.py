"""Compares our GGUF files with llama-quantize's of the same name, by size and KL divergence.

LLAMA_CPP_PREFIX names a llama.cpp installation. llama-perplexity measures the KL from the fp16
file. The importance matrix and our calibration see the same 32 windows of 512 tokens.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import anyquant as aq
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import llama_cpp

SAMPLES, LENGTH = 32, 512
# llama-quantize writes these without data.
K_MIXTURES = [name for name in MIXTURES if re.fullmatch(r"q2_k|q[345]_k_.|iq4_xs", name)]


class Bench:
    """Makes and scores files in a folder. What llama.cpp left there earlier is reused."""

    def __init__(self, args, folder):
        self.args, self.folder = args, folder
        self.base, self.matrix = folder / "fp16.gguf", folder / "imatrix.gguf"
        if not self.matrix.exists():
            aq.quantize_checkpoint(args.model, self.base, "fp16", force=True)
            self._perplexity(self.base)
            saving = "--no-ppl", "-o", self.matrix
            self._over_text("imatrix", self.base, args.calibration, SAMPLES, *saving)

    def _over_text(self, program, model, text, chunks, *more):
        threads = self.args.threads
        return llama_cpp.over_text(program, model, text, LENGTH, chunks, *more, threads=threads)

    def _perplexity(self, model, *more):
        saved = "--kl-divergence-base", self.folder / "logits"
        return self._over_text("perplexity", model, self.args.text, self.args.chunks, *saved, *more)

    def _score(self, model):
        """Return the size and the KL, which is the running mean on the last chunk's line."""
        log, size = self._perplexity(model, "--kl-divergence"), model.stat().st_size
        model.unlink()
        line = re.search(rf"^ *{self.args.chunks} (?: +\S+ +± +\S+){{2}} +(\S+)", log, re.M)
        return size, float(line[1])

    def theirs(self, scheme, data):
        kept = self.folder / f"{scheme}-{'none' if data == 'none' else 'imatrix'}.txt"
        if not kept.exists():
            output, flags = kept.with_suffix(".gguf"), ["--imatrix", self.matrix] * (data != "none")
            llama_cpp.run("quantize", *flags, self.base, output, scheme, self.args.threads)
            kept.write_text("{} {}".format(*self._score(output)))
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
    parser.add_argument("text", type=Path, help="what the KL is measured on")
    parser.add_argument("calibration", type=Path, help="other text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--schemes", nargs="+", default=[*K_MIXTURES, "q6_k", "q8_0"])
    kinds = ["none", "imatrix", "calibration"]
    parser.add_argument("--data", nargs="+", choices=kinds, default=kinds[:2])
    parser.add_argument("--chunks", type=int, default=8, help=f"of {LENGTH} tokens")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder that keeps llama.cpp's results")
    args = parser.parse_args()
    if args.calibration.samefile(args.text):
        parser.error("calibrate on other text than the KL is measured on")
    aq.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, args.keep or Path(folder))
        print("| name | data | bytes | llama-quantize's | KL | llama-quantize's | ratio |")
        for scheme in args.schemes:
            for data in args.data:
                (size, kl), (their_size, their_kl) = (
                    each(scheme, data) for each in (bench.ours, bench.theirs)
                )
                sizes, kls = f"{size} | {their_size:.0f}", f"{kl:.5f} | {their_kl:.5f}"
                print(f"| {scheme} | {data} | {sizes} | {kls} | {kl / their_kl:.2f} |", flush=True)


if __name__ == "__main__":
    main()
