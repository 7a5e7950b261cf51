"""Where transformers puts each stored tensor, according to its own renamings and converters."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel

from anyquant_plugins.models.libraries.transformers.internals import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)


@dataclass
class Placement:
    """The stored tensors that become one parameter, or several if a converter splits them.

    Attributes:
        target: The name of the first parameter.
        converter: What splits, joins or stacks the tensors. Without one, a tensor is only renamed.
        sources: Each stored name, with the converter's pattern that it matched.
    """

    target: str
    converter: WeightConverter | None
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def targets(self) -> list[str]:
        if self.converter is None:
            return [self.target]
        first, *others = self.converter.target_patterns
        return [self.target, *(self.target.replace(first, other) for other in others)]

    @property
    def merges_experts(self) -> bool:
        stacks = self.converter and isinstance(self.converter.operations[0], MergeModulelist)
        return bool(stacks) and all(name.endswith(".weight") for name in self.sources)

    def experts(self) -> list[tuple[int, ...]]:
        """If the converter only stacks experts, return the positions of each one's sources."""
        if self.converter is None:
            return []
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return []
        matched = list(self.sources.values())
        columns = (
            [position for position, match in enumerate(matched) if match == pattern]
            for pattern in self.converter.source_patterns
        )
        return list(zip(*filter(None, columns), strict=True))

    def convert(self, empty: PreTrainedModel, values: Sequence[Tensor], target: str) -> Tensor:
        """Return one of the ``targets``, given a value for each source.

        Some converters look up the target's shape, so ``empty`` must hold plain parameters.
        """
        if self.converter is None:
            return values[0]
        converter = copy.deepcopy(self.converter)  # A converter keeps the tensors added to it.
        for (name, pattern), value in zip(self.sources.items(), values, strict=True):
            converter.add_tensor(self.target, name, pattern, value)  # type: ignore[arg-type]
        made = converter.convert(self.target, model=empty, config=empty.config)[target]
        parameter: Tensor = made[0] if isinstance(made, list) else made
        return parameter


class Placer:
    """Maps stored names to one model's parameters and buffers."""

    def __init__(self, model: PreTrainedModel) -> None:
        mapping = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def placements(self, names: Iterable[str]) -> list[Placement]:
        """Group the names by their target, and leave out those that the model has no place for."""
        converters = {key: rule for rule in self._converters for key in rule.source_patterns}
        by_target: dict[str, Placement] = {}
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(
                name, self._renamings, self._converters, self._prefix, self._state
            )
            if target not in self._state and name in self._state:
                target, pattern = name, None
            if target in self._state:
                placement = Placement(target, converters[pattern] if pattern else None)
                by_target.setdefault(target, placement).sources[name] = pattern or name
        return list(by_target.values())

    def misreads_compressed(self, placements: Iterable[Placement]) -> bool:
        """Return whether a converter fails on any compressed-tensors model, even on its floats.

        transformers puts its decoder of experts in front of every converter of ``.weight`` tensors.
        """
        used = [placement.converter for placement in placements]
        return any(
            all(source.rstrip("$").endswith(".weight") for source in rule.source_patterns)
            and not isinstance(rule.operations[0], MergeModulelist)
            and (rule in used or len(rule.target_patterns) > 1)
            for rule in self._converters
        )

    def renames_parts_alike(self, name: str) -> bool:
        """Return whether a weight's packed codes would be renamed as the weight itself is."""
        whole, part = (
            rename_source_key(name + end, self._renamings, [])[0] for end in ("", "_packed")
        )
        return bool(part == f"{whole}_packed")
