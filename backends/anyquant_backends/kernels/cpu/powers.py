"""Encodes and decodes power-of-two scales. A code is the float32 exponent with another bias."""

from functools import cache

import numpy as np

from anyquant import Params, PowerOfTwo, Scheme
from anyquant.dispatch.piecewise import Piecewise
from anyquant.extend import Array, DType, Shape


@cache
def _values(element: PowerOfTwo) -> Array:
    return element.decode(np.arange(256, dtype=np.int32))


class PowerKernels(Piecewise):
    def store(self, values: np.ndarray, scheme: Scheme, params: Params | None) -> Array:
        assert isinstance(scheme.element, PowerOfTwo)
        codes = np.empty(values.size, np.uint8)
        np.right_shift(values.reshape(-1).view(np.uint32), 23, out=codes, casting="unsafe")
        if scheme.element.bias == 127:  # With float32's bias, even the subnormal 2**-127 is right.
            return codes
        if not codes.all():
            return super().store(values, scheme, params)
        return np.add(codes, np.uint8((scheme.element.bias - 127) % 256), out=codes)

    def decode(
        self, data: np.ndarray, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        if dtype != np.float32:
            return super().decode(data, shape, scheme, params, dtype)
        return _values(scheme.element).take(data, mode="wrap").reshape(shape)


POWERS = PowerKernels()
