"""Encodes an array with params that are given, or that a method chooses."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from anyquant.common.arrays import Array, float_dtype_name, is_chunked, is_lazy, namespace, size_of
from anyquant.common.options import check_choice, is_integer
from anyquant.common.waits import is_unreadable, without_waits
from anyquant.definition.given_params import finite_params, settle_params
from anyquant.dispatch.lookup import backend_of, kernels_for, run_on_host
from anyquant.dispatch.transforms import restore_values, transform_values, transformed_importance
from anyquant.errors import OptionError, ScaleError
from anyquant.formats.lookup import holds_nan
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST, NoiseKeys, Rounding, keys_of
from anyquant.methods.blocks import NONFINITE, Blocks, check_finite
from anyquant.methods.lookup import Method, are_bundled, default_method, get_method, method_name
from anyquant.methods.minmax import convention_of, minmax
from anyquant.methods.mse import column_weights, mse
from anyquant.methods.results import check_elementwise, checked_tensor
from anyquant.ops.nonfinite import (
    check_stores_nan,
    overflowed,
    spoiled,
    with_nan_for,
    with_nonfinite_of,
)
from anyquant.scheme import Params, Scheme
from anyquant.tensor import (
    QuantizedTensor,
    assemble,
    no_data,
    params_beside,
    unchecked,
    unit_params,
)

# The result is the packed codes (or their values) with their params, or a method's own tensor.
Encoded = tuple[Array, Params | None] | QuantizedTensor

_PROPAGATING = Rounding(keep_infinity=True)


def rounding_for(
    element: Format, mode: str, overflow: str, seed: int | Array | None, nonfinite: str
) -> Rounding:
    check_choice("nonfinite", nonfinite, NONFINITE)
    propagate = nonfinite == "propagate" and holds_nan(element)
    if seed is None and (mode, overflow, propagate) == (NEAREST.mode, NEAREST.overflow, False):
        return NEAREST
    if hasattr(seed, "dtype") and not is_integer(seed):
        seed = keys_from(seed)
    rounding = Rounding(mode, overflow, seed, keep_infinity=propagate)
    if overflow != "saturate" and not holds_nan(element):
        raise OptionError(
            f"overflow={overflow!r} needs an infinity or a NaN, and {element.name} has neither"
        )
    return rounding


def keys_from(seed: Array, derive: Callable[[int], NoiseKeys] = keys_of) -> NoiseKeys:
    """Return the noise keys of a seed that is an array, and may be traced."""
    return NoiseKeys(*backend_of(seed).noise_keys(seed, derive))


@dataclass(slots=True)
class Encoding:
    """Encodes one array to packed codes or, if ``decoded``, to the values of those codes."""

    x: Array
    scheme: Scheme
    rounding: Rounding
    nonfinite: str
    decoded: bool
    # Whether the codes are known to hide no NaN or infinity, for the tensor or for each block.
    faithful: Array = False

    def tensor(
        self, method: str | Method | None, options: dict[str, Any], params: Params | None
    ) -> QuantizedTensor:
        """Return the result of ``quantize``."""
        x, dtype = self.x, float_dtype_name(self.x.dtype)
        if self.nonfinite == "propagate" and not getattr(x, "is_meta", False):
            check_stores_nan(self.scheme)
        with without_waits(x, self.nonfinite):
            q = self._run(method, options, params)
        if not isinstance(q, QuantizedTensor):
            q = assemble(q[0], tuple(x.shape), self.scheme, q[1], dtype)
        return with_nan_for(self.x, q, self.faithful) if self._may_hide_nonfinite() else q

    def values(
        self, method: str | Method | None, options: dict[str, Any], params: Params | None
    ) -> tuple[Array, Params | None]:
        """Return the result of ``fake_quantize``, and the params that it used."""
        float_dtype_name(self.x.dtype)
        with without_waits(self.x, self.nonfinite):
            result = self._run(method, options, params)
        if isinstance(result, QuantizedTensor):
            result = result.dequantize(), result.params
        if self._may_hide_nonfinite():
            return with_nonfinite_of(self.x, result[0]), result[1]
        return result

    def _may_hide_nonfinite(self) -> bool:
        # ``faithful`` is not read if it is an array, so that the host does not wait for a device.
        is_watched = self.nonfinite == "propagate" and not getattr(self.x, "is_meta", False)
        return is_watched and self.faithful is not True and size_of(self.x) > 0

    def _check(self, finite: Array, by_rounding: bool = True) -> None:
        """Take note of whether ``x`` was finite, in a pass that may have applied the rounding."""
        check_finite(self.x, finite, self.nonfinite)
        self.faithful = (by_rounding and self.rounding.keep_infinity) or finite

    def _run(
        self, method: str | Method | None, options: dict[str, Any], params: Params | None
    ) -> Encoded:
        scheme = self.scheme
        scheme.check_shape(tuple(self.x.shape))
        check_elementwise(scheme.element, self.x, encoding=False)
        if params is None and scheme.scaled:
            if self.nonfinite == "propagate" and is_unreadable(self.x):
                self.x = overflowed(self.x, scheme)
            if method is None:
                method = default_method(scheme, self.rounding.mode, options)
            return self._by_method(method, options)
        if method is not None or options:
            reason = "params are given" if scheme.scaled else f"{scheme} has no scales"
            raise OptionError(f"{reason}, so {next(iter(options), 'method')!r} does not apply")
        params = None if params is None else self._given(params)
        return self._restored(self._transformed()._with_params(params))

    def _transformed(self) -> "Encoding":
        """Return the encoding of the transformed values, under the scheme without its transform."""
        if self.scheme.transform is None:
            return self
        values, finite = transform_values(self.x, self.scheme)
        self._check(finite, by_rounding=False)
        return replace(self, x=values, scheme=self.scheme.plain)

    def _restored(self, result: Encoded) -> Encoded:
        """Turn the result for the transformed values into the result for ``x``."""
        if isinstance(result, QuantizedTensor):
            shape, dtype = result.shape, float_dtype_name(self.x.dtype)
            return unchecked(self.scheme, shape, dtype, result.data, result.parts, fits=True)
        if self.scheme.transform is None or not self.decoded:
            return result
        return restore_values(result[0], self.scheme, self.x.dtype), result[1]

    def _by_method(self, method: str | Method, options: dict[str, Any]) -> Encoded:
        x, scheme = self.x, self.scheme
        outer = self._scale_of_scales(options.pop("scale_params", None))
        if scheme.transform is not None and options.get("importance") is not None:
            weights = column_weights(options["importance"], x)
            options["importance"] = transformed_importance(weights, scheme)
        choose = get_method(method, options, scheme)
        if size_of(x) == 0:
            return self._with_params(unit_params(scheme, tuple(x.shape), x))
        if choose.func is minmax and outer is None and (fused := self._by_fused_minmax(options)):
            return fused
        # A method that is given as an object may hold arrays, and noise comes from the library.
        is_portable = isinstance(method, str) and self.rounding.mode != "stochastic"
        if not (is_portable and are_bundled(choose.func, scheme)):
            return self._by_steps(method, options, outer)

        def steps(x: Array, *arguments: Any) -> tuple[Encoded, Array]:
            encoding = replace(self, x=x)
            return encoding._by_steps(method, *arguments), encoding.faithful

        results: tuple[Encoded, Array] = run_on_host(steps, x, options, outer)
        result, self.faithful = results
        return result

    def _by_steps(
        self, method: str | Method, options: dict[str, Any], outer: Params | None
    ) -> Encoded:
        choose, plain = get_method(method, options, self.scheme), self._transformed()
        if choose.func is minmax and outer is None and (fused := plain._by_fused_minmax(options)):
            return self._restored(fused)
        blocks = Blocks(plain.x, plain.scheme, self.nonfinite, outer)
        blocks.transform = self.scheme.transform
        chosen = choose(blocks)
        if isinstance(chosen, QuantizedTensor):
            return self._restored(plain._with_own_codes(chosen, blocks, method))
        if choose.func not in (minmax, mse):  # The built-in methods return valid params.
            blocks.check()
            chosen = plain._settled(chosen, outer)
        return self._restored(plain._with_params(chosen))

    def _by_fused_minmax(self, options: dict[str, Any]) -> Encoded | None:
        """Find the range and encode in one pass over memory, if the kernels can."""
        x, convention = self.x, convention_of(**options) if options else "amax"
        kernels, fused = kernels_for(x, self.scheme.plain), None
        if self.scheme.transform is None:
            fused = kernels.minmax(x, self.scheme, convention, self.rounding, self.decoded)
        elif not self.decoded:
            fused = kernels.transformed_minmax(x, self.scheme, convention, self.rounding)
        if fused is None:
            return None
        result, params, finite = fused
        self._check(finite, by_rounding=self.scheme.transform is None)
        return result, params

    def _with_params(self, params: Params | None) -> Encoded:
        x = self.x
        if size_of(x) == 0:
            return namespace(x).zeros_like(x) if self.decoded else no_data(x), params
        kernels = kernels_for(x, self.scheme)
        encode = kernels.round_trip if self.decoded else kernels.encode
        result, finite = encode(x, self.scheme, params, self.rounding)
        self._check(finite)
        return result, params

    def _with_own_codes(
        self, q: QuantizedTensor, blocks: Blocks, method: object
    ) -> QuantizedTensor:
        scheme = self.scheme
        if self.rounding not in (NEAREST, _PROPAGATING):
            raise OptionError(f"this method rounds {scheme} its own way; drop the rounding options")
        checked_tensor(q, scheme, tuple(self.x.shape), f"the method {method_name(method)}")
        blocks.check()
        self.faithful = blocks._finite
        return q

    def _given(self, params: Params) -> Params:
        """Settle a user's params. If NaN propagates, one in them counts as a block of NaN."""
        x, scheme = self.x, self.scheme
        if is_chunked(x) and isinstance(params, Params):
            self._check_known(params)
        if self.nonfinite != "propagate" or not scheme.scaled or size_of(x) == 0:
            return self._settled(params)
        if not is_unreadable(x):
            with suppress(ScaleError):  # Any other cause is raised again below.
                return self._settled(params)
        params, blocks = finite_params(params_beside(params, x), scheme, tuple(x.shape), x)
        self.x = spoiled(x, scheme, blocks)
        return self._settled(params)

    def _check_known(self, params: Params) -> None:
        """Check params whose values are known, before they become lazy beside a Dask array."""
        if not any(map(is_lazy, params._arrays().values())):
            like = self.x._meta
            settle_params(params_beside(params, like), self.scheme, tuple(self.x.shape), like)

    def _settled(self, params: Params, outer: Params | None = None) -> Params:
        """Check params from a user or a plugin, and round them to their stored formats."""
        params = params_beside(params, self.x)
        params = params if outer is None else replace(params, scale_params=outer)

        def settle(x: Array, params: Params) -> Params:
            return settle_params(params, self.scheme, tuple(x.shape), x)

        settled: Params = run_on_host(settle, self.x, params)
        return settled

    def _scale_of_scales(self, params: Params | None) -> Params | None:
        if params is None:
            return None
        if (storage := self.scheme.tensor_scale) is None:
            raise OptionError(f"scale_params fixes a scale of scales, and {self.scheme} has none")
        return settle_params(params_beside(params, self.x), storage, (), self.x)
