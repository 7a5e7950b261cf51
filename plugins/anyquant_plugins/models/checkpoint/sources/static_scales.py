"""The tensors that hold the static scales of activations and of the KV cache."""

from anyquant.common.arrays import Array, namespace
from anyquant.formats.integer import Int
from anyquant.scheme import Params, Scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.layers import Site

_OF_INPUTS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
_OF_CACHES = [f"{x}_{part}" for x in ("q", "k", "v", "kv") for part in ("scale", "zero_point")]


def scale_infos(site: Site, scheme: Scheme) -> list[TensorInfo]:
    """Return the descriptions of the tensors that store a site's scale and zero point."""
    if scheme.tensor_scale is not None:
        return [TensorInfo(f"{'.'.join(site)}_global_scale", (1,), "float32")]
    dtypes = {"scale": "float32", **({"zero_point": "int8"} if scheme.asymmetric else {})}
    return [TensorInfo(f"{'.'.join(site)}_{part}", (1,), dtype) for part, dtype in dtypes.items()]


def scale_tensors(site: Site, scheme: Scheme, params: Params) -> dict[str, Array]:
    """Return a site's scale and zero point as the named tensors that runtimes read."""
    xp, prefix, element = namespace(params.scale), ".".join(site), scheme.element
    if scheme.tensor_scale is not None:  # Runtimes divide the block scales by this one.
        return {f"{prefix}_global_scale": 1 / xp.reshape(params.scale, (1,))}
    tensors = {f"{prefix}_scale": xp.reshape(params.scale, (1,))}
    if params.zero_point is not None and isinstance(element, Int):
        # Runtimes use signed codes. Shifting the codes and the zero point equally changes no value.
        signed = params.zero_point - (0 if element.signed else 2 ** (element.bits - 1))
        tensors[f"{prefix}_zero_point"] = xp.astype(xp.reshape(signed, (1,)), xp.int8)
    return tensors


def runtime_scales(checkpoint: Checkpoint) -> set[str]:
    """Return the names that the source's activation and KV cache scales may have.

    These scales belong to the source's own quantization, so they are not copied to an output.
    """
    return {f"{module}.{end}" for module in checkpoint.activations for end in _OF_INPUTS} | {
        f"{module}.{end}" for module in checkpoint.kv_cache for end in _OF_CACHES
    }
