"""Charts as plain data, which `svg` draws for a page and `pictures` draws for files."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass

COLOURS = ("#2f6fde", "#e8710a", "#129a74", "#d1366f", "#8557d6", "#b08800", "#1296b8", "#8c6239")
GREY, RED = "#8a93a3", "#d92d20"

Value = float | None  # None, or a value that is not finite, is left out.
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[Value]
    intervals: Sequence[Interval] = ()  # One for each point, drawn as a whisker.
    line: bool = True
    dots: bool = False
    dashed: bool = False
    colour: str | None = None  # By default, the next `colour`.


@dataclass(frozen=True)
class Marker:
    """A moment on the x axis, such as a failure."""

    x: float
    text: str
    colour: str = RED


@dataclass(frozen=True)
class LineChart:
    title: str
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    note: str = ""
    markers: Sequence[Marker] = ()
    log_x: bool = False
    log_y: bool = False
    from_zero: bool = False
    percent: bool = False  # The y values are shares of 1.

    def points(self, series: Series) -> list[tuple[float, float, Interval]]:
        intervals = series.intervals or [None] * len(series.x)
        return [
            (x, y, interval if interval and all(_fits(end, self.log_y) for end in interval) else None)
            for x, y, interval in zip(series.x, series.y, intervals, strict=True)
            if y is not None and _fits(x, self.log_x) and _fits(y, self.log_y)
        ]

    def is_empty(self) -> bool:
        return not any(map(self.points, self.series))


@dataclass(frozen=True)
class Bars:
    """One value for each of a chart's labels."""

    name: str
    values: Sequence[Value]
    intervals: Sequence[Interval] = ()
    colour: str | None = None

    def at(self, place: int) -> tuple[Value, Interval]:
        value, interval = self.values[place], self.intervals[place] if self.intervals else None
        return (
            value if value is not None and math.isfinite(value) else None,
            interval if interval and all(map(math.isfinite, interval)) else None,
        )


@dataclass(frozen=True)
class BarChart:
    """A chart of horizontal bars, so that long labels fit a narrow screen."""

    title: str
    labels: Sequence[str]
    series: Sequence[Bars]
    value_label: str = ""
    note: str = ""
    stacked: bool = False
    percent: bool = False

    def is_empty(self) -> bool:
        return all(bars.at(place)[0] is None for bars in self.series for place in range(len(self.labels)))


Chart = LineChart | BarChart


def colour(number: int) -> str:
    """Return a series' colour. After `COLOURS`, hues are spaced by the golden ratio and alternate dark and light."""
    if number < len(COLOURS):
        return COLOURS[number]
    shares = colorsys.hls_to_rgb(number * 0.618034 % 1, (0.36, 0.64)[number % 2], 0.6)
    return "#" + bytes(round(255 * each) for each in shares).hex()


def colours_of(chart: Chart) -> list[str]:
    every: Sequence[Series | Bars] = chart.series
    return [each.colour or colour(number) for number, each in enumerate(every)]


def number_text(value: Value) -> str:
    """Format a number to four significant digits, or as a whole number from 1,000 up."""
    if value is None or not math.isfinite(value):
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def bytes_text(count: float) -> str:
    power = min(4, (len(str(max(0, int(count)))) - 1) // 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def _fits(value: float, logarithmic: bool) -> bool:
    return math.isfinite(value) and (value > 0 or not logarithmic)
