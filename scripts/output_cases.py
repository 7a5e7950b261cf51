"""The cases that same_outputs.py compares, and the process that runs them on one side.

The cases use only public calls, so that they run on any revision. Libraries are imported inside
the functions, because same_outputs.py imports this file for the names of the cases.
"""

import dataclasses
import json
import shutil
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

TEXT = {"calibration": "text.txt", "samples": 4, "seq_len": 32}
BATCHES = {"calibration": "batches"}
FEEDS = {"calibration": "feeds.npz"}
NATIVE = {"format": "anyquant"}
RULES = {"rules": {"down_proj": "int8-row", "layers.0.self_attn.o_proj": None}}
TIED_RULES = {"rules": {"lm_head": "int8-row", "embed_tokens": "int8-row"}}


def checkpoint(model: str, scheme: str | None, output: str = "out", **options: Any) -> Any:
    """A call of quantize_checkpoint. With ``dequantize``, its output is then dequantized."""
    return "checkpoint", model, scheme, output, options


def gguf(model: str, scheme: str | None, **options: Any) -> Any:
    return checkpoint(model, scheme, "out.gguf", **options)


def onnx(model: str, scheme: str | None, **options: Any) -> Any:
    return checkpoint(f"{model}.onnx", scheme, "out.onnx", **options)


def in_memory(
    model: str, scheme: str, export: str | None = "compressed-tensors", **options: Any
) -> Any:
    """Calls of quantize_model, save_model and, if ``export`` names a format, export_model."""
    return "in memory", model, scheme, export, options


CASES = {
    "ct-default": checkpoint("llama", None, dequantize=True),
    "ct-float32": checkpoint("llama-float32", "int4-asym-g32"),
    "ct-tied": checkpoint("llama-tied", "int8-row"),
    "ct-experts": checkpoint("experts", "int4-g32"),
    "ct-recipe": checkpoint("llama", "int4-g32", **RULES),
    "ct-ignore-include": checkpoint("llama", "int4-g32", ignore=["q_proj"], include=["lm_head"]),
    "ct-shards": checkpoint("llama", "int4-g32", shard_size=60_000, dequantize=True),
    "ct-mxfp4": checkpoint("llama", "mxfp4"),
    "ct-nvfp4-mse": checkpoint("llama", "nvfp4", method="mse", dequantize=True),
    "ct-nvfp4-minmax": checkpoint("llama", "nvfp4", method="minmax"),
    "ct-nvfp4-ignore": checkpoint("llama", "nvfp4", ignore=["k_proj"]),
    "ct-dynamic-int8": checkpoint("llama", "int8-row", activations="int8-row"),
    "ct-dynamic-fp8": checkpoint("llama", "fp8_e4m3-row", activations="fp8_e4m3-row"),
    "ct-calibrated": checkpoint("llama", "int4-g32", **TEXT),
    "ct-calibrated-gptq-tied": checkpoint("llama-tied-float32", "int4-g32", method="gptq", **TEXT),
    "ct-calibrated-awq": checkpoint("llama", "int4-asym-g32", method="awq", **TEXT),
    "ct-calibrated-recipe": checkpoint("llama", "int4-g32", ignore=["q_proj"], **RULES, **TEXT),
    "ct-calibrated-nvfp4": checkpoint("llama", "nvfp4", **TEXT),
    "ct-calibrated-dynamic": checkpoint("llama", "int8-row", activations="int8-row", **TEXT),
    "ct-calibrated-static": checkpoint("llama", "int8-row", activations="int8-asym", **TEXT),
    "ct-calibrated-static-fp8": checkpoint("llama", "fp8_e4m3", activations="fp8_e4m3", **TEXT),
    "ct-calibrated-bits": checkpoint("llama", "int4-g32", bits=5.5, **TEXT),
    "anyquant-default": checkpoint("llama", None, dequantize=True, **NATIVE),
    "anyquant-file": checkpoint("llama-float32", "nf4", "out.safetensors", **NATIVE),
    "anyquant-tied": checkpoint("llama-tied", "int4-g32", include=["embed_tokens"], **NATIVE),
    "anyquant-gpt2": checkpoint("gpt2", "int4-g32", dequantize=True, **NATIVE),
    "anyquant-experts": checkpoint("experts", "int4-g32", **NATIVE),
    "anyquant-experts-nvfp4": checkpoint("experts", "nvfp4", **NATIVE),
    "anyquant-shards": checkpoint("llama", "int3-g32", shard_size=60_000, **RULES, **NATIVE),
    "anyquant-nvfp4": checkpoint("llama", "nvfp4", **NATIVE),
    "anyquant-calibrated": checkpoint("llama-float32", "int4-g32", **TEXT, **NATIVE),
    "anyquant-calibrated-gpt2": checkpoint("gpt2", "int4-g32", **TEXT, **NATIVE),
    "anyquant-calibrated-bits": checkpoint("llama", "int4-g32", bits=4.0, **TEXT, **NATIVE),
    "gguf-default": gguf("llama", None, dequantize=True),
    "gguf-tied": gguf("llama-tied-float32", "q8_0"),
    "gguf-recipe": gguf("llama", "q4_0", rules={"down_proj": "q8_0"}, ignore=["q_proj"]),
    "gguf-k-quants": gguf("llama-wide", "q4_k"),
    "gguf-calibrated": gguf("llama-tied", "q4_0", **TEXT),
    "onnx-default": onnx("layers", None),
    "onnx-groups": onnx("layers", "int4-asym-g32", include=["table"], ignore=["gemm"]),
    "onnx-float16": onnx("layers-float16", "int8-row", dequantize=True),
    "onnx-calibrated": onnx("layers", None, **FEEDS),
    "onnx-calibrated-percentile": onnx("layers", "int8", observer="percentile", **FEEDS),
    "memory-plain": in_memory("llama", "int4-g32"),
    "memory-recipe": in_memory("llama-float32", "int4-g32", "anyquant", **RULES),
    "memory-gpt2": in_memory("gpt2", "int4-g32", None),
    "memory-tied": in_memory("llama-tied", "int4-g32"),
    "memory-tied-head": in_memory("llama-tied", "int4-g32", None, **TIED_RULES),
    "memory-nvfp4-mse": in_memory("llama", "nvfp4"),
    "memory-nvfp4-minmax": in_memory("llama", "nvfp4", method="minmax"),
    "memory-dynamic": in_memory("llama", "int8-row", activations="int8-row"),
    "memory-calibrated": in_memory("llama-float32", "int4-g32", **BATCHES),
    "memory-calibrated-nvfp4": in_memory("llama", "nvfp4", **BATCHES),
    "memory-calibrated-static": in_memory("llama", "int8-row", activations="int8-asym", **BATCHES),
    "memory-calibrated-kv-cache": in_memory("llama", "int8-row", kv_cache="fp8_e4m3", **BATCHES),
    "memory-calibrated-bits": in_memory("llama", "int4-g32", bits=5.5, **BATCHES),
}


