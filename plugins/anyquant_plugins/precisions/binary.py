"""The format ``binary``: each value's sign, and a scale that is fitted to their magnitudes."""

import anyquant as aq
from anyquant.common.array_type import SupportsArrayAPI
from anyquant.extend import Blocks, Register, params_from_range
from anyquant.methods.moments import mean_magnitude
from anyquant.methods.mse import column_weights

BINARY = aq.Codebook((-1.0, 1.0), "binary")


def fitted(blocks: Blocks, *, importance: SupportsArrayAPI | None = None) -> aq.Params:
    """Scale each block by its mean magnitude, which gives signs the least squared error."""
    weights = None if importance is None else column_weights(importance, blocks.values)
    mean = mean_magnitude(blocks, weights=weights)
    return params_from_range(-mean, mean, blocks.scheme, scale_params=blocks.scale_params)


@aq.hookimpl
def anyquant_formats(register: Register) -> None:
    register("binary", lambda: BINARY)


@aq.hookimpl
def anyquant_methods(register: Register) -> None:
    # A scale of the largest magnitude would give more error than storing zeros, so minmax fits too.
    register("binary-*:minmax", lambda: fitted)
    register("binary-*:mse", lambda: fitted)
