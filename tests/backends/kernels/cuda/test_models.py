"""Models, training and the command on a GPU, compared with the same work on the CPU."""

import copy
import json
import subprocess
import sys

import pytest

import anyquant as aq
from samples import contents, model_tensors, write_model

pytestmark = pytest.mark.needs("cupy")


def anyquant(*arguments):
    command = [sys.executable, "-m", "anyquant", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture
def network(torch):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32))


def train(torch, model, x, steps=8):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.003), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x[:, :32])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("scheme", ["int4-g32", "int8-asym-row", "mxfp4", "nvfp4", "nf4"])
def test_a_model_gets_the_same_state_as_on_the_cpu(torch, network, scheme):
    model, x = copy.deepcopy(network).cuda(), torch.randn(5, 64)
    for each in (model, network):
        aq.quantize_model(each, scheme, method="minmax")
    torch.testing.assert_close(
        model.state_dict(), network.state_dict(), rtol=0, atol=0, check_device=False
    )
    torch.testing.assert_close(model(x.cuda()).cpu(), network(x))
    torch.testing.assert_close(network.cuda()(x.cuda()), model(x.cuda()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"method": "gptq"}, {"method": "awq"}, {"activations": "int8-asym"}], ids=str
)
def test_a_calibrated_model_is_as_accurate_as_on_the_cpu(torch, network, options):
    x, errors = torch.randn(512, 64), []
    for device in ("cpu", "cuda"):
        model, inputs = copy.deepcopy(network).to(device), x.to(device)
        aq.quantize_model(model, "int4-g32", calibration=inputs.split(128), **options)
        errors.append((model(inputs).cpu() - network(x)).square().mean().item())
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int4-row", {}),
        ("nvfp4", {"activations": "nvfp4"}),
        ("int4-asym-g32", {"activations": "int8-asym", "learn_scales": True}),
    ],
)
def test_quantization_aware_training_follows_the_cpu(torch, network, scheme, options):
    model, x = aq.prepare_qat(copy.deepcopy(network).cuda(), scheme, **options), torch.randn(64, 64)
    expected = train(torch, aq.prepare_qat(network, scheme, **options), x)
    assert train(torch, model, x.cuda()) == pytest.approx(expected, rel=0.01)
    outputs = model.eval()(x.cuda())
    assert torch.equal(aq.convert_model(model)(x.cuda()), outputs)


@pytest.mark.parametrize("moved_first", [True, False])
def test_fp8_training_follows_the_cpu(torch, network, moved_first):
    model, x = copy.deepcopy(network), torch.randn(64, 64)
    model = aq.prepare_fp8(model.cuda()) if moved_first else aq.prepare_fp8(model).cuda()
    expected = train(torch, aq.prepare_fp8(network), x)
    assert train(torch, model, x.cuda()) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("scheme", ["int4-g32", "nvfp4"])
@pytest.mark.parametrize(
    "flags", [["--backend", "cupy"], ["--backend", "torch", "--device", "cuda:0"]], ids=" ".join
)
def test_the_command_writes_the_same_bytes_as_on_the_cpu(torch, tmp_path, scheme, flags):
    source = write_model(tmp_path / "source", model_tensors(256))
    aq.quantize_checkpoint(source, tmp_path / "cpu", scheme, method="minmax")
    anyquant("quantize", source, tmp_path / "gpu", "--scheme", scheme, "--method=minmax", *flags)
    assert contents(tmp_path / "gpu") == contents(tmp_path / "cpu")
    aq.dequantize_checkpoint(tmp_path / "cpu", tmp_path / "cpu-floats")
    anyquant("dequantize", tmp_path / "gpu", tmp_path / "gpu-floats", *flags)
    assert contents(tmp_path / "gpu-floats") == contents(tmp_path / "cpu-floats")


def test_the_command_calibrates_and_evaluates_on_a_gpu(torch, tmp_path):
    from tiny_models import write_language_model, write_text

    source, text = write_language_model(tmp_path / "source"), write_text(tmp_path / "text.txt")
    aq.quantize_checkpoint(source, tmp_path / "plain", "int4-g32")
    sizes = ["--samples=16", "--seq-len=32", "--device=cuda"]
    output = tmp_path / "calibrated"
    anyquant("quantize", source, output, "--scheme=int4-g32", "--calibration", text, *sizes)
    plain, calibrated = (
        json.loads(anyquant("evaluate", source, each, "--text", text, "--json", *sizes))
        for each in (tmp_path / "plain", output)
    )
    assert calibrated["kl"] < plain["kl"]
