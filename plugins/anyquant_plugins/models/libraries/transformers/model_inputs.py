"""Turns windows of text and image files into a model's arguments, and picks out its outputs."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers import skeleton

Arguments = dict[str, Tensor]

_VALUES_PER_BATCH = {"input_ids": 2048, "pixel_values": 2**20}
_MASKED_EVERY = 7
_PROMPT = "Describe this image in detail."


def arguments_of(model: hf.PreTrainedModel) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def wrong_data(model: hf.PreTrainedModel, name: str, given: str) -> aq.CheckpointError:
    taken = arguments_of(model)
    remedy = "calibrate it in Python, with aq.quantize_model"
    if taken & {"input_ids", "pixel_values"}:
        remedy = "give it a file of text" if "input_ids" in taken else "give it a folder of images"
    return aq.CheckpointError(f"{name} takes no {given}; {remedy}")


def of_windows(
    model: hf.PreTrainedModel, tokenizer: hf.PreTrainedTokenizerBase, windows: Sequence[list[int]]
) -> list[Arguments]:
    """Give the model each document of each window alone, between its own special tokens."""
    whole, bare = (tokenizer("a", add_special_tokens=x).input_ids for x in (True, False))
    start = whole.index(bare[0])
    before, after = whole[:start], whole[start + len(bare) :]
    marks, found = {*before, *after, tokenizer.eos_token_id}, []
    for window in windows:
        room = max(len(window) - len(before) - len(after), 1)
        for is_mark, tokens in groupby(window, marks.__contains__):
            if not is_mark:
                found.append(_text_arguments(model, tokenizer, before, [*tokens][:room], after))
    if not found:
        raise aq.CalibrationError("the text holds nothing but special tokens")
    return found


def _text_arguments(
    model: hf.PreTrainedModel,
    tokenizer: hf.PreTrainedTokenizerBase,
    before: list[int],
    tokens: list[int],
    after: list[int],
) -> Arguments:
    more = {}
    if model.config.is_encoder_decoder and "Classification" not in type(model).__name__:
        # The decoder gets the text's last third, as the continuation of what the encoder gets.
        start, cut = getattr(model.config, "decoder_start_token_id", None), len(tokens) // 3
        first = tokenizer.pad_token_id or 0 if start is None else start
        more["decoder_input_ids"] = torch.tensor([[first, *tokens[len(tokens) - cut :]]])
        tokens = tokens[: len(tokens) - cut]
    elif type(model).__name__.endswith("ForMaskedLM") and tokenizer.mask_token_id is not None:
        masked = range(_MASKED_EVERY // 2, len(tokens), _MASKED_EVERY)
        tokens = [tokenizer.mask_token_id if at in masked else x for at, x in enumerate(tokens)]
    return {"input_ids": torch.tensor([before + tokens + after]), **more}


def of_images(
    model: hf.PreTrainedModel, checkpoint: Checkpoint, images: Sequence[tuple[Path, str | None]]
) -> list[Arguments]:
    """Run the model's own processor. A model that takes text too gets the caption, or a prompt."""
    taken, name = arguments_of(model), checkpoint.source.name
    if "pixel_values" not in taken:
        raise wrong_data(model, name, "images")
    kind: Any = hf.AutoProcessor if "input_ids" in taken else hf.AutoImageProcessor
    problem = f"transformers cannot load the image processor of {name}"
    with skeleton.failing_as(problem), skeleton.tidy_folder(checkpoint) as folder:
        processor = kind.from_pretrained(folder, trust_remote_code=False)
    found = []
    for path, caption in images:
        text = f"{getattr(processor, 'image_token', '')}{caption or _PROMPT}"
        given = {"images": [_opened(path)], **({"text": [text]} if "input_ids" in taken else {})}
        with skeleton.failing_as(f"the processor of {name} refuses {path}"):
            values = processor(**given, return_tensors="pt")
        found.append({key: x for key, x in values.items() if isinstance(x, Tensor)})
    return found


def _opened(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise aq.FileFormatError(f"{path} cannot be read as an image: {error}") from None


def batched(
    samples: Sequence[Arguments], model: hf.PreTrainedModel, device: Any
) -> list[Arguments]:
    """Join samples of equal shapes, so that nothing is padded. The first one stays alone.

    The runner repeats the first batch to trace the model.
    """
    # A classifier that finds its last token by the padding takes no batch without a pad token.
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    alone = is_classifier and getattr(model.config, "pad_token_id", None) is None
    alike: dict[Any, list[Arguments]] = defaultdict(list)
    for sample in samples[1:]:
        alike[tuple((key, x.shape) for key, x in sample.items())].append(sample)
    groups = [samples[:1]]
    for own in alike.values():
        sizes = [
            most // own[0][key].numel() for key, most in _VALUES_PER_BATCH.items() if key in own[0]
        ]
        step = 1 if alone else max(min(sizes, default=1), 1)
        groups += [own[start : start + step] for start in range(0, len(own), step)]
    return [{key: torch.cat([x[key] for x in own]).to(device) for key in own[0]} for own in groups]


def logits_in(output: Mapping[str, Any], model: hf.PreTrainedModel) -> Tensor:
    """Return the output's logits with the classes along the rows."""
    logits = next((x for key, x in output.items() if "logits" in key and torch.is_tensor(x)), None)
    if logits is None:
        raise aq.CheckpointError(f"{type(model).__name__} gives neither logits nor embeddings")
    if "start_logits" in output:  # A span's classes are positions, whose number varies.
        return torch.stack([logits.flatten(), torch.zeros_like(logits).flatten()], dim=1)
    logits = logits.movedim(1, -1) if logits.ndim == 4 else logits
    rows: Tensor = logits.reshape(-1, logits.shape[-1])
    # A single logit, as a reranker gives, is that of yes against no.
    return torch.cat([rows, torch.zeros_like(rows)], dim=1) if rows.shape[1] == 1 else rows


def embeddings_in(output: Mapping[str, Any]) -> Tensor:
    """Return one embedding for each sample: the mean over its tokens or its positions."""
    if "image_embeds" in output:
        embeddings: Tensor = output["image_embeds"]
        return embeddings
    states: Tensor = output["last_hidden_state"]
    return states.flatten(2).mean(2) if states.ndim == 4 else states.mean(1)
