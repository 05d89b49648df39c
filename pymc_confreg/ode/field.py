"""A vector field ``f(y, t, p)``, traced once and cut at its switches."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.graph import Value, constant, elementwise, join
from pymc_confreg.compilation.lowering import Lowering
from pymc_confreg.errors import ConfregError, LimitError, ModelError, listing
from pymc_confreg.ode.code import Code, along, flat, placeholders, size_of
from pymc_confreg.ode.events import Kind
from pymc_confreg.ode.reading import by_state
from pymc_confreg.ode.switches import Cutter
from pymc_confreg.simulators.compiled import as_tensor
from pymc_confreg.simulators.function import Parameters
from pymc_confreg.simulators.tracing import traced

MAX_DIMENSION = 200


def _check_argument_order(f: Callable[..., Any]) -> None:
    """Refuse ``solve_ivp``'s order, which with one state would run and solve another equation."""
    names = list(inspect.signature(f).parameters)
    if names[:1] in (["t"], ["time"]) and names[1:2] in (["y"], ["x"], ["u"], ["z"], ["state"]):
        raise ModelError(
            f"f takes ({', '.join(names)}), but is called as f(y, t, p). Put the state first."
        )


def _count_states(y_shape: tuple[int, ...], states: Sequence[str] | None) -> int:
    if len(y_shape) > 1 or y_shape == (0,):
        raise ConfregError(
            f"y0 must be a number or a vector; it has shape {y_shape}. Flatten it, and reshape "
            "inside f."
        )
    d = int(np.prod(y_shape))
    if d > MAX_DIMENSION:
        raise LimitError(f"An ODE may have up to {MAX_DIMENSION} states; this has {d}.")
    if states is not None and len(states) != d:
        raise ConfregError(f"states has {len(states)} names, but y0 has {d} values. Name each.")
    return d


class Field:
    """Traces ``f``. ``shape_of(name)`` gives the shape of a parameter that it asks for.

    Attributes
    ----------
    names : list of str
        The parameters that it reads, with those that are ``fitted`` first.
    inputs : list of Variable
        y, t, the modes of the switches and the parameters.
    kinds : ndarray
        The :class:`Kind` of each watched quantity, the switches' first.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        y_shape: tuple[int, ...],
        states: Sequence[str] | None,
        names: list[str],
        shape_of: Callable[[str], Any],
        fitted: Collection[str] = (),
    ) -> None:
        self.d = _count_states(y_shape, states)
        self.y, self.t = pt.tensor(shape=(self.d,), dtype="float64"), pt.dscalar()
        p = Parameters(
            names,
            lambda name: pt.tensor(shape=shape_of(name), dtype="float64"),
            "params or the trace",
        )
        rate = self._traced(f, p, states)
        self.names = sorted(p.used, key=lambda name: name not in fitted)
        self.parameters = [p.used[name] for name in self.names]
        self.fitted = [p.used[name] for name in self.names if name in fitted]
        example = Lowering(placeholders([self.y, self.t, *self.parameters]))
        if (given := example(rate).shape) != (self.d,):
            raise ModelError(
                f"f must return {self.d} rates, one for each state; it returned {given[0]}."
            )

        cutter = Cutter(self.y, self.t, lambda variable: example(variable).shape)
        self.rate = pt.specify_shape(cutter.cut(rate), (self.d,))
        self.switches = [one for one in cutter.watched if one.mode is not None]
        self.watched = [*self.switches, *(one for one in cutter.watched if one.mode is None)]
        self.inputs = [self.y, self.t, *(one.mode for one in self.switches), *self.parameters]
        self.is_forced = self.t in graph_inputs([self.rate])
        example = Lowering(placeholders(self.inputs))
        sizes = [example(one.quantity).size for one in self.watched]
        self.kinds: Array = np.repeat([one.kind for one in self.watched], sizes).astype(np.int64)

    def _traced(
        self, f: Callable[..., Any], p: Parameters, states: Sequence[str] | None
    ) -> Variable:
        _check_argument_order(f)

        def call() -> dict[str, Variable]:
            rates = f(self.y, self.t, p)
            rates = by_state("f", rates, states) if isinstance(rates, Mapping) else rates
            return {"rate": as_tensor(rates).astype("float64").flatten()}

        try:
            rate = traced("f", call)["rate"]
        except ConfregError:
            raise
        except (TypeError, IndexError, ValueError) as error:
            raise ModelError(
                f"f(y, t, p) must be written in PyTensor, with pt.where for if and np.where: {error}"
            ) from error
        own = [self.y, self.t, *p.used.values()]
        strays = [v for v in graph_inputs([rate]) if v not in own and not isinstance(v, Constant)]
        if strays:
            named = listing([v.name for v in strays if v.name] or ["a random variable"])
            raise ModelError(f"f uses {named} directly. Pass it in params, and read it as p[name].")
        return rate

    def taylor(self, y0: Value, t0: float, parameters: list[Value], order: int) -> Value:
        """Lower the solution's derivatives at the start, shaped (order + 1, d)."""
        derivatives = [self.y, self.rate]
        direction = self.y.type()
        for _ in range(order - 1):
            slope = along(derivatives[-1], [self.y, self.t], [direction, pt.ones((), "float64")])
            derivatives.append(graph_replace(slope, {direction: self.rate}, strict=False))
        given = dict(zip(self.parameters, parameters, strict=True))
        lower = Lowering({self.y: y0.reshape([self.d]), self.t: constant(t0), **given})
        for kind, quantity, mode in self.switches:
            level = pt.floor(quantity) if kind == Kind.FLOOR else quantity > 0
            lower.known[mode] = elementwise(np.multiply, lower(level), 1.0)
        return join([lower(derivative).expand(0) for derivative in derivatives], 0)

    def rate_code(self, width: int) -> Code:
        """Make code for the rates, and their slopes by y, t and the fitted parameters."""
        return Code(self.inputs, self.rate, [self.y, self.t, *self.fitted], width)

    def watch_code(self) -> Code | None:
        """Make code for the watched quantities, if there are any."""
        quantities = flat([one.quantity.astype("float64") for one in self.watched])
        return Code(self.inputs, quantities, [], 1) if len(self.kinds) else None

    def switch_code(self) -> Code | None:
        """Make code for the switches' quantities with their slopes, if there are any."""
        quantities = flat([one.quantity for one in self.switches])
        by = [self.y, self.t, *self.fitted]
        has_modes = size_of([one.mode for one in self.switches]) > 0
        return Code(self.inputs, quantities, by, 1) if has_modes else None
