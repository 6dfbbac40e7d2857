"""Chart axes: the position of a value, and the choice of ticks."""

import math
from collections.abc import Iterable

_TICKS = 5
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class Axis:
    """An axis that spans one or more values. It is widened to the next ticks, unless it is `snug`."""

    def __init__(self, values: Iterable[float], log: bool = False, percent: bool = False, snug: bool = False) -> None:
        distinct = sorted(set(values))
        low, high, self._log, self._percent = distinct[0], distinct[-1], log, percent
        if log:
            low, high = (low / 2, high * 2) if math.isclose(low, high) else (low, high)
            self.ticks = _log_ticks(low, high, distinct)
        else:
            if math.isclose(low, high, abs_tol=1e-300):
                low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(low) > 1e-290 else (0, 1)
            whole = snug and all(value == int(value) for value in distinct) and len(distinct) > 1
            ticks = _even_ticks(low, high, whole)
            self.ticks = [tick for tick in ticks if low <= tick <= high] if snug else ticks
        self._low, self._high = self._scaled(min(low, *self.ticks)), self._scaled(max(high, *self.ticks))

    def place(self, value: float) -> float:
        """Return a value's position, as a percentage of the axis's length."""
        return round(100 * (self._scaled(value) - self._low) / (self._high - self._low), 2)

    def text(self, tick: float) -> str:
        if self._percent:
            return f"{tick * 100:.6g}%"
        size, suffix = next((each for each in _SUFFIXES if abs(tick) >= each[0]), (1, ""))
        return f"{tick / size:.6g}{suffix}"

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._log else value


def _even_ticks(low: float, high: float, whole: bool = False) -> list[float]:
    rough = max((high - low) / _TICKS, whole)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.85)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [float(f"{number * step:.12g}") for number in range(first, last + 1)]


def _log_ticks(low: float, high: float, values: list[float]) -> list[float]:
    if high / low < 10:
        return [tick for tick in _even_ticks(low, high) if tick > 0]
    if all(math.log2(value).is_integer() for value in (low, high)) and len(values) < 20:  # Such as counts of workers.
        ticks = [2.0**power for power in range(round(math.log2(low)), round(math.log2(high)) + 1)]
    else:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [factor * 10.0**power for power in powers for factor in ((1, 3) if high / low < 500 else (1,))]
        ticks = [tick for tick in ticks if low * 0.999 <= tick <= high * 1.001]
    return ticks[:: -(-len(ticks) // (_TICKS + 1))]
