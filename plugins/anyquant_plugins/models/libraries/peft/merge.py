"""Builds the merged model: its tensors, its config and its tokenizer's files."""

import copy
import re
from dataclasses import replace
from typing import Any

from anyquant import CheckpointError
from anyquant.common.arrays import Array
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.adapters import Merge
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.untying import are_equal
from anyquant_plugins.models.libraries.peft.arithmetic import MergedTensor, SavedTensor
from anyquant_plugins.models.libraries.peft.changes import Change, changes_of, update_of
from anyquant_plugins.models.libraries.peft.config import LoraConfig
from anyquant_plugins.models.libraries.peft.names import BaseNames
from anyquant_plugins.models.libraries.peft.task_head import with_task_head
from anyquant_plugins.models.libraries.peft.tokenizer_files import merged_files
from anyquant_plugins.models.libraries.transformers.conventions import TransformersConventions
from anyquant_plugins.models.libraries.transformers.description import text_sections
from anyquant_plugins.models.policy.layers import Role, module_name

_TASK_HEAD = re.compile(r"(^|\.)(classifier|pre_classifier|score|qa_outputs)\.")
# Each of the base's tensors maps to the adapter's name for it, and to the change.
Changes = dict[str, tuple[str, Change]]


def merge(base: Checkpoint, adapter: Checkpoint, lora: LoraConfig) -> Merge:
    try:
        changes = changes_of(adapter, lora)
        base, config = with_task_head(base, changes, lora.task)
        merger = _Merger(base, config, lora, changes)
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot merge the adapter {adapter.source.name} into {base.source.name}: {error}"
        ) from None
    merged, read_base_rows = merger.merged, base.read_rows

    def read(name: str) -> Array:
        return merged[name].read() if name in merged else base.read(name)

    def read_rows(name: str, rows: range) -> Array:
        assert read_base_rows is not None
        return merged[name].read_rows(rows) if name in merged else read_base_rows(name, rows)

    checkpoint = replace(
        base,
        tensors=merger.tensors,
        read=read,
        read_rows=None if read_base_rows is None else read_rows,
        notices=(*base.notices, *merger.notices),
    )
    return Merge(checkpoint, merger.config, merged_files(base.source, adapter.source))


