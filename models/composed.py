"""Random time-series models, and a judge of their forecasts that shares no code with the library.

The right forecast is the model built on more rows, evaluated by PyTensor at the same posterior
draw, with the same future innovations and observations. ``python -m benchmarks.composed`` runs it.
"""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.mode import Mode

import pymc_confreg as cr
from models import composed_pieces as pieces
from models.composed_pieces import GRID, Builder, Frame, Tensor

Route = Literal["steps", "future"]
Verdict = Literal["right", "refused", "wrong", "crashed"]
ROUTES: tuple[Route, ...] = ("steps", "future")

SOURCES = (
    pieces.SOURCES
    | pieces.LATENTS
    | pieces.NUMPY_SEASONS
    | pieces.IRREGULAR
    | pieces.ACAUSAL
    | pieces.PANELS
)
# With the first sigma a forecast is its mean. With the second, noise has to feed back too.
NEGLIGIBLE, NOISY = 1e-9, 0.5
TOLERANCE = 1e-6
N_PATHS, N_COMPARED = 64, 3
# Each bound on standard normal shocks is passed by chance less than once in 1e10 times.
LEAST_SD, MOST_SD, LARGEST_SHOCK = 0.4, 1.8, 7.5


@dataclass(frozen=True)
class Feedback:
    """How past observations enter the mean."""

    kind: str
    lags: int
    held_in: str  # "sliced data", "own data" or "numpy lags"
    trimmed: bool  # whether the first rows of the time axis serve only as lags


@dataclass(frozen=True)
class Recipe:
    """A model at any length. Each term of its mean is a source followed by filters."""

    frame: Frame
    terms: tuple[tuple[str, ...], ...]
    feedback: Feedback | None
    sigma: float
    full_trace: bool  # whether the trace has the data and the Deterministic

    def has_answer(self, route: Route) -> bool:
        """Say whether what the route is given determines a forecast."""
        sources = [term[0] for term in self.terms]
        if any(source in pieces.ACAUSAL for source in sources):
            return False
        return route == "future" or not any(_needs_future(self.frame, s) for s in sources)

    @property
    def pieces(self) -> set[str]:
        """The names of all that it is made of."""
        names = {name for term in self.terms for name in term}
        names |= {f"clock {self.frame.clock}", f"labels {self.frame.labels}"}
        if self.frame.groups:
            names.add("panel")
        if self.feedback:
            names |= {self.feedback.kind, self.feedback.held_in}
        return names

    def __str__(self) -> str:
        mean = " + ".join(" > ".join(term) for term in self.terms)
        return f"{mean}; {self.feedback or 'no feedback'}; sigma {self.sigma:g}; {self.frame}"


@dataclass(frozen=True)
class Outcome:
    """What came of one forecast."""

    recipe: Recipe
    route: Route
    verdict: Verdict
    detail: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        seed = self.recipe.frame.seed
        return f"seed {seed}, {self.route}=: {self.verdict}. {self.detail}\n    {self.recipe}"


def compose(seed: int) -> Recipe:
    """Choose a model at random."""
    rng = np.random.default_rng([seed, 0])
    frame = _choose_frame(seed, rng)
    terms = [_choose_term(frame, rng) for _ in range(rng.integers(1, 4))]
    if frame.groups and rng.random() < 0.7:
        terms.append((_pick(rng, pieces.PANELS),))
    if rng.random() < 0.08:
        terms.append((_pick(rng, pieces.ACAUSAL),))
    if rng.random() < 0.06:
        terms.append((_pick(rng, pieces.IRREGULAR),))
    feedback = _choose_feedback(frame, rng) if rng.random() < 0.35 else None
    noisy = rng.random() < (0.5 if feedback else 0.15)
    sigma = NOISY if noisy else NEGLIGIBLE
    return Recipe(frame, tuple(terms), feedback, sigma, full_trace=rng.random() < 0.5)


def _pick(rng: np.random.Generator, options: Iterable) -> Any:
    listed = list(options)
    return listed[rng.integers(len(listed))]


