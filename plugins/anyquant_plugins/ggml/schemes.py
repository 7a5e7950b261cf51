"""The GGUF presets as schemes, and ``Grid``, which describes one to the encoders."""

from typing import NamedTuple

from anyquant import Codebook, Format, Int, Scheme
from anyquant.formats.floating import FP16

_NONLINEAR = Codebook(
    (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), "iq4_nl"
)
# GGUF subtracts dmin * m; here that offset is m under a scale of -dmin.
_SIX_BITS = Scheme(Int(6, signed=False), (8,), zero_point=0, scale_dtype=FP16)
_FOUR_BITS = Scheme(Int(4, signed=False), (16,), zero_point=0, scale_dtype=FP16)

SCHEMES = {
    "q8_0": Scheme(Int(8), (32,), scale_dtype=FP16),
    "q4_0": Scheme(Int(4), (32,), scale_dtype=FP16),
    "q5_0": Scheme(Int(5), (32,), scale_dtype=FP16),
    "q4_1": Scheme(Int(4, signed=False), (32,), scale_dtype=FP16, offset_dtype=FP16),
    "q5_1": Scheme(Int(5, signed=False), (32,), scale_dtype=FP16, offset_dtype=FP16),
    "iq4_nl": Scheme(_NONLINEAR, (32,), scale_dtype=FP16),
    "iq4_xs": Scheme(_NONLINEAR, (32,), scale_dtype=Scheme(Int(6), (8,), scale_dtype=FP16)),
    "q2_k": Scheme(Int(2, signed=False), (16,), scale_dtype=_FOUR_BITS, offset_dtype=_FOUR_BITS),
    "q3_k": Scheme(Int(3), (16,), scale_dtype=Scheme(Int(6), (16,), scale_dtype=FP16)),
    "q4_k": Scheme(Int(4, signed=False), (32,), scale_dtype=_SIX_BITS, offset_dtype=_SIX_BITS),
    "q5_k": Scheme(Int(5, signed=False), (32,), scale_dtype=_SIX_BITS, offset_dtype=_SIX_BITS),
    "q6_k": Scheme(Int(6), (16,), scale_dtype=Scheme(Int(8), (16,), scale_dtype=FP16)),
}
# These presets need no ``Grid``, because general methods choose their scales.
SIMPLE = {
    "tq2_0": Scheme(Codebook((-1, 0, 1), "tq2_0"), (256,), scale_dtype=FP16),
    "q1_0": Scheme(Codebook((-1, 1), "binary"), (128,), scale_dtype=FP16),
}


class Grid(NamedTuple):
    """A scheme's blocks and levels as plain values, which can be handed to a kernel."""

    size: int
    bits: int
    lowest: float
    highest: float
    table: tuple[float, ...]  # A codebook's levels, or empty for an integer format.
    has_offset: bool
    nested: bool  # Whether the scales are quantized too (K types). Offsets are then at most 0.

    @property
    def element(self) -> Format:
        return Codebook(self.table) if self.table else Int(self.bits, signed=self.lowest < 0)


def grid_of(scheme: Scheme) -> Grid:
    element = scheme.element
    return Grid(
        block_size(scheme),
        element.bits,
        float(element.min),
        float(element.max),
        element.values if isinstance(element, Codebook) else (),
        scheme.has_offset,
        isinstance(scheme.scale_dtype, Scheme),
    )


def block_size(scheme: Scheme) -> int:
    assert scheme.block is not None
    return scheme.block[0] or 1


def group_size(scheme: Scheme) -> int:
    """Return how many blocks share one fp16 scale or, in NVFP4, one record."""
    if scheme.tensor_scale is not None:
        return 4
    return block_size(scheme.scale_dtype) if isinstance(scheme.scale_dtype, Scheme) else 1


def record_size(scheme: Scheme) -> int:
    """Return how many values share one fp16 scale. GGUF calls them a block or a super-block."""
    return block_size(scheme) * group_size(scheme)
