"""Our MLX outputs beside mlx-lm's own, at the same size of weights.

python benchmarks/mlx_quality.py HuggingFaceTB/SmolLM2-135M --calibration train.txt --text test.txt
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download
from mlx_lm import convert

import anyquant as aq
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint


def bytes_in(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.glob(pattern))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", required=True)
    parser.add_argument("--calibration", help="also calibrate, at the size of 4 bits")
    args = parser.parse_args()
    source = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])

    def row(name, folder):
        loss = evaluate_checkpoint(source, str(folder), args.text, 16, 512, None, lambda *_: 0).loss
        print(
            f"| {name} | {bytes_in(folder, '*.safetensors') / 1e6:.1f} | {loss:.4f} |", flush=True
        )

    print("| made by | MB of weights | KL |\n|---|---|---|")
    for bits in (6, 4):
        with TemporaryDirectory() as scratch:
            theirs, ours = Path(scratch, "theirs"), Path(scratch, "ours")
            convert(source, str(theirs), quantize=True, q_bits=bits)
            row(f"mlx-lm, {bits} bits", theirs)
            aq.quantize_checkpoint(source, ours, "int4-g64", format="mlx", method="minmax")
            size = (
                bytes_in(theirs, "*.safetensors") + bytes_in(ours) - bytes_in(ours, "*.safetensors")
            )
            for data in dict.fromkeys([None, args.calibration if bits == 4 else None]):
                aq.quantize_checkpoint(
                    source, ours, format="mlx", size=size, calibration=data, force=True
                )
                row("anyquant, calibrated" if data else "anyquant, without data", ours)


if __name__ == "__main__":
    main()
