"""The conformance check for a method, which chooses a tensor's params from its own values."""

import math
from collections.abc import Callable
from typing import Any

from anyquant.common.arrays import Array, is_lazy, namespace
from anyquant.dispatch.lookup import place, use_backend
from anyquant.errors import ScaleError
from anyquant.formats.floating import FP32
from anyquant.methods.lookup import Method, get_method
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import precise, require, rule, squared_error

Run = Callable[..., QuantizedTensor]


@on_any_library
def check_method(
    method: str | Method,
    schemes: samples.Schemes = ("int8", "int4-g16", "uint4-row", "fp8_e4m3-row"),
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check that a method is deterministic, follows the data and copes with extreme values.

    Args:
        method: a method, or its registered name.
        schemes: the schemes to check it under.
        backend: the backend, or any Array API library, whose arrays are used.
        **options: the method's options.

    Raises:
        ConformanceError: the method breaks a rule, which the message names.
    """
    for scheme in samples.schemes_from(schemes):
        get_method(method, options, scheme)

        def run(x: Array, scheme: Scheme = scheme, **extra: Any) -> QuantizedTensor:
            return quantize(x, scheme, method=method, **options, **extra)

        check_choices(run, scheme, backend, f"method {getattr(method, '__name__', method)!r}")


def check_choices(run: Run, scheme: Scheme, backend: str, subject: str) -> None:
    """Apply the rules for a method to ``run(x, **options)``, which quantizes one tensor."""
    subject, width = f"{subject} under {scheme}", samples.width_for(scheme)
    with use_backend(backend):
        for case, x in samples.hard_cases(width).items():
            _check_case(run, scheme, backend, case, x, f"{subject} on {case}")
        for spread in (2.0**-6, 1, 2.0**6):
            with rule("follows the data", f"{subject} on values of about {spread:g}"):
                x = samples.noise((6, width), spread=spread)
                share = squared_error(x, run(x).dequantize()) / squared_error(x, x * 0)
                require(share < 0.99, f"the squared error is {share:.3g} of the signal")
        x = samples.noise((16, width))
        for value in (math.nan, -math.inf):
            _check_non_finite(run, x, value, f"{subject} on one {value}")
        with rule("same error as the reference", f"{subject} on {backend}"):
            expected = run(x, backend="reference").dequantize(backend="reference")
            rules.require_same_error(x, run(x).dequantize(), expected)


def _check_case(run: Run, scheme: Scheme, backend: str, case: str, x: Array, subject: str) -> None:
    given, xp = samples.copy_on(backend, x), namespace(x)
    with rule("valid params" if case == "normal values" else "finite in, finite out", subject):
        try:
            q = run(given)
            values = precise(q.dequantize())
        except ScaleError:
            if case == "huge values" and _has_narrow_parts(scheme):
                return
            raise
        rules.require_finite(values, x)
    with rule("input unmodified", subject):
        rules.require_same(given, x, "the input")
    with rule("deterministic", subject):
        rules.require_same_tensor(run(given), q)
    if case == "zeros" and scheme.codec is None:
        with rule("zeros stay zeros", subject):
            levels = scheme.element.decode(samples.all_codes(scheme.element))
            if xp.any(levels == 0):
                rules.require_all(values == 0, "0 came back as {y}", y=values)


def _has_narrow_parts(scheme: Scheme) -> bool:
    return not {scheme.scale_dtype, scheme.offset_dtype} <= {FP32, None}


def _check_non_finite(run: Run, x: Array, value: float, subject: str) -> None:
    with rule("non-finite input", subject):
        if not is_lazy(place(x)):  # A lazy array has no values to refuse yet.
            with rules.refusing_non_finite():
                run(samples.with_one_value(x, value))
        saturated = run(samples.with_one_value(x, value), nonfinite="saturate").dequantize()
        clean = samples.with_one_value(x, 0)
        ours, usual = (
            squared_error(clean, samples.with_one_value(precise(y), 0))
            for y in (saturated, run(clean).dequantize())
        )
        problem = f"the squared error of the finite values rises from {usual:.3g} to {ours:.3g}"
        require(ours <= 2 * usual, problem)
