"""Drawing a chart as a PNG or SVG file, for papers and slides."""

import textwrap
import warnings
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from paceline.reports.charts import BarChart, Chart, LineChart, colours_of

_WIDTH_INCHES, _HEIGHT_INCHES, _DOTS_PER_INCH, _LINE_LETTERS = 7.0, 4.2, 160, 40


def save(chart: Chart, path: Path) -> None:
    """Write a chart to a file, in the format of the path's suffix."""
    # A name with dollar signs is not a formula.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of letters that the font lacks.
        figure = Figure((_WIDTH_INCHES, _height(chart)), layout="constrained")
        axes = figure.add_subplot()
        keys = _lines(axes, chart) if isinstance(chart, LineChart) else _bars(axes, chart)
        axes.set_title(chart.title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        keys.pop("", None)
        if len(keys) > 1:
            axes.legend(keys.values(), keys.keys(), frameon=False, fontsize="small", loc=2, bbox_to_anchor=(1, 1))
        if chart.note:
            figure.supxlabel(textwrap.fill(chart.note, 110), fontsize="x-small", color="dimgrey")
        figure.savefig(path, dpi=_DOTS_PER_INCH)


def _height(chart: Chart) -> float:
    if isinstance(chart, LineChart):
        return _HEIGHT_INCHES
    return min(60.0, 1.6 + len(chart.labels) * (0.15 + 0.2 * (1 if chart.stacked else len(chart.series))))


def _lines(axes: Axes, chart: LineChart) -> dict[str, Artist]:
    keys: dict[str, Artist] = {}
    for series, colour in zip(chart.series, colours_of(chart), strict=True):
        points = chart.points(series)
        style = "" if not series.line else "--" if series.dashed else "-"
        dots = "o" * (series.dots or not series.line or len(points) == 1)
        (keys[series.name],) = axes.plot(
            [x for x, _, _ in points], [y for _, y, _ in points], color=colour, ls=style, marker=dots, markersize=4
        )
        for x, _, interval in points:
            if interval:
                axes.vlines(x, *interval, color=colour, linewidth=1)
    for marker in chart.markers:
        keys[marker.text] = axes.axvline(marker.x, color=marker.colour, linestyle=":")
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    for logarithmic, axis, set_scale in (
        (chart.log_x, axes.xaxis, axes.set_xscale),
        (chart.log_y, axes.yaxis, axes.set_yscale),
    ):
        if logarithmic:  # Its own labels are formulas.
            set_scale("log")
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    if chart.from_zero and not chart.log_y:
        axes.set_ylim(bottom=min(0, axes.dataLim.y0))
    if chart.percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    return keys


def _bars(axes: Axes, chart: BarChart) -> dict[str, Artist]:
    keys: dict[str, Artist] = {}
    starts, height = [0.0] * len(chart.labels), 0.8 / (1 if chart.stacked else len(chart.series))
    for number, (bars, colour) in enumerate(zip(chart.series, colours_of(chart), strict=True)):
        for place, start in enumerate(starts):
            value, interval = bars.at(place)
            y = place - 0.4 + height * (0.5 + number * (not chart.stacked))
            if value is not None:
                (keys[bars.name],) = axes.barh(y, value, height, start, color=colour)
                starts[place] += value * chart.stacked
            if interval:
                axes.hlines(y, *interval, color="black", linewidth=1.2)
    axes.set_yticks(range(len(starts)), [textwrap.fill(label, _LINE_LETTERS) for label in chart.labels])
    axes.set(xlabel=chart.value_label, ylim=(len(starts) - 0.5, -0.5))
    if chart.percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    return keys
