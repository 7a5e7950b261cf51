"""Packed models with peft, accelerate's offloading, the meta device and tensor subclasses."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import anyquant as aq
from training_runs import PREPARATIONS, assert_equal

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(12).reshape(2, 6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    head = nn.Sequential(OrderedDict(tanh=nn.Tanh(), dense=nn.Linear(32, 8)))
    return nn.Sequential(OrderedDict(body=nn.Linear(32, 32), head=head))


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.needs("peft")
@pytest.mark.parametrize("activations", [None, "int8-row"])
@pytest.mark.parametrize("saved", ["dense", "head"])
def test_peft_s_modules_to_save_train_as_float_layers(saved, activations):
    import peft

    base = aq.quantize_model(mlp(), "int8-row", activations=activations)
    decoded = base.head.dense.weight_quantizer.tensor.dequantize()
    config = peft.LoraConfig(target_modules=["body"], modules_to_save=[saved])
    model, fresh = (peft.get_peft_model(own, config) for own in (copy.deepcopy(base), base))
    key = "base_model.model.head.dense.weight"
    assert torch.equal(peft.get_peft_model_state_dict(model)[key], decoded)
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    state = peft.get_peft_model_state_dict(model)
    assert not torch.equal(state[key], decoded)
    peft.set_peft_model_state_dict(fresh, state)
    assert torch.equal(fresh(X), model(X))


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("activations", [None, "int8-asym", "int8-row"])
def test_an_offloaded_model_gives_the_same_outputs(activations, buffers):
    import accelerate

    model = aq.quantize_model(mlp(), "int8-row", activations=activations, calibration=[X])
    expected = model(X)
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=buffers)
    for _ in range(2):
        torch.testing.assert_close(model(X), expected)


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_runs_from_disk(tied, tmp_path):
    import accelerate

    model = aq.quantize_model(llama(tie_word_embeddings=tied), "int4-g32", include="*embed*")
    expected = model(TOKENS).logits
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"), offload_buffers=True)
    torch.testing.assert_close(model(TOKENS).logits, expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("include", [(), "*embed*"])
def test_a_saved_model_loads_into_one_on_the_meta_device(include, tied, tmp_path):
    model = llama(tie_word_embeddings=tied)
    aq.quantize_model(model, "int8-row", activations="int8", calibration=[TOKENS], include=include)
    aq.save_model(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = llama(tie_word_embeddings=tied)
    aq.load_model(empty, tmp_path / "model.safetensors")
    assert_equal(empty(TOKENS).logits, model(TOKENS).logits)
    assert dict(empty.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert not any(buffer.is_meta for buffer in empty.buffers())


def test_a_checkpoint_loads_into_a_model_on_the_meta_device(tmp_path):
    aq.save(tmp_path / "float.safetensors", mlp().state_dict())
    aq.quantize_checkpoint(tmp_path / "float.safetensors", tmp_path / "out.safetensors", "int4-g32")
    with torch.device("meta"):
        empty = mlp()
    models = [aq.load_model(model, tmp_path / "out.safetensors") for model in (empty, mlp())]
    assert_equal(models[0](X), models[1](X))


def test_a_meta_buffer_that_no_state_holds_is_named():
    state = aq.quantize_model(mlp(), "int8-row").state_dict()
    with torch.device("meta"):
        empty = mlp()
        empty.register_buffer("table", torch.ones(4), persistent=False)
    with pytest.raises(aq.CheckpointError, match=r"table is on the meta device.*init_empty"):
        aq.load_model(empty, state)
    assert type(empty[0]) is nn.Linear
    assert empty.table.is_meta
    with pytest.raises(aq.DTypeError, match="has no values"):
        aq.quantize_model(empty, "int8-row")


def test_a_weight_is_multiplied_packed_whoever_reads_it(monkeypatch):
    layer = aq.quantize_model(nn.Linear(32, 8, bias=False), "int8-row")
    monkeypatch.setattr(layer.weight_quantizer, "forward", None)
    assert_equal(X @ layer.weight.T, layer(X))


def test_a_packed_weight_can_start_a_parameter():
    layer = aq.quantize_model(nn.Linear(32, 8), "int8-row")
    expected = layer.weight_quantizer.tensor.dequantize()
    for values in (layer.weight, layer.weight.detach().clone(), layer.weight.data):
        parameter = nn.Parameter(values)
        (X @ parameter.T).sum().backward()
        assert torch.equal(parameter, expected)
        torch.testing.assert_close(parameter.grad, X.sum(0).expand(8, 32))


class Image(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["packed", "static"])
def test_a_convolution_takes_a_tensor_subclass(kind):
    prepare = PREPARATIONS.get(kind, lambda model: aq.quantize_model(model, "int8-row"))
    layer, x = prepare(nn.Conv1d(4, 8, 3)), X.reshape(16, 4, 32)
    expected = layer(x)
    assert torch.equal(layer.eval()(x.as_subclass(Image)), expected)
