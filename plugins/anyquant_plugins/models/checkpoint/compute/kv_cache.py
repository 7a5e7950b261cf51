"""Calibrating the static scales of a checkpoint's KV cache."""

import dataclasses

from anyquant.common.arrays import Array
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.sites import observe_sites
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Tokens
from anyquant_plugins.models.checkpoint.sources.static_scales import scale_infos, scale_tensors
from anyquant_plugins.models.policy.scale_rules import cache_sites, site_scheme


def with_cache_scales(plan: Plan, model: LanguageModel, scheme: Scheme) -> Plan:
    """Return the plan with tensors added for each attention module's key and value scales."""
    scales = [info for site in cache_sites(model.attention()) for info in scale_infos(site, scheme)]
    return dataclasses.replace(plan, tensors=[*plan.tensors, *scales], kv_cache=scheme)


def observe_cache(
    plan: Plan, model: LanguageModel, windows: list[Tokens], observer: str | None
) -> dict[str, Array]:
    """Run the quantized model, and return the tensors that hold the scales."""
    assert plan.kv_cache is not None
    scheme = site_scheme(plan.kv_cache, plan.quantized[0].dtype)
    sites = dict.fromkeys(cache_sites(model.attention()), scheme)
    found = observe_sites(sites, observer, lambda watchers: model.watch_cache(watchers, windows))
    tensors: dict[str, Array] = {}
    for site, params in found.items():
        tensors |= scale_tensors(site, scheme, params)
    return tensors
