"""Draws the report's plots as SVG that inherits the page's colours and font."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from anyquant_plugins.models.evaluation.report.distribution import Distribution
from anyquant_plugins.models.evaluation.results import Result
from anyquant_plugins.models.printable import printable

# Matplotlib does not accept CSS variables, so it draws in placeholder colours that _svg replaces.
_TEXT, _MUTED, _LINE, _ACCENT, _DANGER = (f"#01010{number}" for number in range(5))
_VARIABLES = {_TEXT: "text", _MUTED: "muted", _LINE: "line", _ACCENT: "accent", _DANGER: "danger"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "anyquant",  # A fixed salt makes the SVG's ids reproducible.
    "text.parse_math": False,
    "text.color": _TEXT,
    "font.size": 9,
    "axes.edgecolor": _LINE,
    "axes.labelcolor": _MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _LINE,
    **{f"{axis}tick.color": _LINE for axis in "xy"},
    **{f"{axis}tick.labelcolor": _MUTED for axis in "xy"},
}
_FULL_LINES = 32  # More levels than this are drawn as ticks, as lines would hide the histogram.
_TICKS = 256  # With more levels than this, only the lowest and the highest are drawn.


def colour(share: float) -> str:
    """Return a colour between that of the worst layer, at 0, and that of the best, at 1."""
    return to_hex(colormaps["YlOrRd"](0.95 - 0.85 * share))


def histogram(distribution: Distribution) -> str:
    (low, high), edges, levels = distribution.kept, distribution.edges, distribution.levels
    with _plot(3.7, 2.1) as (figure, axes):
        clipped = [
            count * (not low < (start + end) / 2 < high)
            for count, start, end in zip(distribution.counts, edges, edges[1:], strict=False)
        ]
        kept = [count - lost for count, lost in zip(distribution.counts, clipped, strict=True)]
        axes.set(xlim=(edges[0], edges[-1]), ylim=(0.5, 3 * max(distribution.counts)), yscale="log")
        for span in ((edges[0], low), (high, edges[-1])):
            axes.axvspan(*span, color=_DANGER, alpha=0.1, linewidth=0)
        for counts, shade in ((kept, _ACCENT), (clipped, _DANGER)):
            heights = [max(count, 0.5) for count in counts]
            axes.stairs(heights, edges, baseline=0.5, fill=True, color=shade, alpha=0.75)
        drawn = levels if len(levels) <= _TICKS else (levels[0], levels[-1])
        bottom = 0 if len(drawn) <= _FULL_LINES else 0.94
        across = axes.get_xaxis_transform()
        axes.vlines(drawn, bottom, 1, transform=across, color=_TEXT, linewidth=0.5, alpha=0.6)
        axes.locator_params("x", nbins=6, steps=[1, 2, 4, 5, 10])
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="value ÷ its block's scale", ylabel="weights")
        return _svg(figure)


def size_against_error(results: list[Result]) -> str | None:
    """Plot SQNR against size. Exact results are left out; return None if all are exact."""
    shown = [result for result in results if math.isfinite(result.error.sqnr_db)]
    if not shown:
        return None
    with _plot(4.6, 2.8) as (figure, axes):
        # Labels beside the points would collide when schemes are close, so a legend names them.
        for result, marker in zip(shown, cycle("osD^vPX")):
            axes.scatter(
                result.bytes, result.error.sqnr_db, marker=marker, label=printable(result.name)
            )
        figure.legend(loc="outside right upper", frameon=False, handletextpad=0)
        axes.margins(0.12)
        axes.locator_params(nbins=4)
        axes.grid(linewidth=0.5)
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.set(xlabel="size", ylabel="SQNR in dB (higher is better)")
        return _svg(figure)


@contextmanager
def _plot(width: float, height: float) -> Iterator[tuple[Figure, Axes]]:
    with style.context(["default", _STYLE]):  # "default" overrides the user's matplotlibrc.
        figure = Figure((width, height), layout="constrained")
        yield figure, figure.subplots()


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    text = buffer.getvalue()
    # Once inlined, the style sheet would apply to the whole page, and the ids would not be unique.
    text = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", text[text.index("<svg") :])
    for placeholder, variable in _VARIABLES.items():
        text = text.replace(placeholder, f"var(--{variable})")
    return text
