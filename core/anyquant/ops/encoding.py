"""Encodes an array with params that are given, or that a method chooses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anyquant.common.arrays import Array, float_dtype_name, namespace, size_of
from anyquant.common.options import check_choice, is_integer
from anyquant.definition.given import settle_params
from anyquant.dispatch.selection import backend_of, kernels_for
from anyquant.errors import OptionError, PluginError
from anyquant.formats.lookup import holds_nan
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST, NoiseKeys, Rounding, keys_of
from anyquant.methods.blocks import NONFINITE, Blocks, check_finite
from anyquant.methods.lookup import Method, get_method
from anyquant.methods.minmax import convention_of, minmax
from anyquant.methods.mse import mse
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor, no_data, params_beside, unit_params

# The result is the packed codes (or their values) with their params, or a method's own tensor.
Encoded = tuple[Array, Params | None] | QuantizedTensor


def rounding_for(
    element: Format, mode: str, overflow: str, seed: int | Array | None, nonfinite: str
) -> Rounding:
    check_choice("nonfinite", nonfinite, NONFINITE)
    propagate = nonfinite == "propagate"
    if seed is None and (mode, overflow, propagate) == (NEAREST.mode, NEAREST.overflow, False):
        return NEAREST
    if hasattr(seed, "dtype") and not is_integer(seed):
        seed = keys_from(seed)
    rounding = Rounding(mode, overflow, seed, keep_infinity=propagate)
    if (propagate or overflow != "saturate") and not holds_nan(element):
        option = "nonfinite='propagate'" if propagate else f"overflow={overflow!r}"
        raise OptionError(f"{option} needs an infinity or a NaN, and {element.name} has neither")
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

    def run(
        self, method: str | Method | None, options: dict[str, Any], params: Params | None
    ) -> Encoded:
        scheme = self.scheme
        if params is None and scheme.scaled:
            return self._by_method("minmax" if method is None else method, options)
        if method is not None or options:
            reason = "params are given" if scheme.scaled else f"{scheme} has no scales"
            raise OptionError(f"{reason}, so {next(iter(options), 'method')!r} does not apply")
        return self._with_params(None if params is None else self._settled(params))

    def _by_method(self, method: str | Method, options: dict[str, Any]) -> Encoded:
        x, scheme = self.x, self.scheme
        outer = self._scale_of_scales(options.pop("scale_params", None))
        choose = get_method(method, options, scheme)
        if size_of(x) == 0:
            return self._with_params(unit_params(scheme, tuple(x.shape), x))
        if choose.func is minmax and outer is None and (fused := self._by_fused_minmax(options)):
            return fused
        blocks = Blocks(x, scheme, self.nonfinite, outer)
        chosen = choose(blocks)
        if isinstance(chosen, QuantizedTensor):
            return self._with_own_codes(chosen, blocks)
        if choose.func in (minmax, mse):  # The built-in methods return valid params.
            return self._with_params(chosen)
        blocks.check()
        return self._with_params(self._settled(chosen, outer))

    def _by_fused_minmax(self, options: dict[str, Any]) -> Encoded | None:
        """Find the range and encode in one pass over memory, if the kernels can."""
        x, convention = self.x, convention_of(**options) if options else "amax"
        kernels = kernels_for(x, self.scheme)
        fused = kernels.minmax(x, self.scheme, convention, self.rounding, self.decoded)
        if fused is None:
            return None
        result, params, finite = fused
        check_finite(x, finite, self.nonfinite)
        return result, params

    def _with_params(self, params: Params | None) -> Encoded:
        x = self.x
        if size_of(x) == 0:
            return namespace(x).zeros_like(x) if self.decoded else no_data(x), params
        kernels = kernels_for(x, self.scheme)
        encode = kernels.round_trip if self.decoded else kernels.encode
        result, finite = encode(x, self.scheme, params, self.rounding)
        check_finite(x, finite, self.nonfinite)
        return result, params

    def _with_own_codes(self, q: QuantizedTensor, blocks: Blocks) -> QuantizedTensor:
        scheme = self.scheme
        if self.rounding != NEAREST:
            raise OptionError(f"this method rounds {scheme} its own way; drop the rounding options")
        if (q.scheme, q.shape) != (scheme, tuple(self.x.shape)):
            raise PluginError(f"the method was asked for {scheme}, and returned {q!r}")
        blocks.check()
        return replace(q, dtype=float_dtype_name(self.x.dtype))

    def _settled(self, params: Params, outer: Params | None = None) -> Params:
        """Check params from a user or a plugin, and round them to their stored formats."""
        params = params_beside(params, self.x)
        params = params if outer is None else replace(params, scale_params=outer)
        return settle_params(params, self.scheme, tuple(self.x.shape), self.x)

    def _scale_of_scales(self, params: Params | None) -> Params | None:
        if params is None:
            return None
        if (storage := self.scheme.tensor_scale) is None:
            raise OptionError(f"scale_params fixes a scale of scales, and {self.scheme} has none")
        return settle_params(params_beside(params, self.x), storage, (), self.x)
