"""What calibration gains on models that are not causal language models, by `anyquant evaluate`.

python benchmarks/any_model.py --text eval.txt --calibration calibration.txt
Each line of text is a document. The images are crops of scikit-learn's two photographs: of their
left halves to calibrate on, and of their right halves to compare on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

MODELS = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-t5/t5-small",
    "microsoft/resnet-50",
)
IMAGES = 32


def anyquant(*arguments):
    command = [sys.executable, "-m", "anyquant", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))


def write_records(source, path):
    lines = (line for line in source.read_text("utf-8").splitlines() if len(line) > 80)
    path.write_text("\n".join(json.dumps({"text": line}) for line in lines), "utf-8")
    return path


def write_crops(half, folder):
    folder.mkdir()
    random, photographs = np.random.default_rng(half), load_sample_images().images
    for number in range(IMAGES):
        photograph = np.array_split(photographs[number % 2], 2, axis=1)[half]
        side = random.integers(112, photograph.shape[1])
        top, left = (random.integers(size - side) for size in photograph.shape[:2])
        crop = photograph[top : top + side, left : left + side]
        Image.fromarray(crop).save(folder / f"{number}.png")
    return folder


def shown(result):
    if result["cosine"] is not None:
        return f"cosine {result['cosine']:.4f}"
    return f"KL {result['kl']:.4f}, top-1 {result['top1']:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--scheme", default="int4-g64")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = [
            write_records(x, folder / f"{x.stem}.jsonl") for x in (args.calibration, args.text)
        ]
        images = [write_crops(half, folder / f"images-{half}") for half in (0, 1)]
        for model in args.models:
            (seen, unseen), cells = images if "resnet" in model else texts, []
            for data in ([], ["--calibration", seen]):
                flags = ["--scheme", args.scheme, "--format", "anyquant", "--force", *data]
                anyquant("quantize", model, folder / "out", *flags)
                cells.append(shown(anyquant("evaluate", model, folder / "out", "--text", unseen)))
            print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
