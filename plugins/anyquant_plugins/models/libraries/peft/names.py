"""Finds the base model's stored tensor for a parameter that an adapter names."""

import re
from collections import defaultdict
from collections.abc import Iterator

from anyquant import CheckpointError
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers.architecture import architecture_of
from anyquant_plugins.models.policy.layers import module_name

_BLOCK = re.compile(r".*\.\d+(?=\.)")
# transformers still renames these parameters of old checkpoints while it loads them.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class BaseNames:
    """An adapter uses the names of the loaded model, and the base's files may have other names.

    transformers renames some modules while it loads them. Either side may also lack the first part
    of a name, such as ``transformer.``, which a model with a head puts before its base model.
    """

    def __init__(self, base: Checkpoint) -> None:
        self._base = base
        self.architecture = architecture_of(base.tensors, base.config)
        self._renamed = dict(self._renamed_modules())
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._without_prefix: dict[str, set[str]] = defaultdict(set)
        for tensor in base.tensors:
            for name in (tensor, *self._loaded_names(tensor)):
                self._whole[name].add(tensor)
                self._without_prefix[name.partition(".")[2]].add(tensor)

    def _renamed_modules(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each renamed module, and the renamed parents that its norms share with it."""
        for tensor, known in self.architecture.tensors.items():
            if not known.modules:
                continue
            stored, loaded = module_name(tensor), known.modules[0]
            yield stored, known.modules
            if (old := _BLOCK.match(stored)) and (new := _BLOCK.match(loaded)):
                stored, loaded = old[0], new[0]
                yield stored, [loaded]
            before, after = stored.split("."), loaded.split(".")
            while min(len(before), len(after)) > 1 and before.pop() == after.pop():
                yield ".".join(before), [".".join(after)]

    def _loaded_names(self, tensor: str) -> list[str]:
        for old, new in _OLD_NAMES.items():
            if tensor.endswith(old):
                return [tensor.removesuffix(old) + new]
        steps = tensor.split(".")
        for length in range(len(steps), 0, -1):
            if names := self._renamed.get(".".join(steps[:length])):
                return [".".join([name, *steps[length:]]) for name in names]
        return []

    def find(self, parameter: str) -> str | None:
        """Return the stored tensor that is loaded into this parameter, or None."""
        rest = parameter.partition(".")[2]
        matches = self._whole.get(parameter) or self._without_prefix.get(parameter)
        if not (matches := matches or (self._whole.get(rest) if "." in rest else None)):
            return None
        tensor, *others = sorted(matches)
        if others:
            raise CheckpointError(f"{parameter} could be {tensor} or {others[0]} of the base")
        known = self.architecture.tensors.get(f"{tensor.rpartition('.')[0]}.weight")
        if known and known.is_rearranged:
            raise CheckpointError(
                f"transformers splits, joins or rearranges the base's {tensor} while it loads it"
            )
        return tensor
