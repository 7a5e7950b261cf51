"""Where transformers puts each stored tensor, found by its own renamings and converters."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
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

    def experts(self) -> list[tuple[int, ...]]:
        """If the converter only stacks experts, return the positions of each one's sources."""
        if self.converter is None:
            return []
        steps = [(type(each), getattr(each, "dim", None)) for each in self.converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return []
        matched = list(self.sources.values())
        columns = (
            [position for position, each in enumerate(matched) if each == pattern]
            for pattern in self.converter.source_patterns
        )
        return list(zip(*filter(None, columns), strict=True))

    def convert(self, model: PreTrainedModel, values: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the parameters by name, given one value for each source."""
        assert self.converter is not None
        converter = copy.deepcopy(self.converter)  # It collects its inputs in itself.
        for (name, pattern), value in zip(self.sources.items(), values, strict=True):
            converter.add_tensor(self.target, name, pattern, value)  # type: ignore[arg-type]
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Placer:
    """Maps stored names to one model's parameters and buffers."""

    def __init__(self, model: PreTrainedModel) -> None:
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def placements(self, names: Iterable[str]) -> list[Placement]:
        """Group the names by their target, and leave out those that the model has no place for."""
        converters = {key: each for each in self._converters for key in each.source_patterns}
        found: dict[str, Placement] = {}
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(
                name, self._renamings, self._converters, self._prefix, self._state
            )
            if target not in self._state and name in self._state:
                target, pattern = name, None
            if target in self._state:
                placement = Placement(target, converters[pattern] if pattern else None)
                found.setdefault(target, placement).sources[name] = pattern or name
        return list(found.values())

    def misreads_compressed(self, placements: Iterable[Placement]) -> bool:
        """Return whether a converter fails on any compressed-tensors model, even on its floats.

        transformers puts its decoder of experts in front of every converter of ``.weight`` tensors.
        """
        used = [each.converter for each in placements]
        return any(
            all(source.rstrip("$").endswith(".weight") for source in each.source_patterns)
            and not isinstance(each.operations[0], MergeModulelist)
            and (each in used or len(each.target_patterns) > 1)
            for each in self._converters
        )

    def renames_parts_alike(self, name: str) -> bool:
        """Return whether a weight's packed codes would be renamed as the weight itself is."""
        whole, part = (
            rename_source_key(name + end, self._renamings, [])[0] for end in ("", "_packed")
        )
        return bool(part == f"{whole}_packed")
