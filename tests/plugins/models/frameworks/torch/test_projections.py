"""Attention and recurrent modules, against Torch's own modules with the decoded weights."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


class Counting(nn.LSTM):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)[0] + 1


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


X, MEMORY = randn(3, 5, 32), randn(3, 7, 32)
PADDING = torch.arange(5) >= torch.tensor([[5], [3], [4]])
PACKED = nn.utils.rnn.pack_padded_sequence(X, [5, 2, 4], batch_first=True, enforce_sorted=False)
attention = partial(nn.MultiheadAttention, 32, 2, batch_first=True)
encoder_layer = partial(nn.TransformerEncoderLayer, 32, 2, 32, 0.0, batch_first=True)
CASES = {
    "self-attention": (attention, (X, X, X, PADDING)),
    "separate": (partial(attention, kdim=16, vdim=32), (X, MEMORY[..., :16], MEMORY)),
    "extra keys": (partial(attention, add_bias_kv=True), (X, MEMORY, MEMORY)),
    "encoder": (lambda: nn.TransformerEncoder(encoder_layer(), 2), (X, None, PADDING)),
    "RNN": (partial(nn.RNN, 32, 16, 2, bias=False), (X,)),
    "LSTM": (partial(nn.LSTM, 32, 32, 2, bidirectional=True, proj_size=16), (PACKED,)),
    "GRU": (partial(nn.GRU, 32, 16, batch_first=True), (X, randn(1, 3, 16))),
    "subclass": (partial(Counting, 32, 16), (X,)),
    "RNNCell": (partial(nn.RNNCell, 32, 16, nonlinearity="relu"), (X[0, 0],)),
    "LSTMCell": (partial(nn.LSTMCell, 32, 16), (X[0], (randn(5, 16), randn(5, 16) / 2))),
    "GRUCell": (partial(nn.GRUCell, 32, 16), (X[0], randn(5, 16))),
}


def built(build):
    torch.manual_seed(0)
    model = build().eval()
    for name, parameter in model.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.1)
    return model


def decoded(model, build):
    plain = build().eval()
    for name, parameter in plain.named_parameters():
        path, _, own = name.rpartition(".")
        parameter.data = getattr(model.get_submodule(path), own).detach().clone()
    return plain


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_every_matrix_is_packed_and_survives_saving_and_copying(case, tmp_path):
    build, arguments = CASES[case]
    original, model = built(build), aq.quantize_model(built(build), "int4-g16", method="minmax")
    assert isinstance(model, type(original))
    assert not [name for name, x in model.named_parameters() if x.ndim == 2]
    plain = decoded(model, build)
    for old, new in zip(original.parameters(), plain.parameters(), strict=True):
        rounded = aq.fake_quantize(old, "int4-g16", method="minmax") if old.ndim == 2 else old
        assert torch.equal(new, rounded)
    expected = plain(*arguments)
    aq.save_model(model, tmp_path / "m.safetensors")
    with torch.device("meta"):
        empty = build().eval()
    other = aq.quantize_model(build().eval(), "int4-g16")
    other.load_state_dict(model.state_dict())
    loaded = aq.load_model(empty, tmp_path / "m.safetensors")
    copies = copy.deepcopy(model).double().float(), pickle.loads(pickle.dumps(model))
    for own in (model, other, loaded, *copies):
        with torch.no_grad():
            assert_same(own(*arguments), expected)
    matrices = [x for x in vars(model).get("_flat_weights", ()) if x.ndim == 2]
    assert not matrices, "a float copy is still held"


@pytest.mark.parametrize("case", ["separate", "encoder", "LSTM", "GRUCell"])
def test_training_keeps_the_parameters_and_converts_to_what_it_simulated(case):
    build, arguments = CASES[case]
    model = built(build)
    before = dict(model.named_parameters())
    aq.prepare_qat(model, "int4-g16")
    assert list(dict(model.named_parameters())) == list(before)
    assert {name for name in model.state_dict() if "quantizer" not in name} == before.keys()
    output = model(*arguments)
    leaves = torch.utils._pytree.tree_leaves(output)
    sum(x.sin().sum() for x in leaves if x is not None and x.requires_grad).backward()
    assert all(x.grad.any() for x in before.values() if x.ndim == 2)
    torch.optim.SGD(before.values(), lr=0.01).step()
    simulated = copy.deepcopy(model)(*arguments)
    assert_same(decoded(model, build)(*arguments), simulated)
    assert_same(aq.convert_model(model)(*arguments), simulated)
    assert not [x for x in model.parameters() if x.ndim == 2]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_takes_torch_s_masks_and_layouts(batch_first, need_weights):
    build = partial(attention, batch_first=batch_first)
    model = aq.quantize_model(built(build), "int8-row")
    plain, causal = decoded(model, build), torch.ones(5, 5, dtype=torch.bool).triu(1)
    x, memory = (own if batch_first else own.transpose(0, 1) for own in (X, MEMORY))
    for arguments, keywords in [
        ((x, x, x), {"attn_mask": causal, "is_causal": True}),
        ((x, x, x), {"attn_mask": causal, "is_causal": True, "key_padding_mask": PADDING}),
        ((x, memory, memory * 2), {"attn_mask": randn(6, 5, 7), "average_attn_weights": False}),
        ((X[0], X[1], X[2]), {"attn_mask": randn(2, 5, 5), "key_padding_mask": randn(5)}),
    ]:
        keywords["need_weights"] = need_weights
        assert_same(model(*arguments, **keywords), plain(*arguments, **keywords))


def test_patterns_and_recipes_name_a_matrix_without_weight():
    model = nn.ModuleDict({"rnn": nn.GRU(32, 32, 2), "attn": attention()})
    recipe = aq.Recipe("int4-g16", {"hh_*": "int8-row"})
    aq.quantize_model(model, recipe, ignore=["ih_l1", "attn"])
    assert model.rnn.hh_l1.weight_quantizer.scheme == aq.get_scheme("int8-row")
    assert model.rnn.ih_l0.weight_quantizer.scheme == aq.get_scheme("int4-g16")
    floats = [name for name, x in model.named_parameters() if x.ndim == 2]
    assert floats == ["rnn.weight_ih_l1", "attn.in_proj_weight", "attn.out_proj.weight"]
    assert type(model.attn) is nn.MultiheadAttention
    assert_same(model.rnn(X), decoded(model.rnn, partial(nn.GRU, 32, 32, 2))(X))
    with pytest.raises(aq.OptionError, match="cannot be set"):
        model.rnn.weight_hh_l0 = nn.Parameter(torch.zeros(96, 32))
    assert not [x for x in aq.quantize_model(nn.LSTM(32, 32)).parameters() if x.ndim == 2]


def test_a_state_with_float_matrices_loads_and_a_wrong_one_changes_nothing():
    model = aq.quantize_model(built(encoder_layer), "int8-row", ignore="in_proj")
    assert "self_attn.in_proj_weight" in model.state_dict()
    assert_same(aq.load_model(encoder_layer().eval(), model.state_dict())(X), model(X))
    state, plain = aq.quantize_model(nn.GRU(32, 16), "int8-row").state_dict(), nn.GRU(32, 16)
    expected, names = plain(X), list(plain.state_dict())
    with pytest.raises(aq.CheckpointError, match="no place for extra"):
        aq.load_model(plain, state | {"extra": X})
    assert type(plain) is nn.GRU
    assert list(plain.state_dict()) == names
    assert_same(plain(X), expected)
    torch.save(plain, io.BytesIO())


def correlated():
    return randn(16, 16, 4) @ randn(4, 32) / 2 + randn(16, 16, 32) / 20


@pytest.mark.parametrize("only", ["in_proj", "out_proj"])
def test_attention_is_fitted_to_its_inputs(only):
    x, others = correlated(), ["linear*", *{"in_proj", "out_proj"} - {only}]
    errors = []
    for options in ({"method": "mse"}, {"method": "gptq", "calibration": [x]}):
        model = aq.quantize_model(built(encoder_layer), "int3-row", ignore=others, **options)
        errors.append((model(x) - built(encoder_layer)(x)).norm())
    assert errors[1] < errors[0] * 0.7


def test_a_recurrent_module_s_first_inputs_are_fitted_and_the_rest_reported():
    x, build = correlated(), partial(nn.GRU, 32, 16, bidirectional=True)
    original, plain = built(build), aq.quantize_model(built(build), "int3-row")
    with pytest.warns(aq.AnyquantWarning, match="without the data: hh_l0, hh_l0_reverse"):
        fitted = aq.quantize_model(built(build), "int3-row", method="gptq", calibration=[x])
    for name in ("weight_ih_l0", "weight_ih_l0_reverse"):
        errors = [x @ (getattr(own, name) - getattr(original, name)).T for own in (fitted, plain)]
        assert errors[0].norm() < errors[1].norm() * 0.7
    with pytest.warns(aq.AnyquantWarning, match="inputs of ih_l0, hh_l0"):
        aq.quantize_model(build(), "int8-row", activations="int8-row")


def test_a_cell_s_inputs_are_rounded():
    build, (x, h) = partial(nn.RNNCell, 32, 16), CASES["GRUCell"][1]
    model = aq.quantize_model(built(build), "int8-row", activations="int4-row")
    rounded = (aq.fake_quantize(own, "int4-row") for own in (x, h))
    assert_same(model(x, h), decoded(model, build)(*rounded))


def test_attention_s_inputs_are_rounded():
    model = aq.quantize_model(built(attention), "int8-row", activations="int4-row")
    plain, x = decoded(model, attention), aq.fake_quantize(X, "int4-row")
    last, plain.out_proj = plain.out_proj, nn.Linear(32, 32)
    plain.out_proj.weight.data, plain.out_proj.bias.data = torch.eye(32), torch.zeros(32)
    assert_same(model(X, X, X)[0], last(aq.fake_quantize(plain(x, x, x)[0], "int4-row")))


def test_a_learned_scale_does_not_start_from_a_cell_s_first_state():
    cell = aq.prepare_qat(nn.GRUCell(32, 16), "int8-row", activations="int8", learn_scales=True)
    cell(X[1], state := cell(X[0]))
    assert cell.hh.input_quantizer.scale < state.abs().max() / 100


def test_a_budget_measures_the_recurrent_weights():
    model = built(partial(nn.GRU, 32, 32))
    model.weight_hh_l0.data /= 100  # Its error then hardly reaches the output.
    with pytest.warns(aq.AnyquantWarning, match="without the data: hh_l0"):
        aq.quantize_model(model, bits=5, calibration=[X])
    sizes = [layer.weight_quantizer.tensor.nbytes for layer in (model.hh_l0, model.ih_l0)]
    assert sizes[0] < sizes[1]
    assert all(x.requires_grad and x.grad is None for x in model.parameters())


def test_attention_compiles_whole():
    model = aq.quantize_model(built(encoder_layer), "int8-row")
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(X), model(X))


@pytest.mark.needs("transformers")
def test_a_checkpoint_export_holds_the_projection_decoded(tmp_path):
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
    config = SiglipVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = SiglipVisionModel(config)
    aq.quantize_model(model, "int8-row", include="attention", ignore="patch_embedding")
    aq.export_model(model, tmp_path / "out")
    saved = aq.load(tmp_path / "out" / "model.safetensors")
    (name,) = (name for name in saved if "in_proj" in name and "bias" not in name)
    owner = model.get_submodule(name.removesuffix(".in_proj_weight"))
    assert torch.equal(torch.as_tensor(saved[name]), owner.in_proj.weight_quantizer())
