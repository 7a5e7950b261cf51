"""The core's operations as launches. None of them waits for the device unless it says so."""

import math

from anyquant import Codebook, Format, Params, Scheme
from anyquant.extend import (
    LARGEST_VALUE,
    Array,
    DType,
    Rounding,
    Shape,
    Tally,
    code_dtype_name,
    dtype_name,
    floats,
    packed_size,
    tiling_of,
)
from anyquant_backends.kernels.cuda.call import Call
from anyquant_backends.kernels.cuda.formats import (
    element_of,
    family_of,
    fit_of,
    has_short_way,
    may_overflow,
    rule_of,
    table_of,
)
from anyquant_backends.kernels.cuda.geometry import (
    layout_of,
    owns_packs,
    shares_of,
    stream_threads,
    team_threads,
    walk_of,
)
from anyquant_backends.kernels.cuda.records import Cast, Fit
from anyquant_backends.kernels.cuda.statistics import StatisticsKernels, find_range
from anyquant_backends.kernels.cuda.variants import Variant


class Encoding:
    """An input, the output that it is cast into, and the kernel arguments that describe both."""

    def __init__(
        self, call: Call, x: Array, scheme: Scheme, rounding: Rounding, decoded: bool
    ) -> None:
        element, shape = scheme.element, tuple(x.shape)
        if isinstance(element, Codebook) and rounding.mode != "nearest_even":
            element.encode(floats([0], x), rounding)  # the format says why it cannot
        self.call, self.tiling = call, tiling_of(scheme, shape)
        self.source, self.dtype = call.values(x)
        self.family, self.table = family_of(element), table_of(element)
        if decoded:
            self._out, self._wanted = call.new(shape, self.dtype), dtype_name(x.dtype)
        else:
            size = packed_size(math.prod(shape), element.bits)
            self._out, self._wanted = call.new((size,), "uint8"), "uint8"
        usual = (rounding.mode, rounding.overflow) == ("nearest_even", "saturate")
        self.cast = Cast(
            out=call.address(self._out),
            element=element_of(element, scheme.scaled),
            rule=rule_of(rounding),
            plain=usual and has_short_way(element),
            decoded=decoded,
            largest=LARGEST_VALUE[self.dtype],
        )

    def variant(self, kernel: str) -> Variant:
        return Variant(kernel, self.dtype, self.family)

    def run(self, params: Params | None, finite: Array) -> None:
        call, layout = self.call, layout_of(self.tiling)
        arguments = (self.source, layout, call.params(params), self.cast, self.table)
        threads = stream_threads(layout.count)
        call.launch(self.variant("encode"), threads, *arguments, call.address(finite))

    def run_minmax(self, fit: Fit, params: Params, finite: Array) -> None:
        """``fit`` writes to ``params``."""
        call, walk, count = self.call, walk_of(self.tiling), self.tiling.count
        if owns_packs(walk) and shares_of(walk) == 1:
            arguments = (self.source, walk, fit, self.cast, self.table, call.address(finite))
            call.launch(self.variant("minmax"), team_threads(walk), *arguments)
            return
        ends = map(call.address, find_range(call, self.source, self.dtype, self.tiling, finite))
        variant = Variant("fit_params", family=self.family)
        call.launch(variant, count, *ends, count, fit, self.cast.element, self.table)
        self.run(params, finite)

    def result(self) -> Array:
        return self.call.restored(self._out, self._wanted)


class CudaKernels(StatisticsKernels):
    def pack(self, values: Array, element: Format) -> Array:
        call, count = Call(self.runtime, values), math.prod(values.shape)
        data = call.new((packed_size(count, element.bits),), "uint8")
        arguments = (call.address(values, "int32"), count, element.bits, call.address(data))
        call.launch(Variant("pack"), stream_threads(count), *arguments)
        return data

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        call, dtype = Call(self.runtime, data), code_dtype_name(element)
        codes = call.new((count,), dtype)
        sign_bit = 0 if dtype.startswith("u") else 1 << (element.bits - 1)
        arguments = (call.aligned(data), count, element.bits, sign_bit, call.address(codes))
        call.launch(Variant("unpack"), stream_threads(count), *arguments)
        return codes

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return self._encode(x, scheme, params, rounding, decoded=False)

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return self._encode(x, scheme, params, rounding, decoded=True)

    def _encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Array]:
        call = Call(self.runtime, x)
        encoding, finite = Encoding(call, x, scheme, rounding, decoded), call.flag()
        encoding.run(params, finite)
        return encoding.result(), finite

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        call, element, wanted = Call(self.runtime, data), scheme.element, dtype_name(dtype)
        written = "float32" if wanted == "float64" else wanted
        out, layout = call.new(shape, written), layout_of(tiling_of(scheme, shape))
        described = element_of(element, scheme.scaled)
        cast = Cast(call.address(out), described, largest=LARGEST_VALUE[wanted])
        arguments = (call.aligned(data), layout, call.params(params), cast, table_of(element))
        variant = Variant("decode", written, family_of(element))
        call.launch(variant, stream_threads(layout.count), *arguments)
        return call.restored(out, wanted)

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Params, Array] | None:
        """Waits for the device only where a scale could be too large for its storage."""
        rule = fit_of(scheme, str(convention))
        if rule is None:
            return None
        call = Call(self.runtime, x)
        encoding, finite = Encoding(call, x, scheme, rounding, decoded), call.flag()
        parts = 2 if scheme.asymmetric or scheme.zero_point is not None else 1
        params = Params(*(call.new(encoding.tiling.scale_shape, "float32") for _ in range(parts)))
        fits = call.flag() if may_overflow(rule, LARGEST_VALUE[encoding.dtype]) else None
        fit = Fit.from_buffer_copy(rule)
        fit.params, fit.fits = call.params(params), call.address(fits)
        encoding.run_minmax(fit, params, finite)
        if fits is not None and not bool(fits):
            return None  # the definition names the scale in its error
        return encoding.result(), params, finite

    def encode_tallied(
        self, x: Array, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[Array, Tally]:
        call = Call(self.runtime, x)
        encoding = Encoding(call, x, scheme, rounding, decoded=False)
        walk, blocks = walk_of(encoding.tiling), (encoding.tiling.count,)
        if not owns_packs(walk):  # then the codes take a pass of their own
            encoding.run(params, call.flag())
            encoding.cast.out = None
        tally = Tally(*(call.new(blocks, dtype, 0) for dtype in ("float32", "int64", "int64")))
        arguments = (encoding.source, walk, call.params(params), encoding.cast, encoding.table)
        totals = map(call.address, tally)
        call.launch(encoding.variant("tally"), team_threads(walk), *arguments, *totals)
        return encoding.result(), tally
