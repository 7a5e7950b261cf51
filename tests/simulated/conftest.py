"""These tests run on the simulated device, with the CUDA kernels on the host or without CuPy."""

import pytest


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch):
    """Make the device pass for an H100 without CuPy. The result changes either of those facts."""
    import host_cuda
    import simulated_device
    from anyquant_backends.kernels import self_check
    from anyquant_backends.torch import cuda

    def launch(device, stream, variant, thread_blocks, arguments):
        simulated_device.queue(lambda: host_cuda.launch(variant, thread_blocks, arguments))

    def pose(capability=90, cupy=False):
        monkeypatch.setattr(cuda, "capability", lambda device: capability * (device.type == "sim"))
        monkeypatch.setattr(cuda, "_has_cupy", lambda: cupy)

    monkeypatch.setattr(cuda, "launch_on", launch)
    monkeypatch.setattr(cuda, "cuda_stream", lambda device: 0)
    monkeypatch.setattr(cuda.TorchLauncher, "most_thread_blocks", 1)
    pose()
    yield pose
    problems = {path: problem for path, problem in self_check.PROBLEMS.items() if problem}
    for path in problems:
        del self_check.PROBLEMS[path]
    assert not problems


@pytest.fixture(params=["reference", "kernels"])
def with_or_without_cupy(request, gpu):
    gpu(cupy=request.param == "kernels")
