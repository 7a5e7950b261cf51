"""NVRTC's output, its cache, and what CuPy does without a device."""

import errno
import os
import re
import subprocess
import sys
from ctypes import sizeof
from itertools import cycle, product, starmap
from pathlib import Path

import pytest

import anyquant as aq
from anyquant_backends.kernels.cuda import compiler, records
from anyquant_backends.kernels.cuda.variants import Variant

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.versions]

# An add, sub or mul without a rounding suffix is one that the assembler is free to fuse.
INEXACT = re.compile(
    r"\.ftz|\.approx|\bfma\.(?!.*// intended)|\bmad\.\S*f32|\bdiv\.full|\b(?:add|sub|mul)\.f32"
)
SMALL = Variant("to_float64")


def variants():
    """Every kernel in each dtype and family. The other choices take turns."""
    outputs = cycle([{"bits": 8}, {"bits": 4}, {"decoded": True}, {}])
    products = cycle(
        {"bits": bits, "packs": packs, "run": run, "shifted": packs > 1}
        for bits, packs, run in [(4, 1, 4), (8, 8, 4), (0, 2, 1), (4, 4, 2), (8, 1, 2)]
    )
    for dtype, family in product(records.DTYPES, records.FAMILIES):
        grid = family == "codebook" and dtype != "float16"
        bits = 4 * records.DTYPES.index(dtype)
        yield Variant("decode", dtype, family, bits, shifted=not bits)
        yield Variant("multiply", dtype, family, **next(products))
        yield Variant("encode", dtype, family, grid=grid, **next(outputs))
        if family != "power":
            packs = 4 << records.DTYPES.index(dtype)
            yield Variant("minmax", dtype, family, grid=grid, packs=packs, **next(outputs))
            yield Variant("minmax_groups", dtype, family, grid=grid, **next(outputs))
            yield Variant("tally", dtype, family, bits=8, grid=grid)
            yield Variant("squared_errors", dtype, family)
    yield from starmap(Variant, product(("block_range", "count_bins"), records.DTYPES))
    yield from (Variant("fit_params", family=family) for family in records.SCALED_FAMILIES)
    yield from map(Variant, ("pack", "unpack", "from_float64", "to_float64"))


@pytest.mark.no_gpu
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", list(variants()), ids=str)
def test_every_variant_compiles_to_exact_arithmetic(variant, architecture):
    ptx, cubin = compiler.compile_variant(variant, architecture)
    text = ptx.decode()
    assert cubin.startswith(b"\x7fELF")
    assert f".entry {variant.kernel}(" in text
    assert INEXACT.findall(text) == []
    assert ".local" not in text, "an array has left the registers"
    if variant.dtype:
        access = "st" if variant.kernel == "decode" else "ld"
        assert re.search(rf"\b{access}\.global\S*\.(v4\.[ubf]32|v2\.[ub]64)", text)


@pytest.mark.parametrize("option", ["--ftz=true", "--fmad=true", "--prec-div=false"])
def test_the_check_notices_each_inexact_option(monkeypatch, option):
    kept = [each for each in compiler.OPTIONS if not each.startswith(option.partition("=")[0])]
    monkeypatch.setattr(compiler, "OPTIONS", (*kept, option))
    ptx, _ = compiler.compile_variant(Variant("fit_params", family="floating"), "compute_80")
    assert INEXACT.search(ptx.decode())


def test_records_have_the_size_that_the_device_expects():
    ptx, _ = compiler.compile_variant(
        Variant("minmax", "float32", "codebook", packs=4), "compute_80"
    )
    sizes = re.findall(r"\.b8 minmax_param_\d+\[(\d+)\]", ptx.decode())
    passed = (records.Walk, records.Fit, records.Cast, records.Codebook)
    assert list(map(int, sizes)) == list(map(sizeof, passed))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQUANT_CUDA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("anyquant_backends.kernels.disk_cache._warned", set())
    return tmp_path / "cache"


@pytest.mark.filterwarnings("error::anyquant.AnyquantWarning")
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda b: b[:100], lambda b: b[:-1], lambda b: b[:200] + bytes(len(b) - 200)],
    ids=["empty", "100 bytes", "one byte short", "zeroed"],
)
def test_images_are_cached_and_a_damaged_one_is_replaced(cache, monkeypatch, damage):
    image = compiler.image_of(SMALL, 90)
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compiler.image_of(SMALL, 90) == image
    monkeypatch.delattr(compiler, "compile_variant")
    assert compiler.image_of(SMALL, 90) == image


def assert_compiles_with_one_warning(reason):
    with pytest.warns(aq.AnyquantWarning, match=f"{reason}.*set ANYQUANT_CUDA_CACHE") as caught:
        images = [compiler.image_of(Variant(name), 80) for name in ("to_float64", "from_float64")]
    assert all(image.startswith(b"\x7fELF") for image in images)
    assert len(caught) == 1


def test_a_cache_folder_that_cannot_be_made_gives_one_warning(cache):
    cache.touch()
    assert_compiles_with_one_warning("File exists")


def test_a_full_disk_gives_one_warning_and_leaves_no_file(cache, monkeypatch):
    def write_a_little(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(Path, "write_bytes", write_a_little)
    assert_compiles_with_one_warning("No space left")
    assert list(cache.iterdir()) == []


def test_a_read_only_cache_is_still_read(cache, monkeypatch):
    def refuse(path, *_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    image = compiler.image_of(SMALL, 90)
    for name in ("write_bytes", "unlink"):
        monkeypatch.setattr(Path, name, refuse)
    assert_compiles_with_one_warning("Read-only")
    monkeypatch.delattr(compiler, "compile_variant")
    assert compiler.image_of(SMALL, 90) == image


def test_a_newer_device_gets_ptx_and_an_older_one_an_error(cache):
    assert b".entry to_float64" in compiler.image_of(SMALL, 990)
    with pytest.raises(aq.BackendError, match=r"the device has 3\.0"):
        compiler.image_of(SMALL, 30)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sys.modules['cupy'] = None", "pip install cupy-cuda13x nvidia-cuda-nvrtc"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no usable CUDA driver or device"),
    ],
)
def test_an_unavailable_backend_says_why(setup, reason):
    program = (
        f"import os, sys, numpy, anyquant as aq\n{setup}\n"
        "try: aq.quantize(numpy.ones(4), 'int8', backend='cupy')\n"
        "except aq.BackendError as error: print(error)"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert reason in run.stdout
