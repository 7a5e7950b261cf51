"""Writes a GGUF file from a Hugging Face model or from another GGUF file."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

import numpy as np

from anyquant import AnyquantError, OptionError, QuantizedTensor, Scheme, get_scheme, use_backend
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import place
from anyquant.errors import some_of
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout
from anyquant_plugins.ggml import to_bytes
from anyquant_plugins.ggml.iq.types import TYPES
from anyquant_plugins.ggml.schemes import SCHEMES
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.detection import GGUF_SUFFIX
from anyquant_plugins.models.formats.gguf import parts
from anyquant_plugins.models.formats.gguf.conversion import Conversion, Naming
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.hyperparameters import settings_of
from anyquant_plugins.models.formats.gguf.importances import read_importances
from anyquant_plugins.models.formats.gguf.layout import RECORDED_FILE_TYPE, Contents, stored_type
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES, mixed_types
from anyquant_plugins.models.formats.gguf.norm_importances import norm_importances
from anyquant_plugins.models.formats.gguf.planned_tensors import (
    LAYERS,
    left_out,
    remaining_places,
    why_floats,
    with_outputs_first,
    with_scheme,
)
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.tensor_scales import followed_by_scales
from anyquant_plugins.models.formats.gguf.tensor_types import fitting, type_of
from anyquant_plugins.models.formats.gguf.traits import traits_of
from anyquant_plugins.models.formats.rearranging import fewest_rows, split_among, stacks_of
from anyquant_plugins.models.policy.layers import Role

_TABLES = (Role.EMBEDDING, Role.HEAD)
_POSITIONS = "position_embd.weight"
_NAMED = 4


class GgufExporter(StreamingExporter):
    suffix = GGUF_SUFFIX
    default_scheme = "q5_k_m"
    smaller_flags = "--scheme Q4_K_M"
    mixtures = MappingProxyType({name: mixture.usual for name, mixture in MIXTURES.items()})
    transposes = splits_files = stores_codecs = replaces_misfits = True

    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        type_of(self.stored_scheme(scheme))
        if activations is not None:
            raise OptionError("llama.cpp quantizes activations by itself; drop the activations")

    def stored_scheme(self, scheme: Scheme) -> Scheme:
        """Restore the preset mxfp4, whose name gpt-oss's experts lose as they are transposed."""
        mxfp4 = get_scheme("mxfp4")
        return mxfp4 if scheme == mxfp4.as_preset("") else scheme

    def check_source(self, source: Source) -> None:
        # An adapter's config has no model type.
        if source.config is not None and "model_type" in source.config:
            settings_of(model_of(Checkpoint(source, "", {}, dict[str, Array]().__getitem__, 0)))

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        return why_floats(plan.checkpoint, info.name, role)

    def mixture_method(self, has_importances: bool) -> str:
        return "thorough" if has_importances else "balanced"

    def size_choices(self, role: Role, width: int) -> list[Scheme]:
        # The other types have more error for their size, unless a model was trained in them.
        schemes = map(get_scheme, [*SCHEMES, *TYPES])
        return [scheme for scheme in schemes if fitting(scheme, width) == scheme]

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        return stacks_of(tensors)

    def amend(self, plan: Plan) -> Plan:
        plan, dropped = with_outputs_first(plan), left_out(plan.checkpoint)
        kept, tensors = plan.kept | dropped, [i for i in plan.tensors if i.name not in dropped]
        naming = Naming(plan.checkpoint, tensors)
        schemes: dict[str, Scheme | None] = {}
        fallbacks: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for name, wanted in _wanted_schemes(plan, naming).items():
            names, width = [info.name for info in naming.members[name]], naming.shapes[name][-1:]
            if names[0] in schemes:  # A tensor in several places has the type of the first.
                continue
            fits = wanted and fitting(wanted, *width)
            if fits != wanted:
                fallbacks[wanted, *width, fits] += names
            schemes |= dict.fromkeys(names, fits)
        notices = [
            f"Rows of {width} are not whole blocks of {wanted}, so {fits} is used for "
            f"{some_of(names, _NAMED)}."
            for (wanted, width, fits), names in fallbacks.items()
        ]
        return dataclasses.replace(
            plan,
            tensors=[with_scheme(naming, info, schemes[info.name]) for info in tensors],
            kept={name: why for name, why in kept.items() if not schemes.get(name)},
            notices=plan.notices + notices,
            importances=norm_importances(plan, naming),
        )

    def read_importances(self, plan: Plan) -> Mapping[str, Array]:
        assert plan.importance_file is not None
        naming, importances = Naming(plan.checkpoint, plan.tensors), dict[str, Array]()
        matrices = read_importances(plan.importance_file, naming.shapes)
        for name, (first, *_) in naming.places.items():
            if (matrix := matrices.get(first.name)) is None:
                continue
            own = matrix.mean(0) if first.expert is None else matrix[first.expert]
            if first.columns:  # The file has GGUF's order of the inputs, not the source's.
                own = own.reshape(len(first.columns), -1)[np.argsort(first.columns)].ravel()
            if own.any():
                importances[name] = own
        return importances

    def review(self, plan: Plan) -> list[str]:
        return Contents(plan).notices

    def earlier_files(self, path: Path) -> list[Path]:
        ours: list[Path] = []
        for first in parts.models_at(path):
            with suppress(AnyquantError):  # A damaged model is not known to be ours.
                headers = parts.headers_of(first)
                if next(iter(headers.values())).has_file_type_in(RECORDED_FILE_TYPE):
                    ours += headers
        return ours

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        return Contents(plan).lay_out()

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        return fewest_rows(info, remaining_places(plan, info))

    def arrays(
        self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor
    ) -> Sequence[Array]:
        with use_backend("numpy"):
            if isinstance(value, QuantizedTensor):
                value = dataclasses.replace(value.to("numpy"), scheme=value.scheme.plain)
                data = to_bytes(value) if value.scheme.scaled else value.data
                data = data.reshape(*value.shape[:-1], -1)
            else:
                data = place(value)
                if stored_type(plan, info) == "f32":
                    data = data.astype(np.float32, copy=False)
        places = remaining_places(plan, info)
        return followed_by_scales(split_among(info, places, data), places, value)

    def as_source(self, output: Checkpoint, source: Checkpoint) -> Checkpoint | None:
        if source.format == FORMAT or source.config is None:
            return None
        return Conversion(source, output.tensors).as_source(output)


