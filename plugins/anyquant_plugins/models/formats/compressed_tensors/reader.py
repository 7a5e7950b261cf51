"""Reads a compressed-tensors model folder."""

import re
from dataclasses import replace
from itertools import chain
from typing import Any

import anyquant as aq
from anyquant.errors import naming
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.compressed_tensors import arguments
from anyquant_plugins.models.formats.compressed_tensors.stored_layer import layer_in, rotated
from anyquant_plugins.models.formats.compressed_tensors.transforms import read_transforms
from anyquant_plugins.models.formats.packed.layers import checkpoint_of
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
    arrays, layers, inputs, groups = source.arrays, {}, {}, None
    for name in _quantized_names(source):
        with naming(f"{source.name}: {name}"):
            try:
                groups = groups or _ConfigGroups(config["config_groups"])
            except (AttributeError, KeyError, TypeError, *_REGEX_ERRORS) as error:
                raise aq.FileFormatError(
                    f"the config's config_groups are malformed: {error!r}"
                ) from None
            group = groups.of(module_name(name))
            storage = group.get("format") or config.get("format")
            layers[name] = layer_in(source, name, storage, group.get("weights"))
        inputs[module_name(name)] = group.get("input_activations")

    widths = {module_name(name): layer.info.shape[1] for name, layer in layers.items()}
    transforms, matrices = read_transforms(source, config, widths)
    for name in (name for name in layers if module_name(name) in transforms):
        with naming(f"{source.name}: {name}"):
            layers[name] = rotated(layers[name], transforms[module_name(name)])
    checkpoint = checkpoint_of(source, "compressed-tensors", layers)
    for name in matrices:
        del checkpoint.tensors[name]

    activations = {m: arguments.runtime_scheme_from(given) for m, given in inputs.items() if given}
    for module, scheme in activations.items():
        if scheme is not None and module in transforms:
            activations[module] = scheme.with_transform(transforms[module])
    cache = config.get("kv_cache_scheme")
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    kv_cache = {module: arguments.runtime_scheme_from(cache) for module in cached if cache}
    return replace(checkpoint, activations=activations, kv_cache=kv_cache)


def _quantized_names(source: Source) -> list[str]:
    """Return the quantized weights' names. Codes count too, so that missing scales are noticed."""
    names = []
    for name in source.arrays:
        if name.endswith((".weight_scale", ".weight_packed")):
            names.append(name.rpartition("_")[0])
        elif name.endswith(".weight") and source.stored(name).dtype in ("int8", "float8_e4m3fn"):
            names.append(name)
    return list(dict.fromkeys(names))


class _ConfigGroups:
    """An index of ``config_groups``, since a mixed-precision model may have a target per layer."""

    def __init__(self, groups: dict[str, Any]) -> None:
        self._is_sole = len(groups) == 1
        # As in compressed-tensors, the last group that lists a target has it, and the patterns are
        # tried in alphabetical order.
        self._named = {target: group for group in groups.values() for target in group["targets"]}
        self._suffixes: dict[str, str] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        for target in sorted(self._named):
            if suffix := _SUFFIX_TARGET.fullmatch(target):
                self._suffixes.setdefault(suffix[1].replace("\\", ""), target)
            elif target.startswith("re:"):
                self._patterns[target] = re.compile(target[3:])

    def of(self, module: str) -> Any:
        """Return the group that targets the module by name, or else by class."""
        parts = module.split(".")
        own = (".".join(parts[start:]) for start in range(len(parts)))
        matching = [self._suffixes[suffix] for suffix in own if suffix in self._suffixes]
        matching += [target for target, pattern in self._patterns.items() if pattern.match(module)]
        classes = ["Embedding", "Linear"] if "embed" in module else ["Linear"]
        # A checkpoint does not record a module's class, so a sole group's class is assumed to fit.
        assumed = (target for target in self._named if self._is_sole and target[:1].isupper())
        for target in chain([module], sorted(matching), classes, assumed):
            if target in self._named:
                return self._named[target]
        raise aq.FileFormatError("the layer has scales, but no config group targets it")
