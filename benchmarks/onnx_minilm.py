"""How close quantized all-MiniLM-L6-v2 stays to its float outputs, beside ONNX Runtime's quantizer.

python benchmarks/onnx_minilm.py --text eval.txt --calibration calibration.txt
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as theirs
from tokenizers import Tokenizer

import anyquant as aq

MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHT_ONLY = {
    "int8-row": {"scheme": "int8-row"},
    "int8-row, with embeddings": {"scheme": "int8-row", "include": "*_embeddings"},
    "fp8_e4m3-row": {"scheme": "fp8_e4m3-row"},
    "int4-asym-g32": {"scheme": "int4-asym-g32"},
}
STATIC = {
    "static, the defaults": {},
    "static, mse observer": {"observer": "mse"},
    "static, uint8": {"scheme": "uint8-row", "activations": "uint8"},
}
# Its defaults round every value. The others round just those that we do.
LAYERS_ONLY = {
    "per_channel": True,
    "op_types_to_quantize": ["MatMul"],
    "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
}
UNSIGNED = {"activation_type": theirs.QuantType.QUInt8, "weight_type": theirs.QuantType.QUInt8}
PEERS = {
    "quantize_static, its defaults": {},
    "quantize_static, layers' inputs only": LAYERS_ONLY,
    "quantize_static, the same in uint8": LAYERS_ONLY | UNSIGNED,
}


class Reader(theirs.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def paragraphs_of(path, count):
    """Paragraphs from all over the file."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    paragraphs = [line for line in lines if len(line.split()) >= 20]
    if len(paragraphs) < count:
        raise SystemExit(f"{path} has {len(paragraphs)} paragraphs, and {count} are wanted")
    return paragraphs[:: len(paragraphs) // count][:count]


def feeds_of(path, count, tokenizer):
    """Each paragraph alone, so that there is no padding."""
    for text in paragraphs_of(path, count):
        ids = np.array([tokenizer.encode(text).ids])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def states_of(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = aq.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return [session.run(None, feed)[0][0] for feed in feeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--paragraphs", type=int, default=128)
    parser.add_argument("--samples", type=int, default=64)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    source = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    feeds = list(feeds_of(arguments.text, arguments.paragraphs, tokenizer))
    samples = list(feeds_of(arguments.calibration, arguments.samples, tokenizer))
    expected = states_of(source, feeds)

    def report(name, path):
        onnx.checker.check_model(path, full_check=True)
        pairs = list(zip(expected, states_of(path, feeds), strict=True))
        tokens = [aq.error(a, b).cosine for a, b in pairs]
        pooled = [aq.error(a.mean(0), b.mean(0)).cosine for a, b in pairs]
        figures = "".join(f"{np.mean(each):>9.5f}{min(each):>9.5f}" for each in (tokens, pooled))
        print(f"{name:<38}{path.stat().st_size / 1e6:>6.1f}{figures}", flush=True)
        path.unlink()

    print(f"{'cosine':<38}{'MB':>6}{'states':>9}{'lowest':>9}{'pooled':>9}{'lowest':>9}")
    with tempfile.TemporaryDirectory() as folder:
        output, inputs = Path(folder, "out.onnx"), Path(folder, "inputs.npz")
        np.savez(
            inputs, **{f"{n}/{k}": v for n, feed in enumerate(samples) for k, v in feed.items()}
        )
        for name, options in (WEIGHT_ONLY | STATIC).items():
            calibration = inputs if name in STATIC else None
            aq.quantize_checkpoint(
                source, output, format="onnx", calibration=calibration, **options
            )
            report(name, output)
        # It writes beside its input, and leaves scales per channel in an opset that lacks them.
        copy = Path(folder, "source.onnx")
        model = onnx.version_converter.convert_version(onnx.load(source), 13)
        onnx.save(model, copy)
        weights = {tensor.name for tensor in model.graph.initializer}
        products = [node for node in model.graph.node if node.op_type == "MatMul"]
        attention = [node.name for node in products if node.input[1] not in weights]
        for name, options in PEERS.items():
            spared = attention if options else []
            theirs.quantize_static(
                copy, output, Reader(samples), nodes_to_exclude=spared, **options
            )
            report(name, output)


if __name__ == "__main__":
    main()
