"""The Runge–Kutta solve as a PyTensor operation: its gradient, its numba form and its lowering."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pymc_confreg.arrays import Array
from pymc_confreg.caching import source_version
from pymc_confreg.compilation import operations as ops
from pymc_confreg.compilation.backend import numba_njit, register_funcify_and_cache_key
from pymc_confreg.compilation.graph import Value, apply, constant, required
from pymc_confreg.compilation.rules.registry import lower_operation
from pymc_confreg.errors import ModelError
from pymc_confreg.forecasting.growth import Axis, Ties, connect
from pymc_confreg.ode.control import Failure
from pymc_confreg.ode.linking import by_name, solve_once
from pymc_confreg.ode.population import DOSE_INPUTS
from pymc_confreg.ode.problem import Problem, describe_failure
from pymc_confreg.ode.reading import DOSE_COLUMNS, check_doses, check_subjects, check_times
from pymc_confreg.ode.schedule import SUBJECT

# One solve in so many is done again by the other method, up to a few of those that come together.
_CHECKED_SHARE, _MOST_CHECKED = 128, 4
# They may differ by this share of each state's peak. If they do not, steps are refined so often.
_AGREEMENT, _REFINEMENTS, _REFINING = 1e-3, 2, 1e-2


class Solve(Op):
    """From y0 and the parameters of each row, or of all; the times; their subjects; and the doses.

    It gives the solution (row, state), its derivatives (row, state, column), and the columns of
    each dose's time, amount and duration.
    """

    def __init__(self, problem: Problem, is_population: bool) -> None:
        self.problem = problem
        self.is_population = is_population
        self.step_error = problem.control.rtol

    def __str__(self) -> str:
        return "ODESolve"

    def make_node(self, *inputs: Variable) -> Apply:
        """Declare the outputs."""
        shape = (inputs[1].type.shape[0], self.problem.task.d)
        outputs = [
            pt.tensor(dtype="float64", shape=shape),
            pt.tensor(dtype="float64", shape=(*shape, None)),
            pt.tensor(dtype="int64", shape=(None, DOSE_INPUTS)),
        ]
        return Apply(self, inputs, outputs)

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Solve."""
        given, times, subjects, doses = inputs
        subjects = np.broadcast_to(subjects, times.shape)
        check_subjects(np.append(subjects, doses[:, SUBJECT]))
        solved = self.problem.solve(given[None], times[None], subjects[None], doses[None])
        outputs[0][0] = solved.values[0, :, :, 0].copy()
        outputs[1][0], outputs[2][0] = solved.values[0], solved.dose_columns

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        """Weigh the sensitivities. What was taken for data has none, and gets NaN."""
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("cr.ode.solve has first derivatives only.")
        given, times, subjects, doses = inputs
        task = self.problem.task
        by_row = (cotangents[0][:, :, None] * outputs[1]).sum(axis=1)
        in_all = by_row.sum(axis=0, keepdims=True)
        own = by_row if self.is_population else in_all
        last = 1 + task.by_start + task.by_parameters
        by_given = pt.full_like(given, np.nan)
        if task.by_start:
            by_given = by_given[:, : task.d].set(own[:, 1 : 1 + task.d])
        if task.by_parameters:
            fitted = slice(task.d, task.d + task.by_parameters)
            by_given = by_given[:, fitted].set(own[:, 1 + task.by_start : last])
        by_doses = pt.full_like(doses, np.nan)
        if task.by_doses:
            dosed = doses[:, SUBJECT].astype("int64")
            by_regimen = in_all
            if not task.shares_doses:
                count = 1 + pt.concatenate([subjects.astype("int64"), dosed]).max()
                by_regimen = pt.zeros((count, by_row.shape[1]))[subjects.astype("int64")].inc(
                    by_row
                )
            picked = pt.where(outputs[2] > 0, by_regimen[dosed[:, None], outputs[2]], np.nan)
            by_doses = by_doses[:, :DOSE_INPUTS].set(picked)
        return [by_given, grad_not_implemented(self, 1, times), subjects.zeros_like(), by_doses]


