"""The peer of the calibrated methods: llm-compressor's GPTQ with MSE scales, in groups of 64.

Run it with an interpreter that has llmcompressor, then score OUTPUT with `anyquant evaluate`.
"""

import argparse
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

WINDOW = 512


def as_linear(model):
    """llm-compressor exports only Linear layers, which GPT-2's Conv1D are, transposed."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = torch.nn.Linear(*module.weight.shape)
            linear.weight.data, linear.bias.data = module.weight.data.T.clone(), module.bias.data
            model.set_submodule(name, linear)
            yield name, linear


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--samples", type=int, default=32)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.source)
    model = AutoModelForCausalLM.from_pretrained(args.source, dtype=torch.float32)
    ids = tokenizer(args.calibration.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    windows = ids[0, : args.samples * WINDOW].view(args.samples, WINDOW)
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)})
    weights = QuantizationArgs(num_bits=args.bits, strategy="group", group_size=64, observer="mse")
    groups = {"all": QuantizationScheme(targets=["Linear"], weights=weights)}
    swapped = list(as_linear(model))
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data,
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=args.samples,
        max_seq_length=WINDOW,
    )
    if swapped:  # written as the decoded floats, in the original's layout
        plain = AutoModelForCausalLM.from_pretrained(args.source, dtype=torch.float32)
        for name, linear in swapped:
            plain.get_submodule(name).weight.data = linear.weight.data.T.contiguous()
        model = plain
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
