"""The lowest and highest value of a solution between its output times."""

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode.control import Control, instant

# A step is searched for turning points in this many parts. The value near one changes with the
# square of the distance, so few halvings find it.
_PARTS, _HALVINGS = 2, 16


@subroutine(inline=True)
def _value_and_slope(path: Array, a: int, lane: int, at: float) -> tuple[float, float]:
    value, slope = 0.0, 0.0
    for power in range(len(path) - 1, -1, -1):
        slope = slope * at + value
        value = value * at + path[power, a, lane]
    return value, slope


@subroutine
def _range(path: Array, a: int, lane: int, begin: float, end: float) -> tuple[float, float]:
    low, before = _value_and_slope(path, a, lane, begin)
    high, width = low, (end - begin) / _PARTS
    for part in range(_PARTS):
        left, right = begin + part * width, begin + (part + 1) * width
        value, after = _value_and_slope(path, a, lane, right)
        low, high = min(low, value), max(high, value)
        if (before > 0) != (after > 0):
            for _ in range(_HALVINGS):
                middle = (left + right) / 2
                value, slope = _value_and_slope(path, a, lane, middle)
                left, right = (middle, right) if (slope > 0) == (before > 0) else (left, middle)
            low, high = min(low, value), max(high, value)
        before = after
    return low, high


@subroutine
def widen_extremes(
    control: Control, path: Array, span: Array, times: Array, last: int, extremes: Array, lane: int
) -> None:
    """Take in one step, whose polynomial is ``path``, for the output times up to number ``last``."""
    start, length = span[0, lane], span[1, lane]
    for i in range(min(last, len(times) - 1), -1, -1):
        if times[i] <= start + instant(control, start):
            break
        begin = min(max((times[i - 1] - start) / length, 0.0), 1.0) if i else 0.0
        end = min((times[i] - start) / length, 1.0)
        for a in range(path.shape[1]):
            low, high = _range(path, a, lane, begin, end)
            extremes[0, i, a, lane] = min(extremes[0, i, a, lane], low)
            extremes[1, i, a, lane] = max(extremes[1, i, a, lane], high)


@subroutine
def include_outputs(start: Array, path: Array, extremes: Array) -> None:
    """Take in the outputs at both ends of each stretch, which come before any bolus there."""
    for i in range(len(path)):
        for a in range(path.shape[1]):
            for lane in range(path.shape[2]):
                before = path[i - 1, a, lane] if i else start[a, lane]
                extremes[0, i, a, lane] = min(extremes[0, i, a, lane], before, path[i, a, lane])
                extremes[1, i, a, lane] = max(extremes[1, i, a, lane], before, path[i, a, lane])
