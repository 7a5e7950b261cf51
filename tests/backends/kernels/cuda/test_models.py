"""Models, training and the command on a GPU, compared with the same work on the CPU."""

import copy

import pytest

import anyquant as aq
from device_checks import ModelsOnDevice, assert_same_bytes, small_network

pytestmark = pytest.mark.needs("cupy")


@pytest.fixture
def device(torch):
    return "cuda"


@pytest.fixture
def network(torch):
    return small_network(torch)


class TestOnAGpu(ModelsOnDevice):
    pass


@pytest.mark.parametrize("scheme", ["int4-g32", "nvfp4"])
@pytest.mark.parametrize("flags", [[], ["--device=cuda:0"]], ids=" ".join)
def test_the_cupy_backend_writes_the_same_bytes_as_the_cpu(cupy, tmp_path, scheme, flags):
    assert_same_bytes(tmp_path, scheme, ["--backend=cupy", *flags])


def train(torch, model, x, steps=8):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.003), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x[:, :32])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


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
