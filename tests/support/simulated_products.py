"""Torch's CUDA-only products, for the simulated device. Their limits are those of Torch's source.

The scaled product is checked by Torch's own meta function, and its scales are read by torchao.
"""

import torch
from torch._meta_registrations import _check_scaled_mm_sizes_v2
from torch.nn.functional import ScalingType
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.utils import from_blocked


def require(*conditions):
    if not all(conditions):
        raise RuntimeError(f"CUDA refuses these operands, by limit {conditions.index(False)}")


def int_mm(a, b):
    require(len(a) > 16, len(b) % 8 == 0, b.shape[1] % 8 == 0, a.dtype == b.dtype == torch.int8)
    require(a.is_contiguous(), b.T.is_contiguous())
    return a.int() @ b.int()


def decoded(codes, scales, kinds):
    """Return the values of an operand whose rows run along the sum."""
    is_fp4 = codes.dtype == torch.float4_e2m1fn_x2
    values = f4_unpacked_to_f32(unpack_uint4(codes.view(torch.uint8))) if is_fp4 else codes.float()
    rows, columns = values.shape
    for scale, kind in zip(scales, map(ScalingType, kinds), strict=True):
        height, _, width = kind.name.removeprefix("BlockWise").partition("x")
        if not width:
            values = values * scale.reshape(-1, 1)
            continue
        if int(width) < 128:
            scale = from_blocked(scale.view(torch.uint8), rows, columns // int(width)).view(
                scale.dtype
            )
        else:
            require(rows % 4 == 0)
            scale = scale if height == "1" else scale.T
        spread = scale.float().repeat_interleave(int(height), 0).repeat_interleave(int(width), 1)
        values = values * spread[:rows, :columns]
    return values


def scaled_mm(a, b, scale_a, kind_a, swizzle_a, scale_b, kind_b, swizzle_b, bias, dtype, *rest):
    require(a.dtype != torch.float8_e5m2 or b.dtype != a.dtype, bias is None)
    plain = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        (a, b, scale_a, kind_a, scale_b, kind_b),
    )
    # The meta function applies CUDA's limits to tensors of the meta device.
    _check_scaled_mm_sizes_v2(*plain, None, dtype, swizzle_a, swizzle_b)
    return (decoded(a, scale_a, kind_a) @ decoded(b.T, scale_b, kind_b).T).to(dtype)


OPERATORS = {
    "_int_mm": int_mm,
    "_scaled_mm_v2": scaled_mm,
}
