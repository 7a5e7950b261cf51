"""A test runs on the library that it names, or the summary says why it does not."""

import os
import shutil
import subprocess
import sys

from manual import ROOT

SUITE = """
import pytest

@pytest.mark.eager
def test_eager(xp): assert False

@pytest.mark.in_place
def test_in_place(xp): assert False

@pytest.mark.slow_on("dask")
def test_slow(xp): assert False

@pytest.mark.needs("no_such_package")
def test_missing(xp): assert False

def test_not_shared(): assert False

@pytest.mark.parametrize("case", range(5))
def test_sampled(xp, case): assert xp.lazy
"""


def test_skips_and_samples_are_reported(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "libraries.py").write_text(
        "class Lazy: backend, lazy, assignable = None, True, False\nLIBRARIES = {'dask': Lazy}"
    )
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "test_other.py").write_text(
        'import absent\npytestmark = pytest.mark.needs("absent")'
    )
    command = [sys.executable, "-m", "pytest", "-rs", "--xp=dask", "--cases=2", "--skip-slow"]
    command += ["-m", "shared", "--seed=7"]
    environment = {**os.environ, "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    for phrase in (
        "2 passed, 5 skipped, 4 deselected",
        "a sample by --seed 7: 3 cases were not run",
        "dask computes them later",
        "which dask cannot do",
        "it is slow on dask",
        "it needs no_such_package",
        "it needs absent",
    ):
        assert phrase in done.stdout
