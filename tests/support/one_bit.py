"""A format that is code rather than data."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sign:
    name, bits, min, max = "sign", 1, -1, 1

    def encode(self, values, rounding):
        return (values >= 0).astype(np.int32)

    def decode(self, codes):
        return (2 * codes - 1).astype(np.float32)
