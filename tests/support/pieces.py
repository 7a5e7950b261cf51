"""Checking a reader's ``read_rows`` against its ``read``."""

import numpy as np

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint


def assert_rows_match(path, step=32):
    """Backwards and then forwards, as workers may come in any order."""
    checkpoint = open_checkpoint(path)
    for name, info in checkpoint.tensors.items():
        whole = _values(checkpoint.read(name)).reshape(info.rows, *info.shape[1:][-1:])
        starts = range(0, info.rows, step)
        for start in [*reversed(starts), *starts]:
            rows = range(start, min(start + step, info.rows))
            piece = checkpoint.read_rows(name, rows)
            assert getattr(piece, "scheme", None) == info.scheme
            np.testing.assert_array_equal(_values(piece), whole[start : rows.stop], strict=True)


def _values(tensor):
    return tensor.dequantize("float32") if isinstance(tensor, aq.QuantizedTensor) else tensor
