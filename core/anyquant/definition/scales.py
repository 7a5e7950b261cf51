"""Computes params from ranges, and rounds them to the formats that they are stored in."""

import dataclasses
from dataclasses import dataclass
from functools import lru_cache

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    FLOAT32_MAX,
    FLOAT32_SMALLEST_NORMAL,
    Array,
    Shape,
    clamp,
    device_of,
    divide,
    flatten,
    namespace,
    replace,
    size_of,
    widen,
)
from anyquant.common.options import check_choice
from anyquant.common.waits import is_unreadable
from anyquant.definition import codes
from anyquant.definition.powers import SCALE_RULES, power_rule, power_scale
from anyquant.definition.ranges import Range, block_range
from anyquant.definition.tiling import tiling_of
from anyquant.errors import OptionError, ScaleError
from anyquant.formats.floating import Float
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format, working_max
from anyquant.scheme import Params, Scheme

CONVENTIONS = ("amax", "half_range", "signed_extreme")


@lru_cache(maxsize=256)
def divisors(scheme: Scheme, convention: str = "amax") -> tuple[float, float]:
    """Return the divisors that turn a symmetric block's ``-low`` and ``high`` into a scale.

    They are the magnitudes of the levels that those two map to, such as (127, 127) for int8.
    """
    check_choice("convention", convention, CONVENTIONS + SCALE_RULES)
    powers = isinstance(scheme.scale_dtype, PowerOfTwo)
    if convention != "amax" and powers != (convention in SCALE_RULES):
        wanted = "a scale_rule" if powers else "a convention; scale_rule is for powers of two"
        raise OptionError(f"{convention!r} does not apply to {scheme}, which takes {wanted}")
    if convention != "amax" and scheme.two_sided:
        raise OptionError(f"{convention!r} is for symmetric schemes, not {scheme}")
    centre = scheme.zero_point or 0
    below, above = centre - scheme.element.min, scheme.element.max - centre
    if (level := working_max(scheme.element)) is not None:
        below, above = min(below, level), level
    if convention == "amax" or powers:
        return min(below, above), above
    if below < above:
        raise OptionError(f"convention={convention!r} needs negative levels, which {scheme} lacks")
    level = below if convention == "signed_extreme" else (below + above) / 2
    return level, level


def extreme_sign(low: SupportsArrayAPI, high: SupportsArrayAPI) -> Array:
    """Return the sign of the scale that maps the value of largest magnitude to a negative level."""
    return replace(namespace(low).ones_like(low), high > -low, -1)


def smallest_scale(element: Float | PowerOfTwo, nested: bool = False) -> float:
    """Return the smallest positive scale to store in the format ``element``.

    It is never a float32 subnormal, which some libraries flush to zero. ``nested`` is for scales
    that have a scale of their own, and excludes the subnormals of ``element`` too.
    """
    if isinstance(element, PowerOfTwo):
        return max(element.min, FLOAT32_SMALLEST_NORMAL)
    return max(2.0**element.min_exponent if nested else element.smallest, FLOAT32_SMALLEST_NORMAL)