def _choose_frame(seed: int, rng: np.random.Generator) -> Frame:
    """Choose sizes, often such that two of them coincide."""
    period = _pick(rng, [3, 4, 5, 7, 12])
    fitted = int(rng.integers(7, 41))
    if rng.random() < 0.3:
        fitted = _pick(rng, [n for n in range(period, 41, period) if n >= 7][:4])
    steps = int(rng.integers(1, fitted + 4))
    if rng.random() < 0.3:
        steps = _pick(rng, [1, fitted, min(period, fitted)])
    groups = 0
    if rng.random() < 0.2:
        groups = _pick(rng, [2, 3, period, fitted])
    labels = ["years", "D", "W", "MS"]
    if not groups:  # in a panel, only dims can tell which axis is time
        labels += ["none"] * 3
    chosen = _pick(rng, labels)
    clocks = ["arange", "shape", "numpy", "data"]
    if chosen != "none":
        clocks.append("dim_length")
    time_axis = int(rng.integers(2)) if groups else 0
    return Frame(seed, fitted, steps, period, groups, time_axis, _pick(rng, clocks), chosen)


def _needs_future(frame: Frame, source: str) -> bool:
    if source in pieces.NUMPY_SEASONS:
        return frame.fitted < 3 * frame.period
    return source in pieces.IRREGULAR


def _choose_term(frame: Frame, rng: np.random.Generator) -> tuple[str, ...]:
    sources = [*pieces.SOURCES, *pieces.LATENTS, *["innovations"] * 5]
    if frame.period < frame.fitted:  # else the season's index is a straight line
        sources += pieces.NUMPY_SEASONS
    source = _pick(rng, sources)
    if _needs_future(frame, source):
        return (source,)  # a filter could hide the unknown rows
    depth = _pick(rng, [1, 1, 2] if source == "innovations" else [0, 0, 0, 1, 1, 2])
    return (source, *(_pick(rng, pieces.FILTERS) for _ in range(depth)))


def _choose_feedback(frame: Frame, rng: np.random.Generator) -> Feedback:
    kinds = ["AR", "AR matrix", "nonlinear AR", "threshold AR"]
    kinds += ["VAR"] * 3 if frame.groups else ["AR", "smoothing", "shifted smoothing", "ARMA"]
    kind = _pick(rng, kinds)
    any_order = _pick(rng, [1, 1, 2, 3])
    lags = {"smoothing": 1, "shifted smoothing": 0, "ARMA": 1}.get(kind, any_order)
    held_in = _pick(rng, ["sliced data", "own data", "numpy lags"])
    trimmed = lags > 0 and not frame.groups and rng.random() < 0.3
    return Feedback(kind, lags, held_in, trimmed)


def _coords(recipe: Recipe, rows: int) -> dict[str, Any]:
    frame = recipe.frame
    if frame.labels == "none":
        return {}
    coords: dict[str, Any] = {"time": 1980 + np.arange(rows)}
    if frame.labels != "years":
        start = pd.Timestamp("2021-01-01") + pd.Timedelta(days=37 * frame.seed % 1000)
        coords["time"] = pd.date_range(start, periods=rows, freq=frame.labels)
    if recipe.feedback and recipe.feedback.trimmed:
        coords["later"] = coords["time"][recipe.feedback.lags :]
    if frame.groups:
        coords["group"] = [f"g{i}" for i in range(frame.groups)]
    return coords


def _observations(recipe: Recipe, future: np.ndarray | None, rows: int) -> np.ndarray:
    """Return the record, lags included, with time first. Zeros stand for an unknown future."""
    frame, feedback = recipe.frame, recipe.feedback
    earlier = feedback.lags if feedback and not feedback.trimmed else 0
    across = (frame.groups,) if frame.groups else ()
    past = np.random.default_rng([frame.seed, 2]).normal(1, 2, (earlier + frame.fitted, *across))
    if future is None:
        return np.concatenate([past, np.zeros((rows - frame.fitted, *across))])
    return np.concatenate([past, np.moveaxis(future, frame.time_axis, 0)])


def _sum_of_terms(recipe: Recipe, b: Builder) -> Tensor:
    frame = recipe.frame

    def by_group() -> Tensor:
        return pt.expand_dims(b.parameter(frame.groups, dims="group"), frame.time_axis)

    total = by_group() if frame.groups else b.parameter()
    for source, *filters in recipe.terms:
        series = SOURCES[source](b)
        for name in filters:
            series = pieces.FILTERS[name](b, series)
        if frame.groups and source not in pieces.PANELS:
            series = by_group() * pt.expand_dims(series, 1 - frame.time_axis)
        total = total + series
    return total


