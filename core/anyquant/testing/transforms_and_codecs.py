"""The conformance checks for transforms and codecs, which work on runs of values."""

import math
from collections.abc import Callable, Sequence

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import host
from anyquant.dispatch.transforms import check_invertible
from anyquant.errors import OptionError, SchemeError
from anyquant.formats.codec import LARGEST_LEVEL, Codec, Coded
from anyquant.formats.integer import Int
from anyquant.formats.lookup import is_codec
from anyquant.formats.transform import Transform, get_transform
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import require, require_all, require_same, rule, squared_error
from anyquant.testing.schemes import check_scheme

_ROWS = 6


@on_any_library
def check_transform(
    transform: str | Callable[[int | None], Transform],
    sizes: Sequence[int | None] = (4, 64),
    *,
    backend: str = "numpy",
) -> None:
    """Check that a transform is linear and invertible, and works in a scheme and in a file.

    Args:
        transform: its registered name, or the class or function that makes it from a size.
        sizes: the sizes to check it in. None stands for whole rows.
        backend: the backend, or any Array API library, whose arrays are used.

    Raises:
        ConformanceError: the transform breaks a rule, which the message names.
    """
    if not sizes:
        raise OptionError("sizes is empty, so nothing would be checked")
    for size in sizes:
        made = get_transform(transform, size) if isinstance(transform, str) else transform(size)
        subject = f"transform {getattr(made, 'name', made)!r} of size {size}"
        with rule("protocol", subject):
            wanted = "name, size, orthogonal, forward and inverse, and can be hashed"
            require(isinstance(made, Transform), f"a transform has {wanted}")
            require(made.name.isalpha() and made.name.islower(), "its name is not small letters")
            require(made.size == size, f"its size is {made.size!r}")
            rules.require_equal_copies(made)
        runs = samples.noise((_ROWS, size or 96))
        for function in (made.forward, made.inverse):
            _check_call(function, runs, "float32", runs.shape[1], backend, subject)
        with rule("linear and invertible", subject):
            check_invertible(made)
        scheme = Scheme(Int(8), (None,), transform=made)
        with samples.registered_if_unknown("transforms", made.name, transform):
            check_scheme(scheme, 2 * runs.shape[1], backend, subject)


@on_any_library
def check_codec(codec: str | Codec, *, backend: str = "numpy") -> None:
    """Check that a codec follows the data, treats each block alone, and works in a file.

    Args:
        codec: a codec, or its registered name.
        backend: the backend, or any Array API library, whose arrays are used.

    Raises:
        ConformanceError: the codec breaks a rule, which the message names.
    """
    made: Codec = registry().get("codecs", codec, SchemeError) if isinstance(codec, str) else codec
    subject = f"codec {getattr(made, 'name', made)!r}"
    with rule("protocol", subject):
        wanted = "name, size, nbytes, encode and decode, and can be hashed"
        require(is_codec(made) and not isinstance(made, type), f"a codec has {wanted}")
        scheme = Scheme(Coded(made), (None,))
        rules.require_equal_copies(made)
    blocks = samples.noise((max(_ROWS, 512 // made.size), made.size))
    xp = namespace(blocks)
    codes = _check_call(made.encode, blocks, "uint8", made.nbytes, backend, subject)
    values = _check_call(made.decode, codes, "float32", made.size, backend, subject)
    with rule("follows the data", subject):
        share = squared_error(blocks, values) / squared_error(blocks, blocks * 0)
        require(share < 0.99, f"the squared error on normal values is {share:.3g} of the signal")
    with rule("any bytes decode", subject):
        noise = xp.astype(xp.abs(samples.noise((256, made.nbytes))) * 4096, xp.int32)
        ends = xp.stack([xp.full(made.nbytes, byte) for byte in (0, 255)])
        given = samples.copy_on(backend, xp.astype(xp.concat([noise, ends]) & 255, xp.uint8))
        levels = host().adopt(made.decode(given))
        require_all(xp.abs(levels) <= LARGEST_LEVEL, "it decodes {level}", level=levels)
    with samples.registered_if_unknown("codecs", made.name, made):
        check_scheme(scheme, made.size * math.ceil(16 / made.size), backend, subject)


def _check_call(
    function: Callable[[Array], Array], x: Array, dtype: str, width: int, backend: str, subject: str
) -> Array:
    """Check one function of a matrix with a run in each row, and return its result."""
    what, given = f"what {function.__name__} returns", samples.copy_on(backend, x)
    with rule("dtypes and shapes", subject):
        result = function(given)
        rules.require_kind(result, dtype, (x.shape[0], width), what)
    with rule("input unmodified", subject):
        require_same(given, x, f"the argument of {function.__name__}")
    with rule("same bits as the reference", f"{subject} on {backend}"):
        require_same(result, function(samples.copy_on("numpy", x)), what)
    with rule("each run alone", subject):
        alone = function(samples.copy_on(backend, x[-1:, :]))
        require_same(alone, host().adopt(result)[-1:, :], f"for the last run alone, {what}")
    return host().adopt(result)
