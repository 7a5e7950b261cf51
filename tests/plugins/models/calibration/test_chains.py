"""Chains of methods, block methods, and the options that each member of a chain takes."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import anyquant as aq
import anyquant.extend as ax
from anyquant_plugins.models.calibration.methods.tuned import Tuned
from anyquant_plugins.models.cli.commands import app
from samples import contents
from tiny_models import load_float32, write_language_model, write_text

pytestmark = [
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning"),
]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def network():
    torch.manual_seed(0)
    mixing = torch.randn(32, 32) * torch.logspace(0, -2, 32)[:, None]
    return nn.Sequential(Residual(), Residual()), list(torch.randn(5, 2, 128, 32) @ mixing)


def error_of(scheme, method, **options):
    model, (fresh, *batches) = network()
    data = None if method == "mse" else batches
    quantized = aq.quantize_model(
        copy.deepcopy(model), scheme, method=method, calibration=data, **options
    )
    return float((quantized(fresh) - model(fresh)).detach().square().mean())


@pytest.mark.parametrize("scheme", ["int3-g16", "int3-asym-g24", "nf4", "mxfp4", "int3-g16-h16"])
def test_tuning_lowers_the_error_on_fresh_inputs(scheme):
    assert error_of(scheme, "mse,tuned", steps=40, rate=0.02) < 0.75 * error_of(scheme, "mse")


def test_tuning_that_loses_is_dropped():
    assert error_of("int4-g16", "gptq,tuned", steps=3, rate=1) == error_of("int4-g16", "gptq")


def test_a_block_has_the_float_outputs_and_the_gradients_of_autograd():
    model, batches = network()
    floats, seen = copy.deepcopy(model), []

    class Checking(ax.BlockMethod):
        def tune(self, block):
            number = len(seen)
            seen.append(list(block.layers))
            torch.testing.assert_close(block.outputs[1], floats[: number + 1](batches[1]))
            torch.testing.assert_close(block.inputs[1], model[:number](batches[1]))
            weights = {name: layer.weight for name, layer in block.layers.items()}
            biases = {name: layer.bias + 1 for name, layer in block.layers.items()}
            output, backward = block.run(1, weights, biases)
            own = copy.deepcopy(floats[number])
            own.up.bias.data += 1
            own.down.bias.data += 1
            own(block.inputs[1]).square().mean().backward()
            gradients = backward(2 * output / output.numel())
            torch.testing.assert_close(gradients.weights[f"{number}.up"], own.up.weight.grad)
            torch.testing.assert_close(gradients.biases[f"{number}.up"], own.up.bias.grad)
            mean = torch.cat(block.inputs).mean((0, 1))
            torch.testing.assert_close(block.layers[f"{number}.up"].input_mean, mean)
            return {}

    aq.quantize_model(model, "int4-g16", method=["mse", Checking], calibration=batches)
    assert seen == [["0.up", "0.down"], ["1.up", "1.down"]]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda name, layer: [layer], "not its layers by name"),
        (lambda name, layer: {"other": layer}, "not one of the block's layers"),
        (lambda name, layer: {name: layer.q}, "not a BlockLayer"),
        (lambda name, layer: {name: replace(layer, q=aq.quantize(layer.weight, "nf4"))}, "asked"),
        (lambda name, layer: {name: replace(layer, bias=layer.bias[:1])}, "bias of shape"),
        (lambda name, layer: {name: replace(layer, bias=layer.bias / 0)}, "NaN or an infinity"),
    ],
)
def test_an_invalid_result_is_named(result, message):
    class Mine(ax.BlockMethod):
        def tune(self, block):
            return result(*next(iter(block.layers.items())))

    with pytest.raises(aq.PluginError, match=f"Mine.*{message}"):
        error_of("int4-g16", ["mse", Mine])


def test_a_layer_method_gets_the_name_the_bias_and_the_mean():
    (model, batches), problems = network(), {}
    bias = model[0].up.bias.detach().clone()

    class Noting(ax.LayerMethod):
        def solve(self, problem):
            problems[problem.name] = problem
            return super().solve(problem)

    aq.quantize_model(model, "int4-g16", method=Noting, calibration=batches)
    assert list(problems) == ["0.up", "0.down", "1.up", "1.down"]
    assert torch.equal(problems["0.up"].bias, bias)
    torch.testing.assert_close(problems["0.up"].input_mean, torch.cat(batches).mean((0, 1)))


@pytest.mark.parametrize(("between", "is_folded"), [(nn.ReLU, True), (nn.GELU, False)])
def test_factors_are_folded_across_convolutions_or_else_the_user_is_told(between, is_folded):
    class Doubling(ax.LayerMethod):
        equalizes = True

        def factors(self, weights, schemes, inputs):
            return 2 * torch.ones_like(inputs.amax) if len(inputs.amax) == 72 else None

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), between(), nn.Conv2d(8, 8, 3))
    x, floats = torch.randn(4, 3, 8, 8), copy.deepcopy(model)
    with pytest.warns(aq.AnyquantWarning) if not is_folded else torch.no_grad() as told:
        aq.quantize_model(model, "int8-row", method=Doubling, calibration=[x])
    assert is_folded or "factors for 2 were not applied" in str(told[0].message)
    torch.testing.assert_close(model(x), floats(x), atol=0.02, rtol=0)
    torch.testing.assert_close(model[0].bias * (2 if is_folded else 1), floats[0].bias)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("tuned,gptq", {}, "a chain has rewrites, then"),
        (["gptq", "rotate"], {}, "a chain has rewrites, then"),
        ("gptq,awq", {}, "at most one method for layers"),
        ([], {}, "empty"),
        ("rotat,gptq", {}, "did you mean 'rotate'"),
        ("awq,tuned", {"steps": 3}, "write awq.steps or tuned.steps"),
        ("gptq,tuned", {"rotate.seed": 3}, "no method of this run takes"),
        ("gptq,tuned", {"rate": 0}, "rate must be"),
        ("gptq,tuned", {"stepz": 3}, "no option 'stepz'"),
    ],
)
def test_a_bad_chain_is_refused(method, options, message):
    with pytest.raises(aq.OptionError, match=message):
        error_of("int4-g16", method, **options)


def test_an_option_reaches_the_method_that_it_names():
    class Counting(ax.BlockMethod):
        def __init__(self, steps=0):
            given.append(steps)

        def tune(self, block):
            return {}

    given = []
    error_of("int4-g16", ["awq", Counting], **{"Counting.steps": 7, "awq.steps": 2})
    assert set(given) == {7}


def test_a_block_method_needs_data():
    with pytest.raises(aq.CalibrationError, match="tuned needs calibration data"):
        aq.quantize_model(network()[0], "int4-g16", method="mse,tuned")
    with pytest.raises(aq.OptionError, match="not a chain"):
        aq.prepare_qat(network()[0], "int4-g16", method="rotate")


@pytest.mark.parametrize("call", ["quantize_model", "prepare_qat"])
@pytest.mark.parametrize("as_object", [False, True])
def test_an_observer_takes_its_options(call, as_object):
    model, x = nn.Linear(4, 4, bias=False), torch.linspace(0, 100, 4000).reshape(-1, 4)
    model.weight.data = torch.eye(4)
    options = {"observer": "percentile", "percentile": 50}
    if as_object:
        options = {"observer": aq.observer("percentile", "int8", percentile=50)}
    if call == "quantize_model":
        aq.quantize_model(model, "int8-row", activations="int8", calibration=[x], **options)
    else:
        aq.prepare_qat(model, "int8-row", activations="int8", **options)(x)
    assert float(model.eval()(x).detach().max()) == pytest.approx(50, rel=0.02)


def test_an_observer_with_data_or_for_another_scheme_is_refused():
    used, other = aq.observer("mse", "int8").update(torch.ones(4)), aq.observer("mse", "int4")
    for observer, message in [(used, "already seen data"), (other, "is for int4")]:
        with pytest.raises(aq.OptionError, match=message):
            error_of("int8-row", "gptq", activations="int8", observer=observer)


def test_the_command_takes_a_chain_and_the_options_of_an_observer(tmp_path):
    source, text = write_language_model(tmp_path / "m"), write_text(tmp_path / "text")
    scales = []
    for percentile in (50, 100):
        output = tmp_path / str(percentile)
        flags = f"--activations int8 --observer percentile --option percentile={percentile}"
        flags += " --method rotate,gptq,tuned --option tuned.steps=2 --samples 4 --seq-len 16"
        arguments = ["quantize", source, output, "--calibration", text, *flags.split()]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert "by rotate,gptq,tuned" in result.output
        scales.append(float(load_float32(output).model.layers[1].mlp.up_proj.input_scale))
    assert scales[0] < 0.5 * scales[1]


@pytest.mark.parametrize(
    ("kind", "method"), [("llama", "rotate,compensated,tuned"), ("gpt2", "equalize,mse,tuned")]
)
def test_an_interrupted_chain_gives_the_same_bytes(tmp_path, monkeypatch, kind, method):
    source = write_language_model(tmp_path / "m", kind, num_hidden_layers=3)
    options = {"calibration": write_text(tmp_path / "text"), "samples": 4, "seq_len": 16}
    options |= {"scheme": "int3-g16", "method": method, "format": "anyquant", "steps": 4}
    tuned, tune = [], Tuned.tune
    monkeypatch.setattr(Tuned, "tune", lambda *both: tuned.append(1) or tune(*both))

    def within_the_second_block(name, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    aq.quantize_checkpoint(source, tmp_path / "undisturbed", **options)
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(
            source, tmp_path / "out", **options, progress=within_the_second_block
        )
    with pytest.raises(aq.OutputExistsError):
        aq.quantize_checkpoint(source, tmp_path / "out", **options | {"steps": 5})
    tuned.clear()
    aq.quantize_checkpoint(source, tmp_path / "out", **options)
    assert len(tuned) == 2
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")


def test_tuning_does_not_learn_the_error_of_half_precision():
    class Cancelling(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)
            self.layer.bias.data += 300

        def forward(self, x):
            return self.layer(x).float() - 300

    torch.manual_seed(0)
    model, (fresh, *batches) = Cancelling(), torch.randn(5, 256, 32) * torch.logspace(0, -2, 32)
    batches, fresh = [x @ torch.ones(32, 32).triu() for x in batches], fresh.cumsum(1)
    plain, tuned = (
        aq.quantize_model(copy.deepcopy(model), "int4-row", method=method, calibration=data)
        for method, data in (("mse", None), ("mse,tuned", batches))
    )
    assert (tuned(fresh) - model(fresh)).norm() < 0.7 * (plain(fresh) - model(fresh)).norm()
