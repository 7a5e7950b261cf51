"""``anyquant list --check``: runs the probes of each GPU's fast paths, and a short benchmark."""

import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

import anyquant as aq
from anyquant.dispatch.lookup import get_backend, move, resolve_dtype, working_on
from anyquant.extend import Array, namespace
from anyquant.methods.lookup import without_search
from anyquant_backends.kernels import self_check
from anyquant_plugins.models.cli.gpu_timing import microseconds
from anyquant_plugins.models.cli.terminal import say, table

# Between them, these take each kernel, family of formats, dtype and way to divide a tensor.
SCHEMES = {
    "int4-g128": "bfloat16",
    "int8-asym-row": "float32",
    "fp8_e4m3": "bfloat16",
    "fp8_e4m3-128x128": "bfloat16",
    "mxfp4": "bfloat16",
    "nvfp4": "bfloat16",
    "nf4": "float16",
    "int3-g20": "float64",
}
TIMED_SCHEMES, TIMED_SIZE = ("int8-row", "int4-g128", "fp8_e4m3-row"), 8192
_TORCH = "anyquant_plugins.models.cli.gpu_layers"


def check() -> dict[str, Any]:
    """Return the versions, and the results on each GPU. ``absent`` says why a library has none."""
    gpus, absent = [], {}
    for backend in ("cupy", "torch"):
        try:
            devices = [own for own in get_backend(backend).devices() if own not in ("cpu", "meta")]
        except aq.BackendError as error:
            absent[backend] = str(error)
            continue
        if not devices:
            absent[backend] = "it finds no GPU"
        gpus += [_check_gpu(backend, device) for device in devices]
    versions = {"anyquant": version("anyquant"), "python": platform.python_version()}
    for name in ("numpy", "cupy", "torch"):
        if module := sys.modules.get(name):
            versions[name] = str(module.__version__)
    if gpus and "cupy" not in absent:
        versions["CUDA driver"] = str(sys.modules["cupy"].cuda.runtime.driverGetVersion())
    failed = sum(row["problem"] is not None for gpu in gpus for row in gpu["checks"])
    found = {"gpus": gpus, "absent": absent, "failed": failed}
    return {"versions": versions, "system": platform.platform(), **found}


def _check_gpu(backend: str, device: str) -> dict[str, Any]:
    known, errors = set(self_check.PROBLEMS), {}
    speeds: dict[str, str] = {}
    for name, run in _steps(backend, device):
        try:
            speeds |= run() or {}
        except Exception as error:  # The report is most useful when something is broken.
            errors[name] = f"{type(error).__name__}: {error}"
    probed = [(key[0], own) for key, own in self_check.PROBLEMS.items() if key not in known]
    checks = [{"path": str(path), "problem": own} for path, own in [*probed, *errors.items()]]
    name = _cupy_name(device) if backend == "cupy" else import_module(_TORCH).name_of(device)
    return {"backend": backend, "device": device, "name": name, "checks": checks, "speeds": speeds}


def _cupy_name(device: str) -> str:
    found = sys.modules["cupy"].cuda.runtime.getDeviceProperties(int(device.partition(":")[2]))
    return f"{found['name'].decode()}, capability {found['major']}.{found['minor']}"


def _steps(backend: str, device: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    def sample(dtype: str, shape: tuple[int, int] = (136, 256)) -> Array:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        return move(x.astype(resolve_dtype(dtype, x)), backend, device)

    for scheme, dtype in SCHEMES.items():
        yield f"Quantizing to {scheme}", partial(_quantize, partial(sample, dtype), scheme)
    yield "Choosing scales", partial(_choose_scales, partial(sample, "float32", (8, 256)))
    if backend == "torch":
        yield from import_module(_TORCH).steps(device, TIMED_SIZE)
    yield "Timing the kernels", partial(_time, partial(sample, "bfloat16", (TIMED_SIZE,) * 2))


def _quantize(sample: Callable[[], Array], scheme: str) -> None:
    options = without_search(aq.get_scheme(scheme))
    (q := aq.quantize(x := sample(), scheme, **options)).dequantize()
    with working_on(x):
        aq.matmul(x[:1, :], q)
    aq.fake_quantize(x, scheme, **options)


def _choose_scales(sample: Callable[[], Array]) -> None:
    q = aq.quantize(x := sample(), "int4-g128", method="mse")
    aq.QuantizedTensor.from_codes(q.codes, q.scheme, q.params)
    aq.observer("percentile", "int8").update(x)
    aq.FP8Quantizer().quantize(x)


def _time(sample: Callable[[], Array]) -> dict[str, str]:
    speeds = {}
    with working_on(sample()) as x:
        # CuPy copies 16-bit values slowly, so they are copied in pairs.
        xp = namespace(x)
        copying = microseconds(partial(xp.asarray, x.view(xp.int32), copy=True), x)
        speeds["copying"] = f"{2 * x.nbytes / copying / 1000:.0f} GB/s"
        for scheme in TIMED_SCHEMES:
            quantize = partial(aq.quantize, x, scheme, nonfinite="saturate")
            traffic = (x.nbytes + quantize().nbytes) / (2 * x.nbytes)
            share = traffic * copying / microseconds(quantize, x)
            name = f"quantizing to {scheme} by {aq.which_kernels(x, scheme)}"
            speeds[name] = f"{share:.0%} of a copy's bandwidth"
    return speeds


def show(report: dict[str, Any]) -> None:
    say(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    say(report["system"])
    for backend, reason in report["absent"].items():
        say(f"Not checked with {backend}: {reason}")
    for gpu in report["gpus"]:
        say(f"{gpu['backend']} on {gpu['device']} ({gpu['name']}):")
        for row in gpu["checks"]:
            problem = row["problem"] and " ".join(row["problem"].split())
            say(f"  FAILED  {row['path']}: {problem}" if problem else f"  ok      {row['path']}")
        table(list(gpu["speeds"].items()))
    count = sum(len(gpu["checks"]) for gpu in report["gpus"])
    if not report["gpus"]:
        say("There is no GPU here, so nothing was checked.")
    elif report["failed"]:
        say(f"{report['failed']} of {count} checks failed. Please report this output.")
    else:
        say(f"All {count} checks passed." if count else "No fast path applies to this GPU.")
