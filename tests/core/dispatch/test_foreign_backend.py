"""A whole array library, its backend and its kernels, none of which the project knows."""

import array_api_compat.numpy as plain
import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Backend, Kernels, Range, backend_of
from anyquant.testing import check_backend


def unbox(value):
    if type(value) in (tuple, list):
        return type(value)(map(unbox, value))
    return value.inside if isinstance(value, Box) else value


def box(value):
    if type(value) is tuple:
        return tuple(map(box, value))
    return Box(value) if isinstance(value, np.ndarray | np.generic) else value


def boxed(function):
    def call(*arguments, **options):
        return box(function(*unbox(arguments), **{k: unbox(v) for k, v in options.items()}))

    return call


class Namespace:
    def __getattr__(self, name):
        found = getattr(plain, name)
        return boxed(found) if callable(found) and not isinstance(found, type) else found


class Box:
    """An array that NumPy's functions and operators do not take."""

    __module__ = "boxes"
    __array_ufunc__ = None
    namespace = Namespace()

    def __init__(self, inside):
        self.inside = np.asarray(inside)
        self.shape, self.ndim, self.dtype = inside.shape, inside.ndim, inside.dtype
        self.device = "cpu"

    def __array_namespace__(self, api_version=None):
        return self.namespace

    @property
    def T(self):
        return Box(self.inside.T)


_TWO_WAY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ONE_WAY = ("lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")
for _name in (*_TWO_WAY, *(f"r{name}" for name in _TWO_WAY), *_ONE_WAY, "bool", "int", "float"):
    setattr(Box, f"__{_name}__", boxed(getattr(np.ndarray, f"__{_name}__")))


class BoxBackend(Backend):
    def owns(self, x):
        return isinstance(x, Box)

    def adopt(self, x, device=None):
        return x if self.owns(x) else Box(np.asarray(backend_of(x).to_host(x)))

    def to_host(self, x):
        return x.inside


class BoxKernels(Kernels):
    """Ranges and codes of per-tensor int8."""

    def accepts(self, x, scheme):
        return scheme == aq.get_scheme("int8")

    def block_range(self, x, scheme):
        values = x.inside.astype(np.float32)
        kept = values[np.isfinite(values)]
        return Range(Box(kept.min(initial=0)), Box(kept.max(initial=0))), self.finite(values)

    def encode(self, x, scheme, params, rounding):
        if rounding.mode != "nearest_even":
            return super().encode(x, scheme, params, rounding)
        values = x.inside.astype(np.float32, copy=False)
        with np.errstate(over="ignore"):
            levels = np.nan_to_num(self.levels(values, params.scale.inside))
        codes = np.clip(levels, -128, 127).astype(np.int8)
        return Box(codes.reshape(-1).view(np.uint8)), self.finite(values)

    def levels(self, values, scale):
        return np.rint(values / scale)

    def finite(self, values):
        return bool(np.isfinite(values).all())


def install(kernels, backend=BoxBackend):
    aq.register("backend", "box", backend(), library="boxes")
    aq.register("kernels", "box-int8", kernels(), library="boxes")


def test_it_conforms_with_kernels_of_its_own():
    install(BoxKernels)
    x = np.ones(4, np.float32)
    served = [aq.which_kernels(x, scheme, backend="box") for scheme in ("int8", "int4")]
    assert served == ["box-int8", "reference"]
    check_backend("box", ["int8", "int4-asym-g16", "fp8_e4m3-row"])


class Reciprocal(BoxKernels):
    def levels(self, values, scale):
        return np.rint(values * (1 / scale))


class TiesUp(BoxKernels):
    def levels(self, values, scale):
        return np.floor(values / scale + 0.5)


class InPlace(BoxKernels):
    def levels(self, values, scale):
        return np.rint(np.divide(values, scale, out=values))


class MissesInfinity(BoxKernels):
    def finite(self, values):
        return not np.isnan(values).any()


class IgnoresStrides(BoxKernels):
    def levels(self, values, scale):
        return super().levels(values.ravel("K"), scale)


class CountsTwice(BoxKernels):
    def count_bins(self, x, scheme, binning):
        return super().count_bins(x, scheme, binning) * 2


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        (Reciprocal, "breaks the rule 'same bits as the reference'"),
        (TiesUp, "breaks the rule 'same bits as the reference'"),
        (InPlace, "breaks the rule 'input unmodified'"),
        (MissesInfinity, "one inf breaks the rule 'non-finite input'"),
        (IgnoresStrides, "transposed view breaks the rule 'same bits"),
        (CountsTwice, "counting a histogram, breaks the rule 'same bits"),
    ],
)
def test_wrong_kernels_fail(kernels, message):
    install(kernels)
    with pytest.raises(aq.ConformanceError, match=message):
        check_backend("box", "int8")


def test_a_backend_that_loses_precision_fails():
    class Lossy(BoxBackend):
        def to_host(self, x):
            return x.inside.round(3)

    install(BoxKernels, Lossy)
    with pytest.raises(aq.ConformanceError, match="'moves data unchanged'"):
        check_backend("box", "int8")
