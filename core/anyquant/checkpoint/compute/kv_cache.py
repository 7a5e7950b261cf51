"""Calibrating the static scales of a checkpoint's KV cache."""

import dataclasses

from anyquant.checkpoint.plan.plan import Plan
from anyquant.checkpoint.sources.language_model import LanguageModel, Tokens
from anyquant.checkpoint.sources.static_scales import scale_infos, scale_tensors
from anyquant.common.arrays import Array
from anyquant.models.policy import DEFAULT_OBSERVER, cache_sites, check_cache_used, with_scale_dtype
from anyquant.observers.observer import Observer
from anyquant.scheme import Scheme


def with_cache_scales(plan: Plan, model: LanguageModel, scheme: Scheme) -> Plan:
    """Return the plan with tensors added for each attention module's key and value scales."""
    scales = [info for site in cache_sites(model.attention()) for info in scale_infos(site, scheme)]
    return dataclasses.replace(plan, tensors=[*plan.tensors, *scales], kv_cache=scheme)


def observe_cache(
    plan: Plan, model: LanguageModel, windows: list[Tokens], observer: str | None
) -> dict[str, Array]:
    """Run the quantized model, and return the tensors that hold the scales."""
    assert plan.kv_cache is not None
    scheme = with_scale_dtype(plan.kv_cache, plan.quantized[0].dtype)
    sites = cache_sites(model.attention())
    observers = {site: Observer(observer or DEFAULT_OBSERVER, scheme) for site in sites}
    model.watch_cache({site: each.update for site, each in observers.items()}, windows)
    check_cache_used(site for site, each in observers.items() if not each.samples)
    tensors: dict[str, Array] = {}
    for site, each in observers.items():
        tensors |= scale_tensors(site, scheme, each.params())
    return tensors
