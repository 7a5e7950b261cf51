"""The KL divergence of a language model with 4-bit weights and activations, rotated and not.

python benchmarks/w4a4.py --text eval.txt
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers

import anyquant as aq

SCHEMES = ("int4-g64", "int4-g64-h64", "int4-row", "int4-row-hrow")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"))
    windows = torch.tensor(tokens.input_ids[: 512 * args.windows]).view(-1, 1, 512)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    torch.set_grad_enabled(False)
    expected = [model(window).logits.log_softmax(-1) for window in windows]
    for scheme in SCHEMES:
        quantized = aq.quantize_model(copy.deepcopy(model), scheme, activations=scheme)
        found = (quantized(window).logits.log_softmax(-1) for window in windows)
        kl = sum((p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected, found, strict=True))
        print(f"| `{scheme}` | {kl / len(windows):.2f} |", flush=True)
