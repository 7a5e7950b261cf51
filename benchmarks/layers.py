"""Quantized linear layers in Torch, beside float32 and Torch's own quantized layers.

python benchmarks/layers.py
Each contender has enough layers of a shape that even their 4-bit weights exceed the cache.
"""

import argparse
import copy
import warnings
from functools import partial

import torch
from torch import nn

import anyquant as aq
from timing import medians, processor

SHAPES = ["4096x4096", "11008x4096", "2048x8192", "1536x1536"]
WEIGHT_ONLY = ["int4-g128", "int8-row", "nf4", "nvfp4", "q4_k"]
DYNAMIC, PACKED = "Torch's dynamic int8", "Torch's packed int4, bfloat16"
W8A8 = "W8A8"


class TorchPackedInt4(nn.Module):
    """Only its speed is of interest, so its codes are random."""

    def __init__(self, layer):
        super().__init__()
        codes = torch.randint(16, layer.weight.shape, dtype=torch.int32)
        self.codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.params = torch.rand(layer.in_features // 128, layer.out_features, 2).bfloat16()

    def forward(self, x):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(
            x.bfloat16(), self.codes, 128, self.params
        )


def ours(scheme, layer, **options):
    return aq.quantize_model(copy.deepcopy(layer), scheme, method="minmax", **options)


def builders(schemes):
    return {
        "float32": lambda layer: layer,
        **{scheme: partial(ours, scheme) for scheme in schemes},
        W8A8: partial(ours, "int8-row", activations="int8-row"),
        DYNAMIC: lambda layer: torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)),
        PACKED: TorchPackedInt4,
    }


def run_all(layers, x):
    for layer in layers:
        layer(x)


def compare(rows, columns, arguments):
    layer = nn.Linear(columns, rows, bias=False)
    count = -(-arguments.weights * 10**6 // (rows * columns))
    built = {name: build(layer) for name, build in builders(arguments.schemes).items()}
    stacks = {name: [copy.deepcopy(each) for _ in range(count)] for name, each in built.items()}
    times = {}
    for batch in arguments.batches:
        x = torch.randn(batch, columns)
        # Torch's packed kernel is meant for small batches, and takes very long on large ones.
        calls = {n: partial(run_all, s, x) for n, s in stacks.items() if n != PACKED or batch <= 8}
        times[batch] = medians(calls, max(arguments.runs // (1 + batch // 64), 3))
    print(f"\n{f'{count} layers of {rows}x{columns}':<32}", end="")
    print("".join(f"{f'batch {batch}':>18}" for batch in times))
    for name in stacks:
        cells = (
            f"{ms[name]:.1f} {ms['float32'] / ms[name]:6.2f}x" if name in ms else ""
            for ms in times.values()
        )
        print(f"{name:<32}" + "".join(f"{cell:>18}" for cell in cells))
    ratios = "".join(f"{ms[DYNAMIC] / ms[W8A8]:>17.2f}x" for ms in times.values())
    print(f"{'W8A8 against dynamic int8':<32}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="as OUTPUTSxINPUTS")
    parser.add_argument("--schemes", nargs="*", default=WEIGHT_ONLY)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 128])
    parser.add_argument("--weights", type=int, default=200, help="millions, for each contender")
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{processor()}, Torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("A cell has the milliseconds, and the speed against float32.")
    with torch.inference_mode():
        for shape in arguments.shapes:
            compare(*map(int, shape.split("x")), arguments)


if __name__ == "__main__":
    main()
