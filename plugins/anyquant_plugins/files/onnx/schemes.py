"""Checks schemes against what ONNX Runtime computes correctly, and substitutes where needed."""

import dataclasses

import anyquant as aq
from anyquant.extend import Plan, Role, some_of
from anyquant_plugins.files.onnx.forms import check_scheme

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
    if _is_byte(scheme) and _is_byte(activations) and not by_channel:
        raise aq.SchemeError(
            f"ONNX Runtime cannot run {scheme} with {activations} activations: its integer "
            "kernels take one scale per output channel; use int8-row"
        )


def amended(plan: Plan) -> Plan:
    """Return the plan with schemes that ONNX Runtime can run.

    Convolutions get per-channel scales. With asymmetric int8 activations, int8 becomes uint8.
    """
    activations, notices = plan.activations, list(plan.notices)
    unsigned = activations is not None and activations.element == _INT8 and activations.asymmetric
    tensors, ungrouped = [], []
    for info in plan.tensors:
        scheme, role = info.scheme, plan.roles[info.name]
        if scheme is not None and role is Role.CONVOLUTION and scheme.block is not None:
            scheme = _by_channel(scheme, activations)
            ungrouped.append(info.name)
        if scheme is not None and unsigned and role is not Role.EMBEDDING:
            scheme = _unsigned(scheme)
        tensors.append(dataclasses.replace(info, scheme=scheme))
    if ungrouped:
        notices.append(
            f"{some_of(ungrouped)}: a convolution has no groups, so it takes 8 bits or more and "
            "one scale per output channel."
        )
    activations = _unsigned(activations) if activations and unsigned else activations
    return dataclasses.replace(plan, tensors=tensors, activations=activations, notices=notices)


def may_saturate(plan: Plan) -> bool:
    """Return whether the plan multiplies 8-bit activations by signed 8-bit weights.

    x86 without VNNI sums pairs of such products in 16 bits, which can saturate.
    """
    layers = (info.scheme for info in plan.quantized if plan.roles[info.name] is not Role.EMBEDDING)
    signed = any(scheme and _is_byte(scheme) and scheme.element.min < 0 for scheme in layers)
    return signed and plan.activations is not None and _is_byte(plan.activations)


def _is_byte(scheme: aq.Scheme) -> bool:
    return isinstance(scheme.element, aq.Int) and scheme.element.bits == 8


def _by_channel(scheme: aq.Scheme, activations: aq.Scheme | None) -> aq.Scheme:
    """Return a per-channel scheme of at least 8 bits for a convolution.

    Groups would run along the kernel's width, and 4 bits are too coarse for a whole channel.
    """
    if scheme.element.bits < 8:
        scheme = aq.Scheme(_INT8, asymmetric=scheme.asymmetric, scale_dtype=scheme.scale_dtype)
        scheme = _unsigned(scheme) if activations and activations.asymmetric else scheme
    return dataclasses.replace(scheme, block=None, axis=0)


def _unsigned(scheme: aq.Scheme) -> aq.Scheme:
    """Return an int8 scheme as uint8 with the same levels, whose products cannot saturate."""
    if scheme.element != _INT8:
        return scheme
    shift = None if scheme.asymmetric else (scheme.zero_point or 0) - _INT8.min
    return dataclasses.replace(scheme, element=_UINT8, zero_point=shift)
