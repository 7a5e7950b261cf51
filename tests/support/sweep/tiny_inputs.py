"""Guess inputs for a tiny model from the signature of its forward method."""

import inspect
from itertools import product

import torch

LENGTH = 12


def candidate_inputs(model):
    """Yield sets of inputs that may run the model, starting with those that use most of it."""
    accepted = set(inspect.signature(model.forward).parameters)
    media = [*_images(model.config, accepted), *_sounds(model.config, accepted), {}]
    for medium, decoder in product(media, _decoder_inputs(model.config, accepted)):
        for text in _texts(model.config, accepted, medium):
            if inputs := medium | decoder | text:
                yield inputs


def _setting(config, names, default, parts=()):
    """Return the first of these fields that the named sub-configs or the config have."""
    for holder in [*(getattr(config, part, None) for part in parts), config]:
        for name in names:
            if value := getattr(holder, name, None):
                return value
    return default


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _tokens(length=LENGTH):
    return torch.randint(11, 30, (1, length))


def _decoder_inputs(config, accepted):
    return [{"decoder_input_ids": _tokens(5)}, {}] if "decoder_input_ids" in accepted else [{}]


def _texts(config, accepted, medium):
    if "input_ids" not in accepted:
        yield {}
        return
    if hasattr(config, "logit_scale_init_value"):
        # One text would give one cosine, which may be near 0 and so cannot show its own scale.
        yield {"input_ids": torch.cat([_tokens() for _ in range(4)])}
    kind = "image" if any("pixel" in name for name in medium) else "audio"
    placeholder = _setting(config, [f"{kind}_token_id", f"{kind}_token_index"], None)
    # The model checks that there is one placeholder token for each feature of the medium.
    counts = (4, 16, 1, 2, 8, 17, 15, 5, 6, 10, 32, 36, 64, 0) if medium and placeholder else (0,)
    for count in counts:
        ids = _tokens(LENGTH + count)
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if count:
            ids[0, 2 : 2 + count] = placeholder
            text["mm_token_type_ids"] = (ids == placeholder).long()
        yield {name: value for name, value in text.items() if name in accepted}
    if not medium and "bbox" in accepted:
        yield {"input_ids": _tokens(), "bbox": torch.zeros(1, LENGTH, 4, dtype=torch.long)}


def _images(config, accepted):
    if "pixel_values" not in accepted:
        return
    parts = ("vision_config", "backbone_config")
    side = _first(_setting(config, ["image_size"], 64, parts))
    patch = _first(_setting(config, ["patch_size"], 16, parts))
    channels = _setting(config, ["num_channels"], 3, parts)
    if "image_grid_thw" in accepted:
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
        frames = _setting(config, ["temporal_patch_size"], 1, parts)
        yield grid | {"pixel_values": torch.randn(16, channels * frames * patch**2)}
        yield grid | {"pixel_values": torch.randn(16, channels, patch, patch)}
        yield grid | {"pixel_values": torch.randn(1, 16, channels, patch, patch)}
        return
    image = (channels, side, side)
    frames = _setting(config, ["num_frames", "frames_per_clip"], 1, parts)
    sizes = [{"image_sizes": torch.tensor([[side, side]])}] if "image_sizes" in accepted else []
    shapes = (image, (frames, *image), (2, *image), (channels, 256, 256))
    for shape, size in product(shapes, [{}, *sizes]):
        yield size | {"pixel_values": torch.randn(1, *shape)}


def _sounds(config, accepted):
    parts = ("audio_config", "encoder_config")
    names = ["num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"]
    bins = _setting(config, names, 80, parts)
    frames = 2 * _setting(config, ["max_source_positions"], 32, parts)
    if "input_features" in accepted:
        masks = accepted & {"input_features_mask", "feature_attention_mask"}
        mask = {name: torch.ones(1, frames, dtype=torch.long) for name in masks}
        yield mask | {"input_features": torch.randn(1, bins, frames)}
        yield mask | {"input_features": torch.randn(1, frames, bins)}
    if "input_values" in accepted:
        length = _setting(config, ["max_length"], frames)
        for shape in ((3840,), (1, 3840), (length, bins)):
            yield {"input_values": torch.randn(1, *shape)}
    if "past_values" in accepted:
        length = _setting(config, ["context_length"], 32)
        yield {"past_values": torch.randn(1, length, 1)}
        yield {"past_values": torch.randn(1, length)}
