"""Reading a compressed-tensors model folder."""

import re
from typing import Any

import anyquant as aq
from anyquant.extend import Array, Checkpoint, Source, module_name, naming
from anyquant_plugins.compressed_tensors import arguments
from anyquant_plugins.compressed_tensors.stored_layer import StoredLayer

_REGEX_ERRORS = (re.error, ValueError, OverflowError, RecursionError)


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = (source.config or {}).get("quantization_config")
    if not isinstance(config, dict) or config.get("quant_method") != "compressed-tensors":
        return None
    _check_features(source, config)
    arrays, layers = source.arrays, {}
    tensors = {name: source.stored(name) for name in arrays}
    for name in _quantized_names(source):
        with naming(f"{source.name}: {name}"):
            group = _group_for(config, module_name(name))
            storage = group.get("format") or config.get("format")
            layers[name] = StoredLayer(source, name, storage, group.get("weights"))
        for stored in layers[name].array_names:
            del tensors[stored]
        tensors[name] = layers[name].info

    def read(name: str, rows: range | None = None) -> Array | aq.QuantizedTensor:
        if name not in layers:
            return arrays[name].read(name, rows)
        with naming(f"{source.name}: {name}"):
            return layers[name].read(rows)

    size = sum(shard.size for shard in source.shards)
    inputs = {m: _group_for(config, m).get("input_activations") for m in map(module_name, layers)}
    activations = {m: arguments.runtime_scheme_from(given) for m, given in inputs.items() if given}
    cache = config.get("kv_cache_scheme")
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    kv_cache = {module: arguments.runtime_scheme_from(cache) for module in cached if cache}
    return Checkpoint(
        source, "compressed-tensors", tensors, read, size, activations, kv_cache, read
    )


def _check_features(source: Source, config: dict[str, Any]) -> None:
    sparsity = config.get("sparsity_config")
    # Zeros that are stored like any other value need no decoding.
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise aq.FileFormatError(f"{source.name} has a sparsity_config, which anyquant cannot read")
    if config.get("transform_config"):
        raise aq.FileFormatError(
            f"{source.name} has a transform_config, which anyquant cannot read"
        )


def _quantized_names(source: Source) -> list[str]:
    """By their codes too, so that a layer whose scales are missing is noticed."""
    names = []
    for name in source.arrays:
        if name.endswith((".weight_scale", ".weight_packed")):
            names.append(name.rpartition("_")[0])
        elif name.endswith(".weight") and source.stored(name).dtype in ("int8", "float8_e4m3fn"):
            names.append(name)
    return list(dict.fromkeys(names))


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
            # A checkpoint does not say which class a module has, but one group leaves no choice.
            or (groups if len(groups) == 1 and any(t[:1].isupper() for t, _ in targets) else [])
        )
    except (AttributeError, KeyError, TypeError, *_REGEX_ERRORS) as error:
        raise aq.FileFormatError(f"the config's config_groups are malformed: {error!r}") from None
    if not found:
        raise aq.FileFormatError("it has scales, but no config group targets it")
    return found[0]
