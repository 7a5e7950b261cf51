"""Refines the levels and scales that GPTQ chose, under the same Hessian. Arrays are transposed."""

import dataclasses

import anyquant as aq
from anyquant.common.arrays import Array, clamp, device_of, namespace, replace
from anyquant.definition.scales import Storage
from anyquant_plugins.models.calibration.methods.grid import SWEEP, WeightGrid


def descend(weight: Array, levels: Array, grid: WeightGrid, hessian: Array) -> None:
    """Re-round each column in place by coordinate descent, which cannot increase the error."""
    xp, count = namespace(weight), weight.shape[0]
    errors, pull = weight - grid.decoded(levels), hessian / xp.linalg.diagonal(hessian)[:, None]
    columns = xp.arange(count, device=device_of(weight))
    for start in range(0, count, SWEEP):
        part = slice(start, min(start + SWEEP, count))
        values = weight[part, :] - errors[part, :]
        levels[part, :], moves = grid.sweep(
            columns[part], values + pull[part, :] @ errors, values, pull[part, part]
        )
        errors[part, :] = errors[part, :] + moves


def refit_scales(
    weight: Array, levels: Array, grid: WeightGrid, hessian: Array, scheme: aq.Scheme
) -> aq.QuantizedTensor:
    """Return the quantized tensor, with its scales and offsets refitted where that is possible."""
    errors, steps = weight - grid.decoded(levels), (levels - grid.zero) * grid.scale
    if _is_fine(scheme.offset_dtype) and _refits(scheme):
        return grid.tensor(levels, _with_offsets(errors, steps, hessian, grid.params, scheme))
    if (stretches := stretches_of(errors, steps, hessian, scheme)) is None:
        return grid.tensor(levels)
    return grid.tensor(
        levels, dataclasses.replace(grid.params, scale=grid.params.scale * stretches)
    )


def stretches_of(errors: Array, steps: Array, hessian: Array, scheme: aq.Scheme) -> Array | None:
    """Return a factor for each group's scale, fitted in turn by least squares. Update ``errors``.

    ``steps`` is the part of each value that its scale multiplies. The result is None if a block
    spans several rows, or if scales are coarser than bfloat16.
    """
    xp, count, width = namespace(errors), errors.shape[0], scheme.block_shape((1, 1))[1]
    if not _refits(scheme):
        return None
    stretches = []
    for start in range(0, count, width or count):
        part = slice(start, min(start + (width or count), count))
        own = steps[part, :]
        gain = xp.sum(own * (hessian[part, :] @ errors), axis=0)
        curvature = xp.sum(own * (hessian[part, part] @ own), axis=0)
        stretches.append(clamp(gain / clamp(curvature, low=2.0**-100), -0.25, 0.25))
        errors[part, :] = errors[part, :] - own * stretches[-1]
    return 1 + xp.stack(stretches, axis=1)


def _with_offsets(
    errors: Array, steps: Array, hessian: Array, params: aq.Params, scheme: aq.Scheme
) -> aq.Params:
    """Fit each group's scale and offset together, in turn. Update ``errors``.

    The offset is fitted again once the scale is rounded, which in 16 bits moves the far levels.
    """
    xp, count, width = namespace(errors), errors.shape[0], scheme.block_shape((1, 1))[1]
    stored, scales, offsets = [Storage(scheme.parts[part]) for part in ("scale", "offset")], [], []
    assert params.offset is not None
    for group, start in enumerate(range(0, count, width or count)):
        part = slice(start, min(start + (width or count), count))
        own, inner, pull = steps[part, :], hessian[part, part], hessian[part, :] @ errors
        scale, offset = params.scale[:, group], params.offset[:, group]
        # A shift takes the place of the steps' mean, so the stretch is fitted to the rest.
        sums = xp.sum(inner, axis=0)
        mean, shift = (sums @ own) / xp.sum(sums), xp.sum(pull, axis=0) / xp.sum(sums)
        curvature = xp.sum((own - mean) * (inner @ (own - mean)), axis=0)
        gain = xp.sum((own - mean) * pull, axis=0) / clamp(curvature, low=2.0**-100)
        scales.append(stored[0].round_scale(scale * (1 + clamp(gain, -0.25, 0.25))))
        stretch = replace(scales[-1] / replace(scale, scale == 0, 1) - 1, scale == 0, 0)
        offsets.append(stored[1].round(offset + shift - mean * stretch))
        errors[part, :] = errors[part, :] - own * stretch - (offsets[-1] - offset)
    return aq.Params(xp.stack(scales, axis=1), offset=xp.stack(offsets, axis=1))


def _refits(scheme: aq.Scheme) -> bool:
    return scheme.block_shape((1, 1))[0] == 1 and _is_fine(scheme.scale_dtype)


def _is_fine(storage: object) -> bool:
    return isinstance(storage, aq.Float) and storage.mantissa_bits >= 7