@dataclass(frozen=True)
class Storage:
    """Rounds scales or offsets to their stored values. The last axis runs over the blocks."""

    scheme: Scheme | None  # None means plain float32.
    params: Params | None = None
    flat_params: Params | None = None

    @classmethod
    def fit(
        cls,
        scheme: Scheme | None,
        values: SupportsArrayAPI,
        shape: Shape,
        params: Params | None = None,
    ) -> "Storage":
        """Build the storage for ``values``. A nested scheme uses ``params``, or else min/max."""
        if scheme is None or not scheme.scaled or size_of(values) == 0:
            return cls(scheme, params)
        xp, tiling = namespace(values), tiling_of(scheme, shape)
        if params is None:
            low, high = block_range(xp.reshape(values, shape), scheme)
            if _is_one_sided(scheme):  # Negative values then need a negative scale.
                params = params_from_range(low, xp.maximum(high, -low), scheme)
                params = dataclasses.replace(
                    params, scale=xp.where(-low > high, -params.scale, params.scale)
                )
            else:
                params = params_from_range(low, high, scheme)
            if isinstance(scheme.element, Float) and scheme.parts["scale"] is None:
                params = dataclasses.replace(params, scale=_above_subnormals(params.scale, scheme))
        flat = params.map(lambda part: flatten(xp.broadcast_to(tiling.spread(part), tiling.view)))
        return cls(scheme, params, flat)

    def round(self, values: SupportsArrayAPI) -> Array:
        if self.scheme is None:
            return values
        return codes.round_trip(values, self.scheme.element, self.flat_params)

    def round_scale(self, scale: SupportsArrayAPI) -> Array:
        """Round like ``round``, but never to zero."""
        xp = namespace(scale)
        if self.scheme is None:
            magnitude = clamp(xp.abs(scale), low=FLOAT32_SMALLEST_NORMAL)
            return xp.where(scale < 0, -magnitude, magnitude)
        floor = xp.ones_like(scale) * _smallest_positive(self.scheme, scale)
        if self.flat_params is not None:
            floor = floor * xp.abs(self.flat_params.scale)
        rounded = self.round(scale)
        least = self.round(xp.where(scale < 0, -floor, floor))
        least = xp.where(least == 0, self.round(floor), least)
        return xp.where(xp.abs(rounded) < floor, least, rounded)

    def check(self, values: SupportsArrayAPI, part: str) -> None:
        """Raise ``ScaleError`` if a value is outside the range of the stored format."""
        if self.scheme is None or self.scheme.scaled or is_unreadable(values):
            return
        xp, element = namespace(values), self.scheme.element
        if bool(xp.any(lost := outside(values, element))):
            worst = float(xp.max(replace(xp.abs(values), ~lost, 0)))
            raise ScaleError(
                f"a block's {part} of magnitude {worst:g} lies outside {element.name} "
                f"({element.min:g} to {element.max:g}); store the {part} as float32"
            )


def outside(values: SupportsArrayAPI, element: Format) -> Array:
    return (values > element.max) | (values < min(element.min, 0))


def _is_one_sided(storage: Scheme | None) -> bool:
    """Return whether a nested scheme can only hold values with the sign of their scale."""
    return storage is not None and storage.zero_point == storage.element.min


def _clamp_offset_sign(low: SupportsArrayAPI, scheme: Scheme) -> Array:
    """Clamp ``low`` to at most zero, if the stored offsets must all have the same sign."""
    return clamp(low, high=0) if _is_one_sided(scheme.parts.get("offset")) else low


def _above_subnormals(outer: SupportsArrayAPI, storage: Scheme) -> Array:
    """Raise the per-tensor scale until the smallest block scale is a normal float32."""
    element = storage.element
    least = smallest_scale(element, nested=True) if isinstance(element, Float) else 1
    return namespace(outer).asarray(clamp(outer, low=FLOAT32_SMALLEST_NORMAL / min(least, 1)))


def tensor_params(
    extent: Range, scheme: Scheme, convention: str = "amax", headroom: bool = False
) -> Params:
    """Return the params of the per-tensor scale, for a scheme that has a ``tensor_scale``.

    The scale is amax / (the largest element level * the largest block scale level). ``headroom``
    doubles it, so that a search can try larger scales in every block, unless the smallest block
    scale would then underflow.
    """
    storage, low, high = scheme.tensor_scale, flatten(extent.low), flatten(extent.high)
    assert storage is not None
    xp = namespace(low)
    shares = xp.abs(_ideal_scale(low, high, scheme, convention, storage.element.max))
    outer = xp.max(shares, keepdims=True)
    if headroom and isinstance(storage.element, Float):
        span = storage.element.max / smallest_scale(storage.element, nested=True)
        fits = xp.all((shares == 0) | (shares >= outer * (2 / span)), keepdims=True)
        outer = xp.where(fits, outer * 2, outer)
    return Params(xp.reshape(_above_subnormals(outer, storage), ()))


def _smallest_positive(storage: Scheme, like: SupportsArrayAPI) -> Array | float:
    element = storage.element
    if isinstance(element, Float | PowerOfTwo):
        return smallest_scale(element, nested=storage.scaled)
    xp = namespace(like)
    levels = element.decode(xp.arange(2**element.bits, dtype=xp.int32, device=device_of(like)))
    return xp.min(replace(levels, ~(levels > 0), FLOAT32_MAX))