def build(inputs: Path) -> None:
    """Write the tiny random models and their calibration data."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
    import numpy as np
    import torch

    from gguf_models import write_model, write_text
    from onnx_models import layer_inputs, layers

    inputs.mkdir()
    tied, float32 = {"tie_word_embeddings": True}, {"dtype": torch.float32}
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    write_model(inputs / "llama")
    write_model(inputs / "llama-float32", **float32)
    write_model(inputs / "llama-tied", **tied)
    write_model(inputs / "llama-tied-float32", **tied, **float32)
    write_model(inputs / "llama-wide", **wide)
    write_model(inputs / "gpt2", "gpt2", "gpt2", **float32)
    write_model(inputs / "experts", "mixtral", num_local_experts=2)
    write_text(inputs / "text.txt")
    layers(inputs / "layers.onnx")
    layers(inputs / "layers-float16.onnx", "float16")
    np.savez(inputs / "feeds.npz", **layer_inputs())


def run_checkpoint(
    inputs: Path, folder: Path, model: str, scheme: Any, output: str, options: dict[str, Any]
) -> None:
    import anyquant as aq

    dequantize = options.pop("dequantize", False)
    if "calibration" in options:
        options["calibration"] = inputs / options["calibration"]
    report = aq.quantize_checkpoint(inputs / model, folder / output, scheme, **options)
    layers = [dataclasses.asdict(layer) for layer in report.layers]
    for field, value in {"layers": layers, "skipped": report.skipped}.items():
        (folder / f"report-{field}.json").write_text(json.dumps(value, indent=1), encoding="utf-8")
    if dequantize:
        aq.dequantize_checkpoint(folder / output, folder / "dequantized")


def run_in_memory(
    inputs: Path, folder: Path, name: str, scheme: Any, export: str | None, options: dict[str, Any]
) -> None:
    import torch
    import transformers

    import anyquant as aq

    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / name).eval()
    tokens = torch.randint(256, (3, 2, 32), generator=torch.Generator().manual_seed(0))
    if "calibration" in options:
        options["calibration"] = list(tokens[1:])
    aq.quantize_model(model, scheme, **options)
    aq.save_model(model, folder / "saved.safetensors")
    if export:
        aq.export_model(model, folder / "exported", format=export)
    with torch.no_grad():
        (folder / "logits.bin").write_bytes(model(tokens[0]).logits.float().numpy().tobytes())


def is_done(case: str, results: Path) -> bool:
    """Whether the results hold a finished run of the case as it is defined now."""
    stamp = results / f"{case}.done"
    return stamp.exists() and stamp.read_text(encoding="utf-8") == repr(CASES[case])


def check_origin(tree: Path) -> None:
    """Stop if any code came from elsewhere, as an editable install supplies missing modules."""
    for name, module in list(sys.modules.items()):
        ours = name.partition(".")[0] in ("anyquant", "anyquant_backends", "anyquant_plugins")
        if ours and module.__file__ and not Path(module.__file__).is_relative_to(tree):
            sys.exit(f"{name} was imported from {module.__file__}, which is not in {tree}")


def run(tree: Path, inputs: Path, results: Path, cases: list[str]) -> None:
    import anyquant as aq

    aq.set_num_threads(1)
    warnings.simplefilter("ignore", aq.AnyquantWarning)
    warnings.filterwarnings("error", "plugin .* is not loaded", aq.AnyquantWarning)
    for case in cases:
        kind, model, scheme, output, options = CASES[case]
        folder, stamp, options = results / case, results / f"{case}.done", dict(options)
        stamp.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        try:
            if "rules" in options:
                scheme = aq.Recipe(scheme, options.pop("rules"))
            call = run_checkpoint if kind == "checkpoint" else run_in_memory
            call(inputs, folder, model, scheme, output, options)
        except Exception:
            print(f"{case} failed in {tree}:\n{traceback.format_exc()}", file=sys.stderr)
        else:
            check_origin(tree)
            stamp.write_text(repr(CASES[case]), encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build(Path(sys.argv[2]))
    else:
        run(*map(Path, sys.argv[2:5]), sys.argv[5:])
