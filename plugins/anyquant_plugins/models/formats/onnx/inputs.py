"""Makes an ONNX model's inputs from text, images or audio, with the files beside the model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import ValueInfoProto

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import data_advice
from anyquant_plugins.models.checkpoint.sources.source import copy_files
from anyquant_plugins.models.data.media import open_image, read_audio
from anyquant_plugins.models.formats.detection import require
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.sessions import Feed
from anyquant_plugins.models.formats.onnx.side_files import PROCESSOR, TOKENIZER, model_files
from anyquant_plugins.models.formats.onnx.stored import numpy_dtype
from anyquant_plugins.models.libraries import failing_as

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}
_BY_HAND = "calibrate it on an .npz file of its inputs"


class Inputs:
    """Prepares data for one graph, whose inputs have the names that transformers gives them."""

    def __init__(self, checkpoint: OnnxCheckpoint) -> None:
        self._name, self.declared = checkpoint.source.name, checkpoint.model.inputs
        self.takes = [kind for name, kind in _KINDS.items() if name in self.declared]
        self.files = model_files(checkpoint.source.path)

    def _check_takes(self, kind: str, file: str) -> None:
        if kind not in self.takes:
            remedy = data_advice(self.takes) if self.takes else _BY_HAND
            raise aq.CheckpointError(
                f"{self._name} takes no {kind}, as its inputs are {', '.join(self.declared)}; "
                f"{remedy}"
            )
        if file not in self.files:
            raise aq.CheckpointError(
                f"{self._name} has no {file} beside it to prepare {kind}; put the model's there, "
                f"or {_BY_HAND}"
            )

    @contextmanager
    def _loading(self, file: str) -> Iterator[Path]:
        """Yield a folder with the model's files, in the encoding that libraries expect."""
        with TemporaryDirectory() as folder:
            copy_files(self.files, Path(folder))
            with failing_as(f"cannot load {self.files[file]}"):
                yield Path(folder)

    @cached_property
    def tokenizer(self) -> Any:
        self._check_takes("text", TOKENIZER)
        require("tokenizers", "giving text to an ONNX model")
        from tokenizers import Tokenizer

        with self._loading(TOKENIZER) as folder:
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def of_tokens(self, tokens: list[int], most: int | None = None) -> Feed:
        """Put the tokens between the special ones, and cut or pad them to a length that is set."""
        whole, bare = self.tokenizer.encode("a").ids, self.tokenize("a")
        start = whole.index(bare[0]) if bare else len(whole)
        before, after = whole[:start], whole[start + len(bare) :]
        fixed = (_sizes(self.declared["input_ids"]) or [0])[-1]
        if most := fixed or most:
            tokens = tokens[: max(most - len(before) - len(after), 1)]
        ids = before + tokens + after
        padding = [0] * (fixed - len(ids))
        rows = ids + padding, [1] * len(ids) + padding, [0] * len(ids) + padding
        values = zip(TEXT_INPUTS, [*rows, range(len(rows[0]))], strict=True)
        return self._feed({name: [row] for name, row in values})

    def of_images(self, files: Sequence[Path]) -> list[Feed]:
        processor = self._processor("images", "AutoImageProcessor")
        return [self._processed(processor, file, open_image(file)) for file in files]

    def of_audio(self, files: Sequence[Path]) -> list[Feed]:
        processor = self._processor("audio", "AutoFeatureExtractor")
        rate = processor.sampling_rate
        sounds = ((file, read_audio(file, rate)) for file in files)
        options = {"sampling_rate": rate, "return_attention_mask": True}
        return [self._processed(processor, file, sound, **options) for file, sound in sounds]

    def _processor(self, kind: str, loader: str) -> Any:
        self._check_takes(kind, PROCESSOR)
        require("transformers", f"giving {kind} to an ONNX model")
        import transformers

        with self._loading(PROCESSOR) as folder:
            return getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False)

    def _processed(self, processor: Any, file: Path, data: Any, **options: Any) -> Feed:
        with failing_as(f"the processor of {self._name} refuses {file}"):
            return self._feed(processor(data, return_tensors="np", **options))

    def _feed(self, values: Mapping[str, Any]) -> Feed:
        feed = {}
        for name, declared in self.declared.items():
            if name in values:
                value = values[name]
            elif name.startswith("past"):  # A decoder starts with an empty cache.
                value = np.zeros([1, *_sizes(declared)[1:]])
            elif name == "use_cache_branch":
                value = [False]
            else:
                raise aq.CheckpointError(
                    f"{self._name} also takes {name}, which this data does not give; {_BY_HAND}"
                )
            feed[name] = np.asarray(value, numpy_dtype(declared.type.tensor_type.elem_type))
        return feed


def _sizes(value: ValueInfoProto) -> list[int]:
    """Return an input's shape, with 0 for each axis that may vary."""
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]
