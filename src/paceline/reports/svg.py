"""Drawing a chart as inline SVG, for a page. Every run writes a report, and matplotlib would add seconds to that.

Positions are percentages and sizes are pixels, so a chart fills any width while its text keeps its size.
"""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from paceline.reports.axes import Axis
from paceline.reports.charts import BarChart, Bars, Chart, Interval, LineChart, Series, colours_of, number_text

_LINE_HEIGHT, _LABEL_HEIGHT, _BAR_HEIGHT, _GAP = 210, 19, 14, 9
_MOST_POINTS = 600
_LINE_LETTERS = 36  # What a phone has room for. Text in a drawing does not wrap by itself.


def figure(chart: Chart) -> str:
    drawn, height = (_lines(chart), _LINE_HEIGHT) if isinstance(chart, LineChart) else _bars(chart)
    across, up = (chart.x_label, chart.y_label) if isinstance(chart, LineChart) else (chart.value_label, "")
    return (
        f"<figure><figcaption>{escape(chart.title)} <span>{escape(up)}</span></figcaption>{_legend(chart)}"
        f'<div class="plot {"lines" if isinstance(chart, LineChart) else "bars"}">'
        f'<svg width="100%" height="{height}" role="img" aria-label="{escape(chart.title)}">{"".join(drawn)}</svg>'
        f'</div><div class="across">{escape(across)}</div>'
        + (f'<p class="note">{escape(chart.note)}</p>' if chart.note else "")
        + "</figure>"
    )


def _legend(chart: Chart) -> str:
    every: Sequence[Series | Bars] = chart.series
    keys = [
        (each.name, colour, _key_style(each) if isinstance(each, Series) else "block")
        for each, colour in zip(every, colours_of(chart), strict=True)
        if each.name and (len(every) > 1 or isinstance(chart, LineChart))
    ]
    if isinstance(chart, LineChart):
        keys += [(each.text, each.colour, "moment") for each in chart.markers]
    items = (
        f'<li><i class="{style}" style="color:{escape(colour)}"></i>{escape(name)}</li>'
        for name, colour, style in dict.fromkeys(keys)
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def _key_style(series: Series) -> str:
    return "dashed" if series.dashed else "solid" if series.line else "dot"


def _lines(chart: LineChart) -> Iterator[str]:
    points = [chart.points(each) for each in chart.series]
    xs = [x for each in points for x, _, _ in each] + [each.x for each in chart.markers]
    ys = [end for each in points for _, y, interval in each for end in (y, *(interval or ()))]
    starts_near_zero = not chart.log_x and 0 < min(xs) < max(xs) / 10
    across = Axis(xs + [0.0] * starts_near_zero, chart.log_x, snug=True)
    up = Axis(ys + [0.0] * (chart.from_zero and not chart.log_y), chart.log_y, chart.percent)
    for tick in up.ticks:
        y = f"{100 - up.place(tick):g}%"
        yield f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>'
        yield f'<text x="-7" y="{y}" dy="4" text-anchor="end">{up.text(tick)}</text>'
    yield from _ticks_across(across)
    for marker in chart.markers:
        x = f"{across.place(marker.x):g}%"
        yield (
            f'<line class="moment" x1="{x}" x2="{x}" y2="100%" stroke="{escape(marker.colour)}">'
            f"<title>{escape(marker.text)}</title></line>"
        )
    for series, own, colour in zip(chart.series, points, colours_of(chart), strict=True):
        yield f'<g color="{escape(colour)}">{"".join(_series(series, own, across, up))}</g>'


def _series(series: Series, points: list[tuple[float, float, Interval]], across: Axis, up: Axis) -> Iterator[str]:
    points = points[: -1 : -(-len(points) // _MOST_POINTS) or 1] + points[-1:]
    if series.line:
        path = " ".join(f"{across.place(x):g},{100 - up.place(y):g}" for x, y, _ in points)
        yield (
            f'<svg viewBox="0 0 100 100" preserveAspectRatio="none"><polyline class="{_key_style(series)}" '
            f'points="{path}"><title>{escape(series.name)}</title></polyline></svg>'
        )
    for x, y, interval in points:
        at = f"{across.place(x):g}%"
        if interval:
            low, high = (f"{100 - up.place(end):g}%" for end in interval)
            yield f'<line stroke="currentColor" x1="{at}" x2="{at}" y1="{low}" y2="{high}"/>'
        if series.dots or not series.line or len(points) == 1:
            yield (
                f'<circle cx="{at}" cy="{100 - up.place(y):g}%" r="3">'
                f"<title>{escape(series.name)}: {number_text(y)} at {number_text(x)}</title></circle>"
            )


def _ticks_across(axis: Axis) -> Iterator[str]:
    for tick in axis.ticks:
        x = f"{axis.place(tick):g}%"
        yield f'<line class="grid" x1="{x}" x2="{x}" y2="100%"/>'
        yield f'<text x="{x}" y="100%" dy="17" text-anchor="middle">{axis.text(tick)}</text>'


def _bars(chart: BarChart) -> tuple[list[str], int]:
    rows = [list(_spans(chart, place)) for place in range(len(chart.labels))]
    ends = [end for row in rows for _, start, value, interval in row for end in (start + value, *(interval or ()))]
    axis, colours, top = Axis([0.0, *ends], percent=chart.percent), colours_of(chart), 0
    drawn = list(_ticks_across(axis))
    for label, row in zip(chart.labels, rows, strict=True):
        texts = [f"{value:.1%}" if chart.percent else number_text(value) for _, _, value, _ in row]
        figures = "" if chart.stacked else " · ".join(texts) or "n/a"
        lines = textwrap.wrap(label, _LINE_LETTERS) or [""]
        lines += [""] * (bool(figures and lines[-1]) and len(lines[-1]) + len(figures) >= _LINE_LETTERS)
        for count, line in enumerate(lines, 1):
            beside = f'<tspan dx="{8 * bool(line)}">{figures}</tspan>' * (count == len(lines))
            drawn.append(f'<text class="label" y="{top + 14}">{escape(line)}{beside}</text>')
            top += _LABEL_HEIGHT
        for (number, start, value, interval), text in zip(row, texts, strict=True):
            y = top + (0 if chart.stacked else number * _BAR_HEIGHT)
            left, right = sorted(map(axis.place, (start, start + value)))
            drawn.append(
                f'<rect x="{left:g}%" width="{right - left:.2f}%" y="{y}" height="{_BAR_HEIGHT - 1}" rx="2" '
                f'fill="{escape(colours[number])}"><title>{escape(chart.series[number].name)}: {text}</title></rect>'
            )
            if interval:
                (low, high), middle = map(axis.place, interval), y + (_BAR_HEIGHT - 1) / 2
                drawn.append(f'<line class="whisker" x1="{low:g}%" x2="{high:g}%" y1="{middle}" y2="{middle}"/>')
        top += _BAR_HEIGHT * (1 if chart.stacked else len(chart.series)) + _GAP
    return drawn, top


def _spans(chart: BarChart, place: int) -> Iterator[tuple[int, float, float, Interval]]:
    """Yield each of a label's bars: the number of its series, where it starts, its value and its interval."""
    start = 0.0
    for number, bars in enumerate(chart.series):
        value, interval = bars.at(place)
        if value is not None:
            yield number, start, value, interval
            start += value * chart.stacked
