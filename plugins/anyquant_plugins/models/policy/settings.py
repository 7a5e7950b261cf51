"""The options that checkpoints and models in memory share, and the checks on them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from anyquant.errors import MissingDataError, OptionError, SchemeError
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.methods.lookup import get_method, method_name, method_options
from anyquant.observers.observer import Observer
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.trees.recipe import Recipe, as_recipe
from anyquant_plugins.models.calibration.chain import Chain, Methods, Step, parse_methods
from anyquant_plugins.models.calibration.layer_method import (
    AnyMethod,
    get_layer_method,
    search_options,
)
from anyquant_plugins.models.calibration.sites import SiteObserver
from anyquant_plugins.models.policy.budget import GOOD_LOSS, Budget
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.scale_rules import (
    DEFAULT_METHOD,
    check_plain,
    is_calibrated,
    is_static,
)

DEFAULT_SCHEME = "int8-row"

AnyScheme = str | os.PathLike[str] | Scheme | Recipe


@dataclass(frozen=True)
class Settings:
    """The user's choices. ``scheme`` and ``method`` are None until they are given or chosen."""

    scheme: Recipe | None = None
    method: AnyMethod | None = None
    options: dict[str, Any] = field(default_factory=dict)
    activations: Scheme | None = None
    kv_cache: Scheme | None = None
    observer: Step | None = None
    budget: Budget = field(default_factory=Budget)
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    runtime: str | None = None  # This names the runtime that must load the output.
    chain: Chain = field(default_factory=Chain)  # These run before and after ``method``.

    @classmethod
    def parse(
        cls,
        scheme: AnyScheme | None,
        method: Methods = None,
        options: dict[str, Any] | None = None,
        activations: str | Scheme | None = None,
        kv_cache: str | Scheme | None = None,
        observer: str | Observer | None = None,
        budget: Budget | None = None,
        ignore: str | Sequence[str] = (),
        include: str | Sequence[str] = (),
    ) -> "Settings":
        """Parse the arguments of a public call, and make the checks that need no model or data."""
        watcher = None if observer is None else Step(observer, {})
        if isinstance(observer, Observer):
            watcher = Step(observer.name, dict(observer.options))
        chain, (method, options) = parse_methods(method, options or {}, watcher)
        settings = cls(
            None if scheme is None else as_recipe(scheme),
            method,
            options,
            None if activations is None else _activation_scheme(activations),
            None if kv_cache is None else _cache_scheme(kv_cache),
            watcher,
            budget or Budget(),
            (ignore,) if isinstance(ignore, str) else tuple(ignore),
            (include,) if isinstance(include, str) else tuple(include),
            chain=chain,
        )
        if (method or options) and not any(own.scaled for own in settings.schemes):
            raise OptionError(
                f"{settings.schemes[0]} has no scales, so a method and its options do not apply"
            )
        if observer is not None:
            if not settings.calibrated_schemes:
                raise OptionError(
                    "an observer chooses static scales, so it needs per-tensor activations, such "
                    "as int8, or a KV cache"
                )
            for own in settings.calibrated_schemes:
                SiteObserver(watcher, own)
        if isinstance(observer, Observer):
            _check_unused(observer, settings.calibrated_schemes)
        return settings

    @property
    def is_default(self) -> bool:
        """Whether the user named neither a scheme nor ``bits``, and so expects a safe result."""
        return self.scheme is None and self.budget.bits is None

    @property
    def recipe(self) -> Recipe:
        """The user's recipe, or else the default one."""
        if self.scheme is not None:
            return self.scheme
        if self.budget.bits is not None:
            return Recipe("int4-g128")  # The budget changes the width, and keeps the groups.
        # Runtimes multiply float activations only by float weights.
        has_float_inputs = self.activations and isinstance(self.activations.element, Float)
        return Recipe("fp8_e4m3-row" if has_float_inputs else DEFAULT_SCHEME)

    @property
    def schemes(self) -> list[Scheme]:
        """Every scheme that a weight may get."""
        recipe = self.recipe
        return [recipe.scheme, *filter(None, recipe.rules.values())]

    @property
    def static_schemes(self) -> list[Scheme]:
        """The activation and KV cache schemes that cannot be used without calibration."""
        return list(filter(is_static, self.calibrated_schemes))

    @property
    def calibrated_schemes(self) -> list[Scheme]:
        """The activation and KV cache schemes that have a scale which calibration fixes."""
        return list(filter(is_calibrated, filter(None, (self.activations, self.kv_cache))))

    @property
    def fits_weights(self) -> bool:
        """Whether a method fits the weights to calibration data."""
        return get_layer_method(self.method, self.options) is not None or bool(self.chain.tuners)

    @property
    def method_name(self) -> str:
        return self.chain.name_with(self.method)

    @property
    def uses_data(self) -> bool:
        """Whether calibration data would change the result."""
        budgets = self.budget.bits, self.budget.max_loss
        runs_model = self.fits_weights or bool(self.calibrated_schemes or self.chain.before)
        return runs_model or budgets != (None, None)

    @property
    def without_data(self) -> "Settings":
        """The settings for layers that get no data. A calibrated method gives way to ``mse``."""
        if get_layer_method(self.method, self.options) is None:
            return self
        return replace(self, method=DEFAULT_METHOD, options=search_options(self.options))

    @property
    def data_free_method(self) -> str | None:
        """The method for layers that get no data."""
        return cast(str | None, self.without_data.method)

    def quantize_arguments(self, scheme: Scheme) -> dict[str, Any]:
        """Return the keywords with which ``aq.quantize`` quantizes a layer without data."""
        if not scheme.scaled:
            return {}
        settings = self.without_data
        method = cast(str, settings.method or DEFAULT_METHOD)
        arguments = {"method": method, **settings.options}
        if self.activations is not None and "negative_scales" in method_options(method, scheme):
            if arguments.get("negative_scales"):
                raise OptionError("kernels for quantized activations misread negative scales")
            arguments["negative_scales"] = False
        return arguments

    @property
    def default_budget(self) -> Budget:
        """The budget of a run with data: the user's, or a loss goal if the user chose nothing.

        Quantized activations, a KV cache and a method each imply 8-bit weights, whose kernels and
        options a budget's schemes may not suit.
        """
        choices = self.scheme, self.method, self.activations, self.kv_cache
        has_chosen = any(choice is not None for choice in choices) or bool(self.chain.steps)
        if has_chosen or self.options or self.budget != Budget():
            return self.budget
        return Budget(max_loss=GOOD_LOSS)

    def with_default_chain(
        self, config: Mapping[str, Any], is_convolutional: bool = False
    ) -> "Settings":
        """Return the settings of a calibrated run, with a rewrite that helps and adds no bytes.

        These rewrites halve the loss of integer activations, but gain nothing on weights alone.
        """
        inputs, name = self.activations, None
        if self.method or self.chain.steps or not (inputs and isinstance(inputs.element, Int)):
            return self
        if is_convolutional and is_static(inputs):
            name = "equalize"
        elif ask_conventions(lambda conventions: conventions.rotates_freely(config)):
            name = "rotate"
        return replace(self, chain=Chain((Step(name, {}),), is_default=True)) if name else self

    def check_without_data(self) -> None:
        """Raise if an option needs calibration data."""
        needs = "calibration data; pass --calibration (calibration=)"
        if self.budget.bits is not None:
            raise MissingDataError(f"--bits (bits=) needs {needs}")
        if self.budget.max_loss is not None:
            raise MissingDataError(
                "max_loss needs batches of the model's inputs; pass calibration="
            )
        if self.kv_cache is not None:
            raise MissingDataError(f"--kv-cache (kv_cache=) needs {needs}")
        if self.static_schemes:
            raise MissingDataError(
                f"{self.activations} activations are static, and need {needs}, or use "
                f"dynamic {self.activations}-row activations"
            )

    def with_method(self, runs_model: bool, default: str | None = None) -> "Settings":
        """Fill in the default method, and check that the method takes the options."""
        method = self.method or default or ("compensated" if runs_model else DEFAULT_METHOD)
        fitting = [step.method for step in self.chain.tuners]
        fitting += [] if get_layer_method(method, self.options) is None else [method]
        if fitting and not runs_model:
            raise MissingDataError(f"the method {method_name(fitting[0])} needs calibration data")
        if self.observer is not None and not (runs_model or self.static_schemes):
            raise MissingDataError(
                f"an observer of {self.activations} activations needs calibration data"
            )
        scaled = [scheme for scheme in self.schemes if scheme.scaled]
        for scheme in scaled:
            options = replace(self, method=method).quantize_arguments(scheme)
            get_method(options.pop("method"), options, scheme)
        return replace(self, method=method if scaled or runs_model else None)


def _check_unused(observer: Observer, schemes: list[Scheme]) -> None:
    """Each site gets a new observer like this one, which would lose its data or its scheme."""
    if observer.samples:
        raise OptionError("the observer has already seen data; give a new one")
    if observer.scheme not in schemes:
        raise OptionError(f"the observer is for {observer.scheme}, but {schemes[0]} is calibrated")


def _activation_scheme(activations: str | Scheme) -> Scheme:
    scheme = get_scheme(activations)
    if scheme.axis is not None or len(scheme.block or ()) > 1:
        raise SchemeError(
            f"activations have a scale per tensor (static), or per row or group (dynamic), "
            f"and {scheme} has none of these"
        )
    if is_static(scheme):
        check_plain(scheme, "a static activation")
    return scheme


def _cache_scheme(kv_cache: str | Scheme) -> Scheme:
    scheme = get_scheme(kv_cache)
    if not is_static(scheme):
        raise SchemeError(f"a KV cache needs one scale per tensor, as in fp8_e4m3, not {scheme}")
    check_plain(scheme, "a KV cache")
    return scheme
