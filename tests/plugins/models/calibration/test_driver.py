"""The layer-by-layer engine on tiny models of several architectures."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import anyquant as aq
from anyquant_plugins.models.calibration.driver import Calibrated, Rescaled
from anyquant_plugins.models.calibration.turns import calibrate
from anyquant_plugins.models.frameworks.torch.kinds import kind_of, matrix_of, rows_of
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.policy.budget import within_bits
from anyquant_plugins.models.policy.settings import Settings

pytestmark = pytest.mark.needs("torch", "transformers")

SIZES = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = torch.randint(100, (51, 48), generator=torch.Generator().manual_seed(0))
BATCHES, HELD_OUT = TOKENS[:48].split(16), TOKENS[48:]


def tiny(kind):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES, **({} if kind == "gpt2" else GATED))
    config.initializer_range = 0.08
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # uneven norms, as trained models have
            parameter.data += torch.randn_like(parameter) ** 3 / 4
    return model


def layers_of(model, scheme):
    names = [n for n, each in model.named_modules() if kind_of(each) not in (None, "embedding")]
    return {name: aq.get_scheme(scheme) for name in names if name != "lm_head"}


def quantized(model, scheme, method, batches=BATCHES, activations=None, **options):
    model, notices = copy.deepcopy(model), []
    schemes = layers_of(model, scheme) if isinstance(scheme, str) else scheme
    runner = TorchRunner(model, batches)
    settings = Settings(None, method, options, activations).with_method(runs_model=True)
    results = list(calibrate(runner, schemes, settings, notices))
    assert sorted(each.name for each in results if isinstance(each, Calibrated)) == sorted(schemes)
    return model, results, notices


@torch.no_grad()
def damage(model, other, x=HELD_OUT):
    a, b = (getattr(y, "logits", y) for y in (model(x), other(x)))
    return float((a - b).square().mean() / a.square().mean())


def test_blocks_shared_inputs_and_residuals_are_found_by_running():
    model = tiny("llama")
    stages = TorchRunner(model, BATCHES).stages([*layers_of(model, "int4"), "lm_head"])
    assert next(stages).groups == [("lm_head",)]
    stage = next(stages)
    names = [[name.rpartition(".")[2][:-5] for name in group] for group in stage.groups]
    assert names == [["q", "k", "v"], ["o"], ["gate", "up"], ["down"]]
    joined = [captures[0].residual is not None for captures in stage.record().values()]
    assert joined == [False, True, False, True]
    assert len(list(stages)) == 2
    assert model.config.use_cache


def test_a_sum_inside_an_activation_is_no_residual_stream():
    model = tiny("gpt2")
    stages = TorchRunner(model, BATCHES).stages(layers_of(model, "int4"))
    joined = [group for group, seen in next(stages).record().items() if seen[0].energy is not None]
    assert joined == [("transformer.h.0.attn.c_proj",), ("transformer.h.0.mlp.c_proj",)]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen3"])
def test_smoothing_changes_no_float_output(kind):
    model = tiny(kind)
    smoothed, results, _ = quantized(model, "int16-row", "smoothquant")
    assert damage(model, smoothed) < 1e-6
    norms = [
        each for each in results if isinstance(each, Rescaled) and each.name.endswith("weight")
    ]
    assert len(norms) == 6  # Gemma's, which multiply by 1 + w, among them
    for norm in norms:
        assert torch.equal(norm.values, smoothed.get_parameter(norm.name))
        assert not torch.equal(norm.values, model.get_parameter(norm.name))


def test_a_norm_that_also_feeds_the_residual_stream_is_not_folded_into():
    torch.manual_seed(0)
    model = hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=96)).eval()
    schemes = {n: s for n, s in layers_of(model, "int16-row").items() if "encoder" in n}
    smoothed, results, _ = quantized(model, schemes, "smoothquant")
    assert not [each for each in results if "LayerNorm" in each.name]
    assert damage(model, smoothed) < 1e-6


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_method_does_less_damage_on_held_out_tokens(kind):
    model = tiny(kind)
    found = {
        m: damage(model, quantized(model, "int3-g32", m)[0]) for m in ("mse", "awq", "gptq", None)
    }
    assert found[None] < found["gptq"] < found["mse"]
    assert found["awq"] < found["mse"]
    weighed = damage(model, quantized(model, "int3-g32", None, gradients=True)[0])
    assert found[None] != weighed < found["mse"]


@pytest.mark.parametrize("scheme", ["int3-g32", "trellis3"])
def test_row_groups_lower_the_damage(scheme):
    model = tiny("llama")
    sizes = layers_of(model, scheme)
    layers = {name: each for name, each in sizes.items() if "down" not in name}
    plain, grouped = (
        damage(model, quantized(model, layers, None, row_groups=count)[0], TOKENS)
        for count in (1, 4)
    )
    assert grouped < plain


def test_row_groups_leave_a_head_alone():
    """Its rows for unseen tokens would take on the errors of the others."""
    layers = layers_of(model := tiny("llama"), "int8-row") | {"lm_head": aq.get_scheme("int2-g32")}
    plain, grouped = (quantized(model, layers, None, row_groups=count)[1] for count in (1, 4))
    assert grouped[0].name == "lm_head"
    assert torch.equal(grouped[0].weight.data, plain[0].weight.data)


@pytest.mark.parametrize("options", [{"row_groups": 0}, {"row_groups": 1.5}, {"output_damping": 1}])
def test_row_groups_are_checked(options):
    with pytest.raises(aq.OptionError, match=next(iter(options))):
        quantized(tiny("llama"), "int4-g32", None, **options)


def test_fused_layers_share_a_tensor_scale_and_static_inputs_get_a_range():
    model = tiny("llama")
    _, results, _ = quantized(model, "nvfp4", "gptq", activations=aq.get_scheme("fp8"))
    assert len({float(each.weight.parts["scale"].scale) for each in results[:3]}) == 1
    first = model.model.layers[0].input_layernorm(model.model.embed_tokens(TOKENS[:48]))
    assert float(results[0].inputs.scale) == pytest.approx(first.abs().max().item() / 448)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, groups=8)
        self.head, self.unused = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.depthwise(self.conv(x).relu()).mean((2, 3)))


def test_a_model_without_blocks_and_layers_that_see_no_data():
    torch.manual_seed(0)
    model, images = Branching(), torch.randn(16, 3, 8, 8).cumsum(-1)
    result, _, notices = quantized(model, "int4-row", None, images.split(4))
    assert damage(model, result, images) < 0.02
    assert {"depthwise", "unused"} <= {notice.partition(":")[0] for notice in notices}
    with pytest.raises(aq.CalibrationError, match="unused saw none"):
        quantized(model, "int8-row", "minmax", [images], aq.get_scheme("int8"))


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv1d(3, 5, 4, stride=2),
        nn.Conv2d(3, 5, (2, 3), dilation=2, padding=2, padding_mode="reflect"),
    ],
)
def test_a_convolution_is_a_product_of_patches(conv):
    x = torch.randn(2, 3, *[9] * len(conv.kernel_size))
    expected = conv(x).movedim(1, -1).reshape(-1, 5)
    torch.testing.assert_close(rows_of(x, conv) @ matrix_of(conv).T + conv.bias, expected)


def test_a_budget_is_met_and_spent_where_it_matters():
    model = tiny("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= 0.01
    uniform = layers_of(model, "int4-g32")
    schemes = within_bits(TorchRunner(model, BATCHES), uniform, 5)
    mixed, results, _ = quantized(model, schemes, "mse")
    tensors = [each.weight for each in results]
    assert 4.9 < 8 * sum(q.nbytes for q in tensors) / sum(q.size for q in tensors) <= 5
    assert schemes["model.layers.1.mlp.up_proj"] == schemes["model.layers.1.mlp.gate_proj"]
    assert schemes["model.layers.1.mlp.down_proj"].element.bits == 2
    assert damage(model, mixed) < damage(model, quantized(model, uniform, "mse")[0])
    with pytest.raises(aq.OptionError, match=r"the least is 3\.00"):
        within_bits(TorchRunner(model, BATCHES), uniform, 2.5)


class Branch(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.layer, self.in_place = nn.Linear(16, 16), in_place

    def forward(self, x):
        y = self.layer(x.tanh())
        return x.add_(y) if self.in_place else x + y


class Awkward(nn.Module):
    """One branch works on its argument, one runs twice, and an expert takes some of the rows."""

    def __init__(self):
        super().__init__()
        self.plain, self.in_place, self.twice = Branch(False), Branch(True), Branch(False)
        self.expert, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        chosen = x[:, 0] > 0
        x = self.plain(x)
        self.in_place(x)
        x = self.twice(self.twice(x))
        return self.last(x.index_put((chosen,), self.expert(x[chosen])))


def awkward():
    """Its expert gets the whole first batch."""
    torch.manual_seed(0)
    batches = [torch.rand(64, 16) + 0.1, *torch.randn(3, 64, 16)]
    return nn.Sequential(Awkward(), Awkward()), batches


@pytest.mark.parametrize("build", [awkward, lambda: (tiny("llama"), BATCHES)])
@torch.no_grad()
def test_each_layer_is_calibrated_on_what_a_plain_run_gives_it(build):
    model, batches = build()
    runner, checked = TorchRunner(model, batches), []
    for stage in runner.stages(layers := layers_of(model, "int4")):
        for group in stage.groups:
            captured, seen = torch.cat([each.rows for each in stage.capture(group)]), []
            note = lambda _, given, seen=seen: seen.append(given[0].flatten(0, -2).clone())  # noqa: E731
            with model.get_submodule(group[0]).register_forward_pre_hook(note):
                runner.run_all()
            assert torch.equal(captured, torch.cat(seen)), group
            for name in group:
                runner.set_weight(name, aq.fake_quantize(runner.weight(name), "int3-row"))
            checked += group
    assert sorted(checked) == sorted(layers)


def test_an_expert_that_takes_the_whole_first_batch_is_calibrated():
    model, batches = awkward()
    calibrated, rounded = (
        quantized(model, "int3-row", method, batches)[0] for method in ("compensated", "minmax")
    )
    x = torch.randn(512, 16)
    assert damage(model, calibrated, x) < damage(model, rounded, x)
