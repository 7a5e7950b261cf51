"""Presents a GGUF file as a model of transformers, by running the export's tables backwards."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import anyquant as aq
from anyquant.errors import file_access, naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.opening import with_side_files
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.model_config import check_reproduced, config_of
from anyquant_plugins.models.formats.gguf.pooling import pooling_files
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_names import HEAD, entries_of
from anyquant_plugins.models.formats.gguf.tokenizer.files import tokenizer_files
from anyquant_plugins.models.formats.rearranging import Arrangement

FORMAT = "gguf model"


def model_in(stored: Checkpoint, metadata: Mapping[str, Any]) -> Checkpoint:
    """Return the weights with a config and a tokenizer. Raise if the file holds no known model."""
    with naming(f"{stored.source.name} cannot be read as a model"):
        config = config_of(stored, metadata)
        source = with_side_files(stored.source, (stored.source,), {}, config)
        files, notices = pooling_files(metadata, config), []
        try:
            files |= tokenizer_files(metadata)
        except aq.CheckpointError as error:
            notices.append(f"The tokenizer of {source.name} is left out, since {error}.")
        for name, content in files.items():
            with file_access("write", path := source.path / name):
                path.parent.mkdir(exist_ok=True)
                text = content if isinstance(content, str) else json.dumps(content)
                path.write_bytes(text.encode(errors="replace"))
        stored = replace(stored, source=source, format=FORMAT, notices=tuple(notices))
        model, places = model_of(stored), {}
        for entry in entries_of(model, HEAD in stored.tensors and model.family.head != ""):
            name, shape = entry.gguf_name, entry.shape or ()
            if name not in stored.tensors:  # This ends an absurd count of layers early.
                raise aq.CheckpointError(f"it has no {name}")
            if entry.member and stored.tensors[name].shape[:1] <= (entry.member,):
                raise aq.CheckpointError(f"its {name} has too few experts")
            is_flipped = model.architecture == "gpt2" and "blk." in name and len(shape) == 2
            own = entry.name if name == HEAD else model.family.prefix + entry.name
            info = TensorInfo(own, shape[::-1] if is_flipped else shape, "float32")
            places[info] = partial(entry.places, shape, is_flipped)
        check_reproduced(stored, metadata, model)
        known = Arrangement({info: find() for info, find in places.items()})
        if extra := stored.tensors.keys() - known.stored.keys() - computed_tensors(model).keys():
            raise aq.CheckpointError(f"a model of its settings has no place for {min(extra)}")
        return known.restored(stored)
