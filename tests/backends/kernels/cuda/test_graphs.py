"""On a physical GPU, CUDA graphs capture packed layers and training steps."""

import copy

import pytest

import anyquant as aq

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.filterwarnings("error:.*failed its check")]


@pytest.mark.parametrize(
    ("scheme", "activations"),
    [("int4-g64", None), ("nf4", None), ("int8-row", "int8-row"), ("fp8_e4m3-row", "fp8_e4m3-row")],
)
def test_a_compiled_layer_runs_as_a_graph(torch, scheme, activations):
    layer = torch.nn.Linear(512, 256, device="cuda", dtype=torch.bfloat16)
    aq.quantize_model(layer, scheme, activations=activations)
    compiled = torch.compile(copy.deepcopy(layer), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for x in torch.randn(4, 3, 512, device="cuda", dtype=torch.bfloat16):
            torch.testing.assert_close(compiled(x), layer(x))


def training_step(torch, recipe):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 128, device="cuda"), torch.randn(128, 256, device="cuda")
    optimizer = torch.optim.SGD(aq.prepare_fp8(layer, recipe=recipe).parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        layer(x.mul_(1.5)).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        step(), step()
    torch.cuda.synchronize()
    return layer, step


@pytest.mark.parametrize("recipe", ["delayed", "current", "rowwise", "blockwise", "mxfp8"])
def test_a_replayed_step_trains_as_an_eager_one(torch, recipe):
    (replayed, captured), (eager, step) = (training_step(torch, recipe) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured()
    for _ in range(3):
        graph.replay(), step()
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict())


def test_stochastic_rounding_refuses_a_capture(torch):
    _, step = training_step(torch, "nvfp4")
    with pytest.raises(aq.BackendError, match="noise"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
