import random
from collections import defaultdict

import pytest

import anyquant as aq
from libraries import LIBRARIES


def pytest_addoption(parser):
    parser.addoption(
        "--xp",
        default="numpy,reference",
        help=f"array libraries to test, from {', '.join(LIBRARIES)}; a missing one fails",
    )
    parser.addoption(
        "--cases",
        type=int,
        help="run at most this many cases of each test, always the same ones, for slow libraries",
    )


def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("cases")) is None:
        return
    tests = defaultdict(list)
    for item in items:
        tests[item.path, item.originalname].append(item)
    kept = set()
    for cases in tests.values():
        kept.update(random.Random(0).sample(cases, min(most, len(cases))))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        names = metafunc.config.getoption("xp").split(",")
        if metafunc.definition.get_closest_marker("eager"):
            names = [name for name in names if not LIBRARIES[name].lazy] or ["reference"]
        if metafunc.definition.get_closest_marker("in_place"):
            names = [name for name in names if name not in ("jax", "dask")] or ["reference"]
        metafunc.parametrize("xp", names, indirect=True)


@pytest.fixture
def xp(request):
    library = LIBRARIES[request.param]()
    with aq.use_backend(library.backend):
        yield library


@pytest.fixture
def threads():
    yield aq.set_num_threads
    aq.set_num_threads(None)
