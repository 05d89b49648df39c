"""Calling the Runge–Kutta solver by its address.

It is compiled once for all fields. Code that called it directly would hold a copy, and every PyMC
model would optimise that copy anew.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.caching import keep_on_disk
from pymc_confreg.ode.control import Control
from pymc_confreg.ode.population import Task, dose_columns, solve_rows

_VECTOR, _MATRIX = types.float64[::1], types.float64[:, ::1]
_ARGUMENTS = (
    types.UniTuple(types.int64, 3),
    numba.typeof(Task(*[0] * len(Task._fields))),
    numba.typeof(Control(*[0.0] * len(Control._fields))),
    types.int64[::1],
    *(_VECTOR, _MATRIX, _VECTOR, _VECTOR, _MATRIX, types.float64[:, :, ::1], _VECTOR),
)
# What a report holds: the failure, its time and its subject.
REPORT_SIZE = 3


@functools.cache
def solver() -> Any:
    """Compile the solver, or load it."""
    compiled = CFunc(solve_rows, (_ARGUMENTS, types.void), {}, {"error_model": "numpy"})
    keep_on_disk(compiled, solve_rows).compile()
    return compiled


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    assert tuple(arguments) == _ARGUMENTS

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.void(types.int64, arguments), generate


def by_name(addresses: dict[str, int]) -> Any:
    """Make a function for numba that gives some addresses. Code that calls it can be cached."""
    for name, address in addresses.items():
        binding.add_symbol(name, address)
    result = types.UniTuple(types.int64, len(addresses))

    @intrinsic
    def look_up(_: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.FunctionType(ir.VoidType(), [])
            found = [cgutils.get_or_insert_function(builder.module, kind, n) for n in addresses]
            numbers = [builder.ptrtoint(function, ir.IntType(64)) for function in found]
            return context.make_tuple(builder, result, numbers)

        return result(), generate

    return look_up


@subroutine(allocates=True)
def solve_once(
    addresses: tuple[int, ...],
    task: Task,
    control: Control,
    kinds: Array,
    atol: Array,
    given: Array,
    times: Array,
    subjects: Array,
    doses: Array,
) -> tuple[Array, Array, Array]:
    """Return the result and report of :func:`solve_rows`, and the columns of each dose."""
    columns, n_columns = dose_columns(task, doses)
    result, report = np.empty((len(times), task.d, n_columns)), np.zeros(REPORT_SIZE)
    problem = (addresses[1:], task, control, kinds, atol)
    _call(addresses[0], (*problem, given, times, subjects, doses, result, report))
    return result, report, columns


@kernel
def solve_each(
    addresses: tuple[int, ...],
    task: Task,
    control: Control,
    kinds: Array,
    atol: Array,
    given: Array,
    times: Array,
    subjects: Array,
    doses: Array,
) -> tuple[Array, Array, Array]:
    """Do as :func:`solve_once` for each entry along the first axis of the last four arrays."""
    columns, n_columns = dose_columns(task, doses[0])
    results = np.empty((len(given), times.shape[1], task.d, n_columns))
    reports = np.zeros((len(given), REPORT_SIZE))
    problem = (addresses[1:], task, control, kinds, atol)
    for i in range(len(given)):
        inputs = (given[i], times[i], subjects[i], doses[i])
        _call(addresses[0], (*problem, *inputs, results[i], reports[i]))
    return results, reports, columns
