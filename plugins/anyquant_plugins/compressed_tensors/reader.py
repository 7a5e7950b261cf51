"""Reading a compressed-tensors model folder of integer or FP8 weights."""

import re
from typing import Any

import anyquant as aq
from anyquant.extend import Array, Checkpoint, Source, TensorInfo, module_name, naming
from anyquant_plugins.compressed_tensors import arguments
from anyquant_plugins.compressed_tensors.arrays import layer_from, layer_specs

_STORAGES = (arguments.PACKED, arguments.INTEGER, arguments.FLOAT, "naive-quantized")
_FLOATS = ("float16", "bfloat16", "float32")
_PRESETS = {storage: preset for preset, (storage, *_) in arguments.BLOCK_FLOATS.items()}


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = (source.config or {}).get("quantization_config")
    if not isinstance(config, dict) or config.get("quant_method") != "compressed-tensors":
        return None
    arrays, storages = source.arrays, {}
    tensors = {name: _plain(source, name) for name in arrays}
    for feature in ("sparsity_config", "transform_config"):
        if config.get(feature):
            raise aq.FileFormatError(f"{source.name} has a {feature}, which anyquant cannot read")
    for name in [name.removesuffix("_scale") for name in arrays if name.endswith(".weight_scale")]:
        with naming(f"{source.name}: {name}"):
            info, storages[name] = _layer(source, config, name)
        for end in layer_specs(info, storages[name]):
            del tensors[name + end]
        tensors[name] = info

    def read(name: str) -> Array | aq.QuantizedTensor:
        if name not in storages:
            return arrays[name].read(name)
        with naming(f"{source.name}: {name}"):
            return layer_from(tensors[name], storages[name], lambda end: read_array(name + end))

    def read_array(name: str) -> Array:
        return arrays[name].read(name)

    size = sum(shard.size for shard in source.shards)
    inputs = {m: _group_for(config, m).get("input_activations") for m in map(module_name, storages)}
    activations = {m: arguments.runtime_scheme_from(given) for m, given in inputs.items() if given}
    cache = config.get("kv_cache_scheme")
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    kv_cache = {module: arguments.runtime_scheme_from(cache) for module in cached if cache}
    return Checkpoint(source, "compressed-tensors", tensors, read, size, activations, kv_cache)


def _plain(source: Source, name: str) -> TensorInfo:
    if name not in source.arrays:
        raise aq.FileFormatError(f"{name} is missing")
    dtype, shape = source.arrays[name].specs[name]
    return TensorInfo(name, shape, dtype)


def _layer(source: Source, config: dict[str, Any], name: str) -> tuple[TensorInfo, str]:
    group = _group_for(config, module_name(name))
    storage = group.get("format") or config.get("format")
    if storage not in _STORAGES and storage not in _PRESETS:
        raise aq.FileFormatError(f"anyquant cannot read the storage format {storage!r}")
    if f"{name}_g_idx" in source.arrays:
        raise aq.FileFormatError("anyquant cannot read groups of reordered columns (weight_g_idx)")
    if storage in _PRESETS:
        info = _block_floats(source, name, aq.get_scheme(_PRESETS[storage]))
    else:
        info = _plain_scales(source, name, storage, group.get("weights"))
    for end, (dtype, shape) in layer_specs(info, storage).items():
        found = _plain(source, name + end)
        if (found.shape or (1,)) != shape or (found.dtype != dtype and end != "_shape"):
            raise aq.FileFormatError(
                f"{found.name} is {found.dtype} {found.shape}, "
                f"but the config implies {dtype} {shape}"
            )
    return info, storage


def _plain_scales(source: Source, name: str, storage: str, weights: Any) -> TensorInfo:
    if storage == arguments.PACKED:
        stored = _plain(source, f"{name}_shape")
        fits = stored.shape == (2,) and stored.dtype.startswith("int")
        shape = tuple(source.arrays[stored.name].read(stored.name).tolist()) if fits else ()
    else:
        shape = _plain(source, name).shape
    dtype = _plain(source, f"{name}_scale").dtype
    if len(shape) != 2 or min(shape) < 1 or dtype not in _FLOATS:
        raise aq.FileFormatError(f"expected a matrix with float scales, not {shape} with {dtype}")
    return TensorInfo(name, shape, dtype, arguments.scheme_from(weights, dtype))


def _block_floats(source: Source, name: str, scheme: aq.Scheme) -> TensorInfo:
    grid, config = _plain(source, f"{name}_scale").shape, source.config or {}
    if len(grid) != 2 or min(grid) < 1:
        raise aq.FileFormatError(f"expected a matrix of scales, not shape {grid}")
    dtype = config.get("dtype", config.get("torch_dtype"))
    shape = grid[0], grid[1] * arguments.BLOCK_FLOATS[scheme.preset][2]
    return TensorInfo(name, shape, dtype if dtype in _FLOATS else "bfloat16", scheme)


def _group_for(config: dict[str, Any], module: str) -> dict[str, Any]:
    """The group that names a module, else the one that targets its class."""
    try:
        groups: list[dict[str, Any]] = list(config["config_groups"].values())
        targets = [(target, group) for group in groups for target in group["targets"]]
        found = (
            [group for target, group in targets if target == module]
            or [g for target, g in targets if target[:3] == "re:" and re.match(target[3:], module)]
            or [g for target, g in targets if target == "Embedding" and "embed" in module]
            or [group for target, group in targets if target == "Linear"]
        )
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise aq.FileFormatError(f"the config's config_groups are malformed: {error!r}") from None
    if not found:
        raise aq.FileFormatError("it has scales, but no config group targets it")
    return found[0]
