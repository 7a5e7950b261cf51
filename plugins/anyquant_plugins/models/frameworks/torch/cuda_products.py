"""Multiplies by packed matrices with Torch's CUDA kernels, where their limits allow.

The limits are those of Torch's source and meta functions. Each function returns ``a @ b.T``, or
None if the kernel does not apply or has failed its check on the device.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

import anyquant as aq
from anyquant_backends.kernels.self_check import passes
from anyquant_backends.torch import cuda
from anyquant_backends.torch.internals import multiply_int8


def _works(
    run: Callable[..., Tensor], a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype
) -> bool:
    schemes = a.scheme, b.scheme
    agrees = partial(_agrees, run, *schemes, dtype, b.device)
    return passes(_path(run, *schemes, dtype), b.device, agrees)


@lru_cache(maxsize=1024)
def _path(run: Any, first: aq.Scheme, second: aq.Scheme, dtype: torch.dtype) -> str:
    return f"Torch's {run.__name__[1:]} product of {first} and {second} in {dtype}"


def _agrees(
    run: Callable[..., Tensor],
    first: aq.Scheme,
    second: aq.Scheme,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    generator = torch.Generator("cpu").manual_seed(0)

    def operand(rows: int, scheme: aq.Scheme) -> tuple[aq.QuantizedTensor, Tensor]:
        # Magnitudes vary from block to block, so that a scale in the wrong place shows.
        x = torch.empty(rows, 768, dtype=torch.float32, device="cpu").normal_(generator=generator)
        for axis, length in enumerate(x.shape):
            gains = 1.5 ** (torch.arange(length, device="cpu") // 16 % 7)
            x *= gains.unsqueeze(1 - axis) / 8
        q = aq.quantize(x, scheme, backend="reference")
        return q.to(device), q.dequantize(backend="reference").double()

    with torch.inference_mode(False):
        (a, left), (b, right) = operand(48, first), operand(256, second)
        expected = left @ right.T
        return bool((run(a, b, dtype).cpu() - expected).norm() < expected.norm() / 64)


def _spread(part: Tensor, q: aq.QuantizedTensor, *sizes: int | None) -> Tensor:
    """Repeat a number per block of ``q`` for each smaller block of these sizes."""
    part, extents = torch.atleast_2d(part), q.scheme.block_shape(q.shape)  # type: ignore[no-untyped-call]
    for axis, (length, extent, size) in enumerate(zip(q.shape, extents, sizes, strict=True)):
        if size is not None and extent != size:
            repeated = part.repeat_interleave(-(-(extent or length) // size), axis)
            part = repeated.narrow(axis, 0, -(-length // size))
    return part


def by_int8(a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype) -> Tensor | None:
    """Multiply 8-bit integers. Each matrix has a scale for each row, or one for all."""
    scheme, (rows, columns) = b.scheme, b.shape
    is_int8 = type(scheme.element) is aq.Int and scheme.element.bits == 8 and scheme.element.signed
    is_plain = is_int8 and _is_symmetric(scheme) and scheme.block_shape(b.shape) in _BY_ROWS
    fits = rows % 8 == columns % 8 == 0 and columns <= 2**15  # More could overflow the sums.
    applies = is_plain and fits and cuda.capability(b.device) >= 80
    return _int8(a, b, dtype) if applies and _works(_int8, a, b, dtype) else None


def _int8(a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype) -> Tensor:
    levels, count = a.data.view(torch.int8).view(a.shape), len(a)
    zero_point = 0 if a.zero_point is None else a.zero_point.reshape(-1, 1)
    if a.scheme.element.min == 0:
        levels, zero_point = levels ^ -128, zero_point - 128
    # The kernel needs over 16 rows. The added ones give the sums that a zero point multiplies.
    levels = functional.pad(levels, (0, 0, 0, 32 - count % 32), value=1)
    sums = multiply_int8(levels, b.data.view(torch.int8).view(b.shape).T)
    sums = sums[:count] - zero_point * sums[-1] if torch.is_tensor(zero_point) else sums[:count]
    out: Tensor = sums * _spread(a.scale, a, None, None) * b.scale.reshape(-1)  # type: ignore[arg-type, union-attr]
    return out.to(dtype)


def _is_symmetric(scheme: aq.Scheme) -> bool:
    return scheme.parts.keys() == {"scale"} and scheme.zero_point is None and not scheme.has_runs


class _Scaling(NamedTuple):
    """One way in which Torch's scaled product takes the scales of its two operands."""

    first: list[tuple[int | None, ...]]  # The blocks that ``a`` may have.
    second: list[tuple[int | None, ...]]
    types: tuple[str, str]
    capabilities: range
    elements: tuple[str, ...] = ("fp8_e4m3", "fp8_e5m2")
    storage: str | None = None  # The format that the scales must have, if they are not float32.


