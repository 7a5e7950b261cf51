"""The conformance check for a calibrated method, which quantizes a layer given its inputs."""

from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import host
from anyquant.errors import OptionError
from anyquant.methods.lookup import method_name
from anyquant.ops.quantization import fake_quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import require, rule, squared_error
from anyquant_plugins.models.calibration.conformance.common import SCHEMES, Loans
from anyquant_plugins.models.calibration.layer_method import (
    AnyMethod,
    Inputs,
    LayerMethod,
    Problem,
    checked_factors,
    get_layer_method,
    solve_as_one,
)

_OUTPUTS, _WIDTH = 24, 64
# A method may aim at something other than the least error, but must not lose to rounding by much.
_WORST = 1.5


@on_any_library
def check_layer_method(
    method: AnyMethod,
    schemes: samples.Schemes = SCHEMES,
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check that a calibrated method keeps a layer's outputs, and copes with degenerate inputs.

    Args:
        method: a ``LayerMethod`` class or object, or its registered name.
        schemes: the schemes to check it under.
        backend: the backend, or any Array API library, whose arrays are used.
        **options: the method's options.

    Raises:
        ConformanceError: the method breaks a rule, which the message names.
    """
    if (made := get_layer_method(method, options)) is None:
        raise OptionError(f"{method!r} is not a calibrated method")
    for scheme in samples.schemes_from(schemes):
        width = samples.width_for(scheme) if scheme.preset or scheme.has_runs else _WIDTH
        weight = samples.noise((_OUTPUTS, width), spread=0.05)
        for case, x in _inputs(width).items():
            subject = f"method {method_name(method)!r} under {scheme} on {case}"
            _check_case(made, scheme, weight, x, backend, subject, case == "correlated inputs")


def _inputs(width: int) -> dict[str, Array]:
    x = samples.noise((4 * width, width), 1) + samples.noise((4 * width, 1), 2)
    dead = x * 1
    dead[:, ::3] = 0
    return {
        "correlated inputs": x,
        "columns that are always zero": dead,
        "fewer inputs than columns": x[:3, :],
        "inputs that are all zero": x * 0,
    }


def _check_case(
    method: LayerMethod,
    scheme: Scheme,
    weight: Array,
    x: Array,
    backend: str,
    subject: str,
    is_usual: bool,
) -> None:
    xp, loans = namespace(x), Loans(backend)
    given, hessian = (
        loans.lend(weight, "the weight"),
        loans.lend(x.T @ x / x.shape[0], "the Hessian"),
    )
    amax, mean_abs, mean = (
        loans.lend(statistic, "a statistic of the inputs")
        for statistic in (xp.max(xp.abs(x), axis=0), xp.mean(xp.abs(x), axis=0), xp.mean(x, axis=0))
    )
    bias = loans.lend(samples.noise((_OUTPUTS,), 3) if is_usual else None, "the bias")

    def solve() -> QuantizedTensor:
        drift = given * 0 if method.compensates else None
        problem = Problem(given, scheme, hessian, drift, {}, [], (), "layers.0.up", bias, mean)
        return solve_as_one(method, [problem])[0]

    if method.equalizes:
        with rule("valid factors", subject):
            checked_factors(method, [given], [scheme], Inputs(amax, mean_abs, hessian))
    with rule("valid tensor", subject):
        q = solve()
    with rule("finite in, finite out", subject):
        values = host().adopt(q.dequantize("float32"))
        rules.require_finite(values, weight)
    with rule("input unmodified", subject):
        loans.require_unmodified()
    if not is_usual:
        return
    with rule("deterministic", subject):
        rules.require_same_tensor(solve(), q)
    with rule("keeps the outputs", subject):
        rounded = fake_quantize(weight, scheme, backend="numpy")
        ours, usual = (squared_error(x @ weight.T, x @ new.T) for new in (values, rounded))
        require(ours <= _WORST * usual, f"its error is {ours / usual:.3g} times that of rounding")
