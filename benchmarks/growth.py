"""How each public call's CPU time grows when its input has ten times as many parts.

Tensors are tiny, so that bookkeeping shows and arithmetic does not. A ratio near 10 is linear
growth, a lower one shows a fixed cost, and one near 100 is quadratic.
"""

import argparse
import contextlib
import gc
import io
import json
import math
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import anyquant as aq
from anyquant_plugins.models.cli.commands import app
from timing import processor

WIDTH = 32
X = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), dtype=np.float32) / WIDTH**0.5
CASES = {}


def case(name, unit, size):
    """Registers ``prepare(size, folder)``, which returns the call to measure."""

    def register(prepare):
        CASES[name] = unit, size, prepare
        return prepare

    return register


def names(count):
    return [f"model.layers.{number}.mlp.up_proj.weight" for number in range(count)]


def rows(count):
    return np.tile(X, (count // WIDTH, 128))


def command(*arguments):
    def run():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            app(list(map(str, arguments)), standalone_mode=False)

    return run


@case("quantize, dequantize, error", "rows", 128)
def round_trip(size, _):
    x = rows(size)
    return lambda: aq.error(x, aq.quantize(x, "int8-row").dequantize())


@case("matmul", "rows", 128)
def matmul(size, _):
    x = rows(size)
    return partial(aq.matmul, x[:8], aq.quantize(x, "int8-row"))


@case("save, load", "tensors", 100)
def save_and_load(size, folder):
    tensors = dict.fromkeys(names(size), aq.quantize(X, "int8-row"))
    return lambda: (aq.save(folder / "x.safetensors", tensors), aq.load(folder / "x.safetensors"))


@case("Observer.update", "batches", 20)
def observer_batches(size, _):
    observer = aq.observer("percentile", "int8")
    return lambda: [observer.update(X) for _ in range(size)]


@case("Observer.update, params", "channels", 512)
def observer_channels(size, _):
    x = np.tile(X, (1, size // WIDTH))
    return lambda: aq.observer("percentile", "int8-ch1").update(x).update(x).params()


@case("FP8Quantizer.quantize", "calls", 50)
def fp8_calls(size, _):
    quantizer = aq.FP8Quantizer()
    return lambda: [quantizer.quantize(X) for _ in range(size)]


def calibrated(size, config=None):
    quantizer = aq.ModelQuantizer(config)
    with quantizer.calibration():
        for name in names(size):
            quantizer.calibrate(name, X)
    return quantizer


@case("ModelQuantizer.calibrate, save", "layers", 100)
def calibrate(size, folder):
    return lambda: calibrated(size).save(folder / "x.safetensors")


@case("ModelQuantizer.load", "layers", 500)
def load_calibration(size, folder):
    calibrated(size).save(folder / "x.safetensors")
    return partial(aq.ModelQuantizer().load, folder / "x.safetensors")


@case("ModelQuantizer.quantize_tensor", "layers and rules", 200)
def layer_rules(size, _):
    rules = {name: {"symmetric": False} for name in names(size)[::2]}
    quantizer = aq.ModelQuantizer(aq.QuantizationConfig(layer_configs=rules))
    return lambda: [quantizer.quantize_tensor(X, name) for name in names(size)]


@case("Recipe.assign", "layers and rules", 100)
def recipe_rules(size, _):
    return partial(aq.Recipe("int8", dict.fromkeys(names(size), "int4")).assign, names(size))


def checkpoint(size, folder, shards=False):
    (model := folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    if not shards:
        save_file(dict.fromkeys(names(size), X), model / "model.safetensors")
        return model
    places = {name: f"model-{at:05}.safetensors" for at, name in enumerate(names(size))}
    for name, shard in places.items():
        save_file({name: X}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return model


def quantizing(source, output, scheme="int8-row", **options):
    return partial(aq.quantize_checkpoint, source, output, scheme, method="minmax", **options)


def quantized(size, folder, scheme="int8-row"):
    quantizing(checkpoint(size, folder), folder / "q", scheme)()
    return folder / "q"


@case("quantize_checkpoint", "tensors", 100)
def checkpoint_tensors(size, folder):
    return quantizing(checkpoint(size, folder), folder / "q")


@case("quantize_checkpoint, sharded", "shards", 40)
def checkpoint_shards(size, folder):
    return quantizing(checkpoint(size, folder, shards=True), folder / "q", shard_size=X.size * 2)


@case("quantize_checkpoint, ignoring", "tensors and patterns", 100)
def checkpoint_patterns(size, folder):
    return quantizing(checkpoint(size, folder), folder / "q", ignore=names(size)[::2])


@case("dequantize_checkpoint", "tensors", 100)
def dequantize(size, folder):
    return partial(aq.dequantize_checkpoint, quantized(size, folder), folder / "back")


@case("load, mixed schemes", "tensors", 60)
def load_mixed(size, folder):
    recipe = aq.Recipe("int8-row", {r"re:.*[02468]\.mlp": "int4-row"})
    return partial(aq.load, quantized(size, folder, recipe))


@case("anyquant inspect", "tensors", 100)
def inspect(size, folder):
    return command("inspect", quantized(size, folder))


@case("anyquant compare", "tensors", 100)
def compare(size, folder):
    return command("compare", folder / "model", quantized(size, folder))


@case("anyquant compare --schemes", "tensors", 50)
def compare_schemes(size, folder):
    model = checkpoint(size, folder)
    return command("compare", model, "--schemes", "int8-row", "--method", "minmax")


def llama(layers, tokens, folder):
    (model := folder / "model").mkdir()
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"]
    matrices += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    block = dict.fromkeys(matrices, X) | {"input_layernorm": X[0], "post_attention_layernorm": X[0]}
    tensors = {f"layers.{at}.{name}": x for at in range(layers) for name, x in block.items()}
    tensors |= {"norm": X[0], "embed_tokens": np.resize(X, (tokens, WIDTH))}
    save_file({f"model.{k}.weight": x for k, x in tensors.items()}, model / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": tokens}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 1, "tie_word_embeddings": True}
    config |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-6}
    (model / "config.json").write_text(json.dumps(config))
    words = list(map(str, range(tokens)))
    merges = [[word[:-1], word[-1]] for word in words[10:]]
    bpe = {"type": "BPE", "vocab": {word: int(word) for word in words}, "merges": merges}
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    tokenizer = {"model": bpe, "pre_tokenizer": level, "decoder": level, "added_tokens": []}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def through_gguf(model, output):
    return lambda: (aq.quantize_checkpoint(model, output, "fp16"), aq.load(output))


@case("quantize_checkpoint, load: GGUF", "blocks", 10)
def gguf_blocks(size, folder):
    return through_gguf(llama(size, 64, folder), folder / "q.gguf")


@case("quantize_checkpoint, load: GGUF vocabulary", "tokens", 15_000)
def gguf_vocabulary(size, folder):
    return through_gguf(llama(1, size, folder), folder / "q.gguf")


def onnx_chain(size, folder, shared=False):
    weights = ["w"] * size if shared else [f"w{at}" for at in range(size)]
    nodes = [
        helper.make_node("MatMul", [f"x{at}", weight], [f"x{at + 1}"])
        for at, weight in enumerate(weights)
    ]
    first, last = (
        helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, ["N", WIDTH])
        for at in (0, size)
    )
    constants = [numpy_helper.from_array(X, name) for name in dict.fromkeys(weights)]
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@case("quantize_checkpoint, ONNX", "nodes", 100)
def onnx_nodes(size, folder):
    return quantizing(onnx_chain(size, folder), folder / "q.onnx")


@case("quantize_checkpoint, ONNX with one weight", "nodes", 300)
def onnx_readers(size, folder):
    return quantizing(onnx_chain(size, folder, shared=True), folder / "q.onnx")


def network(size):
    torch.manual_seed(0)
    blocks = [(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH)) for _ in range(size)]
    return torch.nn.Sequential(*(torch.nn.Sequential(*block) for block in blocks))


def quantizing_model(size, method="minmax", batches=0, **options):
    data = [torch.from_numpy(X)] * batches or None
    model = network(size)
    return partial(aq.quantize_model, model, "int8-row", method=method, calibration=data, **options)


@case("quantize_model", "layers", 50)
def model_layers(size, _):
    return quantizing_model(size)


@case("quantize_model, static inputs", "layers", 30)
def model_static(size, _):
    return quantizing_model(size, batches=1, activations="int8")


@case("quantize_model, GPTQ", "layers", 20)
def model_gptq(size, _):
    return quantizing_model(size, "gptq", batches=1)


@case("quantize_model, GPTQ on more data", "batches", 20)
def model_batches(size, _):
    return quantizing_model(4, "gptq", batches=size)


@case("save_model, load_model", "layers", 50)
def model_files(size, folder):
    model, blank, path = quantizing_model(size)(), network(size), folder / "x.safetensors"
    return lambda: (aq.save_model(model, path), aq.load_model(blank, path))


@case("prepare_qat, convert_model", "layers", 50)
def qat(size, _):
    model = network(size)
    return lambda: aq.convert_model(aq.prepare_qat(model, "int8-row"))


@case("prepare_fp8", "layers", 50)
def fp8_training(size, _):
    return partial(aq.prepare_fp8, network(size))


def cpu_seconds(call):
    gc.collect()
    gc.disable()  # a full collection costs more than some calls, and comes at random
    start = time.process_time()
    call()
    seconds = time.process_time() - start
    gc.enable()
    return seconds


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def least(measure, prepare, size, runs):
    found = math.inf
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            found = min(found, measure(prepare(size, Path(folder))))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure the calls whose name holds this")
    parser.add_argument("--scale", type=int, default=1, help="multiply every size by this")
    parser.add_argument("--memory", action="store_true", help="measure tracemalloc's peak instead")
    arguments = parser.parse_args()
    measure, unit = (peak_megabytes, "MB") if arguments.memory else (cpu_seconds, "CPU s")
    warnings.simplefilter("ignore", aq.AnyquantWarning)
    aq.set_num_threads(1)
    torch.set_num_threads(1)
    print(f"{processor()}, one thread\n")
    print(f"| call | size | {unit} | at ten times the size | ratio |\n|---|---|---|---|---|")
    for name, (parts, size, prepare) in CASES.items():
        if arguments.only in name:
            size *= arguments.scale
            small = least(measure, prepare, size, runs=3)  # the first also loads the kernels
            large = least(measure, prepare, 10 * size, runs=1)
            cells = f"{small:.3f} | {large:.3f} | {large / small:.1f}"
            print(f"| {name} | {size:,} {parts} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
