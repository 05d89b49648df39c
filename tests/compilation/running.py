"""Running one function of PyTensor variables by our compiler, in each setting, and by PyTensor."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from pymc_confreg.compilation.graph import Program, ancestors, placeholder, widen
from pymc_confreg.compilation.inlining import Inliner
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.operations import spread
from pymc_confreg.compilation.recurrence import Loop
from pymc_confreg.compilation.reference import Reference

# All rewrites of the default mode, without the wait for a compiler.
PYTENSOR = Mode(linker="py", optimizer="fast_run").excluding("fusion", "inplace", "BlasOpt")
# An exponential multiplies the rounding of its argument by that argument, which is up to 800.
ROUNDINGS = 1000
SETTINGS = ("as written", "flattened", "NumPy loop", "compiled loop")


def symbols(arrays):
    """Make a variable for each array, whose first axis counts cases."""
    return [pt.tensor(dtype=array.dtype.name, shape=array.shape[1:]) for array in arrays]


def by_case(evaluate, arrays):
    results = [evaluate(*map(np.asarray, case)) for case in zip(*arrays, strict=True)]
    return [np.array(column) for column in zip(*results, strict=True)]


def by_pytensor(function, arrays):
    inputs = symbols(arrays)
    compiled = pytensor.function(inputs, function(*inputs), mode=PYTENSOR, on_unused_input="ignore")
    with np.errstate(all="ignore"):
        return by_case(compiled, arrays)


def by_reference(function, arrays):
    inputs = symbols(arrays)
    outputs = [*map(Inliner(), function(*inputs))]

    def evaluate(*case):
        return [*map(Reference(given=dict(zip(inputs, case, strict=True))), outputs)]

    return by_case(evaluate, arrays)


def in_a_loop(function, inputs):
    """Apply a function to the states of a scan, which hold floats from the second step on."""
    n_results = len(function(*inputs))
    paths = pytensor.scan(
        lambda *states: [*(state.copy() for state in states), *function(*states)],
        outputs_info=[*inputs, *[None] * n_results],
        n_steps=2,
        return_updates=False,
    )
    return [path[-1] for path in paths[len(inputs) :]]


def by_lowering(function, arrays, setting):
    inputs = symbols(arrays)
    outputs = in_a_loop(function, inputs) if "loop" in setting else function(*inputs)
    if setting == "flattened":
        outputs = [*map(Inliner(), outputs)]
    lanes = [np.moveaxis(widen(array), 0, -1) for array in arrays]
    given = [placeholder(array[..., :1]) for array in lanes]
    values = [*map(Lowering(dict(zip(inputs, given, strict=True))), outputs)]
    for loop in (v.operation for v in ancestors(values) if isinstance(v.operation, Loop)):
        if setting == "NumPy loop":
            loop.roller = None
        else:
            assert loop.roller, "the step was not unrolled"
    results = Program(given, values)(lanes)
    return [np.moveaxis(spread(result, len(arrays[0])), -1, 0) for result in results]


def assert_same_values(names, ours, theirs, floor):
    """Allow rounding in PyTensor's type, relative to a value or to ``floor`` if that is larger."""
    faults = []
    for name, a, b in zip(names, ours, theirs, strict=True):
        assert a.shape == b.shape, name
        rounding = ROUNDINGS * float(np.finfo(b.dtype).eps) if b.dtype.kind == "f" else 0
        wrong = ~np.isclose(a, b.astype(float), rounding, rounding * floor, equal_nan=True)
        if wrong.any():
            faults.append(f"{name}: {a[wrong][0]} for {b[wrong][0]} at {np.argwhere(wrong)[0]}")
    assert not faults, "\n".join(faults)
