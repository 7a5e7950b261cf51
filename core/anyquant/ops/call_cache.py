"""Remembers how a small call with default options ran, so that the next like it skips planning."""

from typing import Any

from anyquant.common.arrays import Array, size_of
from anyquant.dispatch.backend import HostBackend
from anyquant.dispatch.kernels import PlannedMinmax
from anyquant.dispatch.lookup import backend_of, chosen_backend, kernels_for
from anyquant.methods.lookup import default_method, get_method
from anyquant.methods.minmax import minmax
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor, assemble

_LARGEST, _MOST_PLANS = 2**16, 1024
_Plans = dict[Any, tuple[PlannedMinmax, Scheme, str]]


def by_earlier_plan(x: Array, given: object) -> QuantizedTensor | None:
    """Return the result of ``quantize(x, given)``, or None if the call must take the usual path."""
    plans: _Plans | None = registry().memo.get(("plans", type(x)))
    if plans is None or not isinstance(given, str) or chosen_backend() is not None:
        return None
    if (known := plans.get((given, x.dtype, x.shape))) is None or (encoded := known[0](x)) is None:
        return None
    return assemble(encoded[0], x.shape, known[1], encoded[1], known[2])


def remember_plan(x: Array, given: object, q: QuantizedTensor) -> None:
    """Ask the kernels for a plan of the call that has just given ``q``."""
    scheme = q.scheme
    if not isinstance(backend_of(x), HostBackend) or not 0 < size_of(x) <= _LARGEST:
        return
    if not isinstance(given, str) or scheme.has_runs or not scheme.scaled or chosen_backend():
        return
    is_minmax = get_method(default_method(scheme), {}, scheme).func is minmax
    if is_minmax and (plan := kernels_for(x, scheme).plan_minmax(x, scheme)):
        plans = registry().memo.setdefault(("plans", type(x)), {})
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[given, x.dtype, x.shape] = plan, scheme, q.dtype
