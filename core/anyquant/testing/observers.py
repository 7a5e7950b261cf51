"""The conformance check for an observer, which chooses params from many batches."""

import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_keywords
from anyquant.dispatch.lookup import host, use_backend
from anyquant.methods.blocks import Blocks
from anyquant.observers.calibrator import Calibrator, Statistics, unflatten
from anyquant.observers.observer import Observer, load_observer
from anyquant.ops.quantization import fake_quantize, quantize
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.methods import check_choices
from anyquant.testing.rules import require, require_same_arrays, rule

# The order of a float sum can change it by about this relative amount.
_TOLERANCE = 1e-4

Observe = Callable[..., Observer]


@on_any_library
def check_observer(
    observer: str | type[Calibrator],
    schemes: samples.Schemes = ("int8", "int4-asym-ch-1", "fp8_e4m3"),
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check an observer's statistics, merging, memory use and saving, and its use as a method.

    Args:
        observer: a ``Calibrator`` subclass, or its registered name.
        schemes: the schemes to check it under.
        backend: the backend, or any Array API library, whose arrays are used.
        **options: the calibrator's options.

    Raises:
        ConformanceError: the observer breaks a rule, which the message names.
    """
    subject = f"observer {getattr(observer, '__name__', observer)!r}"
    kind = registry().get("observers", observer) if isinstance(observer, str) else observer
    with rule("protocol", subject):
        is_calibrator = isinstance(kind, type) and issubclass(kind, Calibrator)
        require(is_calibrator, "it is not a subclass of Calibrator")
    check_keywords(subject, kind, options)
    name = observer if isinstance(observer, str) else "observer-under-test"
    with samples.registered_if_unknown("observers", name, kind), use_backend(backend):
        for scheme in samples.schemes_from(schemes):
            _check_under(name, kind(**options), options, scheme, backend, subject)


def _check_under(
    name: str,
    calibrator: Calibrator,
    options: dict[str, Any],
    scheme: Scheme,
    backend: str,
    owner: str,
) -> None:
    def observe(*batches: Array, nonfinite: str = "raise") -> Observer:
        made = Observer(name, scheme, nonfinite=nonfinite, **options)
        for batch in batches:
            made.update(samples.copy_on("numpy", batch))
        return made

    def run(x: Array, **extra: Any) -> QuantizedTensor:
        return quantize(x, scheme, method=calibrator.choose_once, **extra)

    subject, width = f"{owner} under {scheme}", 256 if scheme.preset else 12
    # Where the scheme allows it, batches differ in length, which exposes an unweighted mean.
    stackable = scheme.scale_shape((2, width)) == scheme.scale_shape((1000, width))
    drifts = ((40, 1, 0), (200, 5, -2), (90, 0.2, 0.5))
    batches = [
        samples.noise((rows if stackable else 40, width), rows, spread, centre)
        for rows, spread, centre in drifts
    ]
    _check_calibrator(calibrator, scheme, [samples.copy_on(backend, x) for x in batches], subject)
    _check_streaming(observe, batches, subject)
    if not calibrator.order_matters:
        _check_independence(observe, batches, stackable, subject)
    with rule("same error as the reference", f"{subject} on {backend}"):
        x = batches[1]
        actual = fake_quantize(x, scheme, params=observe(*batches).params())
        with use_backend("reference"):
            expected = fake_quantize(x, scheme, params=observe(*batches).params())
        rules.require_same_error(x, actual, expected)
    if not scheme.parts["scale"] and not scheme.parts.get("offset"):
        with rule("finite in, finite out", f"{subject} on several batches of huge values"):
            x = samples.hard_cases(width)["huge values"]
            params = observe(x, -x).merge(observe(x)).params()
            rules.require_finite(fake_quantize(x, scheme, params=params), x)
    check_choices(run, scheme, backend, owner)


def _check_calibrator(
    calibrator: Calibrator, scheme: Scheme, batches: list[Array], subject: str
) -> None:
    before = _snapshot({"input": batches[0]})
    with rule("statistics per block", subject):
        count = Blocks(batches[0], scheme).count
        first, second = (calibrator.measure(Blocks(x, scheme)) for x in batches[:2])
        require(first, "measure returns no statistics")
        for name, array in first.items():
            shape = tuple(array.shape)
            require(shape[:1] == (count,), f"{name!r} has shape {shape} for {count} blocks")
    with rule("input unmodified", subject):
        require_same_arrays({"input": batches[0]}, before)
    kept = _snapshot(first), _snapshot(second)
    for step in (calibrator.merge, calibrator.update, calibrator.join):
        with rule("arguments unmodified", f"{step.__name__} of {subject}"):
            step(first, second)
            require_same_arrays(first, kept[0])
            require_same_arrays(second, kept[1])
    with rule("valid params", subject):
        grid = scheme.scale_shape(tuple(batches[0].shape))
        params = unflatten(calibrator.choose(first, scheme), scheme, grid)
        quantize(batches[0], scheme, params=params)
    with rule("arguments unmodified", f"choose of {subject}"):
        require_same_arrays(first, kept[0])


def _check_streaming(observe: Observe, batches: list[Array], subject: str) -> None:
    with rule("fixed memory", subject):
        least = observe(batches[0]).nbytes
        for grown in (observe(*batches, *batches), observe(batches[1]).merge(observe(*batches))):
            require(grown.nbytes == least, f"its {least} bytes of statistics become {grown.nbytes}")
    with rule("deterministic", subject):
        expected = _params(observe(*batches))
        require_same_arrays(_params(observe(*batches)), expected)
    with rule("save and load", subject), TemporaryDirectory() as folder:
        observe(*batches[:2]).save(Path(folder, "observer.safetensors"))
        resumed = load_observer(Path(folder, "observer.safetensors")).update(batches[2])
        require_same_arrays(_params(resumed), expected)
    for value in (math.nan, math.inf):
        with rule("non-finite input", f"{subject} on one {value}"):
            observer, bad = observe(*batches), samples.with_one_value(batches[0], value)
            with rules.refusing_non_finite():
                observer.update(bad)
            require_same_arrays(_params(observer), expected)
            for name, part in _params(observe(bad, *batches, nonfinite="saturate")).items():
                rules.require_all(namespace(part).isfinite(part), f"the {name} is {{v}}", v=part)


def _check_independence(
    observe: Observe, batches: list[Array], stackable: bool, subject: str
) -> None:
    expected, subject = _params(observe(*batches)), f"{subject}, without order_matters = True,"
    with rule("order independence", subject):
        for order in (batches[::-1], [*batches[1:], batches[0]]):
            require_same_arrays(_params(observe(*order)), expected, _TOLERANCE)
    with rule("merge independence", subject):
        merged = observe(batches[2]).merge(observe(*batches[:2]))
        require_same_arrays(_params(merged), expected, _TOLERANCE)
    if stackable:
        with rule("split independence", subject):
            whole = namespace(batches[0]).concat(batches)
            require_same_arrays(_params(observe(whole)), expected, _TOLERANCE)


def _params(observer: Observer) -> Statistics:
    return _snapshot(observer.params()._arrays())


def _snapshot(arrays: Statistics) -> Statistics:
    return {name: samples.copy_on("numpy", host().adopt(array)) for name, array in arrays.items()}
