"""Checks that a backend and its kernels give the reference's results on their library's arrays."""

import math
from collections.abc import Callable
from typing import Any

from anyquant.common.arrays import Array, dtype_name, is_lazy, namespace
from anyquant.dispatch.backend import Backend
from anyquant.dispatch.lookup import backend_of, get_backend, host, use_backend
from anyquant.dispatch.threads import use_threads
from anyquant.errors import DTypeError, OptionError, ScaleError
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.methods.lookup import without_search
from anyquant.observers.observer import Observer
from anyquant.ops.quantization import fake_quantize, quantize
from anyquant.quantizers.fp8 import FP8Config, FP8Quantizer
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.libraries import PlainLibrary, library
from anyquant.testing.rules import precise, require, require_same, rule

_SCHEMES = (
    "int8",
    "int8-asym-row",
    "int4-g16",
    "uint3-ch-1",
    "fp8_e4m3-4x32",
    "fp4_e2m1-g32",
    "bf16",
)
_SAME_BITS = "same bits as the reference"


def check_backend(backend: str, schemes: samples.Schemes = _SCHEMES) -> None:
    """Check a registered backend, and all kernels for its library, against the reference.

    Args:
        backend: the backend's name, or that of an Array API library which has none.
        schemes: the schemes to check it under.

    Raises:
        ConformanceError: the backend breaks a rule, which the message names.
    """
    with library(backend) as owner:
        if owner is get_backend("reference"):
            raise OptionError("the reference is what backends are checked against; name another")
        if not isinstance(owner, PlainLibrary):
            _check_arrays(owner, f"backend {backend!r}")
        _check_results(backend, samples.schemes_from(schemes), f"backend {backend!r}")


def _check_results(backend: str, listed: list[Scheme], subject: str) -> None:
    for scheme in listed:
        under = f"{subject} under {scheme}"
        for case, x in samples.hard_cases(samples.width_for(scheme)).items():
            _compare(backend, x, scheme, f"{under} on {case}")
        x = samples.noise((6, samples.width_for(scheme)))
        _check_non_finite(backend, x, scheme, under)
        if not scheme.preset and isinstance(scheme.element, Int | Float):
            where = f"{under} with stochastic rounding"
            _compare(backend, x, scheme, where, rounding="stochastic", seed=7)
        if scheme.scaled:
            _check_ties(backend, x, scheme, under)
            _check_calibration(backend, x, scheme, under)
    _check_inputs(backend, listed[0], f"{subject} under {listed[0]}")
    _check_delayed_scaling(backend, subject)


def _check_arrays(owner: Backend, subject: str) -> None:
    x = samples.noise((3, 5))
    with rule("owns its arrays", subject):
        adopted = owner.adopt(x)
        require(owner.owns(adopted), f"it does not own the {type(adopted).__name__} it adopted")
        require(not owner.owns(object()), "it claims to own any object")
        require(backend_of(adopted) is owner, "its arrays go to another backend; check library=")
    with rule("moves data unchanged", subject):
        require_same(owner.prepare(adopted), x, "the array, back on the host,")
    with rule("dtypes and shapes", subject):
        name = dtype_name(owner.dtype("float32", adopted))
        require(name == "float32", f"its dtype for 'float32' is {name}")


def _both(backend: str, compute: Callable[[str], Any]) -> tuple[Any, Any]:
    """Return ``compute(name)`` on the backend and on the reference, in that order."""
    with use_backend("reference"):
        expected = compute("reference")
    with use_backend(backend):
        return compute(backend), expected


def _compare(
    backend: str,
    x: Array,
    scheme: Scheme,
    subject: str,
    view: Callable[[Array], Array] = lambda x: x,
    **options: Any,
) -> None:
    options = without_search(scheme, "params" in options) | options
    with use_backend("reference"):
        try:
            expected = quantize(view(x), scheme, **options)
        except ScaleError:  # The values exceed the scheme's scales, so there is nothing to match.
            return
        values, codes = expected.dequantize(), expected.codes
    given = samples.copy_on(backend, x)
    with use_backend(backend):
        with rule(_SAME_BITS, subject):
            q, fused = (call(view(given), scheme, **options) for call in (quantize, fake_quantize))
        with rule("input unmodified", subject):
            require_same(given, x, "the input")
        with rule(_SAME_BITS, subject):
            rules.require_same_tensor(q, expected)
            require_same(q.codes, codes, "the array of unpacked codes")
            require_same(q.dequantize(), values, "the decoded array")
            require_same(fused, values, "the result of fake_quantize")
            packed = QuantizedTensor.from_codes(q.codes, scheme, q.params).data
            require_same(packed, expected.data, "the stream of repacked codes")
        with rule("results stay in the library", subject):
            for result in (q.data, q.codes, q.dequantize(), fused):
                require(get_backend(backend).owns(result), f"a result is a {type(result).__name__}")


