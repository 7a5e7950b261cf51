import os
import random
from collections import Counter, defaultdict

import pytest

import anyquant as aq
from libraries import LIBRARIES

# Most tests use small arrays, and must reach the kernels all the same. So must their subprocesses.
os.environ["ANYQUANT_COMPILE_AFTER"] = "0"

LEFT_OUT = pytest.StashKey[Counter]()


def pytest_addoption(parser):
    parser.addoption(
        "--xp",
        default="numpy,reference",
        help=f"array libraries to test, from {', '.join(LIBRARIES)}; a missing one fails",
    )
    parser.addoption(
        "--cases",
        type=int,
        help="run at most this many cases of each test on each library, always the same ones",
    )
    parser.addoption(
        "--skip-slow",
        action="store_true",
        help="skip the tests that are marked as slow on their library",
    )


def pytest_configure(config):
    for name in config.getoption("xp").split(","):
        if name not in LIBRARIES:
            raise pytest.UsageError(f"--xp has no {name!r}; choose from {', '.join(LIBRARIES)}")
    if config.getoption("cases") is not None and config.getoption("cases") < 1:
        raise pytest.UsageError("--cases must be at least 1, so that no test is hidden")


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        metafunc.parametrize("xp", metafunc.config.getoption("xp").split(","), indirect=True)


def library_of(item):
    return item.callspec.params.get("xp") if hasattr(item, "callspec") else None


def reason_to_skip(item):
    name = library_of(item)
    if name is None:
        shared = item.path.parent.name == "shared"
        if shared and "numpy" not in item.config.getoption("xp").split(","):
            return "it is written for NumPy alone, which --xp does not name"
    elif item.get_closest_marker("eager") and LIBRARIES[name].lazy:
        return f"it checks values during a call, and {name} computes them later"
    elif item.get_closest_marker("in_place") and not LIBRARIES[name].assignable:
        return f"it assigns to parts of arrays, which {name} cannot do"
    elif item.config.getoption("skip_slow") and any(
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
    for (path, *_), cases in tests.items():
        count = min(config.getoption("cases") or len(cases), len(cases))
        kept.update(random.Random(0).sample(cases, count))
        left_out[path.name] += len(cases) - count
    config.stash[LEFT_OUT] = +left_out
    if len(kept) < len(items):
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(LEFT_OUT, None):
        terminalreporter.section(f"a sample: {left_out.total()} cases were not run")
        terminalreporter.line(", ".join(f"{count} of {name}" for name, count in left_out.items()))


@pytest.fixture
def xp(request):
    library = LIBRARIES[request.param]()
    with aq.use_backend(library.backend):
        yield library


@pytest.fixture
def threads():
    yield aq.set_num_threads
    aq.set_num_threads(None)


@pytest.fixture
def float_products(monkeypatch):
    """Make packed Torch layers multiply as float ones do, so that outputs can be compared exactly.

    Our own products add in another order. tests/plugins/models/frameworks/torch/test_products.py compares the two.
    """
    for module in ("layers", "undecoded"):
        monkeypatch.setattr(f"anyquant_backends.torch.{module}.linear", lambda *_: None)
