"""Peak memory of calibration by the size of its file, and of evaluate at a large vocabulary.

    python benchmarks/memory.py [--megabytes 1000] [--formats txt jsonl csv parquet]

The models are tiny and random, so the figures show what the data and the logits cost.
"""

import argparse
import csv
import json
import multiprocessing
import random
import sys
import tempfile
from pathlib import Path

from timing import run_process

WORDS = [f"w{number}" for number in range(1000)]
VOCABULARY, WINDOW = 152_000, 1024
ANYQUANT = [sys.executable, "-m", "anyquant"]


def write_models(folder):
    import tokenizers
    import transformers as hf

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    for name, size in {"small": len(WORDS), "wide": VOCABULARY}.items():
        config = hf.LlamaConfig(
            vocab_size=size,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
        hf.LlamaForCausalLM(config).save_pretrained(folder / name)
        hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / name)


def write_data(path, megabytes):
    """Records of about 1 kB each. Plain text is one line, and Parquet is one row group."""
    generator = random.Random(0)
    drawn = [" ".join(generator.choices(WORDS, k=204)) for _ in range(1000)]
    texts = (f"{text} {WORDS[copy % 1000]}" for copy in range(megabytes) for text in drawn)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.table({"text": pa.array(texts, pa.large_string())})
        pq.write_table(table, path, row_group_size=len(table))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["text"])
            csv.writer(file).writerows([text] for text in texts)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        else:
            file.writelines(f"{text} " for text in texts)


def apart(function, *arguments):
    """Run in another process, because this one's peak counts towards those that it measures."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


def calibration_peak(folder, suffix, megabytes):
    data = folder / f"data.{suffix}"
    apart(write_data, data, megabytes)
    flags = ["--scheme", "int4-g32", "--method", "gptq", "--calibration", data, "--force"]
    _, peak = run_process([*ANYQUANT, "quantize", folder / "small", folder / "out", *flags])
    data.unlink()
    return peak


def evaluation_peak(folder):
    source, output, text = folder / "wide", folder / "wide-int8", folder / "text.txt"
    write_data(text, 1)
    run_process([*ANYQUANT, "quantize", source, output, "--scheme", "int8-row"])
    flags = ["--text", text, "--samples", "1", "--seq-len", str(WINDOW)]
    return run_process([*ANYQUANT, "evaluate", source, output, *flags])[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="of text in the large file")
    formats = ["txt", "jsonl", "csv", "parquet"]
    parser.add_argument("--formats", nargs="*", choices=formats, default=formats)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_models, folder)
        peak = evaluation_peak(folder)
        print(f"evaluate, {WINDOW:,} tokens, vocabulary {VOCABULARY:,}: {peak:,.0f} MB", flush=True)
        calibration_peak(folder, "txt", 1)  # the first run also compiles the kernels
        for suffix in args.formats:
            small, large = (calibration_peak(folder, suffix, size) for size in (1, args.megabytes))
            print(
                f"calibration, .{suffix}: {small:,.0f} MB with 1 MB of text, {large:,.0f} MB with "
                f"{args.megabytes:,} MB, ratio {large / small:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
