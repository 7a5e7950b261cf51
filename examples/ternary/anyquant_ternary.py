"""Ternary weights: the format ``ternary``, and the preset ``ternary64``."""

import anyquant as aq
from anyquant import extend as ax

# A Codebook is plain data, so the tuned kernels handle it, and its files load without this plugin.
TERNARY = aq.Codebook((-1.0, 0.0, 1.0), "ternary")


def absmean(blocks: ax.Blocks) -> aq.Params:
    """Scale each block by the mean magnitude of its values."""
    xp = ax.namespace(blocks.rows)
    absent = xp.isnan(blocks.rows)
    count = ax.clamp(xp.sum(xp.astype(~absent, xp.float32), axis=1), low=1)
    shares = ax.replace(xp.abs(blocks.rows), absent, 0) / count[:, None]
    mean = xp.reshape(xp.sum(shares, axis=1), blocks.scale_shape)
    return ax.params_from_range(-mean, mean, blocks.scheme)


@aq.hookimpl
def anyquant_formats(register: ax.Register) -> None:
    register("ternary", lambda: TERNARY)


@aq.hookimpl
def anyquant_schemes(register: ax.Register) -> None:
    register("ternary64", lambda: aq.Scheme(TERNARY, (64,), scale_dtype=aq.get_format("fp16")))


@aq.hookimpl
def anyquant_methods(register: ax.Register) -> None:
    # absmean would clip a wider format badly, so it is registered for this preset only.
    register("ternary64:absmean", lambda: absmean)
