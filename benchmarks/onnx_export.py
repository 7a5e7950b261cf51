"""Static int8 models from aq.export_model in ONNX Runtime, beside its own quantizer's outputs.

python benchmarks/onnx_export.py --text eval.txt --calibration calibration.txt
It needs the llm and onnx extras, onnxscript, Pillow and scikit-learn, whose two photographs are
cropped for images: their left halves to calibrate on, and their right halves to compare on.
"""

import argparse
import contextlib
import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization as theirs
from PIL import Image
from sklearn.datasets import load_sample_images

import anyquant as aq
from onnx_minilm import LAYERS_ONLY, Reader, paragraphs_of
from timing import medians, processor

RESNET, MINILM = "microsoft/resnet-18", "sentence-transformers/all-MiniLM-L6-v2"
OURS = ("int7-row", "uint8-row")
UNSIGNED_INPUTS = {"activation_type": theirs.QuantType.QUInt8}
DEFAULTS = "quantize_static, its defaults"
PEERS = {DEFAULTS: {}, "quantize_static, per channel": UNSIGNED_INPUTS | {"per_channel": True}}
LAYERS = "quantize_static, layers' inputs only"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SAMPLES, BATCH, TOKENS = 64, 8, 128


def crops(half, seed):
    random, photographs, found = np.random.default_rng(seed), load_sample_images().images, []
    for number in range(SAMPLES):
        photograph = np.array_split(photographs[number % len(photographs)], 2, axis=1)[half]
        side = random.integers(112, photograph.shape[1])
        top, left = (random.integers(size - side) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224))
        found.append((np.asarray(crop, np.float32) / 255 - MEAN) / DEVIATION)
    return {"pixel_values": torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2).contiguous()}


def tokens(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    return dict(tokenizer(paragraphs_of(path, SAMPLES), return_tensors="pt", **options))


def batches_of(data, size):
    starts = range(0, SAMPLES, size)
    return [{name: x[at : at + size] for name, x in data.items()} for at in starts]


def feeds_of(data, size):
    return [{name: x.numpy() for name, x in batch.items()} for batch in batches_of(data, size)]


def write_theirs(model, samples, peers, folder):
    """Export the float model, pre-process it as ONNX Runtime advises, and quantize that."""
    source, prepared = folder / "float.onnx", folder / "prepared.onnx"
    example, auto = batches_of(samples, BATCH)[0], torch.export.Dim.AUTO
    free = {name: {0: auto} if x.ndim > 2 else {0: auto, 1: auto} for name, x in example.items()}
    program = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=free, verbose=False)
    program.save(source)
    with contextlib.chdir(folder):  # A failure leaves copies of the model in the working folder.
        try:
            theirs.quant_pre_process(source, prepared)
        except Exception as error:  # Its symbolic shape inference does not know every graph.
            print(f"\nquant_pre_process runs without symbolic shapes, which fail with {error!r}")
            theirs.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    graph, paths = onnx.load(prepared).graph, {"float32": source}
    weights = {tensor.name for tensor in graph.initializer}
    attention = [n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] not in weights]
    for name, options in peers.items():
        paths[name] = folder / f"{len(paths)}.onnx"
        spared = attention if name == LAYERS else []
        reader = Reader(feeds_of(samples, BATCH))
        theirs.quantize_static(prepared, paths[name], reader, nodes_to_exclude=spared, **options)
    return paths


def write_ours(model, samples, folder):
    """Every contender calibrates its activations on the same samples, by their extremes."""
    paths = {}
    for scheme in OURS:
        quantized = aq.quantize_model(
            copy.deepcopy(model),
            scheme,
            activations="int8-asym",
            calibration=batches_of(samples, BATCH),
        )
        paths[f"export_model, {scheme}"] = path = folder / f"{scheme}.onnx"
        aq.export_model(quantized, path, example=samples)
    return paths


def first_outputs(session, data):
    """One row for each image, or for each paragraph without its padding."""
    rows = []
    for feed in feeds_of(data, BATCH):
        output = session.run(None, feed)[0]
        masks = feed.get("attention_mask", np.ones(output.shape, int))
        rows += [each[mask > 0] for each, mask in zip(output, masks, strict=True)]
    return rows


def compare(title, model, samples, data, peers, arguments):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = arguments.threads, 3
    # Otherwise one session's idle threads would slow the next one down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as name:
        paths = write_theirs(model, samples, peers, Path(name))
        paths |= write_ours(model, samples, Path(name))
        sessions = {
            name: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            for name, path in paths.items()
        }
    times = [
        medians({n: partial(s.run, None, feed) for n, s in sessions.items()}, arguments.runs)
        for feed in (feeds_of(data, size)[0] for size in (1, BATCH))
    ]
    expected = first_outputs(sessions["float32"], data)
    print(f"\n{title:<38}{'batch 1':^24}{f'batch {BATCH}':^24}{'cosine':^18}")
    print(f"{'':<38}" + f"{'ms':>8}{'/float':>8}{'/theirs':>8}" * 2 + f"{'mean':>9}{'lowest':>9}")
    for name, session in sessions.items():
        pairs = zip(expected, first_outputs(session, data), strict=True)
        cosines = [aq.error(a, b).cosine for a, b in pairs]
        speeds = "".join(
            f"{ms[name]:>8.1f}{ms[name] / ms['float32']:>8.2f}"
            f"{ms[name] / min(ms[peer] for peer in peers):>8.2f}"
            for ms in times
        )
        print(f"{name:<38}{speeds}{np.mean(cosines):>9.4f}{min(cosines):>9.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=("resnet", "minilm"))
    parser.add_argument("--threads", type=int, default=aq.get_num_threads())
    parser.add_argument("--runs", type=int, default=30)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(f"{processor()}, ONNX Runtime {onnxruntime.__version__}, {arguments.threads} threads")
    print("/theirs divides a time by that of the fastest output of quantize_static.")
    if "resnet" in (arguments.models or ["resnet"]):
        model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
        compare("ResNet-18, logits", model, crops(0, 0), crops(1, 1), PEERS, arguments)
    if "minilm" in (arguments.models or ["minilm"]):
        model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        model.config.use_cache = False
        samples, data = tokens(arguments.calibration), tokens(arguments.text)
        peers = PEERS | {LAYERS: LAYERS_ONLY | UNSIGNED_INPUTS}
        compare(f"MiniLM, states of {TOKENS} tokens", model, samples, data, peers, arguments)


if __name__ == "__main__":
    main()
