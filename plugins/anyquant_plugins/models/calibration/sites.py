"""Calibrating the fixed scales of layer inputs and of the KV cache."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from anyquant.common.arrays import Array
from anyquant.definition.ranges import Range
from anyquant.definition.scales import tensor_params
from anyquant.observers.observer import Observer, restore_observer
from anyquant.scheme import Params, Scheme
from anyquant_plugins.models.calibration.chain import Step
from anyquant_plugins.models.calibration.ranks import Ranks
from anyquant_plugins.models.policy.layers import Site
from anyquant_plugins.models.policy.scale_rules import DEFAULT_OBSERVER, check_cache_used

Watchers = Mapping[Site, Callable[[Array], Any]]


class SiteObserver:
    """Finds a site's static params or, in a scheme such as NVFP4, the scale of its block scales."""

    def __init__(self, observer: Step | None, scheme: Scheme) -> None:
        self._scheme, (name, options) = scheme, observer or (DEFAULT_OBSERVER, {})
        self._observer = Observer(name, scheme.tensor_scale or scheme, **options)

    @property
    def has_data(self) -> bool:
        return self._observer.samples > 0

    def update(self, values: Array) -> None:
        self._observer.update(values)

    def join(self, ranks: Ranks) -> None:
        first, *others = map(restore_observer, ranks.gather(self._observer.state_dict()))
        self._observer = reduce(Observer.merge, others, first)

    def params(self) -> Params:
        params, storage = self._observer.params(), self._scheme.tensor_scale
        if storage is None:
            return params
        largest = params.scale * storage.element.max
        return tensor_params(Range(-largest, largest), self._scheme)


def observe_sites(
    schemes: Mapping[Site, Scheme], observer: Step | None, run: Callable[[Watchers], Any]
) -> dict[Site, Params]:
    """Return each site's params. ``run`` runs the model, and gives each watcher its values."""
    observers = {site: SiteObserver(observer, scheme) for site, scheme in schemes.items()}
    if observers:
        run({site: seen.update for site, seen in observers.items()})
    check_cache_used(site for site, seen in observers.items() if not seen.has_data)
    return {site: seen.params() for site, seen in observers.items()}
