"""The conformance check for a calibrated method, which quantizes a layer given its inputs."""

from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import get_backend, host
from anyquant.errors import OptionError
from anyquant.methods.lookup import method_name
from anyquant.ops.quantization import fake_quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.rules import require, require_same, rule, squared_error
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


def check_layer_method(
    method: AnyMethod,
    schemes: samples.Schemes = ("int4-g32", "uint3-row", "fp8_e4m3", "int4-row-h32"),
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check that a calibrated method keeps a layer's outputs, and copes with degenerate inputs.

    Args:
        method: a ``LayerMethod`` class or object, or its registered name.
        schemes: the schemes to check it under.
        backend: the backend whose arrays and kernels are used.
        **options: the method's options.

    Raises:
        ConformanceError: the method breaks a rule, which the message names.
    """
    get_backend(backend)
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
    xp = namespace(x)
    arrays = weight, x.T @ x / x.shape[0], xp.max(xp.abs(x), axis=0), xp.mean(xp.abs(x), axis=0)
    given, hessian, amax, mean = (samples.copy_on(backend, array) for array in arrays)

    def solve() -> QuantizedTensor:
        drift = given * 0 if method.compensates else None
        return solve_as_one(method, [Problem(given, scheme, hessian, drift, {}, [])])[0]

    if method.equalizes:
        with rule("valid factors", subject):
            checked_factors(method, [given], [scheme], Inputs(amax, mean, hessian))
    with rule("valid tensor", subject):
        q = solve()
    with rule("finite in, finite out", subject):
        values = host().adopt(q.dequantize("float32"))
        rules.require_finite(values, weight)
    with rule("input unmodified", subject):
        require_same(given, weight, "the weight")
        require_same(hessian, arrays[1], "the Hessian")
    if not is_usual:
        return
    with rule("deterministic", subject):
        rules.require_same_tensor(solve(), q)
    with rule("keeps the outputs", subject):
        rounded = fake_quantize(weight, scheme, backend="numpy")
        ours, usual = (squared_error(x @ weight.T, x @ new.T) for new in (values, rounded))
        require(ours <= _WORST * usual, f"its error is {ours / usual:.3g} times that of rounding")
