"""Round numbers that span some values, and their places between two pixels."""

import math
from collections.abc import Sequence

_LARGEST = 1e300  # A bound, since the span of two finite numbers need not be finite.


class Axis:
    """A linear axis, whose ticks are at least `least` apart."""

    def __init__(self, values: Sequence[float], start: int, end: int, least: float = 0) -> None:
        low, high = (min(max(pick(values), -_LARGEST), _LARGEST) for pick in (min, max))
        self.ticks = self._ticks(low, high, least)
        self._start, self._end = start, end

    def shows(self, value: float) -> bool:
        return True

    def at(self, value: float) -> float:
        first, last = self._scaled(self.ticks[0]), self._scaled(self.ticks[-1])
        share = (self._scaled(value) - first) / (last - first)
        return round(self._start + min(max(share, 0), 1) * (self._end - self._start), 1)

    def _scaled(self, value: float) -> float:
        return value

    def _ticks(self, low: float, high: float, least: float) -> list[float]:
        rough = max((high - low) / 5, least, abs(high) * 1e-3, 1 / _LARGEST) if low or high else 1
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
        first = math.floor(low / gap)
        return [gap * i for i in range(first, max(math.ceil(high / gap), first + 1) + 1)]


class LogAxis(Axis):
    """A logarithmic axis, for values above zero."""

    def shows(self, value: float) -> bool:
        return value > 0

    def _scaled(self, value: float) -> float:
        return math.log10(value)

    def _ticks(self, low: float, high: float, least: float) -> list[float]:
        low, high = max(low, 1e-200), min(max(high, 1e-200), 1e200)
        low = min(low, high)
        if high < 2.5 * low:  # Too narrow for two of 1, 2 and 5 to fall in it.
            return super()._ticks(low, high, least)
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        if high > 100 * low:
            stride = math.ceil((last - first) / 6)
            return [10.0**power for power in range(first, last + stride, stride)]
        ticks = [each * 10.0**power for power in range(first - 1, last + 1) for each in (1, 2, 5)]
        bottom = max(tick for tick in ticks if tick <= low)
        top = min(tick for tick in ticks if tick >= high)
        return [tick for tick in ticks if bottom <= tick <= top]
