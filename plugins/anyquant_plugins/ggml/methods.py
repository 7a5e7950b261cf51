"""The ``minmax``, ``mse``, ``balanced`` and ``thorough`` methods of the GGUF presets."""

from anyquant import QuantizedTensor
from anyquant.common.options import check_flag
from anyquant.extend import Array, Blocks, accelerated, namespace
from anyquant_plugins.ggml.assembly import assembled
from anyquant_plugins.ggml.fit import run
from anyquant_plugins.ggml.padding import Padded
from anyquant_plugins.ggml.plans import plan_for
from anyquant_plugins.ggml.schemes import grid_of
from anyquant_plugins.ggml.search import Choice, encoded, reweighed, search, store
from anyquant_plugins.ggml.spans import block_scales, span


def spanned(blocks: Blocks) -> QuantizedTensor:
    """Scale each block to its range, giving the same bytes as GGUF's reference encoder."""
    x, scheme, grid = blocks.values, blocks.scheme, grid_of(blocks.scheme)
    # The kernel returns None on NaN or infinity, which saves a separate pass to look for them.
    if x.ndim and x.shape[-1] % grid.size == 0 and (packed := accelerated("ggml.span", x, grid)):
        blocks.check(True)
        return assembled(scheme, tuple(x.shape), packed[0], *zip(packed[1:]))
    padded = Padded(blocks)
    data, *halves = run(span, padded.values, grid)
    return padded.restore(assembled(scheme, padded.shape, data, *zip(halves)))


def fitted(blocks: Blocks) -> QuantizedTensor:
    """Quantize after a short search around each block's min/max scale."""
    padded = Padded(blocks)
    return encoded(padded, _default(padded))


def symmetric_mse(
    blocks: Blocks, *, negative_scales: bool = True, importance: Array | None = None
) -> QuantizedTensor:
    """Quantize after a thorough scale search.

    The error never exceeds that of ``minmax``, unless ``negative_scales`` is False. ``importance``
    weights each column's squared error.
    """
    check_flag("negative_scales", negative_scales)
    padded, signed = Padded(blocks, importance), negative_scales
    baseline = None
    if signed and importance is None:
        baseline = _default(padded)
    elif signed:
        baseline = reweighed(padded, _default(Padded(blocks)))
    return encoded(padded, search(padded, plan_for(padded.grid, True, signed), baseline))


def offset_mse(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Quantize after a thorough search of scales and offsets, never worse than ``minmax``."""
    return symmetric_mse(blocks, importance=importance)


def balanced(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Quantize after a short search, in which the errors of a row's outliers count for more."""
    padded = Padded(blocks, importance)
    return encoded(padded, _favouring_outliers(padded))


def thorough(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Improve on ``balanced`` with the longer search of ``mse``."""
    padded = Padded(blocks, importance)
    baseline = _favouring_outliers(padded)
    return encoded(padded, search(padded, plan_for(padded.grid, True), baseline))


def _favouring_outliers(padded: Padded) -> Choice:
    padded.favour_outliers()
    return search(padded, plan_for(padded.grid, False))


def _default(padded: Padded) -> Choice:
    """Return the params that ``minmax`` stores."""
    if padded.grid.nested or padded.grid.table:
        return search(padded, plan_for(padded.grid, False))
    scale, *offset = block_scales(padded.values, padded.grid)
    return store(padded, scale, offset[0] if offset else namespace(scale).zeros_like(scale))
