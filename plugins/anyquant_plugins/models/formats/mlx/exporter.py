"""Writes a model folder for mlx-lm."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import host
from anyquant.errors import some_of
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant.storage.spans import FileLayout, Span
from anyquant_plugins.models.checkpoint.exporters.folder_layout import folder_layout
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import stored_as
from anyquant_plugins.models.checkpoint.plan.tensor_choice import weight_of
from anyquant_plugins.models.checkpoint.sources.decoding import with_tensors_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.formats.mlx import FORMAT, layout
from anyquant_plugins.models.formats.mlx.families import Family, family_of, mlx_config
from anyquant_plugins.models.formats.mlx.importances import importances_of
from anyquant_plugins.models.formats.mlx.reader import read_stored
from anyquant_plugins.models.formats.mlx.tensor_names import places_of, why_left_out
from anyquant_plugins.models.formats.packed.fields import arrays_of, float_scale_dtype, specs_of
from anyquant_plugins.models.formats.packed.folders import check_has_config, check_is_folder
from anyquant_plugins.models.formats.rearranging import (
    Arrangement,
    Place,
    fewest_rows,
    split_among,
    stacks_of,
)
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role, module_name

_TABLES = (Role.EMBEDDING, Role.HEAD)
_LAYERS = (Role.LINEAR, Role.FUSED_EXPERTS, *INPUTS_FIRST, *_TABLES)
_POSITIONS = re.compile(r"position|(^|\.)wpe\.")


class MlxExporter(StreamingExporter):
    default_scheme = "int8-g64"
    transposes, loads_as_floats = True, False

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        layout.settings_of(scheme)
        if activations is not None:
            raise aq.OptionError("the mlx format stores only weights; drop the activations")
        check_is_folder(FORMAT, output)

    def stored_scheme(self, scheme: aq.Scheme) -> aq.Scheme:
        return layout.stored_scheme(scheme)

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        floats = _family(plan.checkpoint).floats
        if reason := why_left_out(info.name):
            return reason
        if role not in _LAYERS or (floats and re.search(floats, info.name)):
            return "mlx-lm needs it as floats"
        if weight_of(info, role).width % layout.GROUPS[-1]:
            return f"its width is not a multiple of {layout.GROUPS[-1]}, as MLX's groups need"
        return None

    def size_choices(self, role: Role, width: int) -> list[aq.Scheme]:
        sizes = [size for size in layout.GROUPS if width % size == 0]
        return [aq.get_scheme(f"int{bits}-g{size}") for bits in layout.WIDTHS for size in sizes]

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        return stacks_of(tensors)

    def amend(self, plan: Plan) -> Plan:
        """Leave out what mlx-lm does not load, give tables 8 bits, and make the groups fit."""
        kept, tensors, narrowed = dict(plan.kept), [], []
        for info in plan.tensors:
            role, scheme = plan.roles[info.name], info.scheme
            if reason := why_left_out(info.name):
                kept[info.name] = reason
                continue
            is_undecided = role in _TABLES and kept.get(info.name) == role
            if is_undecided and not (
                _POSITIONS.search(info.name) or self.obstacle(info, role, plan)
            ):
                info = stored_as(info, aq.get_scheme(self.default_scheme), role, self)
                del kept[info.name]
            if info.scheme is not None and (fitting := _fitting(info)) != info.scheme:
                narrowed += [info.name] if scheme and not plan.is_default else []
                info = replace(info, scheme=fitting)
            tensors.append(info)
        notice = f"The groups of {some_of(narrowed)} are smaller, so that they divide the width."
        notices = plan.notices + [notice] * bool(narrowed)
        plan = replace(plan, tensors=tensors, kept=kept, notices=notices)
        return replace(plan, importances=importances_of(plan, _family(plan.checkpoint)))

    def review(self, plan: Plan) -> list[str]:
        check_has_config(FORMAT, plan.checkpoint)
        _arrangement(plan).check_stacks("MLX")
        return _unknown_type(plan) + _mixed_floats(plan)

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        arrangement = _arrangement(plan)
        stored = arrangement.stored
        config = config_for(plan.checkpoint, [info.name for info in plan.tensors])

        def specs_for(info: TensorInfo) -> dict[str, ArraySpec]:
            """Return the arrays of the stored tensors that start with this one."""
            names = [place.name for place in arrangement.places[info.name] if not place.expert]
            return {array: spec for name in names for array, spec in _specs(stored[name]).items()}

        config["quantization"] = config["quantization_config"] = _settings(stored)
        source = plan.checkpoint.config or {}
        changes = {key: own for key, own in config.items() if (key, own) not in source.items()}
        files = folder_layout(plan, "model", specs_for, lambda _: {"format": FORMAT}, **changes)
        for file, content in files.items():
            own: dict[str, Sequence[Span]] = {}
            for name, spans in content.spans.items():
                places = [place for place in arrangement.places[name] if not place.expert]
                count = len(spans) // max(len(places), 1)
                own |= {p.name: spans[at * count :][:count] for at, p in enumerate(places)}
            files[file] = replace(content, spans=arrangement.spans(own))
        return files

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        return fewest_rows(info, _places(plan, info))

    def arrays(self, plan: Plan, info: TensorInfo, value: Array) -> Sequence[Array]:
        with aq.use_backend("numpy"):
            value = host().adopt(value) if info.scheme is None else value.to("numpy")
            parts = split_among(info, _places(plan, info), value)
        if info.scheme is None:
            return parts
        return [array for q in parts for array in arrays_of(q, info, layout.layout_of(q.scheme))]

    def as_source(self, output: Checkpoint, source: Checkpoint) -> Checkpoint | None:
        if source.config is None:
            return None
        stored, family = read_stored(output.source), _family(source)
        places = {
            info: places_of(info, family, source.roles[name] in INPUTS_FIRST)
            for name, info in source.tensors.items()
            if not why_left_out(name)
        }
        held = {info: own for info, own in places.items() if own[0].name in stored.tensors}
        restored = replace(Arrangement(held).restored(stored), model_config=source.config)
        return with_tensors_of(source, restored, set(filter(why_left_out, source.tensors)))


def config_for(source: Checkpoint, stored: Collection[str]) -> dict[str, Any]:
    """Return an output's config, given the source's tensors that it stores."""
    roles, config = roles_of(source), source.config or {}
    tied = ask_conventions(lambda c: c.tied_head(source.tensors, roles, config))
    return mlx_config(config, is_tied=tied is not None and tied[1] not in stored)


def _family(checkpoint: Checkpoint) -> Family:
    return family_of(checkpoint.config) or Family()


def _places(plan: Plan, info: TensorInfo) -> list[Place]:
    is_flipped = plan.roles[info.name] is Role.TRANSPOSED_EXPERTS
    return places_of(info, _family(plan.checkpoint), is_flipped)


def _arrangement(plan: Plan) -> Arrangement:
    return Arrangement({info: _places(plan, info) for info in plan.tensors})


def _fitting(info: TensorInfo) -> aq.Scheme:
    """Return the scheme, or one of smaller groups if its own do not divide the width."""
    assert info.scheme is not None
    extents = info.scheme.block_shape(info.shape)[-2:]
    for length, size in zip(info.shape[-2:], extents, strict=True):
        if size and length % size:
            fits = next(own for own in layout.GROUPS if length % own == 0)
            return replace(info.scheme, block=tuple(min(own or 1, fits) for own in extents))
    return info.scheme


def _specs(info: TensorInfo) -> dict[str, ArraySpec]:
    if info.scheme is None:
        return {info.name: ArraySpec(info.dtype, info.shape)}
    return specs_of(module_name(info.name), info, layout.layout_of(info.scheme))


def _settings(stored: dict[str, TensorInfo]) -> dict[str, Any]:
    """Return the commonest settings, and those of each module that has others."""
    own = {module_name(n): layout.settings_of(i.scheme) for n, i in stored.items() if i.scheme}
    counts = Counter(tuple(settings.items()) for settings in own.values())
    usual = dict(counts.most_common(1)[0][0]) if counts else {}
    return usual | {module: settings for module, settings in own.items() if settings != usual}


def _unknown_type(plan: Plan) -> list[str]:
    """Raise if an unknown type has experts or convolutions, whose layout varies by type."""
    if family_of(plan.checkpoint.config) is not None:
        return []
    kind = (plan.checkpoint.config or {}).get("model_type")
    for info in plan.tensors:
        if len(info.shape) > 2 or ".experts." in info.name:
            raise aq.CheckpointError(
                f"anyquant does not know how mlx-lm stores {info.name} in the model type {kind!r}"
            )
    return [f"mlx-lm is not known to load the model type {kind!r}; check it with --verify."]


def _mixed_floats(plan: Plan) -> list[str]:
    """Return a notice if a layer's scales have another dtype than most of the model."""
    dtype = Counter(info.dtype for info in plan.quantized).most_common(1)
    for info in plan.quantized:
        own = info.scheme and float_scale_dtype(info.scheme)
        if own not in (None, dtype[0][0]):
            mend = " A --scheme rounds the scales to that." if own != info.dtype else ""
            return [
                f"The scales of {info.name} are {own}, so MLX computes in float32, which is slower "
                f"than the model's {dtype[0][0]}.{mend}"
            ]
    return []


EXPORTER = MlxExporter()