def _lagged(feedback: Feedback, b: Builder, record: np.ndarray, dims: Any) -> list[Any]:
    """Return the observations at lags 0, 1, ..., as data or as NumPy arrays."""
    windows = [slice(feedback.lags - lag or None, -lag or None) for lag in range(feedback.lags + 1)]
    indices = [(slice(None),) * b.frame.time_axis + (window,) for window in windows]
    if feedback.held_in == "numpy lags":
        return [record[index] for index in indices]
    if feedback.held_in == "own data":
        return [pm.Data(f"lag{k}", record[index], dims=dims) for k, index in enumerate(indices)]
    on_the_axis = feedback.trimmed or not feedback.lags
    whole = pm.Data("record", record, dims=b.dims() if on_the_axis else None)
    return [whole[index] for index in indices]


def build(recipe: Recipe, rows: int, future: np.ndarray | None = None) -> Builder:
    """Build the model on ``rows`` rows; it is the result's ``model``.

    Given the ``future`` observations it is the oracle, whose statistics keep their fitted values.
    """
    frame, feedback = recipe.frame, recipe.feedback
    record = np.moveaxis(_observations(recipe, future, rows), 0, frame.time_axis)
    with pm.Model(coords=_coords(recipe, rows)):
        b = Builder(frame, rows, keep_statistics=future is not None)
        mean = _sum_of_terms(recipe, b)
        dims = b.dims(panel=frame.groups > 0)
        if feedback and feedback.trimmed:
            mean = mean[feedback.lags :]
            dims = b.dims(time="later")
        if feedback:
            lagged = _lagged(feedback, b, record, dims)
            mean = pieces.FEEDBACKS[feedback.kind](b, mean, [pt.as_tensor(y) for y in lagged])
            observed = lagged[0]
        elif b.rng.random() < 0.3:
            observed = pm.Data("record", record, dims=dims)
        else:
            observed = record
        mean = pm.Deterministic("mu", mean, dims=dims)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=observed, dims=dims)
    b.draws["sigma"] = np.full(GRID, recipe.sigma)
    return b


