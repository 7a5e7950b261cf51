"""The time and peak memory of calibrating blocks as wide as a real model's, with random weights.

    python benchmarks/wide_block.py folder/ --peer PYTHON

The default shape is that of Llama 3.2 1B. --peer names an interpreter that has llmcompressor.
Each run is a process of its own, and its time includes starting up.
"""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path

from timing import processor, run_process

HERE = Path(__file__).parent
WINDOW = 512


def write_model(folder, width, inner, blocks):
    import tokenizers
    import torch
    import transformers

    pages = sorted((HERE.parent / "docs").glob("*.md"))
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], vocab_size=2048, show_progress=False)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder.parent / "text.txt").write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", nargs=2, type=int, default=[2048, 8192])
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--methods", nargs="*", default=["gptq", "compensated"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer")
    options = parser.parse_args()
    source = options.folder / "{}x{}x{}".format(*options.shape, options.blocks)
    if not source.exists():
        arguments = source, *options.shape, options.blocks
        writer = multiprocessing.Process(target=write_model, args=arguments)
        writer.start(), writer.join()
    data = ["--calibration", options.folder / "text.txt", f"--samples={options.samples}"]
    ours = [sys.executable, "-m", "anyquant", "quantize", source, options.folder / "ours", *data]
    ours += ["--scheme=int4-g64", f"--seq-len={WINDOW}", f"--device={options.device}", "--force"]
    commands = {method: [*ours, f"--method={method}"] for method in options.methods}
    if options.peer:
        script = HERE / "llm_compressor_gptq.py"
        commands["llm-compressor"] = [options.peer, script, source, options.folder / "peer", *data]
    print(f"{processor()}, {options.device}, {source.name}, {options.samples} samples\n")
    print("| method | seconds | CPU seconds | peak MB |\n|---|---|---|---|")
    for name, command in commands.items():
        before = sum(os.times()[2:4])
        seconds, peak = run_process(command)
        print(f"| {name} | {seconds:.0f} | {sum(os.times()[2:4]) - before:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
