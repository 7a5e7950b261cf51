"""Storing scales that are powers of two, which is only moving their exponents."""

from functools import cache

import numpy as np

from anyquant import Params, PowerOfTwo, Scheme
from anyquant.extend import Array, DType, Piecewise, Shape


def is_power_cast(scheme: Scheme) -> bool:
    return type(scheme.element) is PowerOfTwo and scheme.element.bits == 8 and not scheme.scaled


@cache
def _values(element: PowerOfTwo) -> Array:
    return element.decode(np.arange(256, dtype=np.int32))


class PowerKernels(Piecewise):
    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        assert isinstance(scheme.element, PowerOfTwo)
        codes = np.empty(values.size, np.uint8)
        np.right_shift(values.reshape(-1).view(np.uint32), 23, out=codes, casting="unsafe")
        if scheme.element.bias == 127:  # float32's own, which also places its one subnormal
            return codes
        if not codes.all():
            return super().store(values, scheme, params)
        return np.add(codes, np.uint8((scheme.element.bias - 127) % 256), out=codes)

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        if dtype != np.float32:
            return super().decode(data, shape, scheme, params, dtype)
        return _values(scheme.element).take(data, mode="wrap").reshape(shape)


POWERS = PowerKernels()
