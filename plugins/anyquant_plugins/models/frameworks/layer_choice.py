"""Choosing which weights and layer inputs of a model in memory are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from anyquant.errors import OptionError, SelectionError, naming, some_of
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.trees.recipe import DottedNames
from anyquant_plugins.models.frameworks.adapter import LayerInfo, ModelAdapter, Tied, role_of_kind
from anyquant_plugins.models.policy.conventions import ask_conventions, is_head
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS, Role, Site, Weight
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.scale_rules import site_scheme, with_scale_dtype
from anyquant_plugins.models.policy.selection import REACHED_BY_RULES, select_layers
from anyquant_plugins.models.policy.settings import Settings

BARE_KINDS = ("projection", "recurrent")
"""The kinds of the layers that stand for a matrix of an attention or a recurrent module."""


@dataclass(frozen=True)
class ModelSelection:
    """All of a model's layers, and the schemes of the weights and inputs that are quantized."""

    layers: dict[str, LayerInfo]
    weights: dict[Tied, Scheme]
    inputs: dict[Site, Scheme]
    notices: list[str]


def select(adapter: ModelAdapter, settings: Settings) -> ModelSelection:
    """Choose the layers, and check all that can be checked without running the model."""
    layers, config = adapter.layers(), adapter.config() if adapter.has_config else None
    roles = {name: _role(name, layers, config) for name in layers}
    if settings.is_default and config is None:
        heads = [name for name in _likely_heads(roles) if layers[name].kind not in BARE_KINDS]
        roles |= {tie: Role.HEAD for name in heads for tie in layers[name].tied}
    described = {}
    for name, layer in layers.items():
        rows, width = (0, 0) if layer.obstacle else adapter.matrix(name).shape
        predicts = any(roles[other] is Role.HEAD for other in layer.tied if other != name)
        described[name] = Weight(name, roles[name], width, layer.tied, rows * width, predicts)
    if settings.budget.max_loss is not None:
        settings = _with_tables(settings, layers, roles)
    chosen = select_layers(described, settings, lambda w: layers[w.name].obstacle, Problems())
    notices = [
        f"{name or 'The model'} stays in floating point: {chosen.kept[name]}."
        for name in chosen.blocked
    ]
    if others := adapter.other_weights():
        names = some_of(others, 3)
        notices.append(f"Only layers are quantized, so these stay as they are: {names}.")
    if not chosen.schemes:
        raise SelectionError(" ".join(["the model has no layer to quantize.", *notices]))

    weights = {}
    for name, scheme in chosen.schemes.items():
        weights[layers[name].tied] = with_scale_dtype(scheme, layers[name].dtype)
        with naming(name):
            matrix = adapter.matrix(name)
            scheme.check_shape(tuple(matrix.shape))
            Blocks(matrix, get_scheme("int8-row")).check()
    inputs = {}
    if settings.activations is not None:
        inputs = _input_sites(
            {name: layers[name] for name in chosen.schemes}, settings.activations, notices
        )
    for (name, _), scheme in inputs.items():
        if layers[name].kind in ("linear", "projection"):
            with naming(f"the input of {name or 'the model'}"):
                scheme.check_shape((1, described[name].width))
    return ModelSelection(layers, weights, inputs, [*notices, *chosen.notices])


def _with_tables(
    settings: Settings, layers: Mapping[str, LayerInfo], roles: Mapping[str, Role]
) -> Settings:
    """Select the embeddings and heads too, unless the user's patterns say what they get."""
    index, recipe = DottedNames(layers), settings.recipe
    named = {name for own in (*settings.ignore, *recipe.rules) for name in index.matching(own)}
    more = [
        index.pattern_for(name)
        for name, layer in layers.items()
        if roles[name] in REACHED_BY_RULES and named.isdisjoint(layer.tied)
        if not any(layers[other].obstacle for other in layer.tied)
    ]
    return replace(settings, scheme=recipe, include=(*settings.include, *more))


def fitted_layer(tied: Tied, layers: Mapping[str, LayerInfo]) -> str | None:
    """Return the layer whose data a weight is fitted to. A tied embedding follows its head.

    Fitting a weight to one of several linear layers would spoil it for the others.
    """
    products = [name for name in tied if layers[name].kind != "embedding"]
    if len(products) > 1 or any(layers[name].bypassed for name in tied):
        return None
    return (products or tied)[0]


def _role(name: str, layers: Mapping[str, LayerInfo], config: Mapping[str, Any] | None) -> Role:
    kind, tied = layers[name].kind, [layers[other] for other in layers[name].tied]
    if layers[name].adapter:
        return Role.OTHER
    if kind == "embedding":
        return Role.EMBEDDING
    if any(layer.head or layer.kind == "embedding" for layer in tied):
        return Role.HEAD
    named = None if config is None else ask_conventions(lambda c: c.module_role(name, config))
    return named or role_of_kind(kind)


def _likely_heads(roles: Mapping[str, Role]) -> list[str]:
    """Return the heads of a model without a config, by their names or else by their place."""
    ordinary = [name for name, role in roles.items() if role in ORDINARY_LAYERS]
    heads = [name for name in ordinary if is_head(name)]
    if not heads and Role.HEAD not in roles.values():
        heads = [name for name in ordinary[-1:] if "." not in name and roles[name] is Role.LINEAR]
    return heads if len(heads) < len(ordinary) else []


def _input_sites(
    layers: Mapping[str, LayerInfo], scheme: Scheme, notices: list[str]
) -> dict[Site, Scheme]:
    fed = {name: layer for name, layer in layers.items() if layer.kind != "embedding"}
    if not fed:
        raise OptionError("embeddings have no activations to quantize")
    if bypassed := [name for name, own in fed.items() if own.bypassed or own.kind == "recurrent"]:
        notices.append(
            f"The inputs of {some_of(bypassed, 3)} stay in floating point: "
            "their parent modules use the weights directly."
        )
    return {
        (name, "input"): site_scheme(scheme, layer.dtype)
        for name, layer in fed.items()
        if name not in bypassed
    }
