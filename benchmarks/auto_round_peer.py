"""The most accurate peer of the calibrated methods: AutoRound, in int4 groups of 64.

Run it with an interpreter that has auto-round, then score OUTPUT with `anyquant evaluate`.
OUTPUT holds the rounded weights as floats.
"""

import argparse
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.source)
    model = AutoModelForCausalLM.from_pretrained(args.source, dtype=torch.float32)
    ids = tokenizer(args.calibration.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    windows = list(ids[0, : args.samples * WINDOW].view(args.samples, 1, WINDOW))
    sizes = {"nsamples": args.samples, "seqlen": WINDOW, "batch_size": 4, "iters": args.steps}
    rounder = AutoRound(model, tokenizer, bits=4, group_size=64, dataset=windows, **sizes)
    rounder.quantize()[0].save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