@dataclass(frozen=True)
class Fitter:
    """Computes params for flat arrays of ranges.

    The params of nested scales and offsets are fixed once, from the range given to ``around``.
    """

    scheme: Scheme
    convention: str
    scales: Storage
    offsets: Storage

    @classmethod
    def around(
        cls, extent: Range, scheme: Scheme, convention: str = "amax", outer: Params | None = None
    ) -> "Fitter":
        if scheme.parts["scale"] is None and not scheme.has_offset:
            return cls(scheme, convention, Storage(None), Storage(None))
        shape, low, high = tuple(extent.low.shape), flatten(extent.low), flatten(extent.high)
        low = _clamp_offset_sign(low, scheme)
        scale = _ideal_scale(low, high, scheme, convention)
        if outer is None and scheme.tensor_scale is not None:
            outer = tensor_params(extent, scheme, convention)
        scales, offsets = Storage.fit(scheme.parts["scale"], scale, shape, outer), Storage(None)
        scales.check(scale, "scale")
        if scheme.has_offset:
            offset = _ideal_offset(low, scales.round_scale(scale), scheme)
            offsets = Storage.fit(scheme.parts["offset"], offset, shape)
            offsets.check(offset, "offset")
        return cls(scheme, convention, scales, offsets)

    def fit(self, low: SupportsArrayAPI, high: SupportsArrayAPI) -> Params:
        xp, scheme, low = namespace(low), self.scheme, _clamp_offset_sign(low, self.scheme)
        scale = self.scales.round_scale(_ideal_scale(low, high, scheme, self.convention))
        if scheme.has_offset:
            return Params(scale, offset=self.offsets.round(_ideal_offset(low, scale, scheme)))
        if scheme.asymmetric:
            return Params(scale, nearest_zero_point(scheme.element.min - low / scale, scheme))
        if scheme.zero_point is not None:
            return Params(scale, xp.full_like(scale, scheme.zero_point))
        return Params(scale)

    def finish(self, flat: Params, shape: Shape) -> Params:
        xp = namespace(flat.scale)
        shaped = {name: xp.reshape(part, shape) for name, part in flat._arrays().items()}
        return Params(**shaped, scale_params=self.scales.params, offset_params=self.offsets.params)


def nearest_zero_point(level: SupportsArrayAPI, scheme: Scheme) -> Array:
    """Round to a value of the element format. Avoid -0.0, whose sign would reach decoded zeros."""
    nearest = codes.round_trip(level, scheme.element, None)
    return replace(nearest, nearest == 0, 0)


def _ideal_scale(
    low: SupportsArrayAPI, high: SupportsArrayAPI, scheme: Scheme, convention: str, top: float = 1
) -> Array:
    """Return the unrounded scale divided by ``top``, using a single division."""
    xp, storage = namespace(low), scheme.scale_dtype
    below, above = divisors(scheme, convention)
    if scheme.two_sided:
        # Both ends are halved first, because the width of a finite range can overflow.
        scale = _per_level(
            high * 0.5 - low * 0.5, top * (scheme.element.max - scheme.element.min) / 2
        )
        return power_scale(scale, 0, 1, storage) if isinstance(storage, PowerOfTwo) else scale
    if isinstance(storage, PowerOfTwo):
        amax = xp.maximum(high, -low) if below > 0 else high
        return power_scale(amax, *power_rule(scheme.element, above, convention), storage)
    scale = _per_level(xp.maximum(high, -low) if below == above else high, top * above)
    if 0 < below != above:
        scale = xp.maximum(scale, _per_level(-low, top * below))
    return scale * extreme_sign(low, high) if convention == "signed_extreme" else scale


def _per_level(width: SupportsArrayAPI, levels: float) -> Array:
    return divide(clamp(width, high=FLOAT32_MAX * levels / 2) if levels < 1 else width, levels)


def _ideal_offset(low: SupportsArrayAPI, scale: SupportsArrayAPI, scheme: Scheme) -> Array:
    depth = -scheme.element.min
    return codes.saturating_sum(low, clamp(scale, high=FLOAT32_MAX / max(2 * depth, 2)) * depth)


def params_from_range(
    low: SupportsArrayAPI,
    high: SupportsArrayAPI,
    scheme: Scheme,
    convention: str = "amax",
    scale_params: Params | None = None,
) -> Params:
    """Return the params that cover each block's range, from ``low`` to ``high``.

    The bounds have the scheme's scale shape, and are extended to include 0 unless the scheme has
    an offset. ``convention`` is a convention or a scale rule of the ``minmax`` method.
    ``scale_params`` fixes the per-tensor scale of a scheme that has one.
    """
    low, high = widen(low), widen(high)
    xp, shape, low, high = namespace(low), tuple(low.shape), flatten(low), flatten(high)
    if not scheme.has_offset:
        low, high = clamp(low, high=0), clamp(high, low=0)
    extent = Range(xp.reshape(low, shape), xp.reshape(high, shape))
    fitter = Fitter.around(extent, scheme, convention, scale_params)
    return fitter.finish(fitter.fit(low, high), shape)
