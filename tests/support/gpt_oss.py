"""A tiny gpt-oss with random MXFP4 experts, in the layout of its release."""

import json

import numpy as np

import anyquant as aq
from tiny_models import write_language_model


def write_gpt_oss(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_local_experts": 4}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    write_language_model(folder, "gpt_oss", num_experts_per_tok=2, rope_parameters=rope, **sizes)
    tensors, rng = aq.load(folder), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (*grid, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(120, 123, grid, np.uint8)
        bias = tensors[f"{name}_bias"]
        tensors[f"{name}_bias"] = rng.normal(0, 0.3, bias.shape).astype(bias.dtype)
    aq.save(folder / "model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": []}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