_BY_ROWS: list[tuple[int | None, ...]] = [(None, None), (1, None)]
_ADA, _HOPPER, _BLACKWELL = range(89, 1000), range(90, 100), range(100, 1000)
_SCALINGS = [
    _Scaling([(None, None)], [(None, None)], ("TensorWise",) * 2, _ADA),
    _Scaling(_BY_ROWS, _BY_ROWS, ("RowWise",) * 2, _ADA, ("fp8_e4m3",)),
    _Scaling([(1, 128)], [(1, 128)], ("BlockWise1x128",) * 2, _HOPPER),
    _Scaling([(1, 128)], [(128, 128)], ("BlockWise1x128", "BlockWise128x128"), _HOPPER),
    _Scaling([(1, 32)], [(1, 32)], ("BlockWise1x32",) * 2, _BLACKWELL, ("fp8_e4m3",), "e8m0"),
    _Scaling(
        [(1, 16)],
        [(1, 16), (16, 16)],
        ("BlockWise1x16",) * 2,
        _BLACKWELL,
        ("fp4_e2m1",),
        "fp8_e4m3",
    ),
]
_DTYPES = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp4_e2m1": torch.float4_e2m1fn_x2,
    "e8m0": torch.float8_e8m0fnu,
}


@lru_cache(maxsize=1024)
def _scaling(first: aq.Scheme, second: aq.Scheme) -> _Scaling | None:
    def fits(scheme: aq.Scheme, blocks: list[Any], scaling: _Scaling) -> bool:
        if not _is_symmetric(scheme) or scheme.block_shape((1, 1)) not in blocks:
            return False
        stored = scheme.parts["scale"]
        is_stored = stored is not None and stored.per_tensor and stored.element.name
        return scheme.element.name in scaling.elements and scaling.storage in (None, is_stored)

    if first.element.name == second.element.name == "fp8_e5m2":
        return None
    own = (s for s in _SCALINGS if fits(first, s.first, s) and fits(second, s.second, s))
    return next(own, None)


def scales_codes(scheme: aq.Scheme) -> bool:
    """Return whether the scaled product takes inputs of this scheme on some GPU."""
    return scheme.axis is None and _scaling(scheme, scheme) is not None


def has_scaled_product(first: aq.Scheme, b: aq.QuantizedTensor, rows: int) -> bool:
    """Return whether ``by_scaled_floats`` applies to ``rows`` rows of the scheme ``first``."""
    if not (capability := cuda.capability(b.device)):
        return False
    scaling, (outputs, columns) = _scaling(first, b.scheme), b.shape
    if scaling is None or capability not in scaling.capabilities or not rows * b.size:
        return False
    has_whole_bytes = columns * b.scheme.element.bits % 8 == 0
    multiple = 128 if "128x128" in scaling.types[1] else 16
    is_aligned = outputs % multiple == 0 and (scaling.capabilities != _HOPPER or rows % 4 == 0)
    return has_whole_bytes and is_aligned


def by_scaled_floats(
    a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype
) -> Tensor | None:
    """Multiply FP8 or FP4 codes, whose blocks run along the sum."""
    applies = has_scaled_product(a.scheme, b, len(a)) and dtype is not torch.float64
    return _scaled(a, b, dtype) if applies and _works(_scaled, a, b, dtype) else None


def _scaled(a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype) -> Tensor:
    scaling = _scaling(a.scheme, b.scheme)
    assert scaling is not None
    # Zeros lengthen the sum to a whole block, and to the 16 bytes that the kernel loads at once.
    unit = max((scaling.first[0][1] or 1) * a.scheme.element.bits // 8, 16)
    codes, scales, types = [], [], []
    for q, name in zip((a, b), scaling.types, strict=True):
        data = _padded(q.data.view(len(q), -1), 1, unit)
        codes.append(data.view(_DTYPES[q.scheme.element.name]))
        scales.append(_scales(q, name, scaling.storage))
        types.append([getattr(ScalingType, name), ScalingType.TensorWise][: len(scales[-1])])
    if scaling.types[1] == "RowWise":
        scales[1] = [scales[1][0].view(1, -1)]
    swizzle = [SwizzleType.SWIZZLE_32_4_4] if scaling.storage else None
    operands = codes[0], codes[1].T, scales[0], types[0], scales[1], types[1], swizzle, swizzle
    return functional.scaled_mm(*operands, output_dtype=dtype)


def _scales(q: aq.QuantizedTensor, name: str, storage: str | None) -> list[Tensor]:
    """Return the scales in the layout that a type of scaling has."""
    if storage is not None:
        stored: Any = q.parts["scale"]
        width = q.scheme.block_shape(q.shape)[1]
        grid = _padded(_spread(stored.data.view(stored.shape), q, 1, width), 128, 4)
        # cuBLAS reads tiles of 128 rows by 4 scales, in which rows that lie 32 apart are adjacent.
        tiles = grid.view(-1, 4, 32, grid.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()
        return [tiles.view(_DTYPES[storage]), *([stored.scale] if stored.scheme.scaled else [])]
    scale: Any = q.scale
    if name == "RowWise":
        return [_spread(scale, q, 1, None).contiguous()]
    if name == "BlockWise1x128":
        return [scale.T.contiguous().T]
    return [_padded(scale, 1, 4).T if name == "BlockWise128x128" else scale]


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    rows, columns = -len(matrix) % height, -matrix.shape[1] % width
    return functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix.contiguous()
