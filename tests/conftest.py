import os
import random
import re
from collections import Counter, defaultdict
from datetime import date
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest

import anyquant as aq
from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME
from libraries import LIBRARIES

pytest_plugins = ["anyquant.testing.pytest_plugin"]
pytest.register_assert_rewrite("damage")

LEFT_OUT = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption(
        "--cases", type=int, help="run at most this many cases of each test on each library"
    )
    parser.addoption(
        "--seed",
        type=int,
        default=int(f"{date.today():%Y%m%d}"),
        help="which cases --cases takes; the default changes every day",
    )
    parser.addoption(
        "--skip-slow",
        action="store_true",
        help="skip the tests that are marked as slow on their library",
    )
    parser.addoption(
        "--simulate",
        action="store_true",
        help="give Torch a simulated device, and run the tests that need it",
    )
    parser.addoption(
        "--no-host-views",
        action="store_true",
        help="keep JAX's work in JAX, as it is on an accelerator",
    )
    parser.addoption(
        "--defer-compiling",
        action="store_true",
        help="leave small jobs to the reference, as users' programs do",
    )


def pytest_configure(config):
    config.option.xp = config.option.xp or "numpy,reference"
    for name in config.getoption("xp").split(","):
        if name not in LIBRARIES:
            raise pytest.UsageError(f"--xp has no {name!r}; choose from {', '.join(LIBRARIES)}")
    if config.getoption("cases") is not None and config.getoption("cases") < 1:
        raise pytest.UsageError("--cases must be at least 1, so that no test is hidden")
    if config.getoption("simulate"):
        import_module("simulated_device")
    # JAX would take three quarters of a GPU's memory in each process that collects its tests.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Most tests use small arrays, and must reach the kernels all the same, in subprocesses too.
    os.environ["ANYQUANT_COMPILE_AFTER"] = "" if config.getoption("defer_compiling") else "0"


@cache
def reason_for_missing(*packages):
    missing = [name for name in packages if find_spec(name) is None]
    return f"it needs {missing[0]}, which is not installed" if missing else None


class Module(pytest.Module):
    """A file is not imported if its ``pytestmark`` needs a package that is not installed."""

    def collect(self):
        source = self.path.read_text(encoding="utf-8")
        needs = re.search(r"^pytestmark = \[?\s*pytest\.mark\.needs\((.*?)\)", source, re.M | re.S)
        if needs and (reason := reason_for_missing(*re.findall(r"[\w.]+", needs[1]))):
            pytest.skip(reason, allow_module_level=True)
        if self.path.parent.name == "simulated" and not self.config.getoption("simulate"):
            pytest.skip(
                "it needs --simulate, which changes Torch for good", allow_module_level=True
            )
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def library_of(item):
    return item.callspec.params.get("xp") if hasattr(item, "callspec") else None


def needs_of(item):
    return [name for marker in item.iter_markers("needs") for name in marker.args]


def pytest_itemcollected(item):
    """Let ``-m`` select tests by each package that they need, and as ``shared`` or ``models``."""
    implied = {"shared": library_of(item), "models": "models" in item.path.parent.parts[-4:]}
    for name in needs_of(item) + [name for name, applies in implied.items() if applies]:
        declare_marker(item.config, name := name.rpartition(".")[2])
        item.add_marker(name)


@cache
def declare_marker(config, name):
    config.addinivalue_line("markers", name)


def reason_to_skip(item):
    if reason := reason_for_missing(*needs_of(item)):
        return reason
    if (name := library_of(item)) is None:
        return None
    if item.config.getoption("skip_slow") and any(
        name in marker.args for marker in item.iter_markers("slow_on")
    ):
        return f"it is slow on {name}; leave out --skip-slow to run it"
    return None


@pytest.hookimpl(trylast=True)  # Sample what -k and -m have left.
def pytest_collection_modifyitems(config, items):
    tests, kept, left_out = defaultdict(list), set(), Counter()
    for item in items:
        if reason := reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))
        tests[item.path, item.originalname, library_of(item)].append(item)
    for (path, name, _), cases in tests.items():
        count = min(config.getoption("cases") or len(cases), len(cases))
        kept.update(random.Random(f"{config.getoption('seed')} {name}").sample(cases, count))
        left_out[path.name] += len(cases) - count
    config.stash[LEFT_OUT] = +left_out
    if len(kept) < len(items):
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(LEFT_OUT, None):
        sample = f"a sample by --seed {config.getoption('seed')}"
        terminalreporter.section(f"{sample}: {left_out.total()} cases were not run")
        terminalreporter.line(", ".join(f"{count} of {name}" for name, count in left_out.items()))


@pytest.fixture
def make_xp():
    return lambda name: LIBRARIES[name]()


@pytest.fixture(autouse=True)
def forget_run_time_entries():
    yield
    if any(entry.plugin == RUN_TIME for k in registry().kinds for entry in registry().entries(k)):
        registry().remove(RUN_TIME)


@pytest.fixture(autouse=True)
def host_views(request, monkeypatch):
    if request.config.getoption("no_host_views"):
        monkeypatch.setattr("anyquant_backends.jax.host.has_host_views", lambda *_: False)


@pytest.fixture
def threads():
    yield aq.set_num_threads
    aq.set_num_threads(None)


@pytest.fixture
def float_products(monkeypatch):
    """Make packed Torch layers multiply as float ones do, so that outputs can be compared exactly.

    Our own products add in another order, and the tests of products compare the two.
    """
    for module in ("layers", "undecoded"):
        path = f"anyquant_plugins.models.frameworks.torch.{module}.linear"
        monkeypatch.setattr(path, lambda *_: None)
    monkeypatch.setattr(path.replace("undecoded.linear", "layers.convolved"), lambda *_: None)
