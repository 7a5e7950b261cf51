"""The checks and the ``xp`` fixture take any Array API library by its name."""

import os
import subprocess
import sys

import numpy as np
import pytest

import anyquant as aq
from anyquant import extend as ax, testing
from anyquant.registry.entries import registry


@pytest.mark.slow_on("jax", "dask")
def test_a_check_runs_on_the_library_s_own_arrays(xp):
    kinds = set()

    class Peak(ax.Calibrator):
        def measure(self, blocks):
            kinds.add(type(blocks.rows))
            own, rows = ax.namespace(blocks.rows), blocks.rows
            return {"peak": own.max(ax.replace(own.abs(rows), own.isnan(rows), 0), axis=1)}

        def merge(self, first, second):
            return {"peak": ax.clamp(first["peak"], low=second["peak"])}

        def choose(self, statistics, scheme):
            return ax.params_from_range(-statistics["peak"], statistics["peak"], scheme)

    testing.check_observer(Peak, "int8", backend=xp.name)
    assert type(xp([0])) in kinds


def test_a_call_of_numpy_fails_on_array_api_strict(xp):
    if xp.name != "array_api_strict":
        pytest.skip("only array-api-strict keeps NumPy from reading its arrays")

    def peak(blocks):
        blocks.check()
        return ax.params_from_range(-(top := np.nanmax(abs(blocks.values))), top, blocks.scheme)

    with pytest.raises(aq.ConformanceError, match="valid params"):
        testing.check_method(peak, "int8", backend=xp.name)
    testing.check_method("minmax", "int8", backend=xp.name)
    assert registry().find("backends", xp.name) is None


def test_a_module_without_arrays_is_refused():
    with pytest.raises(aq.BackendError, match="json is not an Array API library"):
        testing.check_format("int4", backend="json")


SUITE = """
def test_shared(xp):
    assert xp.list(xp([1, 2]) * 2) == [2, 4] and xp.name in ("numpy", "reference")
"""
OWN = """
def pytest_addoption(parser): parser.addoption("--xp")
"""


def test_the_pytest_plugin_acts_only_where_it_is_asked_for(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "--xp=numpy,reference", *arguments]
        environment = {**os.environ, "PYTEST_ADDOPTS": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout

    (tmp_path / "test_it.py").write_text(SUITE)
    assert b"2 passed" in run("-p", "anyquant.testing.pytest_plugin")
    (tmp_path / "conftest.py").write_text(OWN)
    assert b"fixture 'xp' not found" in run()
