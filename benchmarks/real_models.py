"""Takes real models through `anyquant quantize`, its printed loading lines and `anyquant verify`.

Usage: python benchmarks/real_models.py [PART_OF_A_NAME ...]
It needs the llm extra, sentence-transformers and timm, and exits with status 1 if any model fails.
"""

import json
import math
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

MODELS = (
    "google/flan-t5-small",
    "facebook/wav2vec2-base-960h",
    "facebook/dinov2-small",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2 --include word_embeddings",
    "answerdotai/ModernBERT-base",
)
COLUMNS = ("model", "format", "scheme", "source MB", "output MB", "implied MB", "compared output")
COLUMNS += ("from source", "cosine", "from decoded", "result")
SIZE_MARGIN = 0.01  # Headers and the records of shapes are not part of the implied size.


class StepError(Exception):
    pass


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    if done.returncode and not done.stdout:
        raise StepError(done.stderr.strip().splitlines()[-1])
    return done.stdout


def anyquant(*arguments):
    return json.loads(python("-m", "anyquant", *arguments, "--json"))


def implied_bytes(source, report):
    """Work out the size from the schemes' names alone: codes, a scale per group, and the rest."""
    layers, total = {layer["name"]: layer for layer in report["layers"]}, 0
    for tensor in anyquant("inspect", source)["tensors"]:
        if layer := layers.get(tensor["name"]):
            bits, group = re.match(r"int(\d)-(?:g(\d+))?", layer["scheme"]).groups()
            shape, scale_bytes = layer["shape"], tensor["bits_per_weight"] / 8
            groups = shape[-1 if layer["scheme"].endswith("ch1") else 0]
            if group:
                groups = math.prod(shape[:-1]) * math.ceil(shape[-1] / int(group))
            total += math.prod(shape) * int(bits) / 8 + groups * scale_bytes
        elif not re.search("stored once|not stored", report["skipped"][tensor["name"]]):
            total += tensor["bytes"]
    return total


def measure(source, flags, output):
    report = anyquant("quantize", source, output, *flags)
    python("-c", report["loading_code"])
    verified, implied = anyquant("verify", source, output), implied_bytes(source, report)
    if verified["status"] != "passed":
        raise StepError(verified["not_run"] or [*verified["problems"], verified["status"]][0])
    name, distance = next(iter(verified["from_source"].items()))
    sizes = report["source_bytes"], report["output_bytes"], implied
    return (
        report["format"],
        report["scheme"],
        *(f"{size / 1e6:.1f}" for size in sizes),
        name,
        f"{distance['relative']:.3f}",
        f"{distance['cosine']:.4f}",
        f"{max(each['relative'] for each in verified['from_decoded'].values()):.1g}",
        "passed" if abs(report["output_bytes"] / implied - 1) < SIZE_MARGIN else "wrong size",
    )


def main():
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    results = []
    for model in (each for each in MODELS if any(part in each for part in sys.argv[1:] or [""])):
        source, *flags = model.split()
        with TemporaryDirectory() as folder:
            try:
                row = measure(source, flags, str(Path(folder, "out")))
            except StepError as error:
                row = (*[""] * (len(COLUMNS) - 2), str(error))
        print(f"| `{model}` |", " | ".join(row), "|", flush=True)
        results.append(row[-1])
    return 0 if set(results) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
