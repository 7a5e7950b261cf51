"""The toolkit for models and checkpoints, which is one plugin of the tensor library.

This module lists its entries. Every program imports it, so it names them and imports none.
Within a kind, later entries are asked first.
"""

import pkgutil
from functools import partial

from anyquant.registry.hookspecs import Declare, Register, hookimpl
from anyquant_plugins.models import hookspecs


@hookimpl
def anyquant_kinds(declare: Declare) -> None:
    declare(hookspecs)


@hookimpl
def anyquant_tensor_files(register: Register) -> None:
    register("checkpoints", f"{__name__}.checkpoint.dequantize:read_tensors")


@hookimpl
def anyquant_layer_methods(register: Register) -> None:
    register("gptq", f"{__name__}.calibration.methods.gptq:Gptq")
    register("awq", f"{__name__}.calibration.methods.equalization:Awq")
    register("smoothquant", f"{__name__}.calibration.methods.equalization:SmoothQuant")
    register("compensated", f"{__name__}.calibration.methods.compensated:Compensated")


@hookimpl
def anyquant_block_methods(register: Register) -> None:
    register("tuned", f"{__name__}.calibration.methods.tuned:Tuned")


@hookimpl
def anyquant_rewrites(register: Register) -> None:
    register("rotate", f"{__name__}.calibration.methods.rotate:Rotate")
    register("equalize", f"{__name__}.calibration.methods.cross_layer:Equalize")


@hookimpl
def anyquant_sources(register: Register) -> None:
    register("hub", f"{__name__}.hub.source:fetch")


@hookimpl
def anyquant_readers(register: Register) -> None:
    register("anyquant", f"{__name__}.checkpoint.sources.native:read_native")
    register("array-files", f"{__name__}.formats.array_files.reader:read_checkpoint")
    register("block-fp8", f"{__name__}.formats.low_floats.block_fp8:read_checkpoint")
    register("modelopt", f"{__name__}.formats.low_floats.modelopt:read_checkpoint")
    register("mxfp4", f"{__name__}.formats.low_floats.gpt_oss:read_checkpoint")
    register("bitsandbytes", f"{__name__}.formats.bitsandbytes:read_checkpoint")
    register("gptq", f"{__name__}.formats.gptq.reader:read_checkpoint")
    register("mlx", f"{__name__}.formats.mlx.reader:read_checkpoint")
    register("compressed-tensors", f"{__name__}.formats.compressed_tensors.reader:read_checkpoint")
    register("gguf", f"{__name__}.formats.gguf:read")
    register("onnx", f"{__name__}.formats.onnx:read")


@hookimpl
def anyquant_corpus_readers(register: Register) -> None:
    register("text-and-records", f"{__name__}.data.file:read_corpus")
    register("images-and-audio", f"{__name__}.data.media:read_media")


@hookimpl
def anyquant_conventions(register: Register) -> None:
    register("model-folders", f"{__name__}.libraries.model_folders:CONVENTIONS")
    register("peft", f"{__name__}.libraries.peft:CONVENTIONS")
    register("torch-libraries", f"{__name__}.libraries.timm_and_diffusers:CONVENTIONS")
    register("transformers", f"{__name__}.libraries.transformers.conventions:CONVENTIONS")


@hookimpl
def anyquant_loaders(register: Register) -> None:
    register("transformers", f"{__name__}.libraries.transformers:load")
    register("torch-libraries", f"{__name__}.libraries.timm_and_diffusers:load")
    register("onnxruntime", f"{__name__}.formats.onnx:runnable_model")


@hookimpl
def anyquant_runtimes(register: Register) -> None:
    register("anyquant", f"{__name__}.checkpoint.exporters.native:RUNTIME")
    register("vllm", f"{__name__}.formats.compressed_tensors.in_vllm:RUNTIME")
    register("llama.cpp", f"{__name__}.formats.gguf:RUNTIME")
    register("mlx", f"{__name__}.formats.mlx:RUNTIME")
    register("onnxruntime", f"{__name__}.formats.onnx:RUNTIME")
    register("torch-libraries", f"{__name__}.libraries.timm_and_diffusers:RUNTIME")
    register("transformers", f"{__name__}.libraries.transformers:RUNTIME")


@hookimpl
def anyquant_exporters(register: Register) -> None:
    register("anyquant", f"{__name__}.checkpoint.exporters.native:EXPORTER")
    register(
        "compressed-tensors",
        f"{__name__}.formats.compressed_tensors.exporter:EXPORTER",
        aliases=["compressed_tensors"],
    )
    register("gptq", f"{__name__}.formats.gptq.exporter:GPTQ_EXPORTER")
    register("awq", f"{__name__}.formats.gptq.exporter:AWQ_EXPORTER")
    register("mlx", f"{__name__}.formats.mlx.exporter:EXPORTER")
    register("gguf", partial(_call, f"{__name__}.formats.gguf:exporter"))
    register("onnx", partial(_call, f"{__name__}.formats.onnx:exporter"))


def _call(function: str) -> object:
    return pkgutil.resolve_name(function)()
