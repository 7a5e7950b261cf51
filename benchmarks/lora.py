"""A LoRA fine-tune on an nf4 base, and how much of its gain is left after merging and loading.

python benchmarks/lora.py --train train.txt --text eval.txt
It needs the llm extra and peft. Losses are in nats per token, on windows of the second text.
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import anyquant as aq

MODEL, SCHEME = "HuggingFaceTB/SmolLM2-135M", "nf4"
TOKENS, BATCH, TEST_WINDOWS = 128, 2, 16


def windows(path, count):
    text = path.read_text(encoding="utf-8")[: 10 * count * TOKENS]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    return tokens[0, : count * TOKENS].reshape(count, TOKENS).split(BATCH)


@torch.no_grad()
def report(name, model, batches):
    loss = sum(model.eval()(batch, labels=batch).loss for batch in batches) / len(batches)
    print(f"{name:<44}{loss:.3f}", flush=True)


def train(model, batches):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for batch in batches:
        model.train()(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    test = windows(arguments.text, TEST_WINDOWS)
    with tempfile.TemporaryDirectory() as name:
        base, adapter = Path(name, "base"), Path(name, "adapter")
        aq.quantize_checkpoint(MODEL, base, SCHEME)
        model = aq.load_pretrained(base, dtype="float32")
        report(f"the {SCHEME} base", model, test)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        train(model, windows(arguments.train, arguments.steps * BATCH))
        report("with the trained adapter", model, test)
        model.save_pretrained(adapter)
        for scheme in (SCHEME, "int8-row"):
            aq.quantize_checkpoint(MODEL, merged := Path(name, scheme), scheme, adapter=adapter)
            report(f"merged, as {scheme}", aq.load_pretrained(merged, dtype="float32"), test)


if __name__ == "__main__":
    main()
