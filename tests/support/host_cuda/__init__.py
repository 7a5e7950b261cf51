"""Runs the real source of the CUDA kernels on the host, through g++ and a shim."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from anyquant_backends.kernels.cuda.records import THREADS
from anyquant_backends.kernels.cuda.variants import source_of

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned vector load would fault on a device, and pass unnoticed here.
CHECKS = ["-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"]
ENTRY = """
extern "C" __attribute__((visibility("default"))) bool entry(const Argument* given, size_t count) {
    return call_with(%s, given, count);
}
"""
OUTCOMES = ["done", "the arguments do not match the kernel's", "threads wait at different barriers"]


class Argument(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char_p), ("size", ctypes.c_size_t))


def build(source, options, mode=ctypes.RTLD_LOCAL):
    with TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = [*COMPILER, *options, f"-I{HERE}", "-xc++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(library), mode)


@cache
def scheduler():
    return build((HERE / "scheduler.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL)


@cache
def entry_of(variant):
    source = f'#include "shim.h"\n{source_of(variant)}{ENTRY % variant.kernel}'
    return build(source, ["-O0", "-fvisibility=hidden", "-Wno-narrowing", *CHECKS]).entry


def launch(variant, thread_blocks, arguments):
    """Run a kernel to its end. The addresses among the arguments are those of host memory."""
    arguments = [bytes(ctypes.c_int64(a) if type(a) is int else a) for a in arguments]
    given = (Argument * len(arguments))(*(Argument(raw, len(raw)) for raw in arguments))
    run_grid, count = scheduler().run_grid, ctypes.c_size_t(len(given))
    outcome = run_grid(entry_of(variant), thread_blocks, THREADS, given, count)
    assert outcome == 0, f"{variant}: {OUTCOMES[outcome]}"
