"""Tokens per second of `generate` on packed weights, beside float, torchao and bitsandbytes.

python benchmarks/generation.py HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-360M
It needs the llm extra, accelerate, torchao and bitsandbytes. Every quantized contender leaves the
embedding and its tied head in floating point, unless its name says otherwise.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from torchao import quantization as ao

import anyquant as aq
from timing import medians, processor

PROMPT = "The history of the printing press begins in"
GROUP = 64


def in_floats(model, dtype, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options)


def ours(model, folder, scheme, dtype, **options):
    out = Path(tempfile.mkdtemp(dir=folder))
    aq.quantize_checkpoint(model, out, scheme, method="minmax", **options)
    return aq.load_pretrained(out, dtype=dtype)


def torchao(model, config, dtype):
    loaded = in_floats(model, dtype)
    ao.quantize_(loaded.model, config)
    return loaded


def bitsandbytes(model):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    return in_floats(model, "bfloat16", quantization_config=config, device_map="cpu")


def contenders(model, folder):
    int4 = f"int4-g{GROUP}"
    their_int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP))
    return {
        "float32": partial(in_floats, model, "float32"),
        "bfloat16": partial(in_floats, model, "bfloat16"),
        f"{int4}, float32": partial(ours, model, folder, int4, "float32"),
        f"{int4}, bfloat16": partial(ours, model, folder, int4, "bfloat16"),
        f"{int4} with its head, float32": partial(
            ours, model, folder, int4, "float32", include=["*embed_tokens"]
        ),
        "W8A8, float32": partial(
            ours, model, folder, "int8-row", "float32", activations="int8-row"
        ),
        "torchao int4, bfloat16": partial(torchao, model, their_int4, "bfloat16"),
        "torchao int8, bfloat16": partial(torchao, model, ao.Int8WeightOnlyConfig(), "bfloat16"),
        "bitsandbytes nf4, bfloat16": partial(bitsandbytes, model),
    }


def compare(model, arguments):
    prompt = transformers.AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")
    length = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
    options = {**prompt, **length, "do_sample": False}
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            name: partial(build().generate, **options)
            for name, build in contenders(model, folder).items()
            if name in ("float32", "bfloat16") or arguments.only in name
        }
        for output in arguments.outputs:
            for dtype in ("float32", "bfloat16"):
                generate = aq.load_pretrained(output, dtype=dtype).generate
                calls[f"{output.name}, {dtype}"] = partial(generate, **options)
        times = medians(calls, arguments.runs)
    print(f"\n{model:<36}{'tokens/s':>10}{'/float32':>10}")
    for name, ms in times.items():
        print(f"{name:<36}{1e3 * arguments.tokens / ms:>10.1f}{times['float32'] / ms:>10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the names of the contenders to run")
    parser.add_argument("--outputs", nargs="*", type=Path, default=[], help="folders to add")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    print(f"{processor()}, Torch {torch.__version__}, {torch.get_num_threads()} threads")
    for model in arguments.models:
        compare(model, arguments)


if __name__ == "__main__":
    main()
