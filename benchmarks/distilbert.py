"""How often quantized DistilBERT (SST-2) keeps its float model's label, beside Torch's own int8.

python benchmarks/distilbert.py --text eval.txt --calibration calibration.txt
"""

import argparse
import copy
import re
import sys
import warnings
from pathlib import Path

# transformers would take this folder's kernels.py for the package of that name.
sys.path.remove(str(Path(__file__).resolve().parent))

import torch
import transformers as hf

import anyquant as aq

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Torch quantizes every linear layer, so the classifier is asked for too.
RECIPE = aq.Recipe("int8-row", {"classifier": "int8-row"})
SETTINGS = {
    "static int8-asym, weights by minmax": {"activations": "int8-asym", "method": "minmax"},
    "static int8-asym, calibrated weights": {"activations": "int8-asym"},
    "static int8, calibrated weights": {"activations": "int8"},
}


def sentences(path, count):
    """Spread evenly over the file."""
    found = re.split(r"(?<=[.!?])\s+|\n", path.read_text(encoding="utf-8-sig"))
    found = [each for each in found if 6 <= len(each.split()) <= 40 and each[-1] in ".!?"]
    if len(found) < count:
        raise SystemExit(f"{path} has {len(found)} sentences, and {count} are wanted")
    return found[:: len(found) // count][:count]


def batches_of(texts, tokenizer):
    """Of equal lengths, so that no padding enters anyone's ranges."""
    by_length = {}
    for tokens in tokenizer(texts, truncation=True)["input_ids"]:
        by_length.setdefault(len(tokens), []).append(tokens)
    return [torch.tensor(rows) for rows in by_length.values()]


@torch.no_grad()
def logits_of(model, batches):
    return torch.cat([model(batch).logits for batch in batches])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--sentences", type=int, default=500)
    parser.add_argument("--samples", type=int, default=128)
    arguments = parser.parse_args()

    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    batches = batches_of(sentences(arguments.text, arguments.sentences), tokenizer)
    calibration = batches_of(sentences(arguments.calibration, arguments.samples), tokenizer)
    expected = logits_of(model, batches)

    def report(name, logits):
        agreed = (logits.argmax(1) == expected.argmax(1)).sum().item()
        divergence = aq.distillation_loss(logits, expected).item()
        print(f"{name:<45}{agreed}/{len(expected)} labels, KL {divergence:.5f}", flush=True)

    with warnings.catch_warnings(action="ignore"):  # Torch has deprecated it
        dynamic = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)
    # Its range spans the batch, so single sentences are its best case.
    report("Torch dynamic int8", logits_of(dynamic, [x for b in batches for x in b.split(1)]))
    for name, options in SETTINGS.items():
        ours = aq.quantize_model(copy.deepcopy(model), RECIPE, calibration=calibration, **options)
        report(name, logits_of(ours, batches))


if __name__ == "__main__":
    main()
