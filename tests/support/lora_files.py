"""LoRA adapters in peft's layout, for tests that run without peft."""

import json

import numpy as np
from safetensors.numpy import save_file

SHAPES = {
    "model.layers.0.self_attn.q_proj": (64, 64),
    "model.layers.1.mlp.down_proj": (64, 128),
}


def lora_tensors(shapes=SHAPES, use_dora=False):
    random, tensors = np.random.default_rng(0), {}
    for module, (outputs, inputs) in shapes.items():
        parts = {"lora_A.weight": (4, inputs), "lora_B.weight": (outputs, 4)}
        for part, shape in (
            parts | ({"lora_magnitude_vector": outputs} if use_dora else {})
        ).items():
            tensors[f"base_model.model.{module}.{part}"] = random.standard_normal(shape, np.float32)
    return tensors


def write_adapter(folder, shapes=SHAPES, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    tensors = lora_tensors(shapes, config.get("use_dora")) if tensors is None else tensors
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 2} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
