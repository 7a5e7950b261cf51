"""Converting a generated GPTQ checkpoint from format to format, beside a plain copy of each source.

Both contenders end with their output on the disk.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from huge import COPY
from timing import processor, run_process

WIDTH, INNER, GROUP, HEADS = 8192, 28672, 128, 64  # These are the sizes of a 70B model's layers.
LAYERS = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (1024, WIDTH),
    "self_attn.v_proj": (1024, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
FORMATS = ["gptq", "compressed-tensors", "gptq", "awq", "mlx", "gguf"]  # Each becomes the next.


def generate(folder, gigabytes):
    rng, block = np.random.default_rng(0), {}
    for name, (outputs, inputs) in LAYERS.items():
        block[f"{name}.qweight"] = rng.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32)
        block[f"{name}.qzeros"] = np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32)
        block[f"{name}.scales"] = rng.uniform(0.001, 0.01, (inputs // GROUP, outputs)).astype("f2")
    ones, table = np.ones(WIDTH, "f2"), np.ones((260, WIDTH), "f2")
    block |= {f"{name}_layernorm.weight": ones for name in ("input", "post_attention")}
    count = max(round(gigabytes * 1e9 / sum(array.nbytes for array in block.values())), 1)
    folder.mkdir()
    for layer in range(count):
        arrays = {f"model.layers.{layer}.{name}": array for name, array in block.items()}
        save_file(arrays, folder / f"block{layer}.safetensors")
    outer = {"model.embed_tokens.weight": table, "model.norm.weight": ones}
    save_file(outer, folder / "outer.safetensors")
    config = {"model_type": "llama", "dtype": "float16", "tie_word_embeddings": True}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": count}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": 8, "vocab_size": len(table)}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (folder / "merges.txt").write_text("a b")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--folder", help="where to work; it needs twice that space")
    parser.add_argument("--generate", help="only write the source to this folder")
    args = parser.parse_args()
    if args.generate:
        return generate(Path(args.generate), args.gigabytes)
    print(
        f"{processor()}\n\n| from | to | copy, s | anyquant, s | ratio | peak MB |\n{'|---' * 6}|"
    )
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        run_process([sys.executable, *sys.argv, "--generate", source])
        for number, (old, new) in enumerate(pairwise(FORMATS)):
            os.sync()
            copying, _ = run_process(["sh", "-c", COPY, source, copy])
            shutil.rmtree(copy)
            os.sync()
            output = Path(scratch, f"{number}.gguf" if new == "gguf" else str(number))
            command = ["-m", "anyquant", "quantize", source, output, "--format", new]
            seconds, peak = run_process([sys.executable, *command])
            figures = f"{copying:.1f} | {seconds:.1f} | {seconds / copying:.2f} | {peak:.0f}"
            print(f"| {old} | {new} | {figures} |", flush=True)
            shutil.rmtree(source)
            source = output


if __name__ == "__main__":
    main()
