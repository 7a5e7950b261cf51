"""Compiles kernels with NVRTC, which needs no driver, and caches the results on disk.

CuPy's own compile path appends ``-ftz=true``, so NVRTC is called directly.
"""

import hashlib
import os
import uuid
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

from anyquant import AnyquantWarning, BackendError
from anyquant_backends.kernels.cuda.variants import Variant, source_of

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true")
_DIGEST_SIZE = hashlib.sha256().digest_size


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
    image = _read(name)
    if image is None:
        compiled = compile_variant(variant, architecture)
        image = compiled.cubin or compiled.ptx
        _write(name, image)
    return image


def _cache_folder() -> Path:
    if chosen := os.environ.get("ANYQUANT_CUDA_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyquant" / "cuda"


def _read(name: str) -> bytes | None:
    """Return a cached image, or None if its file is missing, unreadable, truncated or damaged."""
    try:
        stored = (_cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # Path.home raises RuntimeError if there is no home.
        return None
    digest, image = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return image if hashlib.sha256(image).digest() == digest else None


def _write(name: str, image: bytes) -> None:
    try:
        folder = _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{name}.{uuid.uuid4().hex}"
        try:
            draft.write_bytes(hashlib.sha256(image).digest() + image)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        _warn_uncached(f"{folder}: {error.strerror}")
    except RuntimeError as error:
        _warn_uncached(str(error))


@cache
def _warn_uncached(reason: str) -> None:
    """Warn once per reason. The cache on this function suppresses repeats."""
    message = (
        f"compiled CUDA kernels cannot be saved ({reason}), so the next run will compile them "
        "again; set ANYQUANT_CUDA_CACHE to a writable folder"
    )
    warnings.warn(message, AnyquantWarning, stacklevel=2)
