"""Renders a comparison as a self-contained HTML file. Importing this needs the report extra."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from anyquant.common.text_files import user_path
from anyquant.storage.atomic_files import staged
from anyquant_plugins.models.evaluation.report import plots
from anyquant_plugins.models.evaluation.report.depth_map import depth_map, natural_order
from anyquant_plugins.models.evaluation.report.distribution import Distribution, distribution_of
from anyquant_plugins.models.evaluation.results import Comparison, MeasuredLayer, Result
from anyquant_plugins.models.printable import printable

# How many of the worst layers get a histogram: with one result, and per result with several.
_WORST = 6
_WORST_OF_EACH = 3


def write_page(comparison: Comparison, path: Path) -> None:
    text = _render(comparison)
    with staged(path) as new:
        new.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def _render(comparison: Comparison) -> str:
    results = comparison.results
    by_name = [{layer.name: layer for layer in result.layers} for result in results]
    names = sorted({name for layers in by_name for name in layers}, key=natural_order)
    sqnrs = [layer.error.sqnr_db for result in results for layer in result.layers]
    finite = list(filter(math.isfinite, sqnrs)) or [0.0]
    count = _WORST if len(results) == 1 else _WORST_OF_EACH
    templates = Environment(
        loader=PackageLoader("anyquant_plugins.models.evaluation.report"),
        autoescape=True,
        finalize=partial(_printable, short_names=_short_names(comparison)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(colour=_colours(min(finite), max(finite)), decibels=_decibels)
    return templates.get_template("report.html").render(
        comparison=comparison,
        results=results,
        rows=[(name, [layers.get(name) for layers in by_name]) for name in names],
        maps=[(result, grid) for result in results if (grid := depth_map(result.layers))],
        lowest=min(finite),
        highest=max(finite),
        ramp=[plots.colour(step / 8) for step in range(9)],
        histograms=[(one, drawn) for one in results if (drawn := _histograms(one, count))],
        tradeoff=None if comparison.written else plots.size_against_error(results),
    )


def _histograms(result: Result, count: int) -> list[tuple[MeasuredLayer, Distribution, str]]:
    worst = ((x, distribution_of(result.pairs(x.name))) for x in result.worst_first[:count])
    return [(layer, values, plots.histogram(values)) for layer, values in worst if values]


def _colours(lowest: float, highest: float) -> Callable[[float], str]:
    return lambda sqnr: plots.colour(min(max((sqnr - lowest) / (highest - lowest or 1), 0), 1))


def _short_names(comparison: Comparison) -> dict[str, str]:
    """Map each local path to its last part, the longest first, since people share the report."""
    names = [comparison.source, *(result.name for result in comparison.results)]
    local = [name for name in names if len(Path(name).parts) > 1 and user_path(name).exists()]
    return {name: user_path(name).absolute().name for name in sorted(local, key=len, reverse=True)}


def _printable(value: object, short_names: dict[str, str]) -> object:
    """Escape control characters, since names come from files. The template's markup is kept."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    text: str = value
    for path, name in short_names.items():
        text = text.replace(path, name)
    return printable(text)


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"
