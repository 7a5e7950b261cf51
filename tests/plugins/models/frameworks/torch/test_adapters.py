"""Writes to a quantized layer's weight, and models with LoRA adapters."""

import copy
import io
import operator

import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("error::anyquant.AnyquantWarning"),
]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], r=4, init_lora_weights=False)
    return peft.get_peft_model(model, config)


QUANTIZERS = {
    "packed": lambda model: aq.quantize_model(model, "int8-row"),
    "qat": lambda model: aq.prepare_qat(model, "int8-row"),
    "fp8": aq.prepare_fp8,
}
WRITES = {
    "data +=": lambda layer: operator.iadd(layer.weight.data, 1),
    "data =": lambda layer: setattr(layer.weight, "data", torch.ones(32, 32)),
    "weight =": lambda layer: setattr(layer, "weight", torch.ones(32, 32)),
    "copy_": lambda layer: layer.weight.copy_(torch.ones(32, 32)),
    "item": lambda layer: operator.setitem(layer.weight, 0, 1),
    "view": lambda layer: layer.weight.detach().T[2:].zero_(),
    "chunk": lambda layer: layer.weight.chunk(2)[1].mul_(2),
    "init": lambda layer: nn.init.normal_(layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "out": lambda layer: torch.add(torch.ones(32, 32), 1, out=layer.weight),
    "inplace": lambda layer: nn.functional.relu(layer.weight, inplace=True),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("write", WRITES)
def test_no_write_to_a_weight_is_dropped(write, kind, mode):
    layer = QUANTIZERS[kind](mlp())[0]
    with mode(), pytest.raises(aq.OptionError, match="cannot be set or changed in place"):
        WRITES[write](layer)


def test_a_weight_is_read_like_any_tensor():
    layer = aq.quantize_model(mlp(), "int8-row")[0]
    weight, expected, file = layer.weight, layer.weight_quantizer.tensor.dequantize(), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for own in (
        weight.clone(),
        weight + 0,
        copy.deepcopy(weight),
        torch.load(file),
        torch.empty(32, 32).copy_(weight),
    ):
        assert type(own) is torch.Tensor
        assert torch.equal(own.mul_(2), 2 * expected)
    assert repr(weight) == repr(expected)
    assert aq.which_kernels(weight, "int4") == aq.which_kernels(expected, "int4")
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1


@pytest.mark.parametrize("safe", [False, True])
def test_merging_into_a_quantized_model_says_how_to_merge(safe):
    model, x = with_lora(aq.quantize_model(mlp(), "int8-row")), torch.randn(4, 32)
    before = model(x)
    with pytest.raises(aq.OptionError, match=r"float model, call merge_and_unload\(\) there"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(x), before)

    peft, fresh = pytest.importorskip("peft"), with_lora(mlp())
    peft.set_peft_model_state_dict(fresh, peft.get_peft_model_state_dict(model))
    merged = aq.quantize_model(fresh.merge_and_unload(), "int8-row")
    assert aq.error(before, merged(x)).sqnr_db > 35


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_lora_matrices_stay_trainable_floats(kind):
    model = with_lora(mlp())
    lora = {name: each.clone() for name, each in model.named_parameters() if each.requires_grad}
    QUANTIZERS[kind](model)(torch.randn(4, 32)).square().sum().backward()
    rounded = [name for name, each in model.named_modules() if hasattr(each, "weight_quantizer")]
    assert rounded == ["base_model.model.0.base_layer", "base_model.model.2"]
    assert len(lora) == 2
    for name, values in lora.items():
        assert torch.equal(model.get_parameter(name), values)
        assert model.get_parameter(name).grad.any()


def test_lora_matrices_may_still_be_ignored_by_name_and_saved():
    model, x = with_lora(mlp()), torch.randn(64, 32)
    aq.quantize_model(model, "int4-g32", calibration=[x], ignore="*lora*")
    assert torch.equal(aq.load_model(with_lora(mlp()), model.state_dict())(x), model(x))
