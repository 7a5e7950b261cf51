"""Gives a checkpoint's tensors to transformers' own loader, decoded or packed.

For a packed model, the loader gets an empty stand-in for each quantized tensor, which the packed
tensor then replaces.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.frameworks.torch.adapter import install_packed
from anyquant_plugins.models.frameworks.torch.parameters import Assembled, Stored
from anyquant_plugins.models.libraries import failing_as
from anyquant_plugins.models.libraries.activations import activations_of
from anyquant_plugins.models.libraries.streamed_weights import read_decoded, torch_device
from anyquant_plugins.models.libraries.transformers import empty_model
from anyquant_plugins.models.libraries.transformers.experts import unstack
from anyquant_plugins.models.libraries.transformers.placement import Placement, Placer
from anyquant_plugins.models.libraries.widening import widen_on_use
from anyquant_plugins.models.policy.layers import module_name

Loaded = tuple[hf.PreTrainedModel, Mapping[str, Any]]  # A model, and transformers' loading info.

# With these options, transformers reports the tensors that do not fit instead of raising.
REPORTING: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}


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
        return read_decoded(self.checkpoint, self.name, "cpu").to(device, dtype)


def _load_decoded(
    cls: type[hf.PreTrainedModel],
    config: hf.PreTrainedConfig,
    checkpoint: Checkpoint,
    dtype: str | None,
    stand_ins: Collection[str],
    **options: Any,
) -> Loaded:
    """Load a model in ``dtype``, or in its saved one. The ``stand_ins`` stay on the meta device."""
    names = _weight_names(checkpoint)
    with failing_as(f"transformers cannot load {checkpoint.source.name}"):
        return cls.from_pretrained(  # type: ignore[return-value]
            None,
            config=config,
            state_dict={name: _Unread(checkpoint, name, name in stand_ins) for name in names},
            dtype=getattr(torch, dtype or _saved_dtype(checkpoint)),
            use_kernels=False,  # The Hub's kernels would be chosen for the meta device.
            **REPORTING,
            **options,
        )


def load_on_use(
    cls: type[hf.PreTrainedModel],
    config: hf.PreTrainedConfig,
    checkpoint: Checkpoint,
    dtype: str | None,
) -> Loaded:
    """Load a model that computes in float32, and reads each matrix in ``dtype`` on use."""
    empty = empty_model.build_empty(cls, config)
    parameters = dict(empty.named_parameters(remove_duplicate=False))
    placements = [
        placement
        for placement in Placer(empty).placements(_weight_names(checkpoint))
        if all(name in parameters and parameters[name].ndim > 1 for name in placement.targets)
        if all(checkpoint.tensors[name].dtype in LARGEST_VALUE for name in placement.sources)
        if not getattr(config, "rescale_every", 0)  # RWKV changes its weights in place.
    ]
    stand_ins = {name for placement in placements for name in placement.sources}
    model, report = _load_decoded(cls, config, checkpoint, dtype, stand_ins)

    def read(placement: Placement, name: str, dtype: torch.dtype) -> Tensor:
        values = [read_decoded(checkpoint, source, "cpu").to(dtype) for source in placement.sources]
        return placement.convert(empty, values, name)

    reads = {
        name: partial(read, placement, name, model.get_parameter(name).dtype)
        for placement in placements
        for name in placement.targets
    }
    widen_on_use(model, reads)
    return model, report


def load_packed(
    checkpoint: Checkpoint, model_class: type | None, dtype: str | None, device: Any
) -> hf.PreTrainedModel:
    config, source = checkpoint.config or {}, checkpoint.source
    cls = model_class or empty_model.model_class(config)
    if not issubclass(cls, hf.PreTrainedModel):
        raise aq.OptionError(f"model_class is a class such as BertModel, not {cls.__name__}")
    device, parsed = torch_device(device), empty_model.parse_config(config)
    if getattr(parsed, "rescale_every", 0):
        # RWKV halves its weights in place to keep float16 in range. The outputs do not need it.
        parsed.rescale_every = 0
        if dtype == "float16":
            raise aq.OptionError("a packed RWKV can overflow in float16; use bfloat16 or float32")
        if dtype is None and _saved_dtype(checkpoint) == "float16":
            dtype = "float32"
    if (dtype or _saved_dtype(checkpoint)) == "float64":
        try:
            torch.empty(1, dtype=torch.float64, device=device)
        except TypeError:
            raise aq.DTypeError(f"{device} has no float64; pass dtype='float32'") from None
    empty = empty_model.build_empty(cls, parsed)
    placements = Placer(empty).placements(_weight_names(checkpoint))
    packed = _with_quantized_parts(placements, checkpoint, empty.all_tied_weights_keys)
    stand_ins = {name for placement in packed for name in placement.sources}
    generation = _generation_config(checkpoint)
    model, report = _load_decoded(
        cls, parsed, checkpoint, dtype, stand_ins, generation_config=generation
    )
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise aq.CheckpointError(
            f"{source.name}: {name} has shape {tuple(stored)}, but the config implies "
            f"{tuple(expected)}"
        )
    _check_whole(sorted(report["missing_keys"]), checkpoint, is_saved_class=model_class is None)
    weights: dict[str, Stored] = {}
    modules = {
        module_name(name): [module_name(t) for t in placement.targets if t.endswith(".weight")]
        for placement in placements
        for name in placement.sources
    }
    for placement in packed:
        rounds_inputs = any(module_name(x) in checkpoint.activations for x in placement.sources)
        if rounds_inputs and placement.experts():
            # A stack has no input of its own to round, so each expert gets its layers back.
            computed_in = model.get_parameter(placement.target).dtype
            for own, name in unstack(model, placement, checkpoint).items():
                model.get_submodule(module_name(own)).to(computed_in)
                weights[own] = _read(checkpoint, name)
                modules[module_name(name)] = [module_name(own)]
        else:
            weights |= _packed_weights(empty, checkpoint, placement)
    install_packed(model, weights, activations_of(checkpoint, modules))
    if any(_is_stack(value) for value in weights.values()):
        # The other implementations take all the experts as one tensor, which would decode them all.
        model.set_experts_implementation("eager")
    model.name_or_path = model.config.name_or_path = str(source.path)
    return model.to(device)  # type: ignore[no-any-return]


def _weight_names(checkpoint: Checkpoint) -> set[str]:
    return checkpoint.tensors.keys() - runtime_scales(checkpoint)


def _is_stack(value: Stored) -> bool:
    if isinstance(value, Assembled):
        return bool(value.experts)
    return isinstance(value, aq.QuantizedTensor) and value.ndim > 2


def _with_quantized_parts(
    placements: list[Placement], checkpoint: Checkpoint, ties: dict[str, str]
) -> list[Placement]:
    """Return the placements with a quantized tensor, and those that are tied to one of them."""
    groups = defaultdict(list)
    for placement in placements:
        groups[ties.get(placement.target, placement.target)].append(placement)
    return [
        placement
        for group in groups.values()
        if any(checkpoint.tensors[name].scheme for member in group for name in member.sources)
        for placement in group
    ]


def _saved_dtype(checkpoint: Checkpoint) -> str:
    config = checkpoint.config or {}
    stated = str(config.get("dtype") or config.get("torch_dtype"))  # It may be a dict, by module.
    floats = (info.dtype for info in checkpoint.tensors.values() if info.dtype in LARGEST_VALUE)
    return stated if stated in LARGEST_VALUE else Counter(floats).most_common(1)[0][0]


def _generation_config(checkpoint: Checkpoint) -> hf.GenerationConfig | None:
    if not any(p.name.lower() == "generation_config.json" for p in checkpoint.source.side_files):
        return None
    with empty_model.tidy_folder(checkpoint) as folder:
        return hf.GenerationConfig.from_pretrained(folder)


def _check_whole(missing: list[str], checkpoint: Checkpoint, is_saved_class: bool) -> None:
    """Raise for missing tensors, or warn if they are often absent or the user chose the class."""
    if not missing:
        return
    text = f"{checkpoint.source.name} has no tensor for {some_of(missing, 3)}"
    if is_saved_class and not all(map(empty_model.is_often_absent, missing)):
        raise aq.CheckpointError(f"{text}; pass model_class= to have them initialized at random")
    warnings.warn(f"{text}, so their values are random.", aq.AnyquantWarning, stacklevel=2)


def _read(checkpoint: Checkpoint, name: str) -> Tensor | aq.QuantizedTensor:
    value = checkpoint.read(name) if checkpoint.tensors[name].scheme else None
    if isinstance(value, aq.QuantizedTensor):
        return value.to("torch")
    return read_decoded(checkpoint, name, "cpu")


def _packed_weights(
    empty: hf.PreTrainedModel, checkpoint: Checkpoint, placement: Placement
) -> dict[str, Stored]:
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
    return placement.convert(empty, shaped, target)