class _Merger:
    """Works out every merged tensor from the headers, and raises if the adapter does not fit."""

    def __init__(
        self,
        base: Checkpoint,
        config: dict[str, Any] | None,
        lora: LoraConfig,
        changes: dict[str, Change],
    ) -> None:
        if base.source.path.suffix.lower() in (".gguf", ".onnx") and base.source.path.is_file():
            raise CheckpointError("the base must be the model's folder, not a GGUF or ONNX file")
        self._base, self._lora, self._names = base, lora, BaseNames(base)
        self.config = copy.deepcopy(config)
        self.merged: dict[str, MergedTensor] = {}
        self.notices: list[str] = []
        conventions = TransformersConventions()
        self._roles = dict.fromkeys(base.tensors, Role.OTHER)
        self._roles |= conventions.tensor_roles(base.tensors, config)
        self._tie = config and conventions.tied_head(base.tensors, self._roles, config)
        placed = self._placed(changes)
        shared = self._shared_with_embedding(placed)
        self._merge_shared(shared, placed)
        for name, (_, change) in placed.items():
            if name not in shared:
                start = change.own_copy or change.saved or SavedTensor(base, name)
                self._add(name, start, placed, name)
        self.tensors = base.tensors | {name: new.info for name, new in self.merged.items()}
        self._resize_vocabulary()

    def _placed(self, changes: dict[str, Change]) -> Changes:
        placed: Changes = {}
        for parameter, change in changes.items():
            name = self._names.find(parameter)
            if name is None and self._tie and parameter == self._tie[1]:
                name = parameter
            if name is None:
                is_head = _TASK_HEAD.search(parameter)
                why = "; only a language model gets a new head, to classify" if is_head else ""
                raise CheckpointError(f"the base has no tensor for its {parameter}{why}")
            if placed.setdefault(name, (parameter, change))[0] != parameter:
                raise CheckpointError(f"both {placed[name][0]} and {parameter} would be {name}")
        return placed

    def _shared_with_embedding(self, placed: Changes) -> list[str]:
        """Return the embedding and the tensors that are tied to it, if the adapter changes any."""
        tensors = self._base.tensors
        embeddings = [name for name in tensors if self._roles[name] is Role.EMBEDDING]
        if not embeddings:
            return []
        first = self._tie[0] if self._tie else max(embeddings, key=lambda name: tensors[name].size)
        others = [name for name in embeddings if name != first] if self._is_encoder_decoder else []
        others += self._tie[1:] if self._tie else []
        if not placed.keys() & {first, *others}:
            return []
        # transformers ties two stored tensors only if their values are equal.
        return [first, *(n for n in others if n not in tensors or are_equal(self._base, first, n))]

    @property
    def _is_encoder_decoder(self) -> bool:
        return bool((self._base.config or {}).get("is_encoder_decoder"))

    def _merge_shared(self, names: list[str], placed: Changes) -> None:
        """Give each name its own update, as it had in training. peft's merge would mix them."""
        if not names:
            return
        changes = {name: placed[name][1] for name in names if name in placed}
        copies = {name: change.own_copy for name, change in changes.items() if change.own_copy}
        saved = [change.saved for change in changes.values() if change.saved]
        if self._lora.keeps_ties:
            saved, copies = [*saved, *copies.values()], {}
        start = saved[-1] if saved else SavedTensor(self._base, names[0])
        is_updated = any(change.b for change in changes.values())
        is_untied = len(names) > 1 and bool(copies or is_updated)
        if is_untied:
            self._untie(names, placed)
        for name in names:
            if name in self._base.tensors or is_untied:
                self._add(name, copies.get(name, start), placed, names[0])

    def _untie(self, names: list[str], placed: Changes) -> None:
        if self._is_encoder_decoder or self.config is None:
            raise CheckpointError(f"it unties {' and '.join(names)} in an encoder-decoder model")
        # A head that no file names would be written under a name that the model does not load.
        tied = [name for part in self._names.architecture.parts for name in part.tied]
        is_named = names[1] in self._base.tensors or names[1] in placed
        if tied and not is_named and not any(name.endswith("lm_head") for name in tied):
            raise CheckpointError(f"it unties {names[0]} from {tied[0]}, which no file holds")
        for section in text_sections(self.config):
            section["tie_word_embeddings"] = False
        self.notices.append(
            f"The adapter trained {' and '.join(names)} apart, so they are no longer tied."
        )

    def _add(self, name: str, start: SavedTensor, placed: Changes, like: str) -> None:
        """Add a merged tensor, with the dtype that the base gives to the tensor ``like``."""
        info = TensorInfo(name, start.info.shape, self._base.tensors[like].dtype)
        update = None
        if name in placed:
            update = update_of(*placed[name], self._lora, info.shape, self._inputs_first(name))
        if update and "float" not in info.dtype:
            raise CheckpointError(f"the base's {name} is {info.dtype}, so it is already quantized")
        self.merged[name] = MergedTensor(info, start, update)

    def _inputs_first(self, name: str) -> bool | None:
        """peft corrects ``fan_in_fan_out`` for each layer, so a known layer's class decides."""
        role = self._roles.get(name, Role.HEAD)
        is_known = name in self._names.architecture.tensors or role in (Role.CONV1D, Role.HEAD)
        return role is Role.CONV1D if is_known else None

    def _resize_vocabulary(self) -> None:
        """Give the config the size of resized embeddings. Raise for any other change of shape."""
        sections = [part for part in text_sections(self.config or {}) if "vocab_size" in part]
        old = sections[-1]["vocab_size"] if sections else None
        sizes = {}
        for name, info in self._base.tensors.items():
            shape = self.tensors[name].shape
            role = self._roles.get(f"{module_name(name).removesuffix('.bias')}.weight")
            is_table = role in (Role.EMBEDDING, Role.HEAD) and info.shape[:1] == (old,)
            if is_table and len(shape) == len(info.shape) and shape[1:] == info.shape[1:]:
                sizes[name] = shape[0]
            elif shape != info.shape:
                raise CheckpointError(f"its {name} has shape {shape}, and the base's {info.shape}")
        sizes |= {n: i.shape[0] for n, i in self.tensors.items() if n not in self._base.tensors}
        if not (resized := [name for name in sizes if sizes[name] != old]) or old is None:
            return
        new = sizes[resized[0]]
        if unlike := [name for name in sizes if sizes[name] != new]:
            raise CheckpointError(f"it resizes {resized[0]} to {new} tokens, but not {unlike[0]}")
        for section in sections:
            section["vocab_size"] = new
        self.notices.append(f"The adapter resizes the vocabulary from {old:,} to {new:,} tokens.")
