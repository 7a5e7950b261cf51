"""The core's operations as kernel launches. None waits for the device unless it says so."""

import math
from functools import lru_cache
from typing import NamedTuple

from anyquant import Codebook, Format, Int, Params, Scheme
from anyquant.common.arrays import LARGEST_VALUE, floats
from anyquant.common.waits import is_unreadable
from anyquant.definition.tiling import tiling_of
from anyquant.extend import Array, DType, Rounding, Shape, Tally, Tiling, dtype_name
from anyquant.formats.packing import code_dtype_name, packed_size
from anyquant.formats.rounding import NEAREST
from anyquant_backends.kernels.cuda.call import Call
from anyquant_backends.kernels.cuda.formats import (
    element_of,
    family_of,
    fit_of,
    has_fast_rounding,
    has_grid,
    may_overflow,
    rule_of,
    table_of,
    tensor_fit_of,
)
from anyquant_backends.kernels.cuda.geometry import (
    group_shift,
    layout_of,
    owns_packs,
    resident_packs,
    stream_threads,
    team_threads,
    walk_of,
)
from anyquant_backends.kernels.cuda.launcher import Argument
from anyquant_backends.kernels.cuda.records import (
    DTYPES,
    PACK,
    BlockParams,
    Cast,
    Element,
    Fit,
    Layout,
)
from anyquant_backends.kernels.cuda.statistics import StatisticsKernels, find_range
from anyquant_backends.kernels.cuda.variants import Variant

MOST_INPUTS = 8  # With more rows than this, decoding and a float product are faster.
_THREADS_PER_ROW = 8  # A warp of 32 threads multiplies four rows of the weights.
_PER_TENSOR = Scheme(Int(8))  # Only its tiling is used.


def _compiled_bits(element: Format) -> int:
    return element.bits if element.bits in (4, 8) else 0


@lru_cache(maxsize=1024)
def _encoder(kernel: str, dtype: str, element: Format, decoded: bool, packs: int = 0) -> Variant:
    bits = 0 if decoded else _compiled_bits(element)
    return Variant(kernel, dtype, family_of(element), bits, decoded, has_grid(element), packs)


@lru_cache(maxsize=256)
def _cast_of(scheme: Scheme, dtype: str, rounding: Rounding) -> Cast:
    """Return the record without its output pointer."""
    usual = (rounding.mode, rounding.overflow) == ("nearest_even", "saturate")
    return Cast(
        element=element_of(scheme.element, scheme.scaled),
        rule=rule_of(rounding),
        fast=usual and has_fast_rounding(scheme.element),
        largest=LARGEST_VALUE[dtype],
    )


class Product(NamedTuple):
    """A variant of ``multiply``, and its arguments that depend only on the scheme and the shape."""

    variant: Variant
    layout: Layout
    element: Element
    table: Argument


