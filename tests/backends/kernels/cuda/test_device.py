"""What only a physical GPU can show: streams, placement and the absence of synchronization."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = pytest.mark.needs("cupy")

SCHEMES = ["int8", "uint4-g32", "fp8_e4m3-row", "fp8_e4m3-128x128", "int4-g5"]
X = weights((256, 512))


def expected(scheme, x=X):
    return aq.quantize(x, scheme, backend="reference")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_cupy_work_is_only_queued_on_the_current_stream(cupy, scheme):
    """Capturing a graph fails at a synchronization, and misses work on any other stream."""
    x, stream = cupy.ones(X.shape, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        aq.quantize(x, scheme, nonfinite="saturate").dequantize()  # compiles, and fills the pool
        stream.begin_capture()
        try:
            q = aq.quantize(x, scheme, nonfinite="saturate")
            values = q.dequantize()
        finally:
            graph = stream.end_capture()
        x.set(X)
        graph.launch(stream)
    stream.synchronize()
    assert_same_tensor(q, expected(scheme))
    assert_same_bits(values.get(), expected(scheme).dequantize(backend="reference"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torch_work_is_only_queued_on_the_current_stream(torch, scheme):
    x, graph = torch.ones(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    assert aq.which_kernels(x, scheme) not in ("reference", "torch-cpu")
    aq.quantize(x, scheme, nonfinite="saturate")
    with torch.cuda.graph(graph):
        q = aq.quantize(x, scheme, nonfinite="saturate")
    x.copy_(torch.from_numpy(X))
    graph.replay()
    torch.cuda.synchronize()
    assert_same_tensor(q, expected(scheme))


def test_torch_bfloat16_with_strides(torch):
    x = torch.from_numpy(X).cuda().bfloat16().T[1:]
    twin = X.astype(ml_dtypes.bfloat16).T[1:]
    assert_same_tensor(aq.quantize(x, "fp8_e4m3-g32"), expected("fp8_e4m3-g32", twin))


def test_tensors_move_between_torch_and_cupy_without_a_copy(torch):
    q = aq.quantize(torch.from_numpy(X).cuda(), "int4-g32")
    moved = q.to("cupy")
    assert moved.data.data.ptr == q.data.data_ptr() == moved.to("torch").data.data_ptr()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[:, ::-2], np.s_[0, :1:-1]], ids=str)
def test_a_reversed_cupy_array_moves_to_torch(cupy, torch, dtype, index):
    x = X.astype(dtype)
    q = aq.quantize(cupy.asarray(x)[index], "int8", backend="torch")
    assert q.data.is_cuda
    assert_same_tensor(q, expected("int8", x[index]))


def test_a_new_thread_can_launch(cupy, torch):
    """A thread that has made no CUDA call yet has no current context."""
    for x in (cupy.asarray(X), torch.from_numpy(X).cuda()):
        with ThreadPoolExecutor(1) as pool:
            q = pool.submit(aq.quantize, x, "int4-g32").result()
        assert_same_tensor(q, expected("int4-g32"))


def test_every_device_keeps_its_own_arrays(cupy):
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        q = expected("int4-g32").to("cupy", device=f"cuda:{index}")
        values = q.dequantize()
        again = aq.quantize(values, "int8-row")
        assert values.device.id == again.device.id == index
        assert_same_tensor(again, expected("int8-row", values.get()))


@pytest.mark.filterwarnings("error")  # CuPy warns when it reads another device's memory
@pytest.mark.parametrize("scheme", ["uint4-g32", "nvfp4"])
def test_a_search_runs_on_the_arrays_device_when_another_is_current(cupy, scheme):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two physical GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
        wanted = aq.quantize(x, scheme, method="mse")
    with cupy.cuda.Device(0):
        q = aq.quantize(x, scheme, method="mse")
        assert q.data.device.id == q.scale.device.id == 1
        assert_same_tensor(q, wanted)


@pytest.mark.parametrize("device", ["cpu", "cuda:999", -1])
def test_an_unknown_device_is_named(cupy, device):
    with pytest.raises(aq.BackendError, match="it has cuda:0"):
        expected("int8").to("cupy", device=device)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(
    "scheme", ["int8-row", "uint4-g32", "fp8_e4m3", "fp8_e5m2-128x128", "mxfp4", "nvfp4", "nf4"]
)
def test_a_tensor_that_fills_the_device_gets_the_cpus_bits(cupy, scheme, dtype):
    """Small tensors take few thread blocks, and so cannot show a race between them."""
    x = weights((1000, 4352), dtype)
    wanted = aq.quantize(x, scheme)
    q, values = aq.quantize(cupy.asarray(x), scheme), wanted.dequantize()
    assert_same_tensor(q, wanted)
    assert_same_bits(q.dequantize().get(), values)
    assert_same_bits(aq.fake_quantize(cupy.asarray(x), scheme).get(), values)


def test_positions_beyond_32_bits(cupy):
    rows, width = 2**20 + 1, 2**12
    if cupy.cuda.Device().mem_info[0] < 4 * rows * width:
        pytest.skip("needs a physical GPU with 16 GiB free")
    x, last = cupy.zeros((rows, width), cupy.float16), weights((1, width), np.float16)
    x[-1:] = cupy.asarray(last)
    for scheme in ("int4-row", "int4"):
        data = aq.quantize(x, scheme).data
        assert_same_bits(data[-width // 2 :].get(), expected(scheme, last).data)
        assert not data[: width // 2].any()
