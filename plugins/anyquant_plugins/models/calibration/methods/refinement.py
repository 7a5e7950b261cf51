"""Refines the levels and scales that GPTQ chose, under the same Hessian. Arrays are transposed."""

import math
from collections.abc import Callable, Iterator

import anyquant as aq
from anyquant.common.arrays import Array, clamp, device_of, namespace, replace
from anyquant_plugins.models.calibration.methods.factor import damped
from anyquant_plugins.models.calibration.methods.grid import SWEEP, WeightGrid, slices


class Errors:
    """A weight's errors, which passes over its columns change in place.

    The passes go in alternate directions. What lies ahead of a column in one pass lay behind it in
    the last, so that half of its product with the Hessian is already known. The Hessian is
    divided by ``unit`` and damped a part at a time, which saves a copy of it.
    """

    def __init__(
        self, values: Array, hessian: Array, scheme: aq.Scheme, unit: Array = 1, damping: float = 0
    ) -> None:
        self.values, self._hessian, count = values, hessian, values.shape[0]
        self._unit, self._damping = unit, damping
        self.width = min(scheme.block_shape((1, 1))[1] or count, count)
        self._spans = slices(count, math.lcm(self.width, SWEEP))
        self._ahead = [
            hessian[span, span.stop :] @ values[span.stop :, :] for span in self._spans[:-1]
        ]
        self._ahead.append(0)
        self._is_forward = True

    def pulls(self, size: int) -> Iterator[tuple[slice, Array]]:
        """Yield ``size`` columns at a time, with their rows of the Hessian times all the errors."""
        order = range(len(self._spans))
        for index in order if self._is_forward else reversed(order):
            span = self._spans[index]
            done = slice(span.start) if self._is_forward else slice(span.stop, None)
            behind = self._hessian[span, done] @ self.values[done, :]
            outside, self._ahead[index] = behind + self._ahead[index], behind
            for part in slices(span.stop, size, span.start):
                own = outside[part.start - span.start : part.stop - span.start, :]
                own = (own + self._hessian[part, span] @ self.values[span, :]) / self._unit
                yield part, own + self._damping * self.values[part, :]
        self._is_forward = not self._is_forward

    def inner(self, part: slice) -> Array:
        return damped(self._hessian[part, part], self._unit, self._damping)


def descend(errors: Errors, weight: Array, levels: Array, grid: WeightGrid) -> None:
    """Re-round each column in place by coordinate descent, which cannot increase the error."""
    xp = namespace(weight)
    columns = xp.arange(weight.shape[0], device=device_of(weight))
    for part, pull in errors.pulls(SWEEP):
        inner, values = errors.inner(part), weight[part, :] - errors.values[part, :]
        energy = xp.linalg.diagonal(inner)[:, None]
        levels[part, :], moves = grid.sweep(
            columns[part], values + pull / energy, values, inner / energy
        )
        errors.values[part, :] += moves


def refits(scheme: aq.Scheme) -> bool:
    """Return whether each row has its own scales, and those are at least as fine as bfloat16."""
    return scheme.block_shape((1, 1))[0] == 1 and _is_fine(scheme.scale_dtype)


def refitted(
    errors: Errors, steps_of: Callable[[slice], Array], params: aq.Params, scheme: aq.Scheme
) -> aq.Params:
    """Fit each group's scale in turn by least squares, with any fine offset. Update ``errors``.

    ``steps_of`` returns the part of some columns' values that their scales multiply. An offset is
    fitted again once the scale is rounded, which in 16 bits moves the far levels.
    """
    xp, shifts = namespace(errors.values), _is_fine(scheme.offset_dtype)
    new = params.map(lambda part: xp.asarray(part, copy=True))
    for part, pull in errors.pulls(errors.width):
        group, steps, inner = part.start // errors.width, steps_of(part), errors.inner(part)
        scale, own = params.scale[:, group], steps
        # A shift takes the place of the steps' mean, so the scale is fitted to the rest.
        if shifts:
            sums = xp.sum(inner, axis=0)
            own = steps - (mean := (sums @ steps) / xp.sum(sums))
        curvature = clamp(xp.sum(own * (inner @ own), axis=0), low=2.0**-100)
        gain = xp.clip(xp.sum(own * pull, axis=0) / curvature, -0.25, 0.25)
        new.scale[:, group] = stored = _stored(scale + scale * gain, scheme.parts["scale"])
        stretch = (stored - scale) / replace(scale, scale == 0, 1)
        errors.values[part, :] -= steps * stretch
        if shifts and new.offset is not None:
            offset = new.offset[:, group]
            wanted = offset + xp.sum(pull, axis=0) / xp.sum(sums) - mean * stretch
            errors.values[part, :] -= (stored := _stored(wanted, scheme.parts["offset"])) - offset
            new.offset[:, group] = stored
    return new


def _stored(values: Array, storage: aq.Scheme | None) -> Array:
    return values if storage is None else aq.fake_quantize(values, storage, nonfinite="propagate")


def _is_fine(storage: object) -> bool:
    return isinstance(storage, aq.Float) and storage.mantissa_bits >= 7
