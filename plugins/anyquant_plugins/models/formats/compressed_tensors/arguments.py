"""Converts between schemes and a config's ``weights`` and ``input_activations`` entries."""

from typing import Any

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.packed.fields import float_scale_dtype

PACKED, INTEGER, FLOAT = "pack-quantized", "int-quantized", "float-quantized"

_ELSEWHERE = "use --format anyquant for it"

# Each preset maps to (storage format, bits, group size, strategy, scale dtype).
BLOCK_FLOATS = {
    "mxfp4": ("mxfp4-pack-quantized", 4, 32, "group", "uint8"),
    "mxfp8": ("mxfp8-quantized", 8, 32, "group", "uint8"),
    "nvfp4": ("nvfp4-pack-quantized", 4, 16, "tensor_group", "float8_e4m3fn"),
}
READABLE_BLOCK_FLOATS = {
    **BLOCK_FLOATS,
    "mxfp6": ("mxfp6-pack-quantized", 6, 32, "group", "uint8"),
}


def scheme_of(info: TensorInfo) -> aq.Scheme:
    assert info.scheme is not None
    return info.scheme


def is_by_rows(scheme: aq.Scheme) -> bool:
    return strategy_of(scheme)["strategy"] in ("channel", "group")


def strategy_of(scheme: aq.Scheme) -> dict[str, Any]:
    """Return the config's fields for the scheme's granularity: tensor, channel, group or block."""
    match scheme.block_shape((1, 1)):
        case (None, None):
            return {"strategy": "tensor"}
        case (1, None):
            return {"strategy": "channel"}
        case (1, int(size)):
            return {"strategy": "group", "group_size": size}
        case (int(rows), int(columns)):
            return {"strategy": "block", "block_structure": [rows, columns]}
    raise aq.SchemeError(f"compressed-tensors has no blocks like those of {scheme}; {_ELSEWHERE}")


def weight_arguments(scheme: aq.Scheme) -> dict[str, Any]:
    if scheme.preset in BLOCK_FLOATS:
        _, bits, group_size, strategy, scale_dtype = BLOCK_FLOATS[scheme.preset]
        return {
            "num_bits": bits,
            "type": "float",
            "symmetric": True,
            "strategy": strategy,
            "group_size": group_size,
            "scale_dtype": f"torch.{scale_dtype}",
            "dynamic": False,
        }
    element = scheme.element
    integer = isinstance(element, aq.Int) and element.bits <= 8
    fp8 = element == aq.get_format("fp8_e4m3") and not scheme.asymmetric
    is_shifted = scheme.has_offset or scheme.zero_point is not None
    if not (integer or fp8) or not float_scale_dtype(scheme) or is_shifted:
        raise aq.SchemeError(
            f"compressed-tensors holds integers of up to 8 bits, symmetric fp8_e4m3, "
            f"{', '.join(BLOCK_FLOATS)}, not {scheme}; {_ELSEWHERE}"
        )
    return {
        "num_bits": element.bits,
        "type": "int" if integer else "float",
        "symmetric": not scheme.asymmetric,
        **strategy_of(scheme),
        "dynamic": False,
    }


def activation_arguments(scheme: aq.Scheme, weights: aq.Scheme) -> dict[str, Any]:
    """Return the ``input_activations`` entry. Raise if it cannot go with these weights."""
    if weights.preset in BLOCK_FLOATS:
        if scheme != weights:
            raise aq.SchemeError(f"with {weights} weights, activations can only be {weights}")
        return _input_arguments(scheme)
    integer = isinstance(weights.element, aq.Int)
    formats = ("int8", "int8-asym") if integer else ("fp8_e4m3",)
    allowed = [f"{name}-row" for name in formats]
    if not integer and (tile := strategy_of(weights).get("block_structure")):
        allowed.insert(0, f"fp8_e4m3-g{tile[1]}")
    if not _is_one_of(scheme, [*allowed, *formats]):
        raise aq.SchemeError(
            f"with {weights} weights, activations can be {' or '.join(allowed)}, "
            f"or when calibrated {' or '.join(formats)}, not {scheme}"
        )
    return _input_arguments(scheme)


