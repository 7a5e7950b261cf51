"""Turns text, images and audio into a model's arguments, by its own tokenizer and processors."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import data_advice
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.media import open_image, read_audio
from anyquant_plugins.models.libraries import failing_as
from anyquant_plugins.models.libraries.transformers.empty_model import tidy_folder

Arguments = dict[str, Tensor]

_VOCABULARIES = ("tokenizer.", "vocab.", "spiece.", "sentencepiece.", "tekken.")
_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_features": "audio",
    "input_values": "audio",
}
_VALUES_PER_BATCH = {
    "input_ids": 2048,
    "pixel_values": 2**20,
    "input_features": 2**18,
    "input_values": 2**18,
}
_MASKED_EVERY = 7
_PROMPT = "Describe this image in detail."


def load_tokenizer(folder: Path, name: str) -> hf.PreTrainedTokenizerBase:
    # Without a vocabulary file, transformers would silently build an empty tokenizer.
    if not any(path.name.lower().startswith(_VOCABULARIES) for path in folder.iterdir()):
        raise aq.CheckpointError(f"{name} has no tokenizer; put its files in the folder")
    with failing_as(f"transformers cannot load the tokenizer of {name}"):
        return hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class Preprocessor:
    """Makes the inputs of one model. ``accepted`` has the names of the model's arguments."""

    def __init__(self, model: hf.PreTrainedModel, checkpoint: Checkpoint) -> None:
        self._config, self._class_name = model.config, type(model).__name__
        self._checkpoint, self._name = checkpoint, checkpoint.source.name
        self.accepted = set(inspect.signature(model.forward).parameters)
        self.takes = [*dict.fromkeys(kind for key, kind in _KINDS.items() if key in self.accepted)]
        # A model that reads text beside its audio needs prompts in a form of its own.
        if {"text", "audio"} <= {*self.takes}:
            self.takes.remove("audio")

    def _check_takes(self, kind: str) -> None:
        if kind not in self.takes:
            alone = " alone" * (kind in map(_KINDS.get, self.accepted))
            raise aq.CheckpointError(
                f"{self._name} takes no {kind}{alone}; {data_advice(self.takes)}"
            )

    @cached_property
    def tokenizer(self) -> hf.PreTrainedTokenizerBase:
        self._check_takes("text")
        with tidy_folder(self._checkpoint) as folder:
            return load_tokenizer(folder, self._name)

    @cached_property
    def _processor(self) -> Any:
        auto = hf.AutoProcessor if "input_ids" in self.accepted else hf.AutoImageProcessor
        return self._load(auto, "image processor")

    @cached_property
    def _feature_extractor(self) -> Any:
        return self._load(hf.AutoFeatureExtractor, "feature extractor")

    def _load(self, auto: Any, what: str) -> Any:
        problem = f"transformers cannot load the {what} of {self._name}"
        with failing_as(problem), tidy_folder(self._checkpoint) as folder:
            return auto.from_pretrained(folder, trust_remote_code=False)

    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> list[int]:
        tokenizer, is_text = self.tokenizer, isinstance(document, str)
        if not isinstance(document, str):
            if not tokenizer.chat_template:
                raise aq.CheckpointError(
                    'the records are chats, but the model has no chat template; give "text" records'
                )
            with failing_as("the model's chat template refuses a chat"):
                document = cast(str, tokenizer.apply_chat_template(document, tokenize=False))
        tokens: list[int] = tokenizer(document, add_special_tokens=is_text, verbose=False).input_ids
        if closed and is_text and tokenizer.eos_token_id not in (None, *tokens[-1:]):
            tokens.append(tokenizer.eos_token_id)
        if max(tokens, default=0) >= (size := self._config.get_text_config().vocab_size):
            raise aq.CheckpointError(
                f"the tokenizer gives token {max(tokens)}, but the model has only "
                f"{size}; use the model's own tokenizer"
            )
        return tokens

    def of_windows(self, windows: Sequence[list[int]]) -> list[Arguments]:
        """Give the model each document of each window alone, between its own special tokens."""
        whole, bare = (self.tokenizer("a", add_special_tokens=x).input_ids for x in (True, False))
        start = whole.index(bare[0])
        before, after = whole[:start], whole[start + len(bare) :]
        marks, samples = {*before, *after, self.tokenizer.eos_token_id}, []
        for window in windows:
            room = max(len(window) - len(before) - len(after), 1)
            for is_mark, tokens in groupby(window, marks.__contains__):
                if not is_mark:
                    samples.append(self._of_document(before, [*tokens][:room], after))
        if not samples:
            raise aq.CalibrationError("the text holds nothing but special tokens")
        return samples

    def _of_document(self, before: list[int], tokens: list[int], after: list[int]) -> Arguments:
        more, mask = {}, self.tokenizer.mask_token_id
        if self._config.is_encoder_decoder and "Classification" not in self._class_name:
            # The decoder gets the text's last third, as the continuation of what the encoder gets.
            start, cut = getattr(self._config, "decoder_start_token_id", None), len(tokens) // 3
            first = self.tokenizer.pad_token_id or 0 if start is None else start
            more["decoder_input_ids"] = torch.tensor([[first, *tokens[len(tokens) - cut :]]])
            tokens = tokens[: len(tokens) - cut]
        elif self._class_name.endswith("ForMaskedLM") and mask is not None:
            masked = range(_MASKED_EVERY // 2, len(tokens), _MASKED_EVERY)
            tokens = [mask if at in masked else token for at, token in enumerate(tokens)]
        return {"input_ids": torch.tensor([before + tokens + after]), **more}

    def of_image(self, image: Any, caption: str | None) -> Arguments:
        """Process a file or its pixels. A model that takes text gets the caption, or a prompt."""
        self._check_takes("images")
        processor, is_file = self._processor, isinstance(image, Path)
        given = {"images": [open_image(image) if is_file else image]}
        if "input_ids" in self.accepted:
            given["text"] = [f"{getattr(processor, 'image_token', '')}{caption or _PROMPT}"]
        with failing_as(f"the processor of {self._name} refuses {image if is_file else 'pixels'}"):
            values = processor(**given, return_tensors="pt")
        return {key: x for key, x in values.items() if isinstance(x, Tensor)}

    def of_audio(self, path: Path) -> Arguments:
        self._check_takes("audio")
        extractor = self._feature_extractor
        with failing_as(f"the feature extractor of {self._name} refuses {path}"):
            sound = read_audio(path, rate := extractor.sampling_rate)
            values = extractor(sound, sampling_rate=rate, return_tensors="pt")
        return {key: x for key, x in values.items() if isinstance(x, Tensor)}

    def batched(self, samples: Sequence[Arguments], device: Any) -> list[Arguments]:
        """Join samples of equal shapes, so that nothing is padded. The first one stays alone.

        The runner repeats the first batch to trace the model.
        """
        # A classifier that finds its last token by the padding takes no batch without a pad token.
        is_classifier = self._class_name.endswith("ForSequenceClassification")
        alone = is_classifier and getattr(self._config, "pad_token_id", None) is None
        alike: dict[Any, list[Arguments]] = defaultdict(list)
        for sample in samples[1:]:
            alike[tuple((key, x.shape) for key, x in sample.items())].append(sample)
        groups = [samples[:1]]
        for own in alike.values():
            sizes = [
                most // own[0][key].numel()
                for key, most in _VALUES_PER_BATCH.items()
                if key in own[0]
            ]
            step = 1 if alone else max(min(sizes, default=1), 1)
            groups += [own[start : start + step] for start in range(0, len(own), step)]
        return [
            {key: torch.cat([x[key] for x in own]).to(device) for key in own[0]} for own in groups
        ]
