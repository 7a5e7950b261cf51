"""Maps a model's tensors to the names and shapes that mlx-lm gives them, and back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.mlx.families import Family
from anyquant_plugins.models.formats.rearranging import PLUS_ONE, Picks, Place, flipped_shape

_PROJECTIONS = GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)\.(weight|bias)")
_FUSED = re.compile(r"(.*)\.experts\.(gate_up_proj|down_proj)(_bias)?")
_SHIFTED = re.compile(r".*(layernorm|model\.norm|\.[qk]_norm)\.weight")
_TOWERS = r"vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio"
_LEFT_OUT = {
    "mlx-lm runs only the language model": re.compile(rf"(^|\.)({_TOWERS})\."),
    "mlx-lm predicts one token at a time": re.compile(r"(^|\.)mtp(_\w+)?\."),
}


def why_left_out(name: str) -> str | None:
    return next((f"left out, as {why}" for why, own in _LEFT_OUT.items() if own.search(name)), None)


def places_of(info: TensorInfo, family: Family, is_flipped: bool) -> list[Place]:
    """``is_flipped`` says that the tensor is (inputs, outputs), and mlx-lm has its transpose."""
    name = _swapped(info.name, family.prefixes)
    shape = flipped_shape(info.shape) if is_flipped else info.shape
    if (match := _EXPERT.fullmatch(name)) and match[3] in family.projections:
        theirs = _PROJECTIONS[family.projections.index(match[3])]
        return [Place(f"{match[1]}.{family.stack}.{theirs}.{match[4]}", shape, int(match[2]))]
    if (match := _FUSED.fullmatch(name)) and len(shape) == 3 - bool(match[3]):
        pattern = f"{match[1]}.{family.stack}.{{}}.{'bias' if match[3] else 'weight'}"
        if match[2] == DOWN:
            return [Place(pattern.format(DOWN), shape, is_flipped=is_flipped)]
        half, is_bias = (shape[0], shape[1] // 2, *shape[2:]), bool(match[3])
        size = 1 if family.fusion == "alternating" else half[1]
        picks = (Picks(2 * size, range(at, at + size), is_bias) for at in (0, size))
        pairs = zip((GATE, UP), picks, strict=True)
        return [Place(pattern.format(part), half, None, is_flipped, own) for part, own in pairs]
    if _is_depthwise(name, shape, 1):
        return [Place(name, (shape[0], shape[2], 1))]
    change = PLUS_ONE if family.shifts_norms and _SHIFTED.fullmatch(name) else None
    return [Place(name, shape, is_flipped=is_flipped, change=change)]


def model_tensors(stored: Mapping[str, TensorInfo], family: Family) -> Iterator[TensorInfo]:
    """Yield the name and the shape in transformers of what the stored tensors hold.

    The shapes of Conv1D layers and of gpt-oss's experts are still transposed.
    """
    # A multimodal model is read as its language model.
    back = [(theirs, ours) for ours, theirs in family.prefixes if "language_model" not in ours]
    back.sort(key=lambda pair: -len(pair[0]))
    stacked = re.compile(rf"(.*)\.{family.stack}\.({'|'.join(_PROJECTIONS)})\.(weight|bias)")
    for info in stored.values():
        name, shape = _swapped(info.name, back), info.shape
        match = stacked.fullmatch(name) if len(shape) > 1 and info.size else None
        if match and family.fusion:
            end = "_bias" * (match[3] == "bias")
            if match[2] == DOWN:
                yield replace(info, name=f"{match[1]}.experts.down_proj{end}")
            elif match[2] == GATE:
                both = (shape[0], 2 * shape[1], *shape[2:])
                yield replace(info, name=f"{match[1]}.experts.gate_up_proj{end}", shape=both)
        elif match:
            ours = family.projections[_PROJECTIONS.index(match[2])]
            for expert in range(shape[0]):
                own = f"{match[1]}.experts.{expert}.{ours}.{match[3]}"
                yield replace(info, name=own, shape=shape[1:])
        elif _is_depthwise(name, shape, 2):
            yield replace(info, name=name, shape=(shape[0], 1, shape[1]))
        else:
            yield replace(info, name=name)


def _is_depthwise(name: str, shape: tuple[int, ...], axis: int) -> bool:
    return len(shape) == 3 and shape[axis] == 1 and bool(re.search(r"conv\w*\.weight$", name))


def _swapped(name: str, prefixes: Iterable[tuple[str, str]]) -> str:
    return next((new + name[len(old) :] for old, new in prefixes if name.startswith(old)), name)
