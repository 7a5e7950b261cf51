"""Choosing which of a checkpoint's tensors are quantized, and which are not written at all."""

import math
from collections import Counter
from dataclasses import replace

from anyquant.errors import SelectionError
from anyquant.storage.layout import TensorInfo
from anyquant.trees.recipe import matches
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.runtime_choice import runs_fast
from anyquant_plugins.models.checkpoint.sources.rebuilt import LEFT_OUT, rebuilt_buffers
from anyquant_plugins.models.checkpoint.sources.source import is_quantized
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.checkpoint.sources.untying import are_equal, tied_tensors
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role, Weight
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.selection import DEFAULT_GROUPS, Selection, select_layers
from anyquant_plugins.models.policy.settings import Settings

_FLOAT_IN_SOURCE = "not quantized in the source"


def weight_of(info: TensorInfo, role: Role) -> Weight:
    if role is Role.CONVOLUTION:
        width = math.prod(info.shape[1:])
    else:
        width = info.shape[-2 if role in INPUTS_FIRST else -1] if info.shape else 0
    return Weight(info.name, role, width, size=info.size)


def select_tensors(
    draft: Plan,
    exporter: Exporter,
    settings: Settings,
    problems: Problems,
    keeps_schemes: bool = False,
    compares: bool = False,
) -> tuple[Selection, set[str]]:
    """Return the selection, and the names of the source's tensors that are not written at all.

    With ``keeps_schemes``, what the source has quantized is selected, whatever its role. Without
    ``compares``, only headers are read, and a stored head that the config ties counts as tied.
    """
    checkpoint, tensors, roles = draft.checkpoint, draft.checkpoint.tensors, draft.roles
    weights = {name: weight_of(info, roles[name]) for name, info in tensors.items()}
    dropped = dict.fromkeys(
        runtime_scales(checkpoint) & tensors.keys(),
        "a scale of the source's activations, so not stored",
    )
    dropped |= dict.fromkeys(rebuilt_buffers(checkpoint), LEFT_OUT)
    embedding = None
    if tied := _tied_head(draft, compares):
        embedding, head = tied
        weights[embedding] = replace(weights[embedding], predicts=True)
        if head not in tensors:  # List the missing head anyway, so that patterns can name it.
            weights[head] = Weight(head, Role.HEAD, 0)
            dropped[head] = "it is tied to the embedding, and not stored"
        elif _are_alike(tensors[head], tensors[embedding]):
            dropped[head] = "the same as the embedding it is tied to, so stored once"
    converting = is_quantized(checkpoint) and not checkpoint.decoded
    if keeps_schemes:
        quantized = (name for name, info in tensors.items() if info.scheme)
        weights |= {name: replace(weights[name], is_quantized=True) for name in quantized}

    def obstacle(weight: Weight) -> str | None:
        name = weight.name
        if name in dropped:
            return dropped[name]
        is_included = any(matches(pattern, name) for pattern in settings.include)
        if converting and tensors[name].scheme is None and not is_included:
            return _FLOAT_IN_SOURCE
        if name == embedding and exporter.shares_tied_weights:
            return "tied to the output head, which runtimes need unquantized"
        if reason := exporter.obstacle(tensors[name], weight.role, draft):
            return reason
        if settings.is_default and not is_included:
            if tied and name == embedding and any(matches(p, tied[1]) for p in settings.ignore):
                return "tied to the output head, which is ignored"
            reason = exporter.default_obstacle(tensors[name], weight.role, draft)
            if reason is None and not runs_fast(settings, draft.scheme, weight.role):
                return f"{weight.role}, which {settings.runtime} does not run in {draft.scheme}"
            return reason
        in_default_groups = settings.scheme is None and settings.budget.bits is not None
        if in_default_groups and exporter.whole_groups and weight.width % DEFAULT_GROUPS[-1]:
            return f"its width is not a multiple of {DEFAULT_GROUPS[-1]}, as a budget's groups need"
        return None

    selection = select_layers(weights, settings, obstacle, problems)
    kept = {name: dropped.get(name, why) for name, why in selection.kept.items() if name in tensors}
    # An exporter may quantize a table that is kept only for its role, so these get another reason.
    if converting and keeps_schemes:
        kept |= {n: _FLOAT_IN_SOURCE for n in kept if kept[n] in (Role.EMBEDDING, Role.HEAD)}
    if not selection.schemes:
        reasons = "; ".join(f"{why} ({n})" for why, n in Counter(kept.values()).most_common())
        why = f"has nothing to quantize. Its tensors are: {reasons or 'none'}"
        problems.add(SelectionError(f"{checkpoint.source.name} {why}"))
    return selection._replace(kept=kept), set(dropped)


def _tied_head(draft: Plan, compare: bool) -> tuple[str, str] | None:
    """Return the names of the embedding and its tied head, or None if they are not tied.

    With ``compare``, a stored head whose values differ from the embedding's counts as not tied.
    """
    checkpoint, tensors = draft.checkpoint, draft.checkpoint.tensors
    tied = tied_tensors(checkpoint, draft.roles)
    if tied and compare and _are_alike(tensors.get(tied[1]), tensors[tied[0]]):
        return tied if not tensors[tied[0]].scheme and are_equal(checkpoint, *tied) else None
    return tied


def _are_alike(head: TensorInfo | None, embedding: TensorInfo) -> bool:
    return head is not None and (head.shape, head.dtype) == (embedding.shape, embedding.dtype)
