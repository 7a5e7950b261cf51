"""What `equalize` gains on an image classifier in memory, in static W8A8 and in 4 bits.

python benchmarks/convolutions.py microsoft/resnet-50 --calibration photographs/ --fresh others/
"""

import argparse
import copy
import time
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

import anyquant as aq
from cpu import head, row
from timing import processor

SETTINGS = {"W8A8": ("int8-row", "int8-asym"), "4 bits": ("int4-g64", None)}


def batches_of(folder, count, prepare):
    images = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())[:count]]
    return list(prepare(images, return_tensors="pt").pixel_values.split(4))


@torch.no_grad()
def predictions(model, batches):
    return torch.cat([model(batch).logits for batch in batches]).log_softmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--fresh", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, choices=SETTINGS)
    parser.add_argument("--methods", nargs="+", default=["mse", "compensated"])
    arguments = parser.parse_args()
    floats = hf.AutoModelForImageClassification.from_pretrained(arguments.model).eval()
    prepare = hf.AutoImageProcessor.from_pretrained(arguments.model)
    seen = batches_of(arguments.calibration, arguments.samples, prepare)
    fresh = batches_of(arguments.fresh, 2 * arguments.samples, prepare)
    expected = predictions(floats, fresh)
    print(f"{processor()}, {aq.get_num_threads()} threads, {arguments.model}")
    head("setting", "chain", "KL", "CPU seconds")
    for setting in arguments.settings:
        scheme, activations = SETTINGS[setting]
        for chain in (own for name in arguments.methods for own in (name, f"equalize,{name}")):
            data = None if chain == "mse" and activations is None else seen
            model, start = copy.deepcopy(floats), time.process_time()
            aq.quantize_model(
                model, scheme, method=chain, activations=activations, calibration=data
            )
            seconds = time.process_time() - start
            loss = (expected.exp() * (expected - predictions(model, fresh))).sum(-1).mean()
            row(setting, chain, f"{loss:.4f}", f"{seconds:.0f}")
