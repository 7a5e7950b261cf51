"""Rewrites keep a model's function, in memory and in a checkpoint."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import anyquant as aq
import anyquant.extend as ax
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.evaluation.verification.verdict import verify_output
from anyquant_plugins.models.evaluation.weight_errors import compare_output
from samples import contents
from tiny_models import SIZES, load_float32, write_language_model, write_text

pytestmark = [
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning"),
]

IDS = torch.randint(3, 60, (2, 16), generator=torch.Generator().manual_seed(0))
EXACT = aq.Scheme(aq.Int(16), block=(None,), scale_dtype="float32")


def with_uneven_vectors(model):
    """A new model's gains are 1 and its biases 0, which would hide a forgotten one."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.5 * torch.rand_like(tensor)
    return model.eval()


def language_model(kind, **config):
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 48, "num_attention_heads": 4, "head_dim": 12} | config
    return with_uneven_vectors(
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes))
    )


def distance(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


class Listing(ax.Rewrite):
    def rewrite(self, streams):
        self.rotatable, self.scalable = streams.rotatable, streams.scalable


@pytest.mark.parametrize(
    ("kind", "residual", "values"),
    [
        ("llama", True, 2),
        ("qwen2", True, 2),  # biases
        ("gemma", True, 2),  # a gain of 1 + weight
        ("gpt2", True, 0),  # LayerNorm, transposed weights, and fused values
        ("olmo", True, 2),  # norms without weights
        ("gemma2", False, 2),  # a norm after each branch
        ("mixtral", False, 2),  # experts that are not layers
    ],
)
def test_rotating_keeps_the_logits(kind, residual, values):
    model, listing = language_model(kind, tie_word_embeddings=True), Listing()
    expected, embedding = model(IDS).logits, model.get_input_embeddings().weight.clone()
    aq.quantize_model(model, EXACT, method=[listing, "rotate", "minmax"])
    assert [stream.block for stream in listing.rotatable] == [48] * residual + [12] * values
    assert distance(model(IDS).logits, expected) < 1e-3
    assert (distance(model.get_input_embeddings().weight, embedding) > 1) == residual
    assert model.config.tie_word_embeddings != residual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotating_helps_activations_that_have_an_outlier_channel(dtype):
    model = language_model("llama")
    model.model.embed_tokens.weight.data[:, 5] = 20
    model.model.norm.weight.data[5] = 0
    expected, model = model(IDS).logits, model.to(dtype)
    plain, rotated = (
        aq.quantize_model(copy.deepcopy(model), EXACT, activations="int5-row", method=method)
        for method in ("minmax", "rotate,minmax")
    )
    assert rotated.model.norm.weight.dtype == dtype
    assert distance(rotated(IDS).logits, expected) < 0.6 * distance(plain(IDS).logits, expected)


def test_the_cost_of_untying_is_told_and_the_saved_model_loads(tmp_path):
    model = language_model("llama", tie_word_embeddings=True)
    with pytest.warns(aq.AnyquantWarning, match="unties lm_head from .* adds 3,072 weights"):
        aq.quantize_model(model, "int8-row", method="rotate")
    aq.save_model(model, tmp_path / "model.safetensors")
    loaded = language_model("llama", tie_word_embeddings=True)
    aq.load_model(loaded, tmp_path / "model.safetensors").tie_weights()
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    other = language_model("llama", tie_word_embeddings=True, intermediate_size=32)
    with pytest.raises(aq.CheckpointError):
        aq.load_model(other, tmp_path / "model.safetensors")
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert other.config.tie_word_embeddings


def test_a_rewrite_that_changes_the_function_is_refused_and_the_model_is_kept():
    class Shear(ax.Rewrite):
        def rewrite(self, streams):
            streams.rotatable[1].rotate(np.triu(np.ones((12, 12))))

    model = language_model("llama")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(aq.PluginError, match=r"Shear would change the output of .*o_proj"):
        aq.quantize_model(model, "int8-row", method=Shear)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda streams: streams.rotatable[0].rotate(np.eye(5)), "divides 48"),
        (lambda streams: streams.rotatable[0].scale(np.ones(48)), "Streams.scalable"),
        (lambda streams: streams.scalable[0].rotate(np.eye(4)), "Streams.rotatable"),
        (lambda streams: streams.scalable[0].scale(np.zeros(48)), "48 positive"),
    ],
)
def test_an_impossible_change_is_named(change, message):
    rewrite = type("Mine", (ax.Rewrite,), {"rewrite": staticmethod(change)})
    with pytest.raises(aq.PluginError, match=message):
        aq.quantize_model(language_model("llama"), "int8-row", method=rewrite)


def test_a_stream_that_an_idle_module_may_use_is_left_alone():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.usual, self.rare = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return (self.rare if len(x) == 1 else self.usual)(self.first(x).relu())

    listing = Listing()
    aq.quantize_model(Routed(), "int8-row", method=[listing, "mse"], calibration=[torch.ones(4, 8)])
    assert listing.scalable == []


