"""Loading a checkpoint as a transformers model whose quantized weights stay packed.

transformers' own loader builds the model and loads the floats. It is given an empty stand-in for
each quantized tensor, which the packed tensor then replaces.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.dispatch.lookup import place
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.frameworks.adapter import Activation
from anyquant_plugins.models.frameworks.torch.adapter import install_packed
from anyquant_plugins.models.frameworks.torch.parameters import Assembled
from anyquant_plugins.models.libraries.transformers import skeleton, survey
from anyquant_plugins.models.libraries.transformers.activations import activation_of
from anyquant_plugins.models.libraries.transformers.placement import Placement, Placer
from anyquant_plugins.models.policy.layers import Site, module_name


@dataclass
class _Unread:
    """A stored tensor that is read when transformers asks for it, like a safetensors slice."""

    checkpoint: Checkpoint
    name: str
    is_stand_in: bool

    def __getitem__(self, everything: object) -> "_Unread":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        if self.is_stand_in:
            shape = self.checkpoint.tensors[self.name].original_shape
            return torch.empty(shape, dtype=dtype, device="meta")
        tensor = _read(self.checkpoint, self.name)
        assert isinstance(tensor, Tensor)
        return tensor.to(device, dtype)


def load_packed(
    checkpoint: Checkpoint, model_class: type | None, dtype: str | None, device: Any
) -> hf.PreTrainedModel:
    config, source = checkpoint.config or {}, checkpoint.source
    cls = model_class or survey.model_class(config)
    if not issubclass(cls, hf.PreTrainedModel):
        raise aq.OptionError(f"model_class is a class such as BertModel, not {cls.__name__}")
    with aq.use_backend("torch"):
        device = place(torch.zeros(1), device).device
    parsed = survey.parse_config(config)
    if hasattr(parsed, "rescale_every"):
        # RWKV would halve weights in place. That only keeps float16 in range: its norms undo it.
        parsed.rescale_every = 0
    empty = survey.build_empty(cls, parsed)
    names = checkpoint.tensors.keys() - runtime_scales(checkpoint)
    placements = Placer(empty).placements(names)
    packed = _with_quantized_parts(placements, checkpoint, empty.all_tied_weights_keys)
    stand_ins = {name for each in packed for name in each.sources}
    with skeleton.failing_as(f"transformers cannot load {source.name}"):
        loaded: Any = cls.from_pretrained(
            None,
            config=parsed,
            state_dict={name: _Unread(checkpoint, name, name in stand_ins) for name in names},
            dtype=getattr(torch, dtype or _saved_dtype(checkpoint)),
            generation_config=_generation_config(checkpoint),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            use_kernels=False,  # The Hub's kernels would be chosen for the meta device.
        )
    model, report = loaded
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise aq.CheckpointError(
            f"{source.name}: {name} has shape {tuple(stored)}, but the config implies "
            f"{tuple(expected)}"
        )
    _check_whole(sorted(report["missing_keys"]), checkpoint, is_saved_class=model_class is None)
    weights: dict[str, Tensor | aq.QuantizedTensor | Assembled] = {}
    for each in packed:
        weights |= _packed_weights(empty, checkpoint, each)
    install_packed(model, weights, _activations(checkpoint, placements))
    if any(_is_stack(value) for value in weights.values()):
        # The other implementations take all the experts as one tensor, which would decode them all.
        model.set_experts_implementation("eager")
    model.name_or_path = model.config.name_or_path = str(source.path)
    return model.to(device)  # type: ignore[no-any-return]


def _is_stack(value: Tensor | aq.QuantizedTensor | Assembled) -> bool:
    if isinstance(value, Assembled):
        return bool(value.experts)
    return isinstance(value, aq.QuantizedTensor) and value.ndim > 2


def _with_quantized_parts(
    placements: list[Placement], checkpoint: Checkpoint, ties: dict[str, str]
) -> list[Placement]:
    """Add the floats that are tied to a quantized tensor, which transformers would compare."""
    groups = defaultdict(list)
    for each in placements:
        groups[ties.get(each.target, each.target)].append(each)
    return [
        each
        for group in groups.values()
        if any(checkpoint.tensors[name].scheme for member in group for name in member.sources)
        for each in group
    ]


def _saved_dtype(checkpoint: Checkpoint) -> str:
    config = checkpoint.config or {}
    stated = config.get("dtype") or config.get("torch_dtype")
    floats = (info.dtype for info in checkpoint.tensors.values() if info.dtype in LARGEST_VALUE)
    return str(stated) if stated in LARGEST_VALUE else Counter(floats).most_common(1)[0][0]


def _generation_config(checkpoint: Checkpoint) -> hf.GenerationConfig | None:
    if not any(p.name.lower() == "generation_config.json" for p in checkpoint.source.side_files):
        return None
    with skeleton.tidy_folder(checkpoint) as folder:
        return hf.GenerationConfig.from_pretrained(folder)


def _check_whole(missing: list[str], checkpoint: Checkpoint, is_saved_class: bool) -> None:
    """A class that the user chose may have a new head. Pooler and mask weights are often absent."""
    if not missing:
        return
    text = f"{checkpoint.source.name} has no tensor for {some_of(missing, 3)}"
    if is_saved_class and not all(map(skeleton.is_often_absent, missing)):
        raise aq.CheckpointError(f"{text}; pass model_class= to have them initialized at random")
    warnings.warn(f"{text}, so their values are random.", aq.AnyquantWarning, stacklevel=2)


def _read(checkpoint: Checkpoint, name: str) -> Tensor | aq.QuantizedTensor:
    value = checkpoint.read(name)
    with aq.use_backend("torch"):
        return value.to("torch") if isinstance(value, aq.QuantizedTensor) else place(value)


def _packed_weights(
    empty: hf.PreTrainedModel, checkpoint: Checkpoint, placement: Placement
) -> dict[str, Tensor | aq.QuantizedTensor | Assembled]:
    parts = [_read(checkpoint, name) for name in placement.sources]
    if placement.converter is None:
        return {placement.target: parts[0]}
    shapes = [checkpoint.tensors[name].original_shape for name in placement.sources]
    experts = placement.experts() if all(len(shape) == 2 for shape in shapes) else []
    return {
        target: Assembled(parts, partial(_assemble, empty, placement, shapes, target), experts)
        for target in placement.targets
    }


def _assemble(
    empty: hf.PreTrainedModel,
    placement: Placement,
    shapes: Sequence[tuple[int, ...]],
    target: str,
    values: Sequence[Tensor],
) -> Tensor:
    shaped = [value.reshape(shape) for value, shape in zip(values, shapes, strict=True)]
    return placement.convert(empty, shaped)[target]


def _activations(checkpoint: Checkpoint, placements: list[Placement]) -> dict[Site, Activation]:
    """Return how each input and cache is rounded. Fused experts have no input of their own."""
    modules = {
        module_name(name): [module_name(t) for t in each.targets if t.endswith(".weight")]
        for each in placements
        for name in each.sources
    }
    parents = {
        name.rpartition(".")[0]: each[0].rpartition(".")[0]
        for name, each in modules.items()
        if each
    }
    found = {
        (module, "input"): activation_of(checkpoint, f"{name}.input", scheme)
        for name, scheme in checkpoint.activations.items()
        for module in modules.get(name, ())
    }
    for name, scheme in checkpoint.kv_cache.items():
        if name not in parents:
            raise aq.CheckpointError(f"{name} has KV-cache scales, but is not an attention module")
        found |= {
            (parents[name], x): activation_of(checkpoint, f"{name}.{x}", scheme) for x in "kv"
        }
    return found