def _check_non_finite(backend: str, x: Array, scheme: Scheme, subject: str) -> None:
    for value in (math.nan, math.inf, -math.inf):
        bad, where = samples.with_one_value(x, value), f"{subject} on one {value}"
        if not is_lazy(samples.copy_on(backend, bad)):
            for call in (quantize, fake_quantize):
                with rule("non-finite input", where), rules.refusing_non_finite():
                    call(samples.copy_on(backend, bad), scheme, backend=backend)
        _compare(backend, bad, scheme, where, nonfinite="saturate")


def _check_ties(backend: str, x: Array, scheme: Scheme, subject: str) -> None:
    """Check values halfway between levels, where a reciprocal or an FMA changes the code."""
    xp = namespace(x)
    with use_backend("reference"):
        q = quantize(x, scheme)
        codes, known = xp.astype(q.codes, xp.int32), samples.all_codes(scheme.element)
        beside = xp.where(codes > known[0], codes - 1, codes + 1)
        other = QuantizedTensor.from_codes(beside, scheme, q.params).dequantize()
        ties = xp.astype((precise(q.dequantize()) + precise(other)) / 2, xp.float32)
        ties, params = xp.where(xp.isfinite(ties), ties, x), q.params
    _compare(backend, ties, scheme, f"{subject} on ties", params=params)
    _compare(backend, x * 3, scheme, f"{subject} on values beyond the params", params=params)


def _check_calibration(backend: str, x: Array, scheme: Scheme, subject: str) -> None:
    def statistics(name: str) -> dict[str, Array]:
        state = Observer("percentile", scheme).update(samples.copy_on(name, x)).state_dict()
        return {key: precise(array) for key, array in state.items()}  # Count dtypes may differ.

    with rule(_SAME_BITS, f"{subject}, counting a histogram,"):
        rules.require_same_arrays(*_both(backend, statistics))
    _compare(backend, x, scheme, f"{subject} by percentile", method="percentile", percentile=90)
    with rule("same error as the reference", f"{subject} by mse"):
        searched = _both(
            backend, lambda name: fake_quantize(samples.copy_on(name, x), scheme, method="mse")
        )
        rules.require_same_error(x, *searched)


def _check_inputs(backend: str, scheme: Scheme, subject: str) -> None:
    width = samples.width_for(scheme)
    x = samples.noise((6, width))
    xp = namespace(x)
    for dtype in ("float16", "bfloat16", "float64"):
        cast = xp.astype(x, host().dtype(dtype, x))
        if _supports_dtype(backend, x, dtype):
            _compare(backend, cast, scheme, f"{subject} on {dtype}")
    square = samples.noise((width, 2 * width))
    _compare(backend, square, scheme, f"{subject} on a strided view", lambda x: x[:, ::2])
    _compare(backend, square, scheme, f"{subject} on a transposed view", lambda x: x.T)
    _compare(backend, x[:0, :], scheme, f"{subject} on no values")
    large = xp.tile(square, (2**19 // (2 * width * width) + 1, 1))
    large = large * xp.linspace(1, 2, large.shape[0], dtype=xp.float32)[:, None]
    for count in (1, 3):
        with use_threads(count):
            _compare(backend, large, scheme, f"{subject} on a large array and {count} threads")


def _supports_dtype(backend: str, x: Array, dtype: str) -> bool:
    like = samples.copy_on(backend, x)
    try:
        native = get_backend(backend).dtype(dtype, like)
    except DTypeError:
        return False
    return dtype_name(namespace(like).astype(like, native).dtype) == dtype


def _check_delayed_scaling(backend: str, subject: str) -> None:
    def stream(name: str) -> tuple[list[QuantizedTensor], Any]:
        quantizer = FP8Quantizer(FP8Config(scaling="per_channel"))
        batches = (samples.noise((4, 75), spread=spread) for spread in (1, 4, 2.0**-14))
        results = [quantizer.quantize(samples.copy_on(name, x)) for x in batches]
        return results, quantizer.get_stats()

    with rule(_SAME_BITS, f"{subject} under delayed scaling"):
        (actual, counts), (expected, wanted) = _both(backend, stream)
        for ours, theirs in zip(actual, expected, strict=True):
            rules.require_same_tensor(ours, theirs)
        require(counts == wanted, f"it counts {counts} overflows and underflows, not {wanted}")
