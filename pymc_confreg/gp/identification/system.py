"""A system identified from its record."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, LimitError, check_count
from pymc_confreg.gp.identification import regression
from pymc_confreg.gp.identification.candidates import Structure
from pymc_confreg.gp.identification.model import Record
from pymc_confreg.gp.identification.reading import (
    Table,
    Units,
    as_table,
    check_size,
    names_of,
    read_tables,
    standard_record,
)
from pymc_confreg.gp.identification.search import Findings, search
from pymc_confreg.gp.identification.trials import without_held_back
from pymc_confreg.seeds import Seed, read_seed
from pymc_confreg.threads import one_blas_thread

MAX_STATES = 12
_SHORTEST_RUN = 20
# The measurements of each output that fitting needs, and that judging the fit needs.
_FEWEST_FITTED = 45
_FEWEST_HELD_BACK = 10
# In sds of the output.
_POOR_RMSE = 0.4
# In degrees of freedom of Student's t.
_HEAVY_TAILS = 4


@dataclass(frozen=True, eq=False, repr=False)
class IdentifiedSystem:
    """What :func:`identify` learned. Print it for its report, and simulate it with :func:`from_gp`.

    Attributes
    ----------
    delays : ndarray
        The dead time, in rows, that was taken out of each input.
    has_feedthrough : bool
        Whether an input shows in the outputs of its own row.
    has_feedback : bool
        Whether the inputs follow the outputs, as in a record taken under a controller.
    output_names, input_names : list
        The names of the columns, if they had any.
    """

    findings: Findings
    outputs: Units
    inputs: Units
    delays: Array
    has_feedthrough: bool
    has_feedback: bool
    output_names: list[Any]
    input_names: list[Any]
    last_record: Table

    @property
    def n_states(self) -> int:
        """The number of hidden states in the best of the models."""
        return self.findings.members[0].model.n_states

    @property
    def report(self) -> pd.DataFrame:
        """A row for each output, in its own units.

        ``rmse`` is the error of free runs over the rows that were held back from fitting, and
        ``linear_rmse`` that of the best linear model. ``sd`` is the record's own. ``sensor_sd`` is
        the measurement noise, and ``unexplained_sd`` the part of the error that the models' own
        spread did not cover, which trajectories get as well.
        """
        findings = self.findings
        noise = np.mean([member.model.sensor_variance for member in findings.members], axis=0)
        columns = {
            "rmse": findings.rmse,
            "linear_rmse": findings.linear_rmse,
            "sd": 1,
            "sensor_sd": np.sqrt(noise),
            "unexplained_sd": findings.discrepancy.sd,
        }
        in_units = {name: values * self.outputs.sd for name, values in columns.items()}
        return pd.DataFrame(in_units, index=self.output_names or None).rename_axis("output")

    @property
    def remarks(self) -> list[str]:
        """What the fit found that a user should know."""
        remarks = []
        if self.has_feedthrough:
            remarks.append(
                "An input is taken to act on the outputs of its own row. If a controller computed it "
                "from them, identify the system with feedthrough=False."
            )
        elif self.has_feedback:
            remarks.append(
                "The record's inputs follow its outputs, as under a controller. They are taken to "
                "act no sooner than the next row; if they act at once, pass feedthrough=True."
            )
        if any(shape.freedom < _HEAVY_TAILS for shape in self.findings.noise_shapes):
            remarks.append(
                "The record has outliers or sudden errors, so trajectories get heavy-tailed noise. "
                "If they are glitches that will not recur, set them to NaN."
            )
        if self.findings.diverges:
            remarks.append("Free runs over the record diverge: the system is not stable by itself.")
        elif self.delays.size and (self.findings.rmse > 1).any():
            remarks.append("Free runs over the held-back rows were worse than the record's mean.")
        return remarks

    def __repr__(self) -> str:
        kinds = [
            f"{member.model.n_states} ({'linear' if member.model.is_linear else 'GP'})"
            for member in self.findings.members
        ]
        lines = [f"Identified system: a mixture of models with hidden states {', '.join(kinds)}."]
        if self.delays.any():
            lines.append(f"Dead times of the inputs, in rows: {self.delays.tolist()}.")
        table = self.report.to_string(float_format="{:.3g}".format)
        return "\n".join([*lines, "Free runs over held-back rows:", table, *self.remarks])


def identify(
    y: Any,
    u: Any = None,
    *,
    n_states: int | None = None,
    feedthrough: bool | None = None,
    random_seed: Seed = 0,
) -> IdentifiedSystem:
    """Learn a system with hidden states from noisy measurements of its outputs.

    Models with a GP transition, process noise and sensor noise are fitted to the first three
    quarters of each record and run free over all of it. The best few are mixed and fitted to the
    whole. The mixture's error on the last quarter is never above a linear model's.

    Parameters
    ----------
    y : array_like, DataFrame, or a list of them
        The outputs, one evenly spaced row for each time. A list holds several records. NaN marks
        what was not measured.
    u : array_like, DataFrame, or a list of them, optional
        The inputs, row for row with ``y``. pandas labels are matched.
    n_states : int, optional
        The number of hidden states. By default it is chosen.
    feedthrough : bool, optional
        Whether an input acts on the outputs of its own row. By default it does if it shows there
        and no controller is found, since a controller's input shows there too.
    random_seed : int or Generator

    Returns
    -------
    IdentifiedSystem

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> u, x = rng.normal(size=200), np.zeros(200)
    >>> for k in range(199):
    ...     x[k + 1] = 0.8 * x[k] + np.tanh(u[k])
    >>> system = cr.gp.identify(x + rng.normal(0, 0.1, 200), u, n_states=1)
    >>> system.report["sensor_sd"].round(1).item()
    0.1
    >>> cr.simulate(cr.from_gp(system, steps=30, inputs=np.ones(30)), 100)["y"].shape
    (100, 30, 1)
    """
    if n_states is not None and (n_states := check_count("n_states", n_states)) > MAX_STATES:
        raise LimitError(f"n_states may be up to {MAX_STATES}; got {n_states}.")
    seed, y, u = read_seed(random_seed), as_table(y), as_table(u)
    output_names, input_names = names_of(y), names_of(u)
    tables = read_tables(y, u, output_names, input_names)
    check_size(tables)
    outputs = Units.of(np.vstack([table.y for table in tables]), "y", output_names)
    inputs = Units.of(np.vstack([table.u for table in tables]), "u", input_names)

    def record_with(delays: Array) -> Record:
        record = standard_record(tables, outputs, inputs, delays, _SHORTEST_RUN)
        _check_measured(record)
        return record

    def system_with(delays: Array, has_feedback: bool) -> IdentifiedSystem:
        record = record_with(delays)
        # Under feedback an input shows in its own row because it was computed from that row.
        is_found = not has_feedback and regression.has_feedthrough(record)
        has_feedthrough = is_found if feedthrough is None else bool(feedthrough)
        return IdentifiedSystem(
            search(record, Structure(has_feedthrough, has_feedback, n_states), seed),
            outputs,
            inputs,
            delays,
            has_feedthrough,
            has_feedback,
            output_names,
            input_names,
            tables[-1],
        )

    with one_blas_thread():
        undelayed = np.zeros(len(inputs.mean), dtype=int)
        plain = record_with(undelayed)
        feedback = regression.feedback(plain)
        if feedback is regression.Feedback.ALL and not feedthrough:
            raise ConfregError(
                "An input is an exact function of the outputs, as under a controller with a fixed "
                "set-point, so the record cannot show what that input does. Record the machine "
                "while the set-point moves. If there was no controller, pass feedthrough=True."
            )
        has_feedback = bool(feedback)
        best = system_with(undelayed if feedthrough else regression.dead_times(plain), has_feedback)
        # Dead times come from linear regressions, which a very nonlinear system can mislead.
        if best.delays.any() and (best.findings.rmse > _POOR_RMSE).any():
            other = system_with(undelayed, has_feedback)
            best = min(best, other, key=lambda system: np.square(system.findings.rmse).sum())
    return best


def _check_measured(record: Record) -> None:
    fitted = (~np.isnan(without_held_back(record).y)).sum(axis=0)
    held_back = (~np.isnan(record.y)).sum(axis=0) - fitted
    if fitted.min() < _FEWEST_FITTED or held_back.min() < _FEWEST_HELD_BACK:
        raise ConfregError(
            f"Each output needs {_FEWEST_FITTED} measurements in the first three quarters of the "
            f"records and {_FEWEST_HELD_BACK} in the last; one has {fitted.min()} and one "
            f"{held_back.min()}. Bring a longer record, or leave that output out."
        )
