"""Axes that are summed over or looked up at each step. Some are time again, as in ``tril @ e``."""

from pytensor.graph.basic import Variable

from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.comparing import disagreement
from pymc_confreg.errors import ConfregError, ModelError, listing
from pymc_confreg.forecasting.axes import has_text_labels, is_time, other_dims
from pymc_confreg.forecasting.growth import Axis, Growth, Suspect, Ties
from pymc_confreg.forecasting.longer import BUILD_IT, past_of, refusal
from pymc_confreg.forecasting.stretching import Horizon, Stretching, stretched


def longer_model(bound: BoundModel, ties: Ties, horizon: Horizon) -> Stretching:
    """Build the model on more steps, trying each suspect axis both ways."""
    growth = Growth(ties, dict.fromkeys(horizon.axes.values(), horizon.steps))
    longer = stretched(bound, growth, horizon)
    tried: set[Axis] = set()
    while suspect := next((one for one in ties.suspects if _is_open(one, longer, tried)), None):
        tried |= ties.tied(suspect.axis)
        longer = _decided(suspect, longer)
    _refuse_flattened_panels(longer)
    return longer


def _is_open(suspect: Suspect, longer: Stretching, tried: set[Axis]) -> bool:
    is_undecided = suspect.axis not in longer.growth and suspect.axis not in tried
    return is_undecided and suspect.rows.of in longer.known and suspect.rows in longer.growth


def _decided(suspect: Suspect, longer: Stretching) -> Stretching:
    """Let an axis grow if it is as long as time. Refuse if another may be time, and it matters."""
    ties, growth, horizon = longer.ties, longer.growth, longer.horizon
    alone = Growth(ties, {suspect.axis: 1})
    labels = longer.bound.data.labels
    length = ties.length(suspect.axis)
    is_other = other_dims(alone, growth) and not is_time(alone, labels)
    if length < 2 or is_other or has_text_labels(alone, labels):
        return longer
    time = ties.length(suspect.rows)
    lengths = {ties.length(axis) for axis in alone.rows}
    is_presumed = bool(lengths & {time, *growth.time_lengths}) or abs(length - time) == 1
    inputs = {variable for variable in alone.variables if variable.owner is None}
    has_data = any(variable.name in horizon.given for variable in inputs)
    is_given = alone.meets(horizon.resized) or (is_presumed and has_data)
    # Where a fixed index reaches is known, and an array that has its axis of time has no second.
    timed = inputs & growth.variables
    is_second = any(axis.of in timed and axis not in growth for axis in alone.rows)
    if (suspect.has_fixed_index and not is_given) or is_second:
        return longer
    if not (is_presumed or is_given or 2 * length > time or alone.meets(ties.counted)):
        return longer
    try:
        trial = stretched(
            longer.bound, growth.widened({suspect.axis: growth.rows[suspect.rows]}), horizon
        )
    except ConfregError:
        # The call's data does not fit this reading.
        return longer
    assert isinstance(suspect.rows.of, Variable)
    results = [one for one in suspect.rows.of.owner.outputs if one in growth.variables]
    is_sound = not any(trial.open_gaps()) and all(_keeps_its_past(trial, one) for one in results)
    if is_given and is_sound:
        return trial
    if suspect.axis in ties.gathered and is_presumed and any(longer.open_gaps()):
        return trial
    if all(_agree(longer, trial, result) for result in results):
        return longer
    names = listing(sorted(v.name for v in alone.variables & ties.graph.leaves))
    term = f"an axis of length {length}" + (f" (of {names})" if names != "none" else "")
    if is_presumed and (is_sound or length == time):
        trial.notes.append(f"A sum or look-up over {term} is taken to run over time.")
        return trial
    if is_sound:
        raise refusal(
            next(iter(horizon.axes)),
            f"each step reads {term}, which may or may not get longer with time. {BUILD_IT}",
        )
    return longer


def _keeps_its_past(trial: Stretching, fitted: Variable) -> bool:
    longer = trial(fitted)
    past = past_of(trial.values(longer), trial.growing_axes(longer))
    return disagreement(past, trial.values(fitted), [fitted], trial.graph.leaves) is None


def _agree(first: Stretching, second: Stretching, fitted: Variable) -> bool:
    if first(fitted) in first.gaps:
        return False
    without, with_it = first.values(first(fitted)), second.values(second(fitted))
    return disagreement(without, with_it, [fitted], first.graph.leaves) is None


def _refuse_flattened_panels(longer: Stretching) -> None:
    """Refuse a flattened table in which more rows would be more groups rather than more time."""
    ties, labels = longer.ties, longer.bound.data.labels
    for slowest, faster in ties.merged:
        if slowest not in longer.growth or faster in longer.growth:
            continue
        slow, fast = (Growth(ties, {axis: 1}, by_ties_alone=True) for axis in (slowest, faster))
        has_effects = not slow.variables.isdisjoint(ties.graph.random)
        has_values = fast.meets(ties.counted) or any(v.owner is None for v in fast.variables)
        if not is_time(slow, labels) and (is_time(fast, labels) or (has_effects and has_values)):
            raise ModelError(
                "The model flattens a table whose first axis may be groups rather than time, so "
                f"steps= cannot tell what its next rows are. {BUILD_IT}"
            )
