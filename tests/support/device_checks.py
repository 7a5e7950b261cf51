"""Tests that compare work on a device with the CPU's, for the simulated device and for a GPU."""

import copy
import json

import pytest

import anyquant as aq
from damage import command
from samples import contents, model_tensors, write_model

SIZES = "--samples=4", "--seq-len=16"


def anyquant(*arguments):
    result = command(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def small_network(torch):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32))


def language_model(folder):
    """Return a model's folder and a file of text for it."""
    from tiny_models import write_language_model, write_text

    return write_language_model(folder / "source", num_hidden_layers=1), write_text(
        folder / "text.txt"
    )


def measured(source, output, text, *flags):
    return json.loads(
        anyquant("evaluate", source, output, "--text", text, "--json", *SIZES, *flags)
    )


def assert_same_bytes(folder, scheme, flags, tensors=None):
    source = write_model(folder / "source", tensors or model_tensors(256))
    for name, own in {"cpu": [], "device": flags}.items():
        anyquant("quantize", source, folder / name, "--scheme", scheme, "--method=minmax", *own)
        anyquant("dequantize", folder / name, folder / f"{name}-floats", *own)
    assert contents(folder / "device") == contents(folder / "cpu")
    assert contents(folder / "device-floats") == contents(folder / "cpu-floats")


class ModelsOnDevice:
    """A subclass's module gives the fixtures ``torch`` and ``device``, which is a device's name."""

    @pytest.mark.parametrize("scheme", ["int4-g32", "int8-asym-row", "mxfp4", "nvfp4", "nf4"])
    def test_a_model_gets_the_same_state(self, torch, device, scheme):
        network, x = small_network(torch), torch.randn(5, 64)
        model = copy.deepcopy(network).to(device)
        for each in (model, network):
            aq.quantize_model(each, scheme, method="minmax")
        torch.testing.assert_close(
            model.state_dict(), network.state_dict(), rtol=0, atol=0, check_device=False
        )
        found = model(x.to(device)).cpu()
        torch.testing.assert_close(found, network(x))
        assert torch.equal(network.to(device)(x.to(device)).cpu(), found)

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"method": "gptq"},
            {"method": "awq"},
            {"method": "smoothquant", "activations": "int8-row"},
            {"method": "compensated", "gradients": True},
            {"method": "equalize,mse"},
            {"method": "compensated,tuned", "steps": 4},
            {"activations": "int8-asym"},
            {"activations": "int8", "observer": "entropy"},
            {"bits": 5.5},
            {"max_loss": 0.004},
        ],
        ids=str,
    )
    def test_calibration_on_batches_from_the_cpu_is_as_accurate(self, torch, device, options):
        network, x, errors = small_network(torch), torch.randn(512, 64), []
        for place in ("cpu", device):
            model = copy.deepcopy(network).to(place)
            aq.quantize_model(model, "int4-g32", calibration=x.split(128), **options)
            errors.append((model(x.to(place)).cpu() - network(x)).square().mean().item())
        assert errors[1] == pytest.approx(errors[0], rel=0.05)

    @pytest.mark.parametrize("scheme", ["int4-g32", "nvfp4"])
    @pytest.mark.parametrize("flags", [[], ["--backend=torch"]], ids=" ".join)
    def test_the_command_writes_the_same_bytes(self, device, tmp_path, scheme, flags):
        assert_same_bytes(tmp_path, scheme, ["--device", device, *flags])

    @pytest.mark.needs("transformers")
    @pytest.mark.parametrize(
        "flags",
        [
            "--scheme=int4-g32 --method=rotate,compensated,tuned --option=steps=2",
            "--scheme=int8-row --method=smoothquant --activations=int8 --kv-cache=fp8_e4m3",
            "--max-loss=0.05 --method=mse",
            "--size=24KB --method=mse --backend=torch",
        ],
    )
    def test_the_command_calibrates_and_evaluates_alike(self, device, tmp_path, flags):
        source, text = language_model(tmp_path)
        losses = []
        for place in ("cpu", device):
            output, where = tmp_path / place, f"--device={place}"
            anyquant(
                "quantize", source, output, "--calibration", text, where, *SIZES, *flags.split()
            )
            losses.append(measured(source, output, text)["kl"])
        # A sum in another order can change a code, which a model this small feels.
        assert losses[1] == pytest.approx(losses[0], rel=0.25)
        assert measured(source, output, text, where)["kl"] == pytest.approx(losses[1], rel=0.05)

    @pytest.mark.needs("transformers")
    def test_a_pretrained_model_is_loaded_onto_the_device(self, torch, device, tmp_path):
        source, tokens = language_model(tmp_path)[0], torch.arange(8)[None]
        aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32", activations="int8-row")
        here, there = (
            aq.load_pretrained(tmp_path / "out", dtype="float32", device=place)
            for place in (None, device)
        )
        assert {x.device.type for x in (*there.parameters(), *there.buffers())} == {device}
        found = there(tokens.to(device)).logits.cpu()
        assert aq.error(here(tokens).logits, found).sqnr_db > 40
