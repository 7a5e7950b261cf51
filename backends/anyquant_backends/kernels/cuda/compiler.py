"""Compiles kernels with NVRTC, which needs no driver, and caches the results on disk.

CuPy's own compile path appends ``-ftz=true``, so NVRTC is called directly.
"""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from anyquant import BackendError
from anyquant_backends.kernels.cuda.variants import Variant, source_of
from anyquant_backends.kernels.disk_cache import read_checked, warn_uncached, write_checked

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true")
_FOLDER_VARIABLE = "ANYQUANT_CUDA_CACHE"


class Compiled(NamedTuple):
    ptx: bytes
    cubin: bytes  # This is empty for a virtual architecture.


def compile_variant(variant: Variant, architecture: str) -> Compiled:
    """Compile for a real architecture, like ``"sm_90"``, or a virtual one, ``"compute_90"``."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source_of(variant), f"{variant}.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={architecture}"])
        real = architecture.startswith("sm_")
        return Compiled(nvrtc.getPTX(program), nvrtc.getCUBIN(program) if real else b"")
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise BackendError(f"NVRTC cannot compile {variant} for {architecture}: {log}") from error
    finally:
        nvrtc.destroyProgram(program)


def architecture_for(capability: int) -> str:
    """Return the device's architecture or, if NVRTC lacks it, a virtual one for the driver."""
    from cupy.cuda import nvrtc

    try:
        known = nvrtc.getSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(
            f"CuPy cannot load NVRTC ({error}); install the CUDA toolkit, or the "
            "nvidia-cuda-nvrtc wheel of CuPy's CUDA version"
        ) from error
    if capability < min(known):
        raise BackendError(
            f"this NVRTC needs compute capability {min(known) / 10} or later, and the device has "
            f"{capability / 10}; install CuPy for an older CUDA version"
        )
    newest = max(number for number in known if number <= capability)
    return f"sm_{newest}" if newest == capability else f"compute_{newest}"


def image_of(variant: Variant, capability: int) -> bytes:
    """Return the cubin or PTX for a device of this compute capability, such as 90."""
    from cupy.cuda import nvrtc

    architecture = architecture_for(capability)
    key = repr((source_of(variant), OPTIONS, nvrtc.getVersion()))
    name = f"{variant}-{architecture}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    if (image := _read(name)) is None:
        compiled = compile_variant(variant, architecture)
        image = compiled.cubin or compiled.ptx
        try:
            write_checked(_cache_folder() / name, image)
        except (OSError, RuntimeError) as error:
            warn_uncached(str(error), _FOLDER_VARIABLE)
    return image


def _read(name: str) -> bytes | None:
    try:
        return read_checked(_cache_folder() / name)
    except RuntimeError:  # Path.home raises this if there is no home.
        return None


def _cache_folder() -> Path:
    if chosen := os.environ.get(_FOLDER_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyquant" / "cuda"
