"""What plain regressions on lags tell of a record: dead times, feedback and feedthrough."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import pandas as pd
from scipy import stats

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.model import Record

_LAGS = 6
_LONGEST_DELAY = 100
# The chance of finding an effect that is not there.
_SIGNIFICANCE = 1e-4
_ROWS_PER_REGRESSOR = 3
# Input lags that a model with a few states takes in its stride.
_SHORT_REACH = 3
_TRIMMING_ROUNDS = 8
# Knowing its own row's outputs cuts an input's typical error to this share if a control law is all
# there is to it, or to the second if the law holds only between changes of set-point.
_EXACT_LAW, _ROUGH_LAW = 0.003, 0.7
# An input that its own past gives this closely, as one that is held, follows no output.
_HELD = 1e-6
# Errors whose median is below this share of their root mean square are rare jumps.
_JUMPY = 0.25
# The share of pairs of rows that a thermostat's threshold puts in the right order.
_SEPARATED = 0.98
_FEWEST_SWITCHES = 5


def lagged(table: Array, rows: Array, lags: Iterable[int]) -> Array:
    """Put a table's rows at some lags side by side."""
    return np.hstack([table[rows - lag] for lag in lags] + [np.zeros((len(rows), 0))])


def without_gaps(record: Record) -> Array:
    """Return the outputs with straight lines across their gaps. They serve only for guesses."""
    return pd.DataFrame(record.y).interpolate(limit_direction="both").fillna(0).to_numpy()


def ridge_regression(known: Array, targets: Array, penalty: float = 1e-4) -> tuple[Array, Array]:
    """Return the coefficients, (target, regressor), and the errors. ``penalty`` is for each row."""
    gram = known.T @ known + penalty * max(len(known), 1) * np.eye(known.shape[1])
    coefficients = np.linalg.solve(gram, known.T @ targets)
    return coefficients.T.copy(), targets - known @ coefficients


def _squared_errors(known: list[Array], targets: Array) -> Array:
    """Sum the squared errors of each target. Errors as small as rounding all count the same."""
    _, errors = ridge_regression(np.hstack([np.ones((len(targets), 1)), *known]), targets, 1e-10)
    return np.square(errors).sum(axis=0) + 1e-8 * len(targets)


def _helps(extra: Array, known: list[Array], targets: Array) -> bool:
    """Test whether more regressors predict any target better, by the F test."""
    rows = ~np.isnan(targets).any(axis=1)
    extra, known, targets = extra[rows], [part[rows] for part in known], targets[rows]
    n_regressors = extra.shape[1] + sum(part.shape[1] for part in known)
    if not (extra.size and targets.size) or len(targets) < _ROWS_PER_REGRESSOR * n_regressors:
        return False
    freedom = len(targets) - n_regressors - 1
    ratios = _squared_errors(known, targets) / _squared_errors([*known, extra], targets)
    statistic = (ratios.max() - 1) * freedom / extra.shape[1]
    return stats.f.sf(statistic, extra.shape[1], freedom) < _SIGNIFICANCE


class Feedback(IntEnum):
    """How much of an input was computed from the outputs."""

    NONE = 0
    SOME = 1
    ALL = 2


def feedback(record: Record) -> Feedback:
    """Tell whether an input was computed from the outputs, as it is under a controller.

    Past outputs then predict it (Granger 1969), unless a law ties it so closely to its own row's
    outputs that past inputs say the same.
    """
    rows, lags = record.inner_rows(_LAGS), range(1, _LAGS + 1)
    y = without_gaps(record)
    outputs, inputs = lagged(y, rows, lags), lagged(record.u, rows, lags)
    past = np.hstack([np.ones((len(rows), 1)), outputs, inputs])
    is_predicted = _helps(outputs, [inputs], record.u[rows])
    is_switched = any(_is_switched_by(y[rows], u[rows], u[rows - 1]) for u in record.u.T)
    laws = [_linear_law(u[rows], y[rows], past) for u in record.u.T]
    return max([Feedback(bool(is_predicted or is_switched)), *laws])


def _trimmed_errors(known: Array, target: Array) -> Array:
    """Regress on the rows that fit best, and return the sizes of all rows' errors."""
    kept = np.ones(len(target), dtype=bool)
    for _ in range(_TRIMMING_ROUNDS):
        (coefficients,), _ = ridge_regression(known[kept], target[kept, None], 1e-12)
        sizes = np.abs(target - known @ coefficients)
        kept = sizes <= np.quantile(sizes, 0.7)
    return sizes


def _linear_law(u: Array, y: Array, past: Array) -> Feedback:
    """Tell whether an input is a linear function of its row's outputs and the past, in most rows or all."""
    without = np.median(_trimmed_errors(past, u))
    if without < _HELD:
        return Feedback.NONE
    sizes = _trimmed_errors(np.hstack([past, y]), u)
    typical = np.median(sizes)
    rounding = np.diff(np.unique(u)).min()
    negligible = max(_EXACT_LAW * without, rounding / 2 * (rounding < without))
    overall = np.sqrt(np.mean(sizes**2))
    if overall < negligible:
        return Feedback.ALL
    is_jumpy = typical < _JUMPY * overall
    return Feedback(bool(typical < (_ROUGH_LAW * without if is_jumpy else negligible)))


def _is_switched_by(y: Array, u: Array, before: Array) -> bool:
    """Tell whether an input leaves its lowest level just when an output is past a threshold."""
    was_low = before == u.min()
    leaving, staying = y[was_low & (u > before)], y[was_low & (u == before)]
    if min(len(leaving), len(staying)) < _FEWEST_SWITCHES:
        return False
    share = stats.mannwhitneyu(leaving, staying).statistic / (len(leaving) * len(staying))
    return bool((np.maximum(share, 1 - share) > _SEPARATED).any())


def has_feedthrough(record: Record) -> bool:
    """Tell whether an input, or its square, shows in the outputs of its own row."""
    rows, lags = record.inner_rows(_LAGS), range(1, _LAGS + 1)
    inputs = np.hstack([record.u, record.u**2])
    known = [lagged(without_gaps(record), rows, lags), lagged(inputs, rows, lags)]
    return _helps(inputs[rows], known, record.y[rows])


def dead_times(record: Record) -> Array:
    """Count the rows by which each input can be delayed, as it plainly acts no sooner."""
    longest = min(_LONGEST_DELAY, max(map(len, record.spans)) // 5)
    rows = record.inner_rows(longest + _LAGS)
    y, delays = without_gaps(record), np.zeros(record.u.shape[1], dtype=int)
    past = lagged(y, rows, range(1, _LAGS + 1))

    def window(column: int, first: int, stop: int) -> Array:
        return lagged(record.u[:, [column]], rows, range(first, stop))

    # Twice, since one input's late effect hides another's.
    for column in [*range(len(delays))] * 2:
        others = [window(i, d, d + _LAGS) for i, d in enumerate(delays) if i != column]
        known = [past, *others]
        errors = [
            np.log(_squared_errors([*known, window(column, d, d + _SHORT_REACH)], y[rows])).sum()
            for d in range(longest + 1)
        ]
        best = int(np.argmin(errors))
        stop = best + _LAGS
        late = window(column, _SHORT_REACH, stop)
        first = best * _helps(late, [*known, window(column, 0, _SHORT_REACH)], record.y[rows])
        while first and _helps(
            window(column, 0, first), [*known, window(column, first, stop)], record.y[rows]
        ):
            first -= 1
        # One row is left to the states, so that what is delayed still acts through them.
        delays[column] = max(first - 1, 0)
    return delays
