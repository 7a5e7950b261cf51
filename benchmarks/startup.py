"""Times whole processes: first calls against importing NumPy, and the command against a copy.

Set LLAMA_CPP_PREFIX to also time a GGUF mixture against llama-quantize.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from timing import medians, processor

CALL = "import numpy as np, anyquant as aq; aq.quantize(np.ones({shape}, 'f4'), {scheme!r})"


def run(*command, **variables):
    environment = {**os.environ, "ANYQUANT_COMPILE_AFTER": "", **variables}
    subprocess.run(command, env=environment, check=True, capture_output=True)


def without_cache(code):
    with tempfile.TemporaryDirectory() as cache:
        run(sys.executable, "-c", code, NUMBA_CACHE_DIR=cache)


def first_calls():
    calls = {"import numpy": partial(run, sys.executable, "-c", "import numpy")}
    for scheme in ("int8-row", "nvfp4", "q4_k"):
        code = CALL.format(shape=(16, 256), scheme=scheme)
        calls[f"4,096 values in `{scheme}`, with no cache"] = partial(without_cache, code)
    code = CALL.format(shape=(4096, 4096), scheme="int8-row")
    calls["4096x4096 in `int8-row`, with a warm cache"] = partial(run, sys.executable, "-c", code)
    return calls


def commands(source, folder):
    def copy():
        shutil.rmtree(folder / "copy", ignore_errors=True)
        run("cp", "-rL", source, folder / "copy")
        run("sync")

    def quantize(method):
        shutil.rmtree(folder / "out", ignore_errors=True)
        flags = "--scheme", "int4-g64", "--method", method
        run(sys.executable, "-m", "anyquant", "quantize", source, folder / "out", *flags)

    runs = {f"the command, by `{each}`": partial(quantize, each) for each in ("minmax", "mse")}
    return {"cp and sync": copy, **runs}


def mixtures(source, folder):
    ours = sys.executable, "-m", "anyquant", "quantize", "--force", source
    run(*ours, folder / "fp16.gguf", "--scheme", "fp16")
    program = Path(os.environ["LLAMA_CPP_PREFIX"], "bin", "llama-quantize")
    theirs = program, folder / "fp16.gguf", folder / "theirs.gguf", "Q4_K_M"
    flags = folder / "ours.gguf", "--scheme", "Q4_K_M"
    return {
        "llama-quantize": partial(run, *theirs),
        "the command, to Q4_K_M": partial(run, *ours, *flags),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    source = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    print(f"{processor()}\n\n| process | seconds | baseline | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        groups = [first_calls(), commands(source, Path(folder))]
        if "LLAMA_CPP_PREFIX" in os.environ:
            groups.append(mixtures(source, Path(folder)))
        for contenders in groups:
            (label, baseline), *others = medians(contenders, args.runs).items()
            for name, ms in others:
                against = f"`{label}`, {baseline / 1e3:.2f} s"
                print(f"| {name} | {ms / 1e3:.2f} | {against} | {ms / baseline:.1f} |", flush=True)


if __name__ == "__main__":
    main()
