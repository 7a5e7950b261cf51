"""Which compressed-tensors models vLLM loads."""

import anyquant as aq
from anyquant.extend import Plan, TensorInfo, fused_siblings
from anyquant_plugins.files.compressed_tensors import arguments


def notices(plan: Plan, groups: list[list[TensorInfo]]) -> list[str]:
    notices = []
    inputs = f" with {plan.activations} activations" if plan.activations else ""
    for scheme in filter(None, (layers[0].scheme for layers in groups)):
        if not _vllm_has_kernel(scheme, plan.activations):
            name = arguments.plain_name(scheme)
            notices.append(f"transformers loads {name}{inputs}, but vLLM has no kernel for it.")
    numbers = {info.name: number for number, layers in enumerate(groups) for info in layers}
    if split := [
        siblings
        for siblings in fused_siblings(plan.tensors)
        if len({numbers.get(info.name) for info in siblings}) > 1
    ]:
        some = any(info.scheme is None for info in split[0])
        notices.append(
            f"vLLM fuses q/k/v and gate/up, and will refuse "
            f"{split[0][0].name.rsplit('.', 2)[0]}, where "
            + ("only some of them are quantized." if some else "their schemes differ.")
        )
    return notices


def _vllm_has_kernel(scheme: aq.Scheme, activations: aq.Scheme | None) -> bool:
    weights = arguments.weight_arguments(scheme)
    strategy, bits = weights["strategy"], weights["num_bits"]
    if scheme.preset in arguments.BLOCK_FLOATS:
        return True
    if weights["type"] == "float":
        return strategy in ("tensor", "channel") or weights.get("block_structure") == [128, 128]
    by_rows = strategy == "channel" or weights.get("group_size") in (32, 64, 128)
    if activations is None:
        return by_rows and (bits == 4 or (bits == 8 and not scheme.asymmetric))
    fits = strategy in ("tensor", "channel") if bits == 8 else bits == 4 and by_rows
    return fits and not scheme.asymmetric
