"""The CuPy backend's own code, on a stand-in with two devices."""

import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import anyquant as aq
from anyquant.common import arrays
from anyquant.dispatch.lookup import move, working_on
from anyquant_backends.kernels.cuda import launcher
from anyquant_plugins.models.cli import gpu_check, gpu_timing
from anyquant_plugins.models.cli.commands import app
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = pytest.mark.needs("cupy")

if (stand_in := sys.modules.get("host_cupy")) is None:
    pytest.skip("it needs `-p host_cupy`, which replaces CuPy for good", allow_module_level=True)

LOG, THREAD, X = stand_in.LOG, stand_in.THREAD, weights((8, 256))


@pytest.fixture(autouse=True)
def new_process(cupy):
    for used in (*vars(LOG).values(), vars(THREAD), launcher._used_devices):
        used.clear()
    arrays._uploaded.cache_clear()


def put(x=X, device=1):
    return move(x, "cupy", f"cuda:{device}")


def in_new_thread(call, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments, **options).result()


@pytest.mark.parametrize(
    "name",
    [
        *("empty", "asarray", "ndarray.get", "cuda.Device", "cuda.get_current_stream"),
        *("cuda.Module.load", "cuda.Module.get_function", "cuda.MemoryPointer.memset_async"),
        *("cuda.runtime.getDevice", "cuda.runtime.setDevice", "cuda.runtime.getDeviceProperties"),
        *("cuda.runtime.driverGetVersion", "cuda.driver.ctxGetCurrent"),
    ],
)
def test_the_stand_in_takes_cupy_s_arguments(cupy, name):
    theirs, ours = (attrgetter(name)(library) for library in (stand_in.real, cupy))
    assert theirs is not ours
    if inspect.isfunction(theirs):
        names = list(inspect.signature(theirs).parameters)
    else:  # Cython writes the signature in the docstring.
        names = re.findall(r"(\w+)(?:=[^,)]+)?[,)]", theirs.__doc__.partition("\n")[0])
    assert list(inspect.signature(ours).parameters) == names


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("scheme", ["int8", "nvfp4", "nf4", "q4_0", "int4-g64-h64"])
def test_work_stays_on_the_array_s_device(cupy, scheme, device):
    x, expected = put(X, device), aq.quantize(X, scheme, backend="reference")
    cupy.cuda.runtime.setDevice(1 - device)
    q, values = aq.quantize(x, scheme), aq.fake_quantize(x, scheme)
    assert q.data.device.id == values.device.id == q.dequantize().device.id == device
    assert cupy.cuda.runtime.getDevice() == 1 - device
    assert_same_tensor(q, expected)
    assert_same_bits(values.get(), expected.dequantize(backend="reference"))
    assert {launch[1] for launch in LOG.launches} <= {device}


@pytest.mark.parametrize("scheme", ["nvfp4", "q4_0"])
def test_parts_and_state_stay_on_the_array_s_device(scheme):
    put(X, 0)
    x = put(X, 1)
    with aq.use_backend("reference"):
        q, expected = aq.quantize(x, scheme), aq.quantize(X, scheme)
        state = aq.observer("minmax", "int8").update(x).state_dict()
        assert {part.device.id for part in (q.codes, q.scale, *state.values())} == {1}
        assert repr(q.params) == repr(expected.params)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_work_on_the_second_device_makes_no_context_on_the_first(backend):
    x = in_new_thread(put)
    q = in_new_thread(aq.quantize, x, "nf4", backend=backend)
    in_new_thread(q.to, "numpy")
    in_new_thread(q.dequantize, backend=backend)
    assert LOG.contexts == {1}


def test_a_new_thread_goes_back_to_a_device_that_is_in_use(cupy):
    put(X, 0)
    assert in_new_thread(lambda: (put(X, 1), cupy.cuda.runtime.getDevice()))[1] == 0


def test_each_device_loads_and_probes_a_kernel_once(problems):
    launcher._function.cache_clear()
    for device in (0, 1, 0, 1):
        aq.quantize(put(X, device), "int8")
    assert [device for _, device in LOG.loaded] == [0, 1]
    assert [device for _, device in problems] == ["cuda:0", "cuda:1"]


def test_the_steady_state_only_launches_on_the_current_stream():
    x, THREAD.stream = put(), 700
    for _ in range(2):
        LOG.waits.clear()
        aq.quantize(x, "nf4", nonfinite="saturate").dequantize()
    assert not LOG.waits
    assert {launch[1:] for launch in LOG.launches} == {(1, 701)}


def test_a_capture_runs_only_kernels_that_were_probed(problems):
    x = put()
    for is_probed in (False, True):
        LOG.launches.clear()
        THREAD.is_capturing = True
        q = aq.quantize(x, "int8", nonfinite="saturate")
        THREAD.is_capturing = False
        assert len(LOG.launches) == len(problems) == is_probed
        assert_same_tensor(q, aq.quantize(x, "int8"))


@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[:, ::2], np.s_[0, 1:]], ids=str)
def test_strided_and_misaligned_arrays(index):
    x = X.astype(ml_dtypes.bfloat16)
    q = aq.quantize(put(x)[index], "int4-g32")
    assert_same_tensor(q, aq.quantize(x[index], "int4-g32", backend="reference"))


def test_constants_are_uploaded_once_for_each_device():
    likes = [put(X, device) for device in (0, 1, 0, 1)]
    LOG.waits.clear()
    for like in likes:
        with working_on(like):
            table, bounded = arrays.floats((1, 2.5), like), arrays.clamp(like, 0.0)
        assert table.device == bounded.device == like.device
        assert (table.host.tolist(), bounded.host.min()) == ([1, 2.5], 0)
    assert LOG.waits == ["upload"] * 2


def test_a_tensor_moves_between_devices_and_an_unknown_one_is_named():
    q = aq.quantize(put(X, 0), "int8")
    assert q.to("cuda:1").data.device.id == 1
    assert_same_tensor(q.to("cuda:1"), q)
    with pytest.raises(aq.BackendError, match="it has cuda:0, cuda:1"):
        q.to("cuda:2")


def test_the_command_probes_every_kernel_on_each_device(problems, monkeypatch):
    few = {name: gpu_check.SCHEMES[name] for name in ("fp8_e4m3-128x128", "int3-g20")}
    monkeypatch.setattr(gpu_check, "SCHEMES", few)
    monkeypatch.setattr(gpu_check, "TIMED_SIZE", 128)
    monkeypatch.setattr(gpu_timing, "CALLS", 1)
    monkeypatch.setattr(gpu_timing, "RUNS", 1)
    run = CliRunner().invoke(app, ["list", "--check"])
    assert run.exit_code == 0, run.output
    assert "cupy on cuda:1 (Stand-in, capability 9.0)" in run.stdout
    assert run.stdout.count("of a copy's bandwidth") == 2 * len(gpu_check.TIMED_SCHEMES)
    assert run.stdout.endswith(f"All {len(problems)} checks passed.\n")
    sources = (Path(launcher.__file__).parent / "source").glob("*.cu")
    launched = {(variant.kernel, device) for variant, device, _ in LOG.launches}
    assert launched == {(source.stem, device) for source in sources for device in (0, 1)}