def uneven_convolutions():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 9, 10)),
    )
    factors = torch.logspace(-1.2, 1.2, 16)
    model[3].weight.data *= factors[:, None, None, None]
    model[3].bias.data *= factors
    model[5].weight.data /= factors[:, None, None]
    return model.eval(), list(torch.randn(4, 8, 3, 10, 10))


@pytest.mark.parametrize(
    ("scheme", "activations"), [(EXACT, None), ("int8", "int8-asym"), ("int4-row", None)]
)
def test_equalizing_lowers_the_error_of_convolutions(scheme, activations):
    (model, batches), listing = uneven_convolutions(), Listing()
    x, options = torch.randn(32, 3, 10, 10), {"activations": activations, "calibration": batches}
    equalized = aq.quantize_model(
        copy.deepcopy(model), scheme, method=[listing, "equalize", "minmax"], **options
    )
    assert [stream.producers for stream in listing.scalable] == [("1",), ("3",), ("5",)]
    error = distance(equalized(x), model(x))
    if scheme is EXACT:
        assert error < 1e-3
    else:
        options["calibration"] = batches if activations else None
        plain = aq.quantize_model(copy.deepcopy(model), scheme, method="minmax", **options)
        assert error < 0.5 * distance(plain(x), model(x))


@pytest.mark.parametrize("groups", [1, 4])
def test_bias_correction_removes_the_mean_error_before_a_batch_norm(groups):
    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(8, 8, 1, groups=groups, bias=False)
            self.norm = nn.BatchNorm2d(8)

        def forward(self, x):
            return self.norm(self.conv(x))

    torch.manual_seed(0)
    model, x = Unit().eval(), torch.rand(16, 8, 4, 4) + 1
    expected = model(x).mean((0, 2, 3))
    aq.quantize_model(model, "int2", method="equalize,minmax", calibration=[x])
    torch.testing.assert_close(model(x).mean((0, 2, 3)), expected, atol=1e-5, rtol=0)


def test_a_plain_module_needs_a_batch():
    with pytest.raises(aq.CalibrationError, match="needs a batch"):
        aq.quantize_model(nn.Linear(8, 8), "int8-row", method="rotate")


@pytest.mark.parametrize(
    ("kind", "tied", "calibrated"),
    [("llama", True, False), ("llama", False, True), ("gpt2", True, True)],
)
def test_a_rotated_checkpoint_loads_and_verifies(tmp_path, kind, tied, calibrated):
    source = write_language_model(tmp_path / "m", kind, tie_word_embeddings=tied)
    data = {"calibration": write_text(tmp_path / "text"), "samples": 4, "seq_len": 16}
    before, output = contents(source), tmp_path / "out"
    report = aq.quantize_checkpoint(
        source, output, "int8-row", method="rotate", **data if calibrated else {}
    )
    assert report.method == ("rotate,compensated" if calibrated else "rotate,mse")
    assert any("unties" in notice for notice in report.notices) == tied
    assert not json.loads((output / "config.json").read_text())["tie_word_embeddings"]
    assert contents(source) == before
    loaded = aq.load_pretrained(output, dtype="float32") if kind == "gpt2" else load_float32(output)
    assert distance(loaded(IDS).logits, load_float32(source)(IDS).logits) < 0.06
    result = verify_output(open_checkpoint(source), str(output), lambda *_: None)
    assert (result.status, result.problems) == ("passed", [])
    assert result.tensors["rewritten"] > 10
    with pytest.raises(aq.CheckpointError, match="anyquant evaluate"):
        compare_output(str(source), str(output), lambda *_: None)


@pytest.mark.parametrize(
    ("tied", "options", "method"),
    [
        (False, {"activations": "int8-row"}, "rotate,compensated"),
        (True, {"activations": "int8-row"}, "compensated"),
        (False, {"activations": "fp8_e4m3-row"}, "compensated"),
        (False, {"activations": "int8-row", "method": "gptq"}, "gptq"),
    ],
)
def test_rotating_is_the_default_only_where_it_wins_for_free(tmp_path, tied, options, method):
    source = write_language_model(tmp_path / "m", tie_word_embeddings=tied)
    data = {"calibration": write_text(tmp_path / "text"), "samples": 2, "seq_len": 16}
    assert aq.quantize_checkpoint(source, tmp_path / "out", **data, **options).method == method
    model = aq.quantize_model(load_float32(source), calibration=[IDS], **options)
    moved = distance(model.lm_head.weight, load_float32(source).lm_head.weight)
    assert (moved > 1) == ("rotate" in method)


def test_equalizing_is_the_default_for_convolutions_with_static_activations():
    (model, batches), x = uneven_convolutions(), torch.randn(8, 3, 10, 10)
    default, equalized, plain = (
        aq.quantize_model(copy.deepcopy(model), activations="int8", calibration=batches, method=own)
        for own in (None, "equalize", "compensated")
    )
    assert torch.equal(default(x), equalized(x))
    assert distance(default(x), model(x)) < distance(plain(x), model(x))
