"""The CPU kernels run on Torch's own threads."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import anyquant as aq
from anyquant_backends.kernels.cpu import parallel
from anyquant_backends.torch.cpu import on_host_views
from samples import assert_same_tensor

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

FORKING = """
import os, signal, numpy as np, torch, anyquant as aq
x = torch.from_numpy(np.ones((2048, 2048), np.float32))
aq.quantize(x, "int8-row")
if not os.fork():
    signal.alarm(60)
    os._exit(int((x + 1).sum() != 2**23))
assert os.wait()[1] == 0
assert aq.quantize(x, "int8-row").codes.min() == 127
"""


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("scheme", ["uint8", "nvfp4", "int3-g64", "int4-g64-h64"])
def test_they_give_numpy_s_bits(scheme):
    x = np.random.default_rng(0).standard_normal((600, 1024), np.float32)
    assert_same_tensor(aq.quantize(torch.from_numpy(x), scheme).to("numpy"), aq.quantize(x, scheme))


def test_an_error_on_any_thread_reaches_the_caller():
    def task(start, stop):
        return 1 / (start - 2)

    with pytest.raises(ZeroDivisionError):
        on_host_views(lambda: parallel.run(task, [(0, 1), (1, 2), (2, 3)], 3))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_that_is_forked_after_a_call_can_use_torch():
    variables = {**os.environ, "OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", FORKING], env=variables).returncode == 0
