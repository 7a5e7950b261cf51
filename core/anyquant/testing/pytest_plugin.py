"""The ``xp`` fixture, which runs a test on each array library that ``--xp`` names.

pytest loads it only on request, by ``-p anyquant.testing.pytest_plugin`` or ``pytest_plugins``, so
it costs other projects nothing and cannot clash with their own ``xp``.

PYTEST_DONT_REWRITE: it has no assertions, and a conftest may import it before pytest does.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
from array_api_compat import is_writeable_array

from anyquant.common.arrays import Array, is_lazy, namespace
from anyquant.dispatch.lookup import host, use_backend
from anyquant.testing.libraries import library
from anyquant.testing.samples import array_of


class Library:
    """An array library, as a test sees it.

    Attributes:
        name: what to pass as ``backend`` to a conformance check.
        backend: the backend that is chosen during the test, or None to go by the arrays' type.
        lazy: whether values are computed only when they are read.
        assignable: whether code can assign to parts of its arrays.
    """

    backend: str | None = None
    lazy = False
    assignable = True

    def __init__(self, name: str) -> None:
        self.name, self.backend = name, name if name == "reference" else None
        with library(name) as backend:
            self._adopt = backend.adopt
        self.lazy = is_lazy(self([0]))
        self.assignable = not self.lazy and is_writeable_array(self([0]))

    def __call__(self, values: Any, dtype: Any = None) -> Array:
        """Return an array of this library. Lists become float32; NumPy arrays keep their dtype."""
        dtype = dtype or getattr(values, "dtype", "float32")
        return self.asarray(namespace(array_of([0])).asarray(values, dtype=dtype))

    def asarray(self, x: Array) -> Array:
        return self._adopt(x)

    def numpy(self, x: Array) -> Array:
        return host().adopt(x)

    def list(self, x: Array) -> Any:
        return self.numpy(x).tolist()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--xp", help="array libraries to test, joined by commas; a missing one fails")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "eager: raises on values, which a lazy array cannot do")
    config.addinivalue_line("markers", "in_place: assigns to parts of arrays, unlike JAX and Dask")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "xp" in metafunc.fixturenames:
        names = metafunc.config.getoption("xp") or "numpy"
        metafunc.parametrize("xp", names.split(","), indirect=True)


@pytest.fixture
def make_xp() -> Callable[[str], Library]:
    """Makes a library from its name. Override this fixture to add devices or helpers."""
    return Library


@pytest.fixture
def xp(request: pytest.FixtureRequest, make_xp: Callable[[str], Library]) -> Iterator[Library]:
    """Each array library that ``--xp`` names, in turn."""
    name, made = request.param, make_xp(request.param)
    if request.node.get_closest_marker("eager") and made.lazy:
        pytest.skip(f"it checks values during a call, and {name} computes them later")
    if request.node.get_closest_marker("in_place") and not made.assignable:
        pytest.skip(f"it assigns to parts of arrays, which {name} cannot do")
    with use_backend(made.backend):
        yield made
