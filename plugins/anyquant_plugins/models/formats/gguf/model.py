"""Presents a GGUF file as a model of transformers, by running the export's tables backwards."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import anyquant as aq
from anyquant.errors import file_access, naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.opening import with_side_files
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.conversion import Naming
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.model_config import check_reproduced, config_of
from anyquant_plugins.models.formats.gguf.pooling import pooling_files
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_names import model_tensors
from anyquant_plugins.models.formats.gguf.tokenizer.files import tokenizer_files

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
        model, infos, flipped = model_of(stored), [], set()
        for name, placed, shape in model_tensors(model):
            if placed.name not in stored.tensors:  # This ends an absurd count of layers early.
                raise aq.CheckpointError(f"it has no {placed.name}")
            if model.architecture == "gpt2" and ".h." in name and len(shape) == 2:
                flipped.add(name)
            infos.append(TensorInfo(name, shape[::-1] if name in flipped else shape, "float32"))
            if placed.expert and stored.tensors[placed.name].shape[:1] <= (placed.expert,):
                raise aq.CheckpointError(f"its {placed.name} has too few experts")
        check_reproduced(stored, metadata, model)
        places = Naming(stored, infos, flipped)
        if extra := stored.tensors.keys() - places.stored.keys() - computed_tensors(model).keys():
            raise aq.CheckpointError(f"a model of its settings has no place for {min(extra)}")
        return places.restored(stored)
