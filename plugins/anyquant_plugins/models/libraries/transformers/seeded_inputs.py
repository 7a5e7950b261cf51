"""Makes up inputs on which ``verify`` can run any transformers model."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from anyquant_plugins.models.data import sample_inputs
from anyquant_plugins.models.libraries.torch_verifier import Batches, noise
from anyquant_plugins.models.libraries.transformers.preprocessor import Preprocessor

Part = tuple[str, dict[str, Tensor]]  # A description of some inputs, and their values by name.

_NOTHING: Part = ("", {})
_TOKENS, _DECODER_TOKENS, _AUDIO_SAMPLES, _IMAGE_SIDE = 24, 8, 16000, 224
_VISION, _AUDIO = ("vision_config", "backbone_config", "encoder"), ("audio_config", "encoder")


def candidate_inputs(model: hf.PreTrainedModel, preprocessor: Preprocessor) -> Iterator[Batches]:
    """Yield inputs that may fit the model, starting with those that reach the most of it."""
    config, accepted = model.config, preprocessor.accepted
    texts = _texts(config, preprocessor) if "input_ids" in accepted else [[_NOTHING]]
    decoders: list[dict[str, Tensor]] = [{}]
    if "decoder_input_ids" in accepted:
        decoders.insert(0, {"decoder_input_ids": _token_ids(config, _DECODER_TOKENS)})
    if {"input_ids", "pixel_values"} <= accepted and (values := _processed(preprocessor)):
        yield from (Batches("a seeded image and a sentence", [values | more]) for more in decoders)
    media = [*_images(config, accepted), *_sounds(config, accepted), _NOTHING]
    for medium, decoder, calls in product(media, decoders, texts):
        if not (words := " and ".join(filter(None, (medium[0], calls[0][0])))):
            continue
        for placeholders in _placeholders(model, medium[1]):
            joined = [_after(placeholders, text, accepted) for _, text in calls]
            yield Batches(words, [medium[1] | decoder | text for text in joined])


def _setting(config: Any, names: tuple[str, ...], default: Any, parts: tuple[str, ...] = ()) -> Any:
    """Return the first of these fields that one of the sub-configs, or else the config, has."""
    holders = (*(getattr(config, part, None) for part in parts), config)
    return next(filter(None, (getattr(h, n, None) for h in holders for n in names)), default)


def _token_ids(config: Any, count: int) -> Tensor:
    """Return ids from the middle of the vocabulary, as special tokens lie at its ends."""
    size = _setting(config, ("vocab_size",), 32, ("text_config", "decoder"))
    return torch.from_numpy(sample_inputs.integers(size // 2 + 1, 1, count, least=size // 4))


def _texts(config: Any, preprocessor: Preprocessor) -> list[list[Part]]:
    """Return the calls on sentences, if there is a tokenizer, and those on seeded token ids."""
    seeded = [("seeded token ids", {"input_ids": _token_ids(config, _TOKENS)})]
    with suppress(Exception):  # The report says which inputs were used.
        rows = preprocessor.tokenizer(list(sample_inputs.SENTENCES)).input_ids
        words = f"{len(rows)} sentences"
        return [[(words, {"input_ids": torch.tensor([row])}) for row in rows], seeded]
    return [seeded]


def _processed(preprocessor: Preprocessor) -> dict[str, Tensor] | None:
    """Return what a vision-language model's own processor makes of an image and a sentence."""
    image = sample_inputs.integers(256, _IMAGE_SIDE, _IMAGE_SIDE, 3).astype(np.uint8)
    with suppress(Exception):  # There is no processor, or it needs a library that is absent.
        values = preprocessor.of_image(image, sample_inputs.SENTENCES[0])
        return values if "pixel_values" in values else None
    return None


def _images(config: Any, accepted: set[str]) -> Iterator[Part]:
    def size(name: str, default: int) -> tuple[int, int]:
        value = _setting(config, (name,), default, _VISION)
        return (value, value) if isinstance(value, int) else (value[0], value[-1])

    channels = _setting(config, ("num_channels", "in_channels"), 3, _VISION)
    if "image_grid_thw" in accepted:  # These models take a list of flattened patches.
        frames = _setting(config, ("temporal_patch_size",), 1, _VISION)
        patches = noise(16, channels * frames * size("patch_size", 14)[0] ** 2)
        grid = torch.tensor([[1, 4, 4]])
        yield "a seeded image", {"pixel_values": patches, "image_grid_thw": grid}
    elif "pixel_values" in accepted:
        image = (channels, *size("image_size", _IMAGE_SIDE))
        frames = _setting(config, ("num_frames", "frames_per_clip"), 2, _VISION)
        sizes = [{"image_sizes": torch.tensor([image[1:]])}] * ("image_sizes" in accepted)
        for shape, extra in product((image, (frames, *image)), [{}, *sizes]):
            yield "a seeded image", {"pixel_values": noise(1, *shape), **extra}


def _sounds(config: Any, accepted: set[str]) -> Iterator[Part]:
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins = _setting(config, names, 80, _AUDIO)
    frames = 2 * _setting(config, ("max_source_positions",), 64, _AUDIO)
    if "input_features" in accepted:
        masks = accepted & {"input_features_mask", "feature_attention_mask"}
        mask = dict.fromkeys(masks, torch.ones(1, frames, dtype=torch.long))
        for spectrogram in (noise(1, bins, frames), noise(1, frames, bins)):
            yield "seeded audio features", {"input_features": spectrogram, **mask}
    if "input_values" in accepted:
        length = _setting(config, ("max_length",), frames)
        for shape in ((_AUDIO_SAMPLES,), (1, _AUDIO_SAMPLES), (length, bins)):
            yield "seeded audio", {"input_values": noise(1, *shape)}


def _placeholders(model: hf.PreTrainedModel, medium: dict[str, Tensor]) -> list[list[int]]:
    """Return the tokens that stand for a medium in the text, or no list if they are unknown."""
    kind = "image" if "pixel_values" in medium else "audio"
    token = _setting(model.config, (f"{kind}_token_id", f"{kind}_token_index"), None)
    if not medium or token is None:
        return [[]]
    with suppress(Exception), torch.no_grad():  # The model has no such method, or refuses.
        features = getattr(model, f"get_{kind}_features")(**medium)
        features = getattr(features, "pooler_output", features)
        return [[token] * sum(part.numel() // part.shape[-1] for part in features)]
    return []


def _after(first: list[int], text: dict[str, Tensor], accepted: set[str]) -> dict[str, Tensor]:
    """Return the text's arguments, with the placeholder tokens ``first`` in front."""
    if not text:
        return {}
    ids = torch.cat([torch.tensor([first], dtype=torch.long), text["input_ids"]], dim=1)
    values = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if first:
        values["mm_token_type_ids"] = (ids == first[0]).long()
    return {name: value for name, value in values.items() if name in accepted}
