"""Gives a call to the CUDA kernels once its path has passed a probe, and else to the reference."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from anyquant import AnyquantError, Format, Params, Scheme
from anyquant.dispatch.piecewise import PIECEWISE, Piecewise
from anyquant.extend import Array, Binning, DType, Kernels, Rounding, Shape, dtype_name
from anyquant_backends.kernels import self_check
from anyquant_backends.kernels.cuda.formats import fit_of, is_decoded
from anyquant_backends.kernels.cuda.launcher import Launcher, noting_variants
from anyquant_backends.kernels.cuda.operations import CudaKernels, product_of
from anyquant_backends.kernels.cuda.probes import Path, Probe, path_of
from anyquant_backends.kernels.cuda.variants import Variant

_SHARED = "one of its kernels failed another probe"
_STREAM = (999,)  # Packing has no blocks, so one probe of this shape stands for every call.


@lru_cache(maxsize=256)
def _bare(element: Format) -> Scheme:
    return Scheme(element, scale_dtype=None)


def _rule(rounding: Rounding) -> Rounding:
    """Drop the seed, which changes at every step of training."""
    return replace(rounding, seed=0) if rounding.mode == "stochastic" else rounding


class _OffsetKernels(Piecewise):
    """The kernels only read schemes with an offset, so the reference does the rest."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        return self._kernels.decode(data, shape, scheme, params, dtype)

    def multiply(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        return self._kernels.multiply(x, data, shape, scheme, params)


class CheckedKernels(Kernels):
    def __init__(self, launcher: Launcher) -> None:
        self.unchecked, self._launcher = CudaKernels(launcher), launcher
        self._launched: dict[tuple[Path, Hashable], set[Variant]] = {}
        self._for_offsets = _OffsetKernels(self)

    def _for(self, operation: str, x: Array, scheme: Scheme, *options: Any) -> Kernels:
        return self._choice(x, operation, scheme, dtype_name(x.dtype), tuple(x.shape), *options)

    def _choice(
        self, like: Array, operation: str, scheme: Scheme, dtype: str, shape: Shape, *options: Any
    ) -> Kernels:
        key = path_of(operation, scheme, dtype, shape, *options), self._launcher.device(like)
        if key not in self_check.PROBLEMS:
            if self._launcher.is_capturing(like):  # A probe would wait, which ends a capture.
                return PIECEWISE
            try:
                probe = Probe(key[0], shape)
            except AnyquantError:  # The reference refuses these options, and will tell the user.
                return PIECEWISE
            self._check(probe, like, key[1])
        return PIECEWISE if self_check.PROBLEMS[key] else self.unchecked

    def _check(self, probe: Probe, like: Array, device: Hashable) -> None:
        """Run a probe. A path also fails if another has failed with one of its variants."""
        with noting_variants() as variants:
            self_check.passes(probe.path, device, partial(probe.agrees, self.unchecked, like))
        self._launched[probe.path, device] = variants
        problems = self_check.PROBLEMS
        paths = {
            key: own
            for key, own in self._launched.copy().items()
            if key[1] == device and key in problems
        }
        failed = [own for key, own in paths.items() if problems[key] not in (None, _SHARED)]
        for key, own in paths.items():
            if problems[key] is None and any(own & others for others in failed):
                problems[key] = _SHARED

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return is_decoded(scheme) and self._launcher.serves(x)

    def serving(self, x: Array, scheme: Scheme) -> Kernels:
        return self._for_offsets if scheme.has_offset else self

    def pack(self, values: Array, element: Format) -> Array:
        kernels = self._choice(values, "pack", _bare(element), "float32", _STREAM)
        return kernels.pack(values, element)

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        kernels = self._choice(data, "unpack", _bare(element), "float32", _STREAM)
        return kernels.unpack(data, element, count)

    def block_range(self, x: Array, scheme: Scheme) -> Any:
        return self._for("block_range", x, scheme).block_range(x, scheme)

    def encode(self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding) -> Any:
        return self._for("encode", x, scheme, _rule(rounding)).encode(x, scheme, params, rounding)

    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        return self._for("store", values, scheme).store(values, scheme, params)

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        kernels = self._choice(data, "decode", scheme, dtype_name(dtype), shape)
        return kernels.decode(data, shape, scheme, params, dtype)

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> Any:
        kernels = self._for("round_trip", x, scheme, _rule(rounding))
        return kernels.round_trip(x, scheme, params, rounding)

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> Any:
        if fit_of(scheme, str(convention)) is None:
            return None
        kernels = self._for("minmax", x, scheme, str(convention), _rule(rounding), decoded)
        return kernels.minmax(x, scheme, convention, rounding, decoded)

    def multiply(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        if (plan := product_of(scheme, shape, dtype := dtype_name(x.dtype), x.shape[0])) is None:
            return None
        stored = params and dtype_name(params.scale.dtype)
        kernels = self._choice(x, "multiply", scheme, dtype, shape, plan.variant, stored)
        return kernels.multiply(x, data, shape, scheme, params)

    def encode_tallied(self, x: Array, scheme: Scheme, params: Params, rounding: Rounding) -> Any:
        kernels = self._for("encode_tallied", x, scheme, _rule(rounding))
        return kernels.encode_tallied(x, scheme, params, rounding)

    def count_bins(self, x: Array, scheme: Scheme, binning: Binning) -> Array:
        bits, slots, depth = binning
        kernels = self._for("count_bins", x, scheme, bits, slots is not None, depth)
        return kernels.count_bins(x, scheme, binning)

    def squared_errors(
        self,
        x: Array,
        scheme: Scheme,
        candidates: Params,
        weights: Array,
        importance: Array | None = None,
    ) -> Array:
        kernels = self._for("squared_errors", x, scheme, importance is not None)
        return kernels.squared_errors(x, scheme, candidates, weights, importance)
