"""Where several config groups target one layer, anyquant reads the one that the library applies."""

import json
from collections import OrderedDict

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "compressed_tensors")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "targets",
    [
        ["re:.*proj", "re:.*down_proj"],
        ["re:.*proj", r"re:(.*\.)?down_proj$"],
        ["re:.*proj", "re:.*proj"],
        ["re:.*proj", "down_proj"],
        ["Linear", "re:down.*"],
        ["Linear", "Linear"],
    ],
    ids=" ".join,
)
def test_the_group_is_the_one_that_compressed_tensors_chooses(tmp_path, targets, order):
    groups = {
        f"group_{bits}": {
            "targets": [target],
            "weights": {"num_bits": bits, "type": "int", "strategy": "channel", "symmetric": True},
        }
        for bits, target in zip((4, 8), targets[::order], strict=True)
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    config |= {"config_groups": groups, "quantization_status": "compressed"}
    model = torch.nn.Sequential(OrderedDict(down_proj=torch.nn.Linear(32, 8)))
    apply_quantization_config(model, QuantizationConfig.model_validate(config))
    tensors = {"weight": torch.ones(8, 32, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    save_file({f"down_proj.{k}": v for k, v in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    bits = model.down_proj.quantization_scheme.weights.num_bits
    assert str(aq.load(tmp_path)["down_proj.weight"].scheme) == f"int{bits}-row"
