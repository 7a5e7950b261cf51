"""Checks schemes against what ONNX Runtime computes correctly, and substitutes where needed."""

import dataclasses
from collections import defaultdict

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.onnx.forms import check_scheme
from anyquant_plugins.models.formats.onnx.uses import Use
from anyquant_plugins.models.policy.layers import Role

_INT8, _UINT8 = aq.Int(8), aq.Int(8, signed=False)


def check_static(scheme: aq.Scheme, activations: aq.Scheme) -> None:
    """Raise if ONNX Runtime cannot run these weights with these static activations."""
    check_scheme(activations)
    element = activations.element
    # Ahead of an FP8 QuantizeLinear, ONNX Runtime drops a Relu as if the type were unsigned.
    if not activations.per_tensor or not isinstance(element, aq.Int) or element.bits < 8:
        raise aq.SchemeError(
            f"ONNX Runtime cannot run {activations} activations: they are integers of 8 or 16 "
            "bits with one calibrated scale, such as int8-asym"
        )
    by_channel = scheme.block in (None, (None,)) and scheme.axis in (None, 0)
    if is_byte(scheme) and is_byte(activations) and not by_channel:
        raise aq.SchemeError(
            f"ONNX Runtime cannot run {scheme} with {activations} activations: its integer "
            "kernels take one scale per output channel; use int8-row"
        )


def amended(plan: Plan, uses: dict[str, list[Use]]) -> Plan:
    """Return the plan with schemes that ONNX Runtime can run.

    Convolutions get per-channel scales. With asymmetric int8 activations, int8 becomes uint8.
    """
    activations, notices = plan.activations, list(plan.notices)
    unsigned = activations is not None and activations.element == _INT8 and activations.asymmetric
    tensors, ungrouped = [], defaultdict(list)
    for info in plan.tensors:
        scheme, role = info.scheme, plan.roles[info.name]
        if scheme is not None and role is Role.CONVOLUTION and scheme.block is not None:
            scheme = _by_channel(scheme, activations)
            ungrouped[_why_ungrouped(uses[info.name][0])].append(info.name)
        if scheme is not None and role is Role.CONVOLUTION and scheme.axis == 0:
            scheme = dataclasses.replace(scheme, axis=uses[info.name][0].channels)
        if scheme is not None and unsigned and role is not Role.EMBEDDING:
            scheme = as_unsigned(scheme)
        tensors.append(dataclasses.replace(info, scheme=scheme))
    for cause, names in ungrouped.items():
        notices.append(
            f"{some_of(names)}: {cause}, so it takes 8 bits or more and one scale per output "
            "channel."
        )
    activations = as_unsigned(activations) if activations and unsigned else activations
    return dataclasses.replace(plan, tensors=tensors, activations=activations, notices=notices)


def may_saturate(plan: Plan) -> bool:
    """Return whether the plan multiplies 8-bit activations by signed 8-bit weights.

    x86 without VNNI sums pairs of such products in 16 bits, which can saturate.
    """
    layers = (info.scheme for info in plan.quantized if plan.roles[info.name] is not Role.EMBEDDING)
    signed = any(scheme and is_byte(scheme) and scheme.element.min < 0 for scheme in layers)
    return signed and plan.activations is not None and is_byte(plan.activations)


def is_byte(scheme: aq.Scheme) -> bool:
    return isinstance(scheme.element, aq.Int) and scheme.element.bits == 8


def _why_ungrouped(use: Use) -> str:
    if use.node and "Conv" in use.node.op_type:
        return "a convolution has no groups"
    return "a weight has no groups unless its inputs are one of its last two axes"


def _by_channel(scheme: aq.Scheme, activations: aq.Scheme | None) -> aq.Scheme:
    """Return a per-channel scheme of at least 8 bits for a convolution.

    Groups would run along the kernel's width, and 4 bits are too coarse for a whole channel.
    """
    if scheme.element.bits < 8:
        scheme = aq.Scheme(_INT8, asymmetric=scheme.asymmetric, scale_dtype=scheme.scale_dtype)
        scheme = as_unsigned(scheme) if activations and activations.asymmetric else scheme
    return dataclasses.replace(scheme, block=None, axis=0)


def as_unsigned(scheme: aq.Scheme) -> aq.Scheme:
    """Return an int8 scheme as uint8 with the same levels, whose products cannot saturate."""
    if scheme.element != _INT8:
        return scheme
    shift = None if scheme.asymmetric else (scheme.zero_point or 0) - _INT8.min
    return dataclasses.replace(scheme, element=_UINT8, zero_point=shift)