def evaluate(model: pm.Model, points: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Return the model's mean at each point, by PyTensor's plain Python code."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        mode = Mode(linker="py", optimizer=None)
        mean = pytensor.function(model.free_RVs, model["mu"], mode=mode, on_unused_input="ignore")
        return np.array([mean(*(point[v.name] for v in model.free_RVs)) for point in points])


def _point(fitted: Builder, index: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {name: draws[index] for name, draws in fitted.draws.items()}


def _dataset(model: pm.Model, arrays: dict[str, Any], leading: tuple[str, ...] = ()) -> xr.Dataset:
    dataset = xr.Dataset()
    for name, values in arrays.items():
        unnamed = [f"{name}_dim_{i}" for i in range(np.ndim(values) - len(leading))]
        dims = (*leading, *model.named_vars_to_dims.get(name, unnamed))
        dataset[name] = (dims, values)
    coords = {dim: model.coords.get(dim, range(size)) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords({dim: pd.Index(labels) for dim, labels in coords.items()})


def make_trace(recipe: Recipe, fitted: Builder) -> xr.Dataset | xr.DataTree:
    """Make up a posterior; for some recipes, with all else that ``pm.sample`` stores."""
    model = fitted.model
    if not recipe.full_trace:
        return _dataset(model, fitted.draws, ("chain", "draw"))
    means = evaluate(model, [_point(fitted, index) for index in np.ndindex(GRID)])
    draws = fitted.draws | {"mu": means.reshape(*GRID, *means.shape[1:])}
    observed = model.rvs_to_values[model["y"]]
    constants = {v.name: v.get_value() for v in model.data_vars if v is not observed}
    groups = {
        "posterior": _dataset(model, draws, ("chain", "draw")),
        "observed_data": _dataset(model, {"y": observed.eval(mode="FAST_COMPILE")}),
        "constant_data": _dataset(model, constants),
    }
    return xr.DataTree.from_dict(groups)


def _shock_fault(name: str, shocks: np.ndarray) -> str | None:
    """Say how values, with paths first, fail to be fresh standard normals."""
    spread = shocks.std(axis=0)
    if not np.abs(shocks).max() < LARGEST_SHOCK:
        return f"{name} has a shock of {np.abs(shocks).max():.3g} sd."
    if spread.min() < LEAST_SD or spread.max() > MOST_SD:
        return f"The shocks of {name} have sd from {spread.min():.3g} to {spread.max():.3g}."
    if len(np.unique(shocks.round(12))) < 0.99 * shocks.size:
        return f"The shocks of {name} repeat."
    return None


def find_fault(recipe: Recipe, fitted: Builder, paths: xr.Dataset) -> str | None:
    """Say how simulated paths differ from the longer model, if they do."""
    frame = recipe.frame
    rows = frame.fitted + frame.steps
    coords = _coords(recipe, rows)
    new: dict[str, np.ndarray] = {}
    for name in _requested(recipe, fitted):
        dims = fitted.model.named_vars_to_dims.get(name, ())
        if not set(dims) <= set(paths[name].dims):
            return f"{name} has dims {paths[name].dims}, not {dims}."
        new[name] = paths[name].transpose("sample", *dims, ...).values
        expected = [frame.groups if dim == "group" else frame.steps for dim in dims or ["time"]]
        if list(new[name].shape[1:]) != expected:
            return f"{name} has shape {new[name].shape[1:]}, not {expected}."
        for dim, size in zip(dims, expected, strict=False):
            if not paths.get_index(dim).equals(pd.Index(coords[dim][-size:])):
                return f"The labels of {dim} are not those of the longer model."

    origins = (paths["chain"].values, paths["draw"].values)
    values = {name: draws[origins] for name, draws in fitted.draws.items()}
    for name, law in fitted.latents.items():
        values[name] = np.concatenate([values[name], new[name]], axis=1 + law.axis)
        series = np.moveaxis(values[name], 1 + law.axis, 1)
        shocks = (series[:, 1:] - law.memory * series[:, :-1]) / law.scale
        if fault := _shock_fault(name, shocks[:, -frame.steps :]):
            return fault
    if "mu" in new and (fault := _shock_fault("y", (new["y"] - new["mu"]) / recipe.sigma)):
        return fault

    forecast = new.get("mu", new["y"])
    for path in range(N_COMPARED):
        if path == 0 or recipe.feedback:
            oracle = build(recipe, rows, future=new["y"][path]).model
        [mean] = evaluate(oracle, [{name: value[path] for name, value in values.items()}])
        right = mean.take(range(-frame.steps, 0), axis=frame.time_axis)
        error = np.abs(forecast[path] - right)
        close = error <= TOLERANCE * (1 + np.abs(right))
        if not close.all():
            step = np.nonzero(~close)[frame.time_axis].min() + 1
            return f"Path {path} is off by up to {error.max():.3g}, from step {step}."
    return None


def _requested(recipe: Recipe, fitted: Builder) -> list[str]:
    """Return the variables from which all future noise can be read."""
    names = ["y", *fitted.latents]
    if recipe.sigma == NOISY:
        names.append("mu")
    return names


def judge(recipe: Recipe, route: Route) -> Outcome:
    """Forecast a recipe's model by one route, and compare with the oracle."""
    frame = recipe.frame
    fitted = build(recipe, frame.fitted)
    trace = make_trace(recipe, fitted)
    options: dict[str, Any] = {"steps": frame.steps, "data": fitted.futures or None}
    if route == "future":
        options = {"future": build(recipe, frame.fitted + frame.steps).model}
    if frame.groups:
        options["time_dim"] = "time"
    try:
        simulator = cr.from_pymc(trace, fitted.model, _requested(recipe, fitted), **options)
        paths = cr.simulate(simulator, N_PATHS, random_seed=frame.seed, cores=1, progressbar=False)
    except cr.ConfregError as error:
        return Outcome(recipe, route, "refused", str(error), traceback.format_exc())
    except Exception as error:
        return Outcome(recipe, route, "crashed", repr(error), traceback.format_exc())
    if not recipe.has_answer(route):
        return Outcome(recipe, route, "wrong", "It was answered, but has no answer.")
    if fault := find_fault(recipe, fitted, paths):
        return Outcome(recipe, route, "wrong", fault)
    return Outcome(recipe, route, "right")
