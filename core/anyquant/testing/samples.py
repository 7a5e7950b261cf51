"""Inputs for the conformance checks: reproducible host arrays, and schemes."""

import math
import random
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from anyquant.common.arrays import FLOAT32_MAX, Array, Shape, namespace
from anyquant.dispatch.lookup import get_backend, host
from anyquant.errors import OptionError
from anyquant.formats.integer import Int
from anyquant.formats.protocol import Format
from anyquant.registry.entries import registry, use_plugin
from anyquant.registry.hookspecs import Register, hookimpl
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme

Schemes = str | Scheme | Sequence[str | Scheme]


def array_of(values: Sequence[float], shape: Shape | None = None) -> Array:
    data = bytearray(struct.pack(f"<{len(values)}f", *values))
    return host().from_buffer(data, "float32", (len(values),) if shape is None else shape)


def noise(shape: Shape, seed: int = 0, spread: float = 1, centre: float = 0) -> Array:
    draw = random.Random(seed).gauss
    return array_of([draw(centre, spread) for _ in range(math.prod(shape))], shape)


def copy_on(backend: str, x: Array) -> Array:
    """Return a copy on the backend, so that code that writes to its input cannot change ``x``."""
    return get_backend(backend).adopt(namespace(x).asarray(x, copy=True))


def width_for(scheme: Scheme) -> int:
    """Return a row length: whole blocks for a preset, or else one with a short last block."""
    if scheme.has_runs:
        return math.lcm(scheme.run_length(1), 256 if scheme.preset else 64)
    return 256 if scheme.preset else 75


def hard_cases(width: int) -> dict[str, Array]:
    """Return finite tensors by description. The scales of "huge values" fit only in float32."""
    shape = (6, width)
    plain, outliers, sparse, huge = (noise(shape, seed) for seed in range(4))
    xp = namespace(plain)
    outliers[1, 3], outliers[4, -1] = 900, -300
    sparse[xp.abs(sparse) < 1.5], sparse[2, :] = 0, 0
    huge = xp.tanh(huge * 2) * FLOAT32_MAX
    huge[0, 0], huge[0, 1] = FLOAT32_MAX, -FLOAT32_MAX
    return {
        "normal values": plain,
        "outliers": outliers,
        "sparse values": sparse,
        "zeros": xp.zeros_like(plain),
        "a constant": xp.full_like(plain, -0.3),
        "positive values": xp.abs(plain) + 2,
        "tiny values": plain * 2.0**-120,
        "one row": plain[:1, :],
        "three axes": xp.reshape(plain, (2, 3, width)),
        "huge values": huge,
    }


def with_one_value(x: Array, value: float) -> Array:
    """Return a copy of ``x`` in which one element is replaced by ``value``."""
    x = namespace(x).asarray(x, copy=True)
    x[-1, -2] = value
    return x


def all_codes(element: Format) -> Array:
    xp = namespace(array_of([0]))
    ends = (element.min, element.max + 1) if isinstance(element, Int) else (0, 2**element.bits)
    return xp.arange(*ends, dtype=xp.int32)


def schemes_from(schemes: Schemes) -> list[Scheme]:
    listed = [schemes] if isinstance(schemes, str | Scheme) else schemes
    if not listed:
        raise OptionError("schemes is empty, so nothing would be checked")
    return [get_scheme(scheme) for scheme in listed]


@contextmanager
def registered(
    kind: str, name: str, value: Any, plugin: str = "anyquant.testing"
) -> Iterator[None]:
    """Register ``value`` under ``name`` for the duration, since saving it requires a name."""

    def hook(register: Register) -> None:
        register(name, lambda: value)

    with use_plugin(SimpleNamespace(**{f"anyquant_{kind}": hookimpl(hook)}), plugin):
        yield


def registered_if_unknown(kind: str, name: str, value: Any) -> AbstractContextManager[None]:
    return nullcontext() if registry().find(kind, name) else registered(kind, name, value)
