"""Regions that users bring: limits, constraints, and what must happen when."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.layout.cells import Layout
from pymc_confreg.layout.reading import read_limits
from pymc_confreg.regions.intervals import Intervals
from pymc_confreg.regions.protocol import Region, any_by


@dataclass(frozen=True, eq=False)
class Band:
    """Limits, ends included, that a trajectory has to keep at every step.

    Parameters
    ----------
    lower, upper : number, array_like, Series, DataArray, or a mapping of them by variable, optional
        Labelled limits are matched by label. A side or variable that is left out has no limit.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> cr.certify(noise, cr.Band(upper=4.0), random_seed=1).delta < 0.001
    True
    """

    lower: Any = None
    upper: Any = None
    name = "limits"

    def __post_init__(self) -> None:
        if self.lower is None and self.upper is None:
            raise ConfregError("A Band needs lower, upper or both.")

    @property
    def is_by_variable(self) -> bool:
        """Whether the limits name their variables, and so cannot fall on one that was not meant."""
        return all(isinstance(side, Mapping | None) for side in (self.lower, self.upper))

    @property
    def variables(self) -> list[str]:
        """The names that the limits are given by."""
        sides = (side for side in (self.lower, self.upper) if isinstance(side, Mapping))
        return [name for side in sides for name in side]

    def bind(self, layout: Layout, unjudged: bool | None = None) -> Region:
        """Spread the limits over the cells of a simulator. They judge every step."""
        lower = read_limits(layout, self.lower, -np.inf, "lower")
        upper = read_limits(layout, self.upper, np.inf, "upper")
        if (lower > upper).any():
            crossed = [name for name, rows in layout.rows.items() if (lower > upper)[rows].any()]
            raise ConfregError(
                f"lower is above upper for {listing(crossed)}. The order is Band(lower, upper)."
            )
        return Intervals.between(lower, upper, layout.integer)


@dataclass(frozen=True, eq=False)
class Verdicts(Region):
    """A region known only by a test of trajectories. After loading from a file, even the test is gone."""

    judges_steps: ClassVar[bool] = False

    cells: int
    test: Callable[[Array], Array] | None = None

    def scores(self, values: Array) -> Array:
        """Refuse: a test has no scale."""
        raise ConfregError(
            "A Constraint has no scale to calibrate. Use a Band, or a region from "
            "confidence_region."
        )

    def at(self, threshold: Array) -> Region:
        """Return the one member."""
        return self

    def outside(self, values: Array) -> Array:
        """Run the test."""
        if self.test is None:
            raise ConfregError(
                "A saved Constraint keeps only its name and certificate. Make the Constraint again."
            )
        return self.test(values)

    def pieces(self) -> tuple[Array, Array]:
        """Return no edges."""
        return np.full((self.cells, 1), -np.inf), np.full((self.cells, 1), np.inf)

    def widths(self) -> Array:
        """Return NaN: the size is unknown."""
        return np.full(self.cells, np.nan)


class Constraint:
    """Any safe set, given by a function.

    Parameters
    ----------
    fn : callable
        Gets a Dataset of trajectories with a leading ``sample`` dimension, and returns True where
        they are safe: for each trajectory, or for each of its steps, all of which then have to be.
    name : str, optional
        Shown in reports; by default the function's.

    Examples
    --------
    >>> noise = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 10)))
    >>> total = cr.Constraint(lambda paths: paths["y"].sum("time") < 12, name="total under 12")
    >>> cr.certify(noise, total, random_seed=1).delta < 0.001
    True
    """

    is_by_variable = True

    def __init__(self, fn: Callable[[xr.Dataset], Any], name: str | None = None) -> None:
        if not callable(fn):
            raise ConfregError(
                f"Constraint takes a function of the paths; got {type(fn).__name__}."
            )
        self.fn, self.name = fn, name or getattr(fn, "__name__", "constraint")

    def __repr__(self) -> str:
        return f"Constraint({self.name!r})"

    def bind(self, layout: Layout, unjudged: bool | None = None) -> Region:
        """Make the test for a simulator's cells.

        Questions about single steps pass ``unjudged``: what holds at steps that the function says
        nothing of.
        """
        return Verdicts(layout.size, lambda values: self._outside(layout, values, unjudged))

    def _outside(self, layout: Layout, values: Array, unjudged: bool | None) -> Array:
        paths, n = layout.dataset(values, "sample"), values.shape[1]
        safe = self.fn(paths)
        if isinstance(safe, xr.Dataset):
            safe = safe.to_dataarray()
        if not isinstance(safe, xr.DataArray):
            safe = np.asarray(safe)
            alike = [
                v.dims[: safe.ndim] for v in paths.values() if v.shape[: safe.ndim] == safe.shape
            ]
            safe = xr.DataArray(safe, dims=alike[0] if alike else None)
        if safe.dtype != bool or safe.sizes.get("sample") != n:
            raise ConfregError(
                f"Constraint {self.name!r} must return booleans with one row per trajectory, "
                f"shaped (sample,) or (sample, time); for {n} trajectories it gave {safe.dtype} "
                f"of shape {safe.shape}."
            )
        if any(paths.sizes.get(dim, size) != size for dim, size in safe.sizes.items()):
            safe = safe.reindex(
                {d: paths[d] for d in safe.indexes if d in paths.indexes},
                fill_value=unjudged is not False,
            )
        outside = np.empty(values.shape, dtype=bool)
        for name, rows in layout.rows.items():
            sizes = {**layout.outputs[name].sizes, "sample": n}
            own = safe.variable.all([dim for dim in safe.dims if safe.sizes[dim] != sizes.get(dim)])
            outside[rows] = ~own.set_dims(sizes).values.reshape(-1, n)
            if layout.time_dim(name) not in own.dims:
                if unjudged is not None:
                    raise ConfregError(
                        f"{self.name!r} judges whole trajectories, but this question is about "
                        "their steps. Return one boolean for each step, shaped (sample, time)."
                    )
                # A verdict on a whole trajectory falls at its end.
                outside[rows] &= (layout.step[rows] == layout.step[rows].max())[:, None]
        return outside


type Condition = Band | Constraint | Callable[[xr.Dataset], Any]


def _as_question(condition: Condition) -> Band | Constraint:
    return condition if isinstance(condition, Band | Constraint) else Constraint(condition)


class _Reach(Constraint):
    def __init__(self, goal: Condition, avoid: Condition | None) -> None:
        self.goal, self.avoid = _as_question(goal), None if avoid is None else _as_question(avoid)
        self.name = f"reach {self.goal.name}" + (
            f" avoiding {self.avoid.name}" if self.avoid else ""
        )

        self.is_by_variable = all(part.is_by_variable for part in (self.goal, self.avoid) if part)

    def bind(self, layout: Layout, unjudged: bool | None = None) -> Region:
        if unjudged is False:
            raise ConfregError(
                "A goal, or a set to avoid, must be about single steps. Nest no eventually or "
                "reach_avoid."
            )
        if layout.clock.any():
            raise ConfregError(
                "Reaching a goal needs variables on one time dimension. Choose them with var_names."
            )
        goal, avoid = self.goal.bind(layout, False), self.avoid and self.avoid.bind(layout, False)
        n_steps = int(layout.step.max()) + 1
        moment = layout.group * n_steps + layout.step

        def holds(region: Region, values: Array) -> Array:
            return ~any_by(region.outside(values), moment, layout.n_groups * n_steps).reshape(
                layout.n_groups, n_steps, -1
            )

        def test(values: Array) -> Array:
            reached = np.logical_or.accumulate(holds(goal, values), axis=1)
            failed = np.zeros_like(reached)
            if avoid:
                failed = holds(avoid, values)
                failed[:, 1:] &= ~reached[:, :-1]
            failed[:, -1] |= ~reached[:, -1]
            return failed.reshape(-1, values.shape[1])[moment]

        return Verdicts(layout.size, test)


def always(safe: Condition) -> Band | Constraint:
    """Ask that a condition holds at every step.

    Parameters
    ----------
    safe : Band, Constraint or callable
        A function gets a Dataset of trajectories and returns booleans shaped (sample, time).

    Returns
    -------
    Band or Constraint

    Examples
    --------
    >>> cr.always(cr.Constraint(lambda paths: paths["y"] > 0, "positive"))
    Constraint('positive')
    """
    return _as_question(safe)


def eventually(goal: Condition) -> Constraint:
    """Ask that a condition holds at some step.

    Parameters
    ----------
    goal : Band, Constraint or callable
        A function gets a Dataset of trajectories and returns booleans shaped (sample, time).

    Returns
    -------
    Constraint

    Examples
    --------
    >>> coins = cr.from_function(None, lambda params, rng, size: rng.random((size, 3)))
    >>> round(cr.certify(coins, cr.eventually(cr.Band(upper=0.5)), random_seed=1).delta, 2)
    0.13
    """
    return _Reach(goal, None)


def reach_avoid(goal: Condition, avoid: Condition) -> Constraint:
    """Ask that a goal is reached, with a bad set not entered before or at that step.

    Parameters
    ----------
    goal, avoid : Band, Constraint or callable
        The set to reach, and the set to stay out of. A function returns True inside its set.

    Returns
    -------
    Constraint

    Examples
    --------
    >>> walk = cr.from_function(None, lambda params, rng, size: rng.normal(size=(size, 50)).cumsum(axis=1))
    >>> up_first = cr.reach_avoid(cr.Band(lower=2), cr.Band(upper=-2))
    >>> round(cr.certify(walk, up_first, random_seed=1).delta, 1)
    0.5
    """
    return _Reach(goal, avoid)
