"""The arrays that GPTQ and AWQ store for a quantized layer, by their suffixes to its module."""

from functools import partial

import numpy as np

from anyquant.dispatch.permutation import Permutation
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.packed.fields import (
    CODES,
    SCALE,
    ZERO_POINT,
    Field,
    Fixed,
    Layout,
    Recoding,
)
from anyquant_plugins.models.formats.packed.words import Matrix, pack_rows, unpack_rows

# These are the values of ``checkpoint_format``. Codes of 5 to 7 bits are always planar.
VERSION_1, VERSION_2, PLANAR = VERSIONS = "gptq", "gptq_v2", "gptq_p"
_SCALES = Field(".scales", SCALE, is_transposed=True)
_LANES = (0, 2, 4, 6, 1, 3, 5, 7)
_RUN = 32  # This many codes fill whole words in every width.

AWQ: Layout = (
    Field(".qweight", CODES, "int32", by_outputs=True, lanes=_LANES),
    Field(".qzeros", ZERO_POINT, "int32", by_outputs=True, lanes=_LANES),
    _SCALES,
)


def gptq_layout(bits: int, version: str) -> Layout:
    is_planar = bits in (5, 6, 7) or (bits == 3 and version == PLANAR)
    planes = (Recoding(partial(_from_planes, bits)),) * is_planar
    less_one = (Recoding(partial(_added, bits, 1), partial(_added, bits, -1)),)
    of_zeros = less_one * (version == VERSION_1) + planes
    return (
        Field(".qweight", CODES, "int32", recodings=planes, is_transposed=True),
        Field(".qzeros", ZERO_POINT, "int32", by_outputs=True, recodings=of_zeros),
        _SCALES,
        Fixed(".g_idx", _groups),
    )


def _groups(info: TensorInfo) -> Matrix:
    """Return the group of each input."""
    assert info.scheme is not None
    order, width = info.scheme.transform, info.shape[-1]
    positions = order.positions if isinstance(order, Permutation) else np.arange(width)
    return np.asarray(positions // (info.scheme.block_shape(info.shape)[-1] or width), np.int32)


def _added(bits: int, step: int, data: Matrix) -> Matrix:
    """Add to every code. As in GPTQModel, a code that overflows carries within its word."""
    if 32 % bits == 0:
        ones = np.uint32(step * (2**32 - 1) // (2**bits - 1) % 2**32)
        added: Matrix = (data.view("<u4") + ones).view(np.uint8)
        return added
    codes = unpack_rows(data, bits, data.shape[1] * 8 // bits)
    return pack_rows((codes + step % 2**bits) % 2**bits, bits)[:, : data.shape[1]]


def _from_planes(bits: int, data: Matrix) -> Matrix:
    """Each run of codes is stored as planes of 4, 2 and 1 of their bits, the lowest first."""
    runs, low = data.reshape(-1, 4 * bits), 0
    codes = np.zeros((len(runs), _RUN), np.uint8)
    for width in (width for width in (4, 2, 1) if bits & width):
        codes |= unpack_rows(runs[:, 4 * low : 4 * (low + width)], width, _RUN) << low
        low += width
    return pack_rows(codes, bits).reshape(data.shape)
