"""Reads a compressed-tensors model folder."""

import re
from functools import cached_property
from typing import Any

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.errors import naming
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.compressed_tensors import arguments
from anyquant_plugins.models.formats.compressed_tensors.stored_layer import StoredLayer
from anyquant_plugins.models.formats.compressed_tensors.transforms import read_transforms
from anyquant_plugins.models.policy.layers import module_name

_REGEX_ERRORS = (re.error, ValueError, OverflowError, RecursionError)
# Matches a target that is a literal suffix of module names. The exporter may write one per layer.
_SUFFIX_TARGET = re.compile(r"re:\(\.\*\\\.\)\?((?:\w|\\[.-])+)\$")


def read_checkpoint(source: Source) -> Checkpoint | None:
    """Open the source, or return None if its config does not name compressed-tensors."""
    config = source.quantization
    if not isinstance(config, dict) or config.get("quant_method") != "compressed-tensors":
        return None
    sparsity = config.get("sparsity_config")
    # The "dense" format stores zeros like any other value, so it needs no decoding.
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise aq.FileFormatError(f"{source.name} has a sparsity_config, which anyquant cannot read")
    arrays, layers, inputs, groups = source.arrays, {}, {}, _Groups(config)
    tensors = {name: source.stored(name) for name in arrays}
    for name in _quantized_names(source):
        with naming(f"{source.name}: {name}"):
            group = groups.of(module_name(name))
            storage = group.get("format") or config.get("format")
            layers[name] = StoredLayer(source, name, storage, group.get("weights"))
        inputs[module_name(name)] = group.get("input_activations")
        for stored in layers[name].array_names:
            del tensors[stored]
        tensors[name] = layers[name].info
    widths = {module_name(name): layer.info.shape[1] for name, layer in layers.items()}
    transforms, matrices = read_transforms(source, config, widths)
    for name in matrices:
        del tensors[name]
    for name in (name for name in layers if module_name(name) in transforms):
        with naming(f"{source.name}: {name}"):
            layers[name].rotate(transforms[module_name(name)])
        tensors[name] = layers[name].info

    def read(name: str, rows: range | None = None) -> Array | aq.QuantizedTensor:
        if name not in layers:
            return arrays[name].read(name, rows)
        with naming(f"{source.name}: {name}"):
            return layers[name].read(rows)

    size = sum(shard.size for shard in source.shards)
    activations = {m: arguments.runtime_scheme_from(given) for m, given in inputs.items() if given}
    for module, scheme in activations.items():
        if scheme is not None and module in transforms:
            activations[module] = scheme.with_transform(transforms[module])
    cache = config.get("kv_cache_scheme")
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    kv_cache = {module: arguments.runtime_scheme_from(cache) for module in cached if cache}
    return Checkpoint(
        source, "compressed-tensors", tensors, read, size, activations, kv_cache, read
    )


def _quantized_names(source: Source) -> list[str]:
    """Return the quantized weights' names. Codes count too, so that missing scales are noticed."""
    names = []
    for name in source.arrays:
        if name.endswith((".weight_scale", ".weight_packed")):
            names.append(name.rpartition("_")[0])
        elif name.endswith(".weight") and source.stored(name).dtype in ("int8", "float8_e4m3fn"):
            names.append(name)
    return list(dict.fromkeys(names))


class _Groups:
    """An index of ``config_groups``, since a mixed-precision model may have a target per layer."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def of(self, module: str) -> dict[str, Any]:
        """Return the group that targets the module by name, or else by class."""
        try:
            group = self._find(module)
        except (AttributeError, KeyError, TypeError, *_REGEX_ERRORS) as error:
            raise aq.FileFormatError(
                f"the config's config_groups are malformed: {error!r}"
            ) from None
        if group is None:
            raise aq.FileFormatError("the layer has scales, but no config group targets it")
        return group

    def _find(self, module: str) -> dict[str, Any] | None:
        named = self._by_target
        if module in named:
            return named[module]
        suffixes, patterns = self._expressions
        parts = module.split(".")
        own = (".".join(parts[start:]) for start in range(len(parts)))
        matching = [suffixes[suffix] for suffix in own if suffix in suffixes]
        matching += [position for pattern, position in patterns if pattern.match(module)]
        if matching:
            return self._targets[min(matching)][1]
        if "Embedding" in named and "embed" in module:
            return named["Embedding"]
        if "Linear" in named:
            return named["Linear"]
        # A checkpoint does not record a module's class, so a sole group's class is assumed to fit.
        if len(self._config["config_groups"]) == 1:
            return next((group for target, group in self._targets if target[:1].isupper()), None)
        return None

    @cached_property
    def _targets(self) -> list[tuple[str, dict[str, Any]]]:
        """As in compressed-tensors, the patterns are tried in alphabetical order."""
        return sorted(self._by_target.items())

    @cached_property
    def _by_target(self) -> dict[str, dict[str, Any]]:
        """As in compressed-tensors, the last group that lists a target has it."""
        groups = self._config["config_groups"].values()
        return {target: group for group in groups for target in group["targets"]}

    @cached_property
    def _expressions(self) -> tuple[dict[str, int], list[tuple[re.Pattern[str], int]]]:
        """Return the literal suffixes and the other patterns, each with its target's position."""
        suffixes: dict[str, int] = {}
        patterns = []
        for position, (target, _) in enumerate(self._targets):
            if suffix := _SUFFIX_TARGET.fullmatch(target):
                suffixes.setdefault(suffix[1].replace("\\", ""), position)
            elif target.startswith("re:"):
                patterns.append((re.compile(target[3:]), position))
        return suffixes, patterns
