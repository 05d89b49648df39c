"""The simulator of a lowered graph, which PyMC models and ``from_dynamics`` share."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_confreg.arrays import Array, lanes_first, lanes_last
from pymc_confreg.compilation.faults import with_faults_shown
from pymc_confreg.compilation.fusing import fused, storing_less
from pymc_confreg.compilation.graph import Program, Value, Varies, ancestors, widen
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.compilation.operations import spread
from pymc_confreg.compilation.stepping import Stepping, stepping
from pymc_confreg.draws import Draws, flat_draws, repeats_in
from pymc_confreg.errors import ModelError
from pymc_confreg.layout.limits import Limits
from pymc_confreg.simulators.function import Parameters
from pymc_confreg.simulators.protocol import ExitFinder, Pair, Simulator
from pymc_confreg.threads import on_threads
from pymc_confreg.trace import Trace

_VALUES_AT_ONCE = 1 << 21
_CACHED_VALUES = 1 << 17
_TABLE_VALUES = 1 << 24
# A table may be larger if it spares each trajectory far more work, as a GP's factor does.
_COSTLY_TABLE_VALUES = 1 << 26
_COSTLY_RATIO = 2
_WATCHED_WHOLE = 50


class Parameter(Value):
    """A variable of the trace, with its value in every draw."""

    def __init__(self, name: str, table: Array) -> None:
        super().__init__(widen(table[0])[..., None], Varies.BY_DRAW)
        self.name, self.table = name, table


class GraphSimulator(Simulator):
    """Runs a lowered graph. What depends on the draw alone is worked out once per draw, beforehand.

    ``notes`` are added to the trace's own assumptions. The other keywords are the protocol's.
    """

    def __init__(
        self,
        values: Mapping[str, Value],
        outputs: xr.Dataset,
        trace: Trace,
        *,
        notes: Sequence[str] = (),
        fresh: Sequence[str] = (),
        history: xr.Dataset | None = None,
        block_size: int = Simulator.block_size,
    ) -> None:
        self.outputs = outputs
        self.names = list(values)
        self.assumptions = (*notes, *trace.assumptions)
        self.fresh = tuple(fresh)
        self.history = history
        self.block_size = block_size

        is_tabled = functools.partial(_is_tabled, n_draws=trace.n_draws)
        results = with_faults_shown(list(values.values()))
        tabled = [value for value in ancestors(values.values(), is_tabled) if is_tabled(value)]
        # Tables that only say which draws are invalid have no convergence to check.
        inputs = list(dict.fromkeys([*tabled, *filter(is_tabled, ancestors(results, is_tabled))]))
        self.program = fused(Program(inputs, results))
        self._narrower: dict[tuple[str, ...], GraphSimulator] = {}
        self.tables = _tabulate(inputs, trace.n_draws)
        if (posterior := trace.posterior) is not None:
            self.draws = Draws(
                posterior["chain"].values,
                posterior["draw"].values,
                _watched(tabled, self.tables[: len(tabled)]),
                identity={str(p.name): p.table for p in _parameters(tabled)},
                trace_repeats=repeats_in(posterior),
            )

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        """Make one trajectory for each draw."""
        paths = _joined(self.program, self.tables, index, rng)
        return dict(zip(self.names, map(lanes_first, paths), strict=True))

    def narrowed(self, names: Collection[str]) -> Simulator:
        """Skip the arithmetic of the other outputs, and do not store them."""
        kept = tuple(name for name in self.names if name in names)
        if len(kept) == len(self.names):
            return self
        if kept not in self._narrower:
            narrower = copy.copy(self)
            narrower.names = list(kept)
            narrower.outputs = self.outputs[list(kept)]
            narrower.program = storing_less(self.program.giving(self._slots(kept)))
            narrower._narrower = {}
            self._narrower[kept] = narrower
        return self._narrower[kept]

    def exit_finder(self, limits: Limits) -> ExitFinder | None:
        """Test the limits inside the loops, if all outputs come straight from compiled ones."""
        plan = stepping(self.program, self._slots(limits.names), limits)
        return functools.partial(_first_exits, plan, self.tables) if plan else None

    def _slots(self, names: Sequence[str]) -> list[int]:
        return [self.program.outputs[self.names.index(name)] for name in names]

    def pair(self, other: Simulator) -> Pair:
        """Share the noise, in blocks that neither program cuts into pieces."""
        pair = super().pair(other)
        programs = [one.program for one in (self, other) if isinstance(one, GraphSimulator)]
        return replace(pair, block_size=min(pair.block_size, *map(_piece_size, programs)))


def _piece_size(program: Program) -> int:
    return max(1, _VALUES_AT_ONCE // program.largest)


def _is_tabled(value: Value, n_draws: int) -> bool:
    if isinstance(value, Parameter):
        return True
    if value.varies != Varies.BY_DRAW or isinstance(value.probe, tuple) or not _is_compact(value):
        return False
    if value.size * n_draws <= _TABLE_VALUES:
        return True
    largest = max(source.size for source in ancestors([value]) if source.varies == Varies.BY_DRAW)
    return value.size * n_draws <= _COSTLY_TABLE_VALUES and largest >= _COSTLY_RATIO * value.size


def _is_compact(value: Value) -> bool:
    """Rule out a view that repeats a smaller value: that one is cheaper to look up."""
    return value.probe.dtype != object and not (
        0 in value.probe.strides[:-1] and value.size > max(v.size for v in value.inputs)
    )


def _pieces(
    program: Program, tables: Sequence[Array], index: Array, rng: Any
) -> Iterator[list[Array]]:
    """Run a program on some draws, few enough at a time to bound memory."""
    lanes = _piece_size(program)
    for start in range(0, len(index), lanes):
        chosen = index[start : start + lanes]
        inputs = [np.ascontiguousarray(lanes_last(widen(table[chosen]))) for table in tables]
        yield [spread(result, len(chosen)) for result in program(inputs, rng, len(chosen))]


def _joined(program: Program, tables: Sequence[Array], index: Array, rng: Any) -> list[Array]:
    """Run a program on some draws, and put its pieces together."""
    pieces = zip(*_pieces(program, tables, index, rng), strict=True)
    return [parts[0] if len(parts) == 1 else np.concatenate(parts, -1) for parts in pieces]


def _first_exits(
    plan: Stepping, tables: Sequence[Array], index: Array, rng: np.random.Generator
) -> Array | None:
    return plan.first_exits(_joined(plan.program, tables, index, rng))


def _parameters(values: Sequence[Value]) -> list[Parameter]:
    return [value for value in ancestors(values) if isinstance(value, Parameter)]


def per_draw[T](values: Sequence[Value], n_draws: int, then: Callable[..., T]) -> Iterator[T]:
    """Compute values that involve no noise, for a few draws at a time. Yield ``then(*arrays)``, with draws first."""
    parameters = _parameters(values)
    program, tables = Program(parameters, values), [parameter.table for parameter in parameters]
    lanes = max(
        1, min(_VALUES_AT_ONCE // program.largest, max(32, _CACHED_VALUES // program.largest))
    )

    def piece(start: int) -> T:
        (results,) = _pieces(program, tables, np.arange(start, min(start + lanes, n_draws)), None)
        return then(*map(lanes_first, results))

    return on_threads(piece, range(0, n_draws, lanes))


def at_draws(values: Sequence[Value], index: Array, rng: np.random.Generator) -> list[Array]:
    """Compute values for a few draws together, with the draws first."""
    parameters = _parameters(values)
    tables = [parameter.table for parameter in parameters]
    return list(map(lanes_first, _joined(Program(parameters, values), tables, index, rng)))


def _tabulate(values: Sequence[Value], n_draws: int) -> list[Array]:
    tables: dict[Value, Array] = {
        value: value.table for value in values if isinstance(value, Parameter)
    }
    if computed := [value for value in values if value not in tables]:
        tables |= {
            value: np.empty((n_draws, *value.shape), value.probe.dtype) for value in computed
        }
        start = 0
        # Copies, since a view of a few entries would keep all of its piece alive.
        for piece in per_draw(computed, n_draws, lambda *arrays: [np.array(x) for x in arrays]):
            for value, rows in zip(computed, piece, strict=True):
                # A later draw may be NaN where the first is a whole number.
                tables[value] = tables[value].astype(
                    np.result_type(tables[value], rows), copy=False
                )
                tables[value][start : start + len(rows)] = rows
            start += len(piece[0])
    return [tables[value] for value in values]


def _watched(tabled: Sequence[Value], tables: Sequence[Array]) -> dict[str, Array]:
    """Choose the quantities whose convergence is checked.

    Small parameters are checked whole. Of a large one, such as a latent series, a forecast reads
    little (its last state), and trajectories depend on the draw only through what they read.
    """
    watched = {}
    for i, (value, table) in enumerate(zip(tabled, tables, strict=True)):
        parameters = _parameters([value])
        large = [parameter for parameter in parameters if parameter.size > _WATCHED_WHOLE]
        if value.size < sum(parameter.size for parameter in large):
            name = " and ".join(str(parameter.name) for parameter in large)
            watched[f"{name} ({i})" if name in watched else name] = table
            parameters = [parameter for parameter in parameters if parameter not in large]
        watched |= {str(parameter.name): parameter.table for parameter in parameters}
    return watched


class UserCode:
    """Lowers functions that users write in PyTensor for one draw, with ``p`` for the posterior's variables."""

    def __init__(self, posterior: xr.Dataset | None) -> None:
        self.posterior = xr.Dataset() if posterior is None else posterior
        self.lower = Lowering(bind=self.bind)
        self.p = Parameters([str(name) for name in self.posterior], self._parameter)

    def _parameter(self, name: str) -> Variable:
        table = flat_draws(self.posterior[name])
        return self.symbol(Parameter(name, table), widen(table[0]).dtype)

    def symbol(self, value: Value, dtype: Any = float) -> Variable:
        """Make a PyTensor variable that stands for a value."""
        variable = pt.tensor(dtype=np.dtype(dtype).name, shape=value.shape)
        self.lower.known[variable] = value
        return variable

    def forget_noise(self) -> None:
        """Make a distribution that is used again, in another function, give noise of its own."""
        self.lower = Lowering(
            {v: value for v, value in self.lower.known.items() if v.owner is None}, self.bind
        )

    def bind(self, variable: Variable) -> Value | None:
        """Refuse the variables of a model; lower all others as they are defined."""
        if variable.name and variable.owner and isinstance(variable.owner.op, RNGConsumerOp):
            raise ModelError(
                f"The function uses the model's variable {variable.name!r}, which would be drawn "
                f"from its prior. Write p[{variable.name!r}] for its posterior draws, and .dist() "
                "for noise."
            )
        return None


def as_tensor(item: Any) -> Variable:
    """Read a number, an array, or a list that may hold PyTensor variables."""
    item = item.tolist() if isinstance(item, np.ndarray) and item.dtype == object else item
    if isinstance(item, list | tuple) and any(
        isinstance(entry, Variable | list | tuple) for entry in item
    ):
        return pt.stack([as_tensor(entry) for entry in item])
    return item if isinstance(item, Variable) else pt.as_tensor(widen(item))
