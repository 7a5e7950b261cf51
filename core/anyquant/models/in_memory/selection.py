"""Which layers of a model are quantized, in which schemes, and whose inputs."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from anyquant.errors import AnyquantWarning, OptionError, SchemeError, naming, some_of
from anyquant.formats.floating import FP32
from anyquant.methods.blocks import Blocks
from anyquant.models.conventions import is_kept_by_name
from anyquant.models.in_memory.adapter import LayerInfo, ModelAdapter, Site, Tied
from anyquant.models.recipe import Recipe
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme


@dataclass(frozen=True)
class Selection:
    layers: dict[str, LayerInfo]
    weights: dict[Tied, Scheme]
    inputs: dict[Site, Scheme]
    notices: list[str]

    @property
    def activations(self) -> Scheme | None:
        return next(iter(self.inputs.values()), None)


def select(adapter: ModelAdapter, recipe: Recipe, activations: str | Scheme | None) -> Selection:
    """Check all that can be checked without running the model."""
    rounded = None if activations is None else _input_scheme(activations)
    layers, notices = adapter.layers(), []
    optional = dict.fromkeys(n for n in layers if _on_request(n, layers, adapter.has_config))
    chosen = recipe.assign([name for name in layers if name not in optional], optional)
    for name in list(chosen):
        if obstacle := layers[name].obstacle:
            if name in optional:
                raise OptionError(f"{name} cannot be quantized: {obstacle}")
            notices.append(f"{name or 'The model'} stays in floating point: {obstacle}.")
            del chosen[name]
    if others := adapter.other_weights():
        notices.append(f"Only layers are quantized, so these stay as they are: {listing(others)}.")
    if not chosen:
        raise OptionError(" ".join(["the model has no layer to quantize.", *notices]))

    weights = {}
    for name, scheme in chosen.items():
        tied = layers[name].tied
        if any(chosen.get(other) != scheme for other in tied):
            raise OptionError(
                f"{' and '.join(tied)} share one weight; give them one scheme, or keep them all"
            )
        weights[tied] = stored_as(scheme, layers[name].dtype)
        with naming(name):
            matrix = adapter.matrix(name)
            scheme.block_shape(tuple(matrix.shape))
            Blocks(matrix, get_scheme("int8-row")).check()

    inputs = {}
    if rounded is not None:
        fed = [name for name in chosen if layers[name].kind != "embedding"]
        if not fed:
            raise OptionError("embeddings have no activations to quantize")
        if bypassed := dict.fromkeys(name for name in fed if layers[name].bypassed):
            notices.append(
                f"The inputs of {listing(bypassed)} stay in floating point: "
                "their parents read the weights directly."
            )
        inputs = {
            (name, "input"): stored_as(rounded, layers[name].dtype)
            if is_static(rounded)
            else rounded
            for name in fed
            if name not in bypassed
        }
    return Selection(layers, weights, inputs, notices)


def check_method_applies(
    selection: Selection, method: str | None, options: Mapping[str, Any]
) -> None:
    if (method or options) and not any(scheme.scaled for scheme in selection.weights.values()):
        raise OptionError("a cast has no scales, so a method and its options do not apply")


def is_static(scheme: Scheme) -> bool:
    """Whether activations in this scheme have one scale, which is fixed beforehand."""
    return scheme.scaled and scheme.per_tensor


def stored_as(scheme: Scheme, dtype: str) -> Scheme:
    """Runtimes hold scales in a 16-bit model's own dtype, so they are rounded to it at once."""
    if scheme.scale_dtype == FP32 and not scheme.preset and dtype in ("float16", "bfloat16"):
        return get_scheme(scheme, scale_dtype=dtype)
    return scheme


def listing(names: Iterable[str]) -> str:
    return some_of(names, 3)


def warn(notices: Iterable[str]) -> None:
    """For a public function to call, so that the warning points at its caller."""
    for notice in dict.fromkeys(notices):
        warnings.warn(notice, AnyquantWarning, stacklevel=3)


def _on_request(name: str, layers: Mapping[str, LayerInfo], conventional: bool) -> bool:
    tied = [layers[other] for other in layers[name].tied]
    if any(layer.head or layer.kind == "embedding" for layer in tied):
        return True
    return conventional and is_kept_by_name(name)


def _input_scheme(activations: str | Scheme) -> Scheme:
    scheme = get_scheme(activations)
    if scheme.axis is not None or len(scheme.block or ()) > 1:
        raise SchemeError(
            f"activations have a scale per tensor (static), or per row or group (dynamic), "
            f"and {scheme} has none of these"
        )
    if is_static(scheme):
        check_plain(scheme, "a static activation")
    return scheme


def check_plain(scheme: Scheme, user: str) -> None:
    nested = isinstance(scheme.scale_dtype, Scheme)
    if not scheme.scaled or scheme.preset or scheme.has_offset or nested:
        raise SchemeError(f"{user} needs a plain scale, as in int8 or fp8_e4m3; {scheme} has none")
