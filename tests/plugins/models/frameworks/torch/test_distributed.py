"""Two CPU processes train under DDP and FSDP2, as one process does on the joined batch."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import anyquant as aq
from paths import SUPPORT
from training_runs import PREPARATIONS, Network, assert_equal, batches, prepared, train

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

# Each step has a part for each rank, and the second rank's is ten times as large.
STEPS = batches() * torch.tensor([1, 10]).reshape(2, 1, 1)
KINDS = ["fp8", "static", "learned"]


def backward(model, x):
    model(x).square().sum().backward()


def evaluate_alone(rank, model):
    def then_evaluate(wrapper, x):
        backward(wrapper, x)
        if rank == 0:
            with torch.no_grad():
                wrapper.eval()(100 * x)
                wrapper.train().module(100 * x)

    return train(model, STEPS[:, rank], then_evaluate, DistributedDataParallel(model))


def under_ddp(rank, model, steps=STEPS, wrap=lambda wrapper: wrapper):
    parts = [step[rank] for step in steps]
    return train(model, parts, backward, wrap(DistributedDataParallel(model)))


def under_fsdp(rank, model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.first, model.block, model):
        fully_shard(part, mesh=mesh)
    record = train(model, STEPS[:, rank], backward)
    with pytest.raises(aq.CalibrationError, match="cannot convert a sharded model"):
        aq.convert_model(model)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_equal(dict(whole), record[-1]["state"])
    return record


def from_another_seed(rank, kind):
    torch.manual_seed(rank)
    return PREPARATIONS[kind](Network())


def on_different_layers(rank):
    class Choice(nn.ModuleList):
        def forward(self, x):
            return self[rank](x)

    model = PREPARATIONS["static"](Choice(nn.Linear(16, 4) for _ in range(2)))
    with pytest.raises(aq.CalibrationError) as caught:
        DistributedDataParallel(model, find_unused_parameters=True)(STEPS[0, rank])
    return str(caught.value)


def run_rank(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    found = {}
    for kind in KINDS:
        recomputed = partial(prepared, kind, partial(checkpoint, use_reentrant=False))
        found[kind] = {
            "ddp": under_ddp(rank, prepared(kind)),
            "fsdp": under_fsdp(rank, prepared(kind)),
            "one rank evaluates": evaluate_alone(rank, prepared(kind)),
            "ranks start apart": under_ddp(rank, from_another_seed(rank, kind)),
            "fsdp with checkpointing": under_fsdp(rank, recomputed()),
            "ddp with checkpointing": under_ddp(rank, recomputed()),
            "empty": under_ddp(rank, prepared(kind), [(x[0], x[1][:0]) for x in STEPS]),
        }
    compiled = partial(torch.compile, backend="aot_eager")
    found["compiled"] = under_ddp(rank, prepared("fp8"), wrap=compiled)
    found["histogram"] = under_ddp(rank, prepared("histogram"))
    found["different layers"] = on_different_layers(rank)
    # A model outside any wrapper belongs to its own process, which may train it alone.
    if rank == 0:
        train(copy.deepcopy(prepared("fp8")), STEPS[:, 0], backward)
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    paths = os.pathsep.join([str(SUPPORT), *sys.path])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback}
    commands = [[sys.executable, __file__, str(rank), folder] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_as_one_process(records, kind, steps):
    assert_equal(*records)
    model = prepared(kind)
    for parameter in model.parameters():  # The wrappers average the gradients of the two ranks.
        parameter.register_hook(lambda gradient: gradient / 2)
    for found, expected in zip(records[0], train(model, steps, backward), strict=True):
        for part, tolerance in (("state", 1e-5), ("gradients", 1e-4)):
            assert found[part].keys() == expected[part].keys()
            for name, values in expected[part].items():
                error = (found[part][name].reshape(values.shape) - values).abs().max()
                assert error <= tolerance * values.abs().max(), (part, name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "fsdp",
        "one rank evaluates",
        "ranks start apart",
        "ddp with checkpointing",
        "fsdp with checkpointing",
    ],
)
def test_every_rank_has_the_state_of_one_process_on_the_joined_batch(ranks, case, kind):
    assert_as_one_process([rank[kind][case] for rank in ranks], kind, STEPS.flatten(1, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_may_have_an_empty_batch(ranks, kind):
    assert_as_one_process([rank[kind]["empty"] for rank in ranks], kind, STEPS[:, 0])


def test_a_compiled_model_shares_its_scales(ranks):
    assert_as_one_process([rank["compiled"] for rank in ranks], "fp8", STEPS.flatten(1, 2))


def test_histograms_are_the_same_on_every_rank(ranks):
    assert_equal(*(rank["histogram"] for rank in ranks))
    expected = aq.observer("mse", "int4").update(STEPS[0]).params().scale
    found = ranks[0]["histogram"][0]["state"]["first.input_quantizer.scale"]
    assert found.item() == pytest.approx(expected.item(), rel=0.02)


def test_ranks_that_call_different_layers_are_told(ranks):
    assert "at the input of 0, and another is at the input of 1" in ranks[0]["different layers"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
