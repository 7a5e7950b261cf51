"""Threads share work without the GIL's help, and after a fork."""

import os
import subprocess
import sys

import pytest

from anyquant_backends.kernels.cpu import parallel

AFTER_FORK = """
import os, signal, sys, torch

def packed():
    import anyquant as aq
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512))
    return aq.quantize_model(model, "int4-g64", method="minmax")

torch.set_num_threads(2)
torch.set_grad_enabled(False)
x = torch.ones(1, 512)
if sys.argv[1] == "before":
    expected = (model := packed())(x)
else:
    torch.ones(2**20).exp()  # This starts OpenMP's threads.
if os.fork() == 0:
    signal.alarm(60)
    if sys.argv[1] == "after":
        torch.set_num_threads(1)  # Torch's own large operations would hang.
        expected = (model := packed())(x)
        torch.set_num_threads(2)
    os._exit(not torch.equal(model(x), expected))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_each_span_is_run_once():
    """Only a free-threaded Python can fail this."""
    work = parallel.spans(20_000, 1, 20_000)
    for _ in range(30):
        calls = []
        found = parallel.run(lambda *span, calls=calls: calls.append(span) or span, work, 8)
        assert found == sorted(calls) == work


@pytest.mark.needs("torch")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_packed_layer_runs_after_a_fork(imported):
    command = [sys.executable, "-c", AFTER_FORK, imported]
    deferring = os.environ | {"ANYQUANT_COMPILE_AFTER": ""}  # Only the product has to be compiled.
    done = subprocess.run(command, env=deferring, capture_output=True)
    assert done.returncode == 0, done.stderr
