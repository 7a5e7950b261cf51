import subprocess
import sys

import pytest
import torch

import anyquant as aq
from samples import weights

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float32).clone().requires_grad_()


def gradients(function, *inputs):
    values = function(*inputs)
    upstream = torch.from_numpy(weights(tuple(values.shape), seed=9)).to(values.dtype)
    return values.detach(), *torch.autograd.grad(values, inputs, upstream)


def test_the_gradient_is_zero_only_where_clipped():
    x = leaf([-9, -8.4, 0.3, 7.4, 7.6])
    aq.fake_quantize(x, "int4", params=aq.Params(1)).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]
    x = leaf([-465, -460, 1e-9, 500])
    aq.fake_quantize(x, "fp8", params=aq.Params(-1)).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("scheme", ["int8", "uint4-g5", "fp4-2x3", "fp8-ch0", "bf16"])
def test_minmax_clips_nothing(scheme):
    x = torch.from_numpy(weights((4, 12))).bfloat16().requires_grad_()
    values = aq.fake_quantize(x, scheme)
    values.sum().backward()
    assert torch.equal(values, aq.quantize(x, scheme).dequantize())
    assert torch.equal(x.grad, torch.ones_like(x))


def test_learnable_params_get_the_gradients_of_torch_s_own_operator():
    inputs = leaf(weights((3, 200))), leaf([0.1, 0.25, 0.6]), leaf([3, 8, 12])

    def ours(x, scale, zero_point):
        return aq.fake_quantize(x, "uint4-ch0", params=aq.Params(scale, zero_point))

    def theirs(x, scale, zero_point):
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, 0, 15)

    torch.testing.assert_close(gradients(ours, *inputs), gradients(theirs, *inputs))


def test_a_scale_is_learned():
    x, scale = torch.from_numpy(weights(4000)), leaf(3.0)
    optimizer = torch.optim.Adam([scale], 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (aq.fake_quantize(x, "int4-g64", params=aq.Params(scale)) - x).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1.2 * aq.error(x, aq.quantize(x, "int4", method="mse")).mse


SCHEME = aq.Scheme("int3", (8,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: aq.fake_quantize(x.T * scale, "fp8_e4m3-row").relu(),
        lambda x, scale: aq.fake_quantize(x * scale, SCHEME, method="percentile", percentile=80),
        lambda x, scale: aq.fake_quantize(x, "uint4", params=aq.Params(scale, 7)),
    ],
    ids=["name", "scheme", "learnable"],
)
def test_it_compiles_as_one_graph(function, request):
    if request.node.callspec.id == "scheme" and torch.__version__ < "2.12":
        pytest.skip("this Torch traces only a scheme's name into one graph, and not its object")
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for rows in (6, 9):
        inputs = leaf(weights((rows, 16))), leaf(0.25)
        torch.testing.assert_close(gradients(compiled, *inputs), gradients(function, *inputs))
    with torch.no_grad():
        assert torch.equal(compiled(*inputs), function(*inputs))


def test_the_first_call_of_all_may_be_compiled():
    code = """if True:
        import torch, anyquant as aq
        x = torch.tensor([7.0, 2.4, float("inf")], requires_grad=True)
        y = torch.compile(lambda x: aq.fake_quantize(x, "int4") + 1, fullgraph=True)(x)
        y.sum().backward()
        print(y.tolist(), x.grad.tolist())
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[8.0, 3.0, inf] [1.0, 1.0, 0.0]\n", result.stderr


def test_a_product_passes_gradients_to_its_input():
    q, x = aq.quantize(torch.from_numpy(weights((5, 64))), "int4-g32"), leaf(weights((2, 64)))
    expected = gradients(lambda x: x @ q.dequantize().T, x)
    torch.testing.assert_close(gradients(lambda x: aq.matmul(x, q), x), expected)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_learned_zero_point_may_leave_the_integers_and_the_result_be_modified(backend):
    x, scale, zero_point = leaf([-3, 1.2, 30]), leaf(1.0), leaf(1.7)
    options = {"params": aq.Params(scale, zero_point), "backend": backend}
    aq.fake_quantize(x, "uint4", **options).relu_().sum().backward()
    assert (x.grad.tolist(), zero_point.grad.item()) == ([0, 1, 0], -1)
    with torch.no_grad():
        assert aq.fake_quantize(x, "uint4", **options).tolist() == [-2, 1, 13]


def test_16_bit_inputs_give_the_scale_the_same_gradient():
    x = torch.from_numpy(weights(500)).bfloat16()
    found = []
    for each in (x, x.float()):
        scale = leaf(0.031)
        aq.fake_quantize(each, "int8", params=aq.Params(scale)).float().sum().backward()
        found.append(scale.grad)
    torch.testing.assert_close(*found)


def test_a_constant_block_beside_its_rounded_offset_is_not_clipped():
    x = leaf([0.1] * 32)
    aq.fake_quantize(x, "q4_1").sum().backward()
    assert x.grad.tolist() == [1] * 32