@register_funcify_and_cache_key(Solve)
def _numba_solve(op: Solve, **_: Any) -> tuple[Any, str | None]:
    problem = op.problem
    task, control, kinds, atol = problem.task, problem.control, problem.kinds, problem.atol
    codes = [code or problem.codes[0] for code in problem.codes]
    names = ["solver", *(f"{i}_{code.name}" for i, code in enumerate(codes))]
    symbols = (f"pymc_confreg_{name}" for name in names)
    addresses = by_name(dict(zip(symbols, problem.addresses, strict=True)))

    @numba_njit
    def solve(given: Array, times: Array, subjects: Array, doses: Array) -> tuple[Array, ...]:
        own = np.empty(len(times))
        for row in range(len(times)):
            own[row] = subjects[min(row, len(subjects) - 1)]
        inputs = (given.copy(), times.copy(), own, doses.copy())
        result, _, columns = solve_once(
            addresses(), task, control, kinds.copy(), atol.copy(), *inputs
        )
        return result[:, :, 0].copy(), result, columns

    described = f"{names} {task} {control} {kinds.tolist()} {atol.tolist()}"
    key = hashlib.sha256(f"{described} {source_version(__name__)}".encode()).hexdigest()
    return solve, key if all(code.source for code in codes) else None


@dataclass
class _Solutions(ops.Operation):
    """Solves for each lane, and checks a few against finer solves by the implicit method alone."""

    problem: Problem

    def __call__(self, given: Array, times: Array, subjects: Array, doses: Array) -> Array:
        lanes = ops.widest([given, times, subjects, doses])
        subjects = np.broadcast_to(subjects, (len(times), subjects.shape[-1]))
        inputs = [np.moveaxis(ops.spread(x, lanes), -1, 0) for x in (given, times, subjects, doses)]
        some = np.arange(0, lanes, _CHECKED_SHARE)[:_MOST_CHECKED]
        problem = self.problem
        for _ in range(1 + _REFINEMENTS):
            solved = problem.solve(*inputs)
            if (chattering := solved.reports[:, 0] == Failure.CHATTERS).any():
                raise ModelError(f"A solve fails {describe_failure(solved.reports[chattering][0])}")
            values = solved.values[..., 0]
            other = problem.finer(_REFINING)
            other = replace(other, task=other.task._replace(is_always_implicit=1))
            exact = other.solve(*(x[some] for x in inputs)).values[..., 0]
            peaks = np.fmax.reduce(np.abs(exact), axis=1, keepdims=True)
            starts = np.abs(inputs[0][some, :, : values.shape[2]])
            error = np.abs(values[some] - exact) / np.fmax(peaks, starts)
            if not (error > _AGREEMENT).any():
                return np.moveaxis(values, 0, -1)
            problem = problem.finer(_REFINING)
        raise ModelError(
            f"Two solvers differ by {np.nanmax(error):.2g} of a state's size, even at "
            f"rtol={problem.control.rtol / _REFINING:g}, as they do for a chaotic system. Shorten "
            "the time."
        )


@lower_operation.register
def _lower(op: Solve, node: Apply, *inputs: Value) -> list[Value]:
    given, times, subjects, doses = inputs
    task, t0 = op.problem.task, op.problem.control.t0
    check_times(times.data, t0, op.is_population)
    check_subjects(subjects.data)
    if op.is_population and not given.shape[0] == times.size == subjects.size:
        raise ModelError(
            f"There are {times.size} times but {subjects.size} subjects. Give each time its subject."
        )
    is_known = [not task.by_doses >> i & 1 for i in range(len(DOSE_COLUMNS))]
    check_doses(doses.data, is_known, t0, task.d)
    solutions = apply(_Solutions(op.problem.without_gradient()), *inputs)
    return [required(solutions), constant(np.nan), constant(0)]


@connect.register
def _along_its_times(op: Solve, node: Apply, ties: Ties) -> None:
    time = Axis(node.outputs[0])
    by_row = node.inputs[:3] if op.is_population else node.inputs[1:2]
    for variable in (*by_row, node.outputs[1]):
        ties.tie(time, Axis(variable))
    ties.integrated.add(time)
    ties.unknown_axes.add(Axis(node.outputs[0], 1))
