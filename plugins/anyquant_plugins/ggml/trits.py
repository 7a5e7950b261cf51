"""TQ1_0, which stores five ternary values in a byte as a fraction of 256 in base 3."""

from dataclasses import dataclass

from anyquant import Params, Scheme
from anyquant.extend import Array, Blocks, clamp, device_of, namespace
from anyquant.formats.codec import Coded
from anyquant.formats.floating import FP16
from anyquant.methods.mse import mse
from anyquant_plugins.ggml.schemes import SIMPLE
from anyquant_plugins.ggml.shapes import reshaped

# The stretches of a record, as (bytes, digits in each). The most significant digit comes first.
_STRETCHES = ((32, 5), (16, 5), (4, 4))
_DIGITS = 5


@dataclass(frozen=True)
class Trits:
    name, size, nbytes = "tq1_0", 256, 52

    def scheme(self) -> Scheme:
        return Scheme(Coded(self), (self.size,), scale_dtype=FP16)

    def encode(self, blocks: Array) -> Array:
        xp, start, stretches = namespace(blocks), 0, []
        trits = xp.astype(xp.round(clamp(blocks, -1, 1)) + 1, xp.int32)
        for length, digits in _STRETCHES:
            own = reshaped(trits[:, start : start + length * digits], (-1, digits, length))
            stretches.append(sum(own[:, at, :] * 3 ** (_DIGITS - 1 - at) for at in range(digits)))
            start += length * digits
        return xp.astype(-(xp.concat(stretches, axis=1) * -256 // 3**_DIGITS), xp.uint8)

    def decode(self, codes: Array) -> Array:
        xp, start, stretches = namespace(codes), 0, []
        for length, digits in _STRETCHES:
            own = xp.astype(codes[:, None, start : start + length], xp.int32)
            powers = xp.asarray([[3**at] for at in range(digits)], device=device_of(codes))
            trits = (own * xp.astype(powers, xp.int32) & 255) * 3 >> 8
            stretches.append(reshaped(trits, (-1, digits * length)))
            start += length
        return xp.astype(xp.concat(stretches, axis=1) - 1, xp.float32)


def fitted(blocks: Blocks, *, importance: Array | None = None) -> Params:
    """Search for the scales of TQ2_0, which has the same levels."""
    blocks.check()
    same = Blocks(blocks.values, SIMPLE["tq2_0"], "saturate", scale_params=blocks.scale_params)
    return mse(same, importance=importance)
