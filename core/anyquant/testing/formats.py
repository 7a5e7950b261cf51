"""The conformance check for a number format."""

import math
from collections.abc import Callable

from anyquant.common.arrays import FLOAT32_MAX, Array, namespace
from anyquant.common.options import is_integer
from anyquant.dispatch.lookup import host
from anyquant.errors import OptionError, SchemeError
from anyquant.formats.lookup import get_format, is_format
from anyquant.formats.protocol import Format, working_max
from anyquant.formats.rounding import MODES, NEAREST, Rounding
from anyquant.methods.results import check_elementwise
from anyquant.ops.casts import encode
from anyquant.scheme import Scheme
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import precise, require, require_all, require_same, rule
from anyquant.testing.schemes import check_scheme

# Rounding is tested at these fractions of the gap between each two adjacent levels.
_SHARES = (0.01, 0.25, 0.49, 0.5, 0.51, 0.75, 0.99)

Cast = Callable[[Array, Rounding], Array]


@on_any_library
def check_format(format: str | Format, *, backend: str = "numpy") -> None:
    """Check a format's protocol, rounding, saturation, and use in a scheme and in a file.

    Args:
        format: a format, or its registered name.
        backend: the backend, or any Array API library, whose arrays are used.

    Raises:
        ConformanceError: the format breaks a rule, which the message names.
    """
    element = get_format(format) if isinstance(format, str) else format
    subject = f"format {getattr(element, 'name', element)!r}"
    with rule("protocol", subject):
        _check_protocol(element)
    codes = samples.all_codes(element)
    xp = namespace(codes)

    def call(function: Callable[..., Array], x: Array, dtype: str, *rest: Rounding) -> Array:
        column = x[:, None]
        given = samples.copy_on(backend, column)
        result = function(given, *rest)
        with rule("dtypes and shapes", subject):
            rules.require_kind(result, dtype, column.shape, f"what {function.__name__} returns")
        with rule("input unmodified", subject):
            require_same(given, column, f"the argument of {function.__name__}")
        return host().adopt(result)[:, 0]

    def cast(values: Array, rounding: Rounding) -> Array:
        encoded = call(element.encode, values, "int32", rounding)
        with rule("codes in range", subject):
            inside = (encoded >= codes[0]) & (encoded <= codes[-1])
            require_all(inside, "{x} has the code {code}", x=values, code=encoded)
        return call(element.decode, encoded, "float32")

    with rule("min and max", subject):
        decoded = call(element.decode, codes, "float32")
        levels = xp.sort(xp.unique_values(decoded[xp.isfinite(decoded)]))
        ends = samples.array_of([element.min, element.max])
        require_same(ends + 0, xp.stack([levels[0], levels[-1]]) + 0, "(min, max)")
    with rule("each value alone", subject):
        check_elementwise(element, samples.array_of([0]), encoding=True)
    with rule("round trip", subject):
        back = cast(levels, NEAREST)
        require_all(back == levels, "its own value {x} becomes {y}", x=levels, y=back)
    with rule("nearest rounding", subject):
        probes = _check_rounding(cast, levels, NEAREST)
    with rule("saturation", subject):
        _check_saturation(cast, levels)
    for mode in MODES[1:]:
        with rule("rounding modes", f"{subject} under rounding={mode!r}"):
            rounding = Rounding(mode, seed=1 if mode == "stochastic" else None)
            if _offers(element, samples.copy_on(backend, levels), rounding):
                _check_rounding(cast, levels, rounding)
    with rule("same bits as the reference", f"{subject} on {backend}"):
        encoded, expected = (encode(probes, element, backend=b) for b in (backend, "reference"))
        require_same(encoded, expected, "the array of codes")
    _check_in_a_scheme(element, backend, subject)


def _check_protocol(element: Format) -> None:
    wanted = "an object with name, bits, min, max, encode and decode, which can be hashed"
    require(is_format(element) and not isinstance(element, type), f"a format must be {wanted}")
    require(isinstance(element.name, str) and element.name, f"its name is {element.name!r}")
    require(is_integer(element.bits) and 1 <= element.bits <= 16, f"it has {element.bits!r} bits")
    ordered = -FLOAT32_MAX <= element.min < element.max <= FLOAT32_MAX
    require(ordered, f"min and max are {element.min!r} and {element.max!r}")
    level = working_max(element)
    require(level is None or 0 < level <= element.max, f"its working_max is {level!r}")
    rules.require_equal_copies(element)


def _offers(element: Format, values: Array, rounding: Rounding) -> bool:
    try:
        element.encode(values, rounding)
    except OptionError:
        return False
    return True


def _check_rounding(cast: Cast, levels: Array, rounding: Rounding) -> Array:
    """Check the rounding of values between adjacent levels, and return those values."""
    xp, gaps = namespace(levels), levels.shape[0] - 1
    repeats = len(_SHARES) * max(1, 1024 // gaps)  # A bias takes many draws to show.
    below, above = (xp.repeat(precise(ends), repeats) for ends in (levels[:-1], levels[1:]))
    shares = xp.tile(xp.asarray(_SHARES), (gaps * repeats // len(_SHARES),))
    probes = xp.astype(below + (above - below) * shares, xp.float32)
    x, y = precise(probes), precise(cast(probes, rounding))
    if rounding.mode == "stochastic":
        require_all((y == below) | (y == above), "{x} becomes {y}, not an adjacent level", x=x, y=y)
        require_same(precise(cast(probes, rounding)), y, "a second run with the same seed")
        for side in (shares < 0.5, shares > 0.5):
            bias = float(xp.mean(((y - x) / (above - below))[side]))
            require(abs(bias) < 0.05, f"results are off by {bias:.2f} of a step on average")
        return probes
    up = {"up": x > below, "down": x >= above}
    up["toward_zero"] = xp.where(x < 0, up["up"], up["down"])
    wanted = xp.where(up.get(rounding.mode, above - x < x - below), above, below)
    holds = y == wanted
    if rounding.mode not in up:  # A tie, to float32's precision, may round either way.
        tie = xp.abs((above - x) - (x - below)) <= xp.abs(x) * 2.0**-22
        holds |= tie & ((y == below) | (y == above))
    require_all(holds, "{x} becomes {y} instead of {wanted}", x=x, y=y, wanted=wanted)
    return probes


def _check_saturation(cast: Cast, levels: Array) -> None:
    low, high = float(levels[0]), float(levels[-1])
    steps = [(high - low) * share for share in (0.01, 0.6, 3, 1e10, math.inf)]
    for end, sign in ((low, -1), (high, 1)):
        beyond = [max(-FLOAT32_MAX, min(end + sign * step, FLOAT32_MAX)) for step in steps]
        x = samples.array_of([*beyond, sign * math.inf])
        y = cast(x, NEAREST)
        require_all(y == end, f"{{x}} becomes {{y}} instead of {end:.9g}", x=x, y=y)


def _check_in_a_scheme(element: Format, backend: str, subject: str) -> None:
    try:
        scheme = Scheme(element, (16,))
    except SchemeError:  # The format's range is too wide for scales, so it is checked as a cast.
        scheme = Scheme(element, scale_dtype=None)
    with samples.registered_if_unknown("formats", element.name, element):
        check_scheme(scheme, samples.width_for(scheme), backend, subject)