def _input_arguments(scheme: aq.Scheme) -> dict[str, Any]:
    fields = weight_arguments(scheme)
    if scheme.tensor_scale is not None:  # Only the block scales come from each input.
        return {**fields, "dynamic": "local"}
    if fields["strategy"] == "channel":
        fields["strategy"] = "token"
    return {**fields, "dynamic": not scheme.per_tensor}


def kv_cache_arguments(scheme: aq.Scheme) -> dict[str, Any]:
    if not _is_one_of(scheme, ["fp8_e4m3"]):
        raise aq.SchemeError(f"runtimes hold a quantized KV cache in fp8_e4m3, not in {scheme}")
    return weight_arguments(scheme)


def _is_one_of(scheme: aq.Scheme, names: list[str]) -> bool:
    """Return whether the scheme is among the named ones, ignoring its scale dtype."""
    return scheme.scaled and aq.get_scheme(scheme, scale_dtype="fp32") in map(aq.get_scheme, names)


def runtime_scheme_from(arguments: Any) -> aq.Scheme | None:
    """Return the scheme of activations or a KV cache, or None if anyquant cannot reproduce it."""
    dynamic = ["int8-row", "int8-asym-row", "fp8_e4m3-row", "mxfp4", "mxfp8", "nvfp4"]
    for scheme in map(aq.get_scheme, [*dynamic, "int8", "int8-asym", "fp8_e4m3"]):
        wanted = _input_arguments(scheme)
        wanted.pop("scale_dtype", None)
        if isinstance(arguments, dict) and wanted.items() <= arguments.items():
            return scheme
    match arguments:
        case {
            "type": "float",
            "num_bits": 8,
            "symmetric": True,
            "dynamic": True,
            "strategy": "group",
            "group_size": int(size),
        } if size > 0 and arguments.get("scale_dtype") is None:
            return aq.get_scheme(f"fp8_e4m3-g{size}")
    return None


def storage_of(scheme: aq.Scheme, activations: aq.Scheme | None) -> str:
    """Return the storage format, which the config calls ``format``, for weights in this scheme."""
    if scheme.preset in BLOCK_FLOATS:
        return BLOCK_FLOATS[scheme.preset][0]
    if not isinstance(scheme.element, aq.Int):
        return FLOAT
    # vLLM wants int8 packed when only the weights are quantized, per channel or per group.
    is_packed = scheme.element.bits < 8 or (is_by_rows(scheme) and activations is None)
    return PACKED if is_packed else INTEGER


def layer_storage(info: TensorInfo, plan: Plan) -> str:
    return storage_of(scheme_of(info).plain, plan.activations)


def scheme_from(arguments: Any, scale_dtype: str) -> aq.Scheme:
    """Return the scheme that a config's ``weights`` entry describes."""
    element: aq.Format
    block: tuple[int | None, ...] | None
    match arguments:
        case {"type": "int", "num_bits": int(bits)} if 2 <= bits <= 8:
            element = aq.Int(bits)
        case {"type": "float", "num_bits": 8}:
            element = aq.get_format("fp8_e4m3")
        case _:
            raise aq.FileFormatError(f"anyquant cannot read weights of this type: {arguments}")
    match arguments:
        case {"strategy": "tensor"}:
            block = None
        case {"strategy": "channel"} | {"strategy": "group", "group_size": -1}:
            block = (None,)
        case {"strategy": "group", "group_size": int(size)}:
            block = (size,)
        case {"strategy": "block", "block_structure": [int(rows), int(columns)]}:
            block = (rows, columns)
        case _:
            raise aq.FileFormatError(f"anyquant cannot read weights of this strategy: {arguments}")
    scheme = aq.Scheme(element, block, asymmetric=not arguments.get("symmetric", True))
    return aq.get_scheme(scheme, scale_dtype=scale_dtype)


def plain_name(scheme: aq.Scheme) -> str:
    """Return the scheme's name without its scale dtype, which the user did not choose."""
    return str(scheme if scheme.preset else aq.get_scheme(scheme, scale_dtype="fp32"))