def _wanted_schemes(plan: Plan, naming: Naming) -> dict[str, Scheme | None]:
    """Return the scheme of each GGUF tensor, before any fallback for its width."""
    naming.check_stacks("GGUF")
    for_tables, wanted = get_scheme("q8_0") if plan.scheme.scaled else plan.scheme, {}
    for name, members in naming.members.items():
        scheme, role = members[0].scheme, plan.roles.get(members[0].name)
        # A table that no option names is kept with its role as the reason, and gets the default.
        if role in _TABLES and plan.kept.get(members[0].name) == role:
            is_added = name == _POSITIONS or why_floats(plan.checkpoint, members[0].name, role)
            scheme = None if is_added else for_tables
        wanted[name] = scheme
    if not plan.mixture:
        return wanted
    # A layer that the user keeps as floats still counts, so that the others' types stay put.
    matrices = [
        name
        for name, (first, *_) in naming.members.items()
        if wanted[name] or plan.roles.get(first.name) in LAYERS
    ]
    has_importances = plan.importance_file is not None or plan.is_calibrated
    mixed = mixed_types(
        plan.mixture, naming.shapes, matrices, traits_of(plan.checkpoint), has_importances
    )
    return {name: scheme and get_scheme(mixed[name]) for name, scheme in wanted.items()}
