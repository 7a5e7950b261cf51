"""No state of the kernel cache changes a result. The kernels here are written as a plugin's."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from unwritable import refusing_writes

PLUGIN = """
from anyquant_backends.toolkit import kernel

@kernel
def double(x):
    return x + x

@kernel
def square(x):
    return x * x
"""
CALLS = "from mine import *; print(double(3), double(1.5), square(3))"
RESULT = "6 3.0 9\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)

    def run(code=CALLS, **environment):
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), **environment}
        command = [sys.executable, "-W", "always::UserWarning", "-c", code]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def cached_files(tmp_path):
    return sorted(path for path in (tmp_path / "cache").rglob("*") if path.is_file())


def assert_all_cached(run):
    log = run(NUMBA_DEBUG_CACHE="1").stdout
    assert (log.count("data loaded"), log.count("data saved")) == (3, 0)
    assert log.endswith(RESULT)


def with_other_machine_code(content):
    middle = len(content) // 4
    return content[:middle] + b"\xcc" * 64 + content[middle + 64 :]


def test_damaged_files_are_compiled_again(run, tmp_path):
    run()
    damages = [lambda content: b"", lambda content: content[:100], with_other_machine_code]
    for path, damage in zip(cached_files(tmp_path), damages, strict=True):
        path.write_bytes(damage(path.read_bytes()))
    result = run(NUMBA_DEBUG_CACHE="1")
    assert (result.stdout.count("data saved"), result.stderr) == (3, "")
    assert result.stdout.endswith(RESULT)
    assert_all_cached(run)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_fills_up_costs_one_warning(run, tmp_path):
    result = run(f"import mine, resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99, 99)); {CALLS}")
    assert (result.stdout, result.stderr.count("AnyquantWarning")) == (RESULT, 1)
    assert not cached_files(tmp_path)


def test_a_cache_that_turns_read_only_costs_one_warning(run, tmp_path):
    result = run(f"import mine{refusing_writes(tmp_path, 'EROFS')}{CALLS}")
    assert (result.stdout, result.stderr.count("AnyquantWarning")) == (RESULT, 1)


def test_processes_that_save_at_once_lose_nothing(run):
    calls = ["double(3)", "double(1.5)", "square(3)"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, [f"from mine import *; print({call})" for call in calls]))
    assert [each.stdout.strip() + each.stderr for each in results] == RESULT.split()
    assert_all_cached(run)
