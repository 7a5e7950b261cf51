"""An ONNX text encoder's size, time and error, beside those from ONNX Runtime's own quantizer.

python benchmarks/onnx_minilm.py --text eval.txt [--calibration other.txt] [--operators]
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as theirs
from tokenizers import Tokenizer

import anyquant as aq

WITHOUT_DATA = {
    "anyquant, the default": {},
    "int8-row, with embeddings": {"scheme": "int8-row", "include": "*_embeddings"},
}
MORE_SCHEMES = {
    "int8-row": {"scheme": "int8-row"},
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
STATIC_PEERS = {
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


def without_data(source, folder, schemes):
    """Yield the name and the file of each model that needs no calibration."""
    theirs.quantize_dynamic(onnx.load(source), folder / "dynamic.onnx", per_channel=True)
    yield "quantize_dynamic, per channel", folder / "dynamic.onnx"
    for name, options in schemes.items():
        aq.quantize_checkpoint(source, output := folder / f"{name}.onnx", **options)
        yield name, output


def calibrated(source, folder, samples):
    """Yield the name and the file of each static model. All are calibrated on the same inputs."""
    inputs = folder / "inputs.npz"
    np.savez(inputs, **{f"{n}/{k}": v for n, feed in enumerate(samples) for k, v in feed.items()})
    for name, options in STATIC.items():
        output = folder / f"{name}.onnx"
        aq.quantize_checkpoint(source, output, calibration=inputs, **options)
        yield name, output
    # It writes beside its input, and leaves scales per channel in an opset that lacks them.
    model = onnx.version_converter.convert_version(onnx.load(source), 13)
    onnx.save(model, copy := folder / "source.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "MatMul"]
    attention = [node.name for node in products if node.input[1] not in weights]
    for name, options in STATIC_PEERS.items():
        output, spared = folder / f"{name}.onnx", attention if options else []
        theirs.quantize_static(copy, output, Reader(samples), nodes_to_exclude=spared, **options)
        yield name, output


def session_of(path, threads, optimized):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def measure(sessions, feeds, repeats):
    """Return each model's states, and its mean over the inputs of the shortest time for each.

    The models take turns, so that a change in the machine's speed reaches them all.
    """
    states = {name: [None] * len(feeds) for name in sessions}
    seconds = {name: np.full(len(feeds), np.inf) for name in sessions}
    for _ in range(repeats):
        for name, session in sessions.items():
            for at, feed in enumerate(feeds):
                start = time.perf_counter()
                states[name][at] = session.run(None, feed)[0][0]
                seconds[name][at] = min(seconds[name][at], time.perf_counter() - start)
    return states, {name: own.mean() for name, own in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="Compare every scheme, static ones too.")
    parser.add_argument("--paragraphs", type=int, default=64)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--operators", action="store_true", help="List the optimized graphs.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    source = Path(hf_hub_download(arguments.model, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(arguments.model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    feeds = list(feeds_of(arguments.text, arguments.paragraphs, tokenizer))
    with tempfile.TemporaryDirectory() as name:
        folder, sessions = Path(name), {}
        schemes = WITHOUT_DATA | (MORE_SCHEMES if arguments.calibration else {})
        files = {"float32": source, **dict(without_data(source, folder, schemes))}
        if arguments.calibration:
            samples = list(feeds_of(arguments.calibration, arguments.samples, tokenizer))
            files.update(calibrated(source, folder, samples))
        optimized = folder / "optimized.onnx" if arguments.operators else None
        for name, path in files.items():
            onnx.checker.check_model(path, full_check=True)
            sessions[name] = session_of(path, arguments.threads, optimized)
            if optimized:
                operators = Counter(node.op_type for node in onnx.load(optimized).graph.node)
                print(f"{name}: {dict(sorted(operators.items()))}")
        states, seconds = measure(sessions, feeds, arguments.repeats)
        print(f"{'':<38}{'bytes':>12}{'ms':>8}{'1 - cosine: tokens':>20}{'pooled':>9}{'worst':>9}")
        for name, path in files.items():
            pairs = list(zip(states["float32"], states[name], strict=True))
            tokens = [1 - aq.error(a, b).cosine for a, b in pairs]
            pooled = [1 - aq.error(a.mean(0), b.mean(0)).cosine for a, b in pairs]
            print(
                f"{name:<38}{path.stat().st_size:>12,}{1e3 * seconds[name]:>8.2f}"
                f"{np.mean(tokens):>20.5f}{np.mean(pooled):>9.5f}{max(pooled):>9.5f}"
            )


if __name__ == "__main__":
    main()
