"""What is bundled passes ``anyquant.testing``, and each deliberate mistake fails by its rule."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Calibrator, params_from_range
from anyquant.registry.entries import registry
from anyquant.testing import check_backend, check_format, check_method, check_observer
from anyquant_plugins.ggml.iq.types import TYPES as IQ_TYPES


def names(kind):
    return [entry.name for entry in registry().entries(kind)]


def cases(listed):
    """The IQ types take their tables from gguf. They share their methods, so one stands for all."""
    is_iq = {name: name.partition(":")[0] in IQ_TYPES for name in listed}
    return [
        pytest.param(name, marks=[pytest.mark.needs("gguf")] * is_iq[name])
        for name in listed
        if not is_iq[name] or ":" not in name or name.startswith("iq2_xxs")
    ]


def broken_rule(check, *arguments):
    with pytest.raises(aq.ConformanceError) as caught:
        check(*arguments, backend="reference")
    assert f"breaks the rule {caught.value.rule!r}" in str(caught.value)
    return caught.value.rule


@pytest.mark.parametrize("name", names("formats"))
def test_installed_formats_conform(name):
    check_format(name)


@pytest.mark.parametrize("name", names("observers"))
def test_installed_observers_conform(name):
    check_observer(name, ["int8", "int4-asym-ch-1"])


@pytest.mark.parametrize("name", cases(names("methods")))
def test_installed_methods_conform(name):
    preset, _, method = name.rpartition(":")
    usual = ["trellis2"] if method == "rms" else ["int4-asym-g16", "uint4-row"]
    check_method(method, preset.replace("*", "g16") or usual)


@pytest.mark.parametrize("preset", [n for n in names("schemes") if aq.get_scheme(n).scaled])
def test_installed_presets_conform(preset):
    for method in ("minmax", "mse"):
        if f"{preset}:{method}" not in names("methods"):
            check_method(method, preset)


def test_the_numpy_backend_conforms():
    check_backend("numpy")


@dataclass(frozen=True)
class Halves:
    name, bits, min, max = "halves", 3, -2.0, 1.5

    def encode(self, values, rounding):
        return rounding.to_integer(np.clip(values, -2, 1.5) * 2).astype(np.int32) + 4

    def decode(self, codes):
        return (codes - 4).astype(np.float32) / 2


def variant(base, **changes):
    return type(base.__name__, (base,), changes)


def clip_in_place(self, values, rounding):
    return Halves().encode(np.clip(values, -2, 1.5, out=values), rounding)


def test_an_unregistered_format_conforms_and_stays_unregistered():
    check_format(Halves(), backend="reference")
    assert "halves" not in names("formats")


def floor(values):
    return np.floor(np.clip(values, -2, 1.5) * 2).astype(np.int32) + 4


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("protocol", {"bits": 17}),
        ("protocol", {"__eq__": object.__eq__, "__hash__": object.__hash__}),
        ("min and max", {"max": 2.0}),
        ("dtypes and shapes", {"decode": lambda self, codes: (codes - 4) / 2}),
        ("codes in range", {"encode": lambda self, x, r: Halves().encode(x, r) - 4}),
        ("round trip", {"encode": lambda self, x, r: Halves().encode(x, r) ^ 1}),
        ("nearest rounding", {"encode": lambda self, x, r: floor(x)}),
        ("saturation", {"encode": lambda self, x, r: Halves().encode(np.where(x > 9, 0, x), r)}),
        ("rounding modes", {"encode": lambda self, x, r: floor(x + 0.25)}),
        ("input unmodified", {"encode": clip_in_place}),
        ("save and load", {"name": "int3"}),
    ],
)
def test_a_wrong_format_fails(rule, changes):
    assert broken_rule(check_format, variant(Halves, **changes)()) == rule


def test_a_failure_is_an_assertion_that_shows_the_value():
    with pytest.raises(AssertionError, match=r"'halves' .* -1\.745 becomes -2 instead of -1\.5"):
        check_format(variant(Halves, encode=lambda self, x, r: floor(x))(), backend="reference")


def span(peak, scheme):
    return params_from_range(-peak, peak, scheme)


def peaks(blocks):
    return np.maximum(-blocks.range.low, blocks.range.high)


class Peak(Calibrator):
    def measure(self, blocks):
        return {"peak": peaks(blocks).reshape(-1)}

    def merge(self, first, second):
        return {"peak": np.maximum(first["peak"], second["peak"])}

    def choose(self, statistics, scheme):
        return span(statistics["peak"], scheme)


class KeepsEverything(Peak):
    def measure(self, blocks):
        return {"peak": np.abs(np.nan_to_num(blocks.rows))}

    def merge(self, first, second):
        return {"peak": np.concatenate([first["peak"], second["peak"]], axis=1)}

    def choose(self, statistics, scheme):
        return span(statistics["peak"].max(axis=1), scheme)


class KeepsItsOwnState(Peak):
    best = 0

    def measure(self, blocks):
        self.best = np.maximum(self.best, peaks(blocks).reshape(-1))
        return super().measure(blocks)

    def choose(self, statistics, scheme):
        return span(self.best, scheme)


def merge_in_place(self, first, second):
    return {"peak": np.maximum(first["peak"], second["peak"], out=first["peak"])}


def mean_of_means(self, first, second):
    return {"peak": first["peak"] / 2 + second["peak"] / 2}


@pytest.mark.parametrize(
    ("rule", "observer"),
    [
        ("protocol", Peak()),
        ("statistics per block", variant(Peak, measure=lambda s, b: {"peak": peaks(b).max()})),
        ("arguments unmodified", variant(Peak, merge=merge_in_place)),
        ("valid params", variant(Peak, choose=lambda s, found, scheme: aq.Params(0))),
        ("fixed memory", KeepsEverything),
        ("save and load", KeepsItsOwnState),
        ("order independence", variant(Peak, merge=mean_of_means)),
        ("merge independence", variant(Peak, update=Peak.merge, merge=lambda s, a, b: a)),
        (
            "split independence",
            variant(Peak, merge=lambda s, a, b: {"peak": np.minimum(a["peak"], b["peak"])}),
        ),
        (
            "non-finite input",
            variant(Peak, measure=lambda s, b: {"peak": np.abs(b.rows).max(axis=1)}),
        ),
        (
            "finite in, finite out",
            variant(Peak, choose=lambda s, found, scheme: span(found["peak"] * 2, scheme)),
        ),
    ],
)
def test_a_wrong_observer_fails(rule, observer):
    assert broken_rule(check_observer, observer) == rule


def test_an_observer_may_declare_that_order_matters():
    check_observer(variant(Peak, merge=mean_of_means, order_matters=True), backend="reference")


def halves_its_input(blocks):
    blocks.values[...] /= 2
    return span(peaks(blocks), blocks.scheme)


def drifts(blocks, calls=itertools.count(1)):  # noqa: B008
    return span(peaks(blocks) / next(calls), blocks.scheme)


def trusts_its_input(blocks):
    return span(np.nan_to_num(np.abs(blocks.values).max()), blocks.scheme)


def shifts_zero(blocks):
    q = aq.quantize(blocks.values, blocks.scheme, nonfinite="saturate")
    return aq.QuantizedTensor.from_codes(q.codes | 1, blocks.scheme, q.params)


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        ("valid params", lambda blocks: aq.Params(np.ones(5, np.float32))),
        ("finite in, finite out", lambda blocks: aq.Params(peaks(blocks) / 127)),
        ("input unmodified", halves_its_input),
        ("deterministic", drifts),
        ("zeros stay zeros", shifts_zero),
        ("follows the data", lambda blocks: aq.Params(1)),
        ("non-finite input", trusts_its_input),
    ],
)
def test_a_wrong_method_fails(rule, method):
    assert broken_rule(check_method, method, "int8") == rule


def test_a_mistake_in_the_call_is_not_blamed_on_the_plugin():
    with pytest.raises(aq.OptionError, match="nothing would be checked"):
        check_method("minmax", [])
    with pytest.raises(aq.OptionError, match="no option 'percentil'"):
        check_observer("percentile", percentil=9)
    with pytest.raises(aq.BackendError, match="unknown backend"):
        check_format("int4", backend="abacus")
    with pytest.raises(aq.OptionError, match="name another"):
        check_backend("reference")
