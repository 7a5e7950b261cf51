"""The command on generated bfloat16 checkpoints, beside a plain copy of the same files.

The large one has a tensor of more than 2^31 values, over 4 GB; the small one is a tenth of it.
Both contenders end with their output on the disk.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from timing import processor, run_process

WIDTH = 4096
LAYER_ROWS = 11008
COPY = 'cp -r --reflink=never "$0" "$1" && sync "$1"/*'


def write_shard(path, rows_by_name, block):
    header, position = {}, 0
    for name, rows in rows_by_name.items():
        ends = [position, position := position + 2 * rows * WIDTH]
        header[name] = {"dtype": "BF16", "shape": [rows, WIDTH], "data_offsets": ends}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, position, len(block)):
            file.write(block[: position - start])
        os.fsync(file.fileno())


def generate(folder, gigabytes):
    """43% of it is one tensor."""
    values = np.random.default_rng(0).standard_t(5, 1_000_003) * 0.02
    block = values.astype(ml_dtypes.bfloat16).tobytes()
    rows = int(gigabytes * 1e9) // (2 * WIDTH)
    wide = int(0.43 * rows)
    starts = range(wide, rows, LAYER_ROWS)
    layers = {
        f"model.layers.{i}.mlp.up_proj.weight": min(LAYER_ROWS, rows - start)
        for i, start in enumerate(starts)
    }
    folder.mkdir()
    write_shard(
        folder / "model-00001-of-00002.safetensors", {"model.wide_proj.weight": wide}, block
    )
    write_shard(folder / "model-00002-of-00002.safetensors", layers, block)
    (folder / "config.json").write_text('{"tie_word_embeddings": false}')


def forget(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--folder", help="where to work; it needs twice that space")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="read the source from the disk")
    parser.add_argument("--scheme", default="int4-g128")
    parser.add_argument("--method", default="minmax")
    args = parser.parse_args()
    flags = ["--scheme", args.scheme, "--method", args.method]
    commands = [["sh", "-c", COPY], [sys.executable, "-m", "anyquant", "quantize", *flags]]
    print(f"{processor()}\n\n| source | copy, s | anyquant, s | ratio | peak MB |\n{'|---' * 5}|")
    for gigabytes in (args.gigabytes / 10, args.gigabytes):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            source, output = Path(folder, "source"), Path(folder, "output")
            generate(source, gigabytes)
            samples = [[], []]
            for _ in range(args.runs):
                for command, found in zip(commands, samples, strict=True):
                    if args.cold:
                        forget(source)
                    found.append(run_process([*command, source, output]))
                    shutil.rmtree(output)
                    os.sync()
        copy, ours = (statistics.median(seconds for seconds, _ in found) for found in samples)
        peak = max(megabytes for _, megabytes in samples[1])
        print(f"| {gigabytes:g} GB | {copy:.1f} | {ours:.1f} | {ours / copy:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
