"""Refines the levels and scales that GPTQ chose, under the same Hessian. Arrays are transposed."""

import dataclasses

import anyquant as aq
from anyquant.common.arrays import Array, clamp, device_of, namespace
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
    """Return the quantized tensor, with its scales refitted where ``stretches_of`` can."""
    errors, steps = weight - grid.decoded(levels), (levels - grid.zero) * grid.scale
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
    xp, count, storage = namespace(errors), errors.shape[0], scheme.scale_dtype
    height, width = scheme.block_shape(errors.shape[::-1])
    if height != 1 or not (isinstance(storage, aq.Float) and storage.mantissa_bits >= 7):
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
