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


def convert_weight_to_int4pack(pairs, tiles):
    rows, columns = len(pairs), 2 * pairs.shape[1]
    require(pairs.dtype == torch.uint8, pairs.is_contiguous(), tiles in (2, 4, 8))
    require(columns % (16 * tiles) == 0, rows % 8 == 0)
    return pairs.clone().view(torch.int32).view(rows // 8, -1, 32, tiles // 2)


def weight_int4pack_mm(x, packed, group, scales_and_zeros):
    rows, columns = 8 * len(packed), x.shape[1]
    require(x.dtype == scales_and_zeros.dtype == torch.bfloat16, x.is_contiguous(), x.ndim == 2)
    require(group in (32, 64, 128, 256), columns % group == 0, scales_and_zeros.is_contiguous())
    require(scales_and_zeros.shape == (columns // group, rows, 2))
    pairs = packed.view(torch.uint8).view(rows, -1)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(rows, -1, group).float()
    scale, zero = scales_and_zeros.float().permute(2, 1, 0)[..., None]
    weight = ((codes - 8) * scale + zero).bfloat16().view(rows, columns)
    return (x.float() @ weight.float().T).bfloat16()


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
    "_convert_weight_to_int4pack": convert_weight_to_int4pack,
    "_weight_int4pack_mm": weight_int4pack_mm,
    "_scaled_mm_v2": scaled_mm,
}
