"""The wheel, built from the sdist, used in a new environment, outside the source."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from paths import ROOT
from typing_checks import check_types

pytestmark = pytest.mark.package

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
TEST_TOOLS = ("pytest", "safetensors")

WRITE_MODEL = """
import json, pathlib, numpy as np, anyquant as aq
pathlib.Path("model").mkdir()
pathlib.Path("model/config.json").write_text(json.dumps({"model_type": "llama"}))
weight = np.random.default_rng(0).standard_normal((32, 64), np.float32)
aq.save("model/model.safetensors", {"model.layers.0.mlp.up_proj.weight": weight})
"""
READ_BACK = """
import anyquant as aq
(x,), (q,) = aq.load("model").values(), aq.load("out").values()
print(q.scheme, aq.which_kernels(x, q.scheme), abs(q.dequantize() - x).max() / q.scale.max())
"""
USER_SCRIPT = """
import numpy as np
import anyquant as aq
from anyquant import extend, testing
from anyquant_backends import toolkit

class Net: ...

x = np.ones((4, 64), np.float32)
q = aq.quantize(x, "int4-g64", method="mse")
testing.check_format(aq.Int(4))
reveal_type(q)  # QuantizedTensor
reveal_type(aq.error(x, q).sqnr_db)  # float
reveal_type(aq.observer("mse", "int8").update(x).params())  # Params
reveal_type(aq.quantize_checkpoint("model", "out").layers[0])  # LayerReport
reveal_type(aq.quantize_model(Net(), "int8"))  # Net
reveal_type(aq.__version__)  # str
reveal_type(extend.dtype_name(x.dtype))  # str
reveal_type(extend.Span(0, 4).size)  # int
reveal_type(extend.Role("embedding"))  # Role
reveal_type(toolkit.LANES)  # int
aq.quantize(np.float32(1), "int8")
aq.quantize([1.0, 2.0], "int8")  # arg-type
aq.quantize("weights.npy", "int8")  # arg-type
aq.quantize(q, "int8")  # arg-type
aq.quantize(x, 4)  # arg-type
aq.quantise(x, "int8")  # attr-defined
"""


def run(*command, cwd, status=0):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since old build files would hide omissions, and other environments use them."""
    ignored = shutil.ignore_patterns(".git", *(ROOT / ".gitignore").read_text().split("/\n"))
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("build") / "source", ignore=ignored)


@pytest.fixture(scope="module")
def wheel(source):
    dist = source.with_name("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, cwd=source)  # an sdist, then its wheel
    shutil.rmtree(source / "anyquant.egg-info")  # Python would find it before the wheel's metadata.
    return next(dist.glob("*.whl"))


def install(home, *arguments):
    if not (home / "bin").exists():
        venv.create(home, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", home, "install", "--no-compile"
    run(*pip, *arguments, cwd=home)
    return home / "bin"


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("environment"), wheel)


def test_the_metadata_pass_twine(wheel):
    printed = run(sys.executable, "-m", "twine", "check", "--strict", "*", cwd=wheel.parent)
    assert printed.count("PASSED") == 2


def test_the_wheel_holds_every_file_of_the_three_packages(source, wheel):
    expected = {
        path.relative_to(source / folder).as_posix()
        for folder in ("core", "backends", "plugins")
        for path in (source / folder).rglob("*")
        if path.is_file() and ".egg-info" not in str(path)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {".py", ".pyi", ".typed", ".cu", ".cuh"} <= {Path(name).suffix for name in expected}


def test_the_version(programs, tmp_path):
    assert run(programs / "anyquant", "--version", cwd=tmp_path) == f"anyquant {VERSION}\n"
    script = "import anyquant; print(anyquant.__version__, hasattr(anyquant, 'version'))"
    assert run(programs / "python", "-c", script, cwd=tmp_path) == f"{VERSION} False\n"


def test_a_checkpoint_is_quantized_and_read_back_without_torch(programs, tmp_path):
    python, flags = programs / "python", ["--scheme", "int8-row", "--method", "minmax", "--json"]
    script = "import importlib.util as u; print(u.find_spec('torch'))"
    assert run(python, "-c", script, cwd=tmp_path) == "None\n"
    run(python, "-c", WRITE_MODEL, cwd=tmp_path)
    report = run(programs / "anyquant", "quantize", "model", "out", *flags, cwd=tmp_path)
    assert json.loads(report)["format"] == "compressed-tensors"
    scheme, kernels, steps = run(python, "-c", READ_BACK, cwd=tmp_path).split()
    assert (scheme, kernels) == ("int8-row", "numba")
    assert 0 < float(steps) < 0.501


README_EXAMPLES = r"""
import re, sys
exec("".join(re.findall(r"^```python\n(.*?)^```", open(sys.argv[1]).read(), re.M | re.S)))
"""


def check_the_readme(programs, folder):
    run(programs / "python", "-c", README_EXAMPLES, ROOT / "README.md", cwd=folder)
    (arguments,) = re.findall(r"\.venv/bin/anyquant (.*)", (ROOT / "README.md").read_text("utf-8"))
    run(programs / "anyquant", *arguments.split(), cwd=folder)
    assert (folder / "out" / "model.safetensors").stat().st_size < 0.65 * 269e6


def test_the_readme_runs_from_the_wheel(programs, tmp_path):
    check_the_readme(programs, tmp_path)


def test_the_readme_runs_from_a_git_url(source, programs, tmp_path):
    clone = shutil.copytree(source, tmp_path / "clone")
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "test"]):
        run("git", *step, cwd=clone)
    install(programs.parent, "--force-reinstall", "--no-deps", f"git+{clone.as_uri()}")
    check_the_readme(programs, tmp_path)


def check_the_tensor_library(programs, source):
    """Run a sample of the tensor tests, and the tests of the example plugins for tensors."""
    examples = [source / "examples" / name for name in ("mean-clip", "sunflower", "ternary")]
    pytest_there = programs / "python", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    folders = "tests/core", "tests/plugins/precisions", "tests/plugins/ggml"
    # A new environment has no compiled kernels, and compiling them all would take minutes.
    sample = "--xp", "numpy", "--cases", "1", "--defer-compiling", "-m", "not numba"
    run(*pytest_there, *folders, *sample, cwd=source)
    install(programs.parent, "--no-deps", *examples)
    run(*pytest_there, *examples, cwd=source)


def test_tensors_need_no_toolkit(source, wheel, tmp_path):
    programs = install(tmp_path, wheel, *TEST_TOOLS)
    (toolkit,) = tmp_path.glob("lib/*/site-packages/anyquant_plugins/models")
    shutil.rmtree(toolkit)
    # An entry point that is left behind gives a warning, which tests of silence would see.
    (points,) = tmp_path.glob("lib/*/site-packages/anyquant-*/entry_points.txt")
    points.write_text(points.read_text().replace("models = anyquant_plugins.models\n", ""))
    check_the_tensor_library(programs, source)


def test_tensors_need_only_four_packages(source, wheel, tmp_path):
    install(tmp_path, "--no-deps", wheel)
    programs = install(tmp_path, "array-api-compat", "pluggy", "numpy", "ml_dtypes", *TEST_TOOLS)
    script = "import importlib.util as u; print(*map(u.find_spec, ['numba', 'rich', 'chardet']))"
    assert run(programs / "python", "-c", script, cwd=tmp_path) == "None None None\n"
    check_the_tensor_library(programs, source)


def test_mypy_sees_the_types(programs, tmp_path):
    check_types(USER_SCRIPT, programs / "python", tmp_path)