@lru_cache(maxsize=4096)
def product_of(scheme: Scheme, shape: Shape, dtype: str, count: int) -> Product | None:
    """Return how to multiply ``count`` rows by packed weights, or None if decoding is better."""
    element, layout = scheme.element, layout_of(tiling_of(scheme, shape))
    if count > MOST_INPUTS or shape[1] % PACK or not layout.whole_packs or dtype not in DTYPES:
        return None
    variant = Variant(
        "multiply",
        dtype,
        family_of(element),
        _compiled_bits(element),
        packs=1 << (count - 1).bit_length(),
        run=math.gcd(4, shape[1] // PACK, layout.run_packs.value),
        shifted=scheme.two_sided or scheme.zero_point is not None,
    )
    return Product(variant, layout, element_of(element, scheme.scaled), table_of(element))


class Encoding:
    """An input, the output that it is cast into, and the kernel arguments that describe both."""

    def __init__(
        self, call: Call, x: Array, scheme: Scheme, rounding: Rounding, decoded: bool
    ) -> None:
        element, shape = scheme.element, tuple(x.shape)
        if isinstance(element, Codebook) and rounding.mode != "nearest_even":
            element.encode(floats([0], x), rounding)  # This raises the format's own error.
        self.call, self.tiling = call, tiling_of(scheme, shape)
        self.source, self.dtype = call.values(x)
        self._element, self._decoded, self.table = element, decoded, table_of(element)
        if decoded:
            self._out, self._wanted = call.new(shape, self.dtype), dtype_name(x.dtype)
        else:
            size = packed_size(math.prod(shape), element.bits)
            self._out, self._wanted = call.new((size,), "uint8"), "uint8"
        self.cast = Cast.from_buffer_copy(_cast_of(scheme, self.dtype, rounding))
        self.cast.out = call.output(self._out)

    def variant(self, kernel: str, packs: int = 0) -> Variant:
        return _encoder(kernel, self.dtype, self._element, self._decoded, packs)

    def run(self, params: BlockParams, finite: Array | None) -> None:
        call, layout = self.call, layout_of(self.tiling)
        arguments = (self.source, layout, params, self.cast, self.table, call.output(finite))
        call.launch(self.variant("encode"), stream_threads(layout.count), *arguments)

    def run_minmax(self, fit: Fit, finite: Array) -> None:
        """Write the params to ``fit.params``, and encode under them."""
        call, walk = self.call, walk_of(self.tiling)
        layout, shared = walk.layout, (fit, self.cast, self.table, call.output(finite))
        if shift := group_shift(layout):
            variant, threads = self.variant("minmax_groups"), stream_threads(layout.count)
            call.launch(variant, threads, self.source, layout.whole_packs, shift, *shared)
        elif packs := resident_packs(walk):
            variant = self.variant("minmax", packs)
            call.launch(variant, team_threads(walk), self.source, walk, *shared)
        else:
            self.fit_params(fit, self.tiling, finite)
            self.run(fit.params, None)

    def fit_params(self, fit: Fit, tiling: Tiling, finite: Array) -> None:
        """Read the input once, and write the params of the blocks of ``tiling``."""
        call, count = self.call, tiling.count
        extent = find_range(call, self.source, self.dtype, tiling, finite)
        variant = Variant("fit_params", family=family_of(self._element))
        ends = map(call.output, extent)
        call.launch(variant, count, *ends, count, fit, self.cast.element, self.table)

    def result(self) -> Array:
        return self.call.restored(self._out, self._wanted)


class CudaKernels(StatisticsKernels):
    def pack(self, values: Array, element: Format) -> Array:
        call, count = Call(self.launcher, values), math.prod(values.shape)
        data = call.new((packed_size(count, element.bits),), "uint8")
        arguments = (call.address(values, "int32"), count, element.bits, call.output(data))
        call.launch(Variant("pack"), stream_threads(count), *arguments)
        return data

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        call, dtype = Call(self.launcher, data), code_dtype_name(element)
        codes = call.new((count,), dtype)
        sign_bit = 0 if dtype.startswith("u") else 1 << (element.bits - 1)
        arguments = (call.aligned(data), count, element.bits, sign_bit, call.output(codes))
        call.launch(Variant("unpack"), stream_threads(count), *arguments)
        return codes

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return self._encode(x, scheme, params, rounding, decoded=False)

    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        call = Call(self.launcher, values)
        encoding = Encoding(call, values, scheme, NEAREST, decoded=False)
        encoding.run(call.params(params), None)
        return encoding.result()

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return self._encode(x, scheme, params, rounding, decoded=True)

    def _encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Array]:
        call = Call(self.launcher, x)
        encoding, finite = Encoding(call, x, scheme, rounding, decoded), call.flag()
        encoding.run(call.params(params), finite)
        return encoding.result(), finite

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        call, element, wanted = Call(self.launcher, data), scheme.element, dtype_name(dtype)
        written = "float32" if wanted == "float64" else wanted
        out, layout = call.new(shape, written), layout_of(tiling_of(scheme, shape))
        cast = Cast.from_buffer_copy(_cast_of(scheme, written, NEAREST))
        cast.out = call.output(out)
        offsets = call.address(params and params.offset, "float32")
        arguments = (call.aligned(data), layout, call.params(params), offsets, cast)
        family, bits = family_of(element), _compiled_bits(element)
        variant = Variant("decode", written, family, bits, shifted=scheme.has_offset)
        call.launch(variant, stream_threads(layout.count), *arguments, table_of(element))
        return call.restored(out, wanted)

    def multiply(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        """Multiply a few rows. The rows, scales and offsets are read in their own dtypes."""
        count, dtype, (rows, columns) = x.shape[0], dtype_name(x.dtype), shape
        if (plan := product_of(scheme, shape, dtype, count)) is None:
            return None
        call = Call(self.launcher, x)
        out, parts, stored = call.new((count, rows), dtype), [0, 0, 0], 0
        if params is not None:
            parts = [
                call.address(part) for part in (params.scale, params.zero_point, params.offset)
            ]
            stored = DTYPES.index(dtype_name(params.scale.dtype))
        call.launch(
            plan.variant,
            _THREADS_PER_ROW * rows,
            *(call.aligned(x), count, call.aligned(data), rows, columns // PACK, plan.layout),
            *(*parts, stored, plan.element, plan.table, call.output(out)),
        )
        return out

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Params, Array] | None:
        """Quantize by min/max. Wait for the device only if a scale might overflow its storage."""
        rule = fit_of(scheme, str(convention))
        if rule is None:
            return None
        call = Call(self.launcher, x)
        encoding, finite = Encoding(call, x, scheme, rounding, decoded), call.flag()
        parts = 2 if scheme.asymmetric or scheme.zero_point is not None else 1
        arrays = [call.new(encoding.tiling.scale_shape, "float32") for _ in range(parts)]
        is_checked = may_overflow(rule, LARGEST_VALUE[encoding.dtype]) and not is_unreadable(x)
        fits = call.flag() if is_checked else None
        fit, outer = Fit.from_buffer_copy(rule), None
        fit.params, fit.fits = BlockParams(*map(call.output, arrays)), call.output(fits)
        if scheme.tensor_scale is not None:
            outer = Params(call.new((), "float32"))
            tensor_fit = Fit.from_buffer_copy(tensor_fit_of(scheme, str(convention)))
            tensor_fit.params.scale = fit.tensor_scale = call.output(outer.scale)
            encoding.fit_params(tensor_fit, tiling_of(_PER_TENSOR, tuple(x.shape)), finite)
        encoding.run_minmax(fit, finite)
        if fits is not None and not bool(fits):
            return None  # The definition then raises an error that names the scale.
        return encoding.result(), Params(*arrays, scale_params=outer), finite

    def encode_tallied(
        self, x: Array, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[Array, Tally]:
        call = Call(self.launcher, x)
        encoding = Encoding(call, x, scheme, rounding, decoded=False)
        walk, blocks = walk_of(encoding.tiling), (encoding.tiling.count,)
        if not owns_packs(walk):  # The codes then need a pass of their own.
            encoding.run(call.params(params), None)
            encoding.cast.out = None
        tally = Tally(*(call.new(blocks, dtype, 0) for dtype in ("float32", "int64", "int64")))
        arguments = (encoding.source, walk, call.params(params), encoding.cast, encoding.table)
        totals = map(call.output, tally)
        call.launch(encoding.variant("tally"), team_threads(walk), *arguments, *totals)
        return encoding.result(), tally
