"""The instructions of the products on Arm, compiled on any machine. ``tox -e arm`` runs them."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding
import numpy as np
import pytest

from anyquant_backends.kernels.cpu import numba_internals
from paths import SUPPORT


def loops_on(processor, features):
    if not hasattr(llvmlite.binding, "create_pass_builder"):
        pytest.skip("this llvmlite is too old to optimize for another processor")
    command = [sys.executable, SUPPORT / "arm_code.py", processor, features]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def busiest(loops, instruction):
    return max(loops, key=lambda loop: loop.count(instruction))


@pytest.fixture(scope="module")
def loops():
    return loops_on("neoverse-n1", "+neon,+dotprod")


@pytest.mark.parametrize("product", ["W8A8, few inputs", "W8A8", "W4A8"])
def test_integers_are_multiplied_by_sdot(loops, product):
    loop = busiest(loops[product], "sdot")
    assert loop.count("sdot") > len(loop) / 4


@pytest.mark.parametrize("scheme", ["nf4", "mxfp4", "iq4_nl"])
def test_a_codebook_is_read_by_tbl_and_costs_little_more_than_int4(loops, scheme):
    loop, plain = (busiest(loops[name], "fmla") for name in (scheme, "int4-g64"))
    assert "tbl" in loop
    assert loop.count("fmla") == plain.count("fmla") > 0
    assert len(loop) < 1.4 * len(plain)


def test_a_processor_without_sdot_has_only_the_float_products():
    loops = loops_on("cortex-a72", "+neon")
    assert "W8A8" not in loops
    assert "tbl" in busiest(loops["nf4"], "fmla")


@pytest.mark.parametrize(
    ("triple", "simd", "expected"),
    [
        ("arm64-apple-darwin24.0.0", {"baseline": ["ASIMD", "ASIMDDP"]}, {"+neon", "+dotprod"}),
        ("aarch64-unknown-linux-gnu", {"found": ["ASIMDDP"]}, {"+neon", "+dotprod"}),
        ("aarch64-unknown-linux-gnu", {"not found": ["ASIMDDP"]}, {"+neon"}),
        ("x86_64-unknown-linux-gnu", {"found": ["X86_V3"]}, set()),
    ],
)
def test_arm_s_features_are_found_where_llvm_lists_none(monkeypatch, triple, simd, expected):
    monkeypatch.setattr(numba_internals, "_target", lambda: (triple, "generic", ""))
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": simd})
    assert set(numba_internals._features.__wrapped__()) == expected


@pytest.mark.skipif(
    platform.machine() != "aarch64", reason="it needs Linux on Arm, which `tox -e arm` emulates"
)
def test_sdot_is_used_wherever_linux_reports_it():
    """Otherwise the tests of integer products would be skipped on Arm."""
    reported = "asimddp" in Path("/proc/cpuinfo").read_text().split()
    assert numba_internals.has_feature("dotprod") == reported
