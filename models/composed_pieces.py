"""The pieces from which ``models.composed`` makes time-series models.

A source makes a series, a filter turns one into another, and a feedback reads past observations.
Random choices never depend on the number of rows, so a longer model extends a shorter one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor
from pytensor.tensor.interpolate import interp
from pytensor.tensor.signal import convolve1d

# Chains and draws of a made-up trace.
GRID = (2, 4)
# A latent series ends this far from its prior, so that one that restarts is seen.
FAR = 25.0


@dataclass(frozen=True)
class Frame:
    """The sizes of a model, and its habits of writing."""

    seed: int
    fitted: int
    steps: int
    period: int
    groups: int  # 0 for a single series
    time_axis: int
    clock: str
    labels: str  # a pandas frequency, "years", or "none"


@dataclass(frozen=True)
class Latent:
    """A free variable along time: ``value[t] = memory * value[t - 1] + scale * shock``."""

    axis: int = 0
    memory: float = 0.0
    scale: float = 1.0


class Builder:
    """Adds variables to the model in context, and makes up their fitted draws.

    With ``keep_statistics``, means and the like are taken over the fitted rows alone.
    """

    def __init__(self, frame: Frame, rows: int, keep_statistics: bool) -> None:
        self.frame = frame
        self.rows = rows
        self.keep_statistics = keep_statistics
        self.model = pm.modelcontext(None)
        self.rng = np.random.default_rng([frame.seed, 1])
        self.draws: dict[str, np.ndarray] = {}
        self.latents: dict[str, Latent] = {}
        self.futures: dict[str, np.ndarray] = {}

    def name(self, stem: str) -> str:
        """Return an unused name."""
        return f"{stem}{len(self.model.named_vars)}"

    def dims(self, panel: bool = False, time: str = "time") -> tuple[str, ...] | None:
        """Return the dims of a series or a panel, if the model has any."""
        if self.frame.labels == "none":
            return None
        if not panel:
            return (time,)
        return ("group", time) if self.frame.time_axis else (time, "group")

    def noise(self, *shape: int) -> np.ndarray:
        """Return irregular values for all rows, past and future."""
        return self.rng.normal(size=(self.frame.fitted + self.frame.steps, *shape))

    def parameter(self, *shape: int, dims: str | None = None) -> Tensor:
        """Add a real parameter."""
        name = self.name("b")
        self.draws[name] = self.rng.normal(size=GRID + shape)
        return pm.Normal(name, shape=shape, dims=dims)

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        """Add a bounded parameter."""
        name = self.name("r")
        self.draws[name] = self.rng.uniform(low, high, size=GRID + shape)
        return pm.Uniform(name, low, high, shape=shape)

    def data(self, values: np.ndarray, dims: tuple[str, ...] | None = None) -> Tensor:
        """Add known inputs, given for all rows with time first."""
        name = self.name("x")
        axis = dims.index("time") if dims else 0
        self.futures[name] = np.moveaxis(values[self.frame.fitted :], 0, axis)
        return pm.Data(name, np.moveaxis(values[: self.rows], 0, axis), dims=dims)

    def covariate(self) -> Tensor:
        """Add an irregular known input."""
        return self.data(1 + self.noise(), self.dims())

    def latent(self, law: Latent, panel: bool = False) -> str:
        """Make up the draws of a free variable along time, and return its name."""
        name = self.name("e")
        shape = [self.frame.groups] if panel else []
        shape.insert(law.axis, self.frame.fitted)
        start = FAR if law.memory else 0.0
        self.draws[name] = start + law.scale * self.rng.normal(size=(*GRID, *shape))
        self.latents[name] = law
        return name

    def past(self, series: Tensor) -> Tensor:
        """Return the rows from which a statistic is taken."""
        return series[: self.frame.fitted] if self.keep_statistics else series

    @cached_property
    def length(self) -> Tensor | int:
        """The number of rows, as the model's author writes it."""
        if self.frame.clock == "shape":
            return self.covariate().shape[0]
        if self.frame.clock == "dim_length":
            return self.model.dim_lengths["time"]
        if self.frame.clock == "data":
            return self.time.shape[0]
        return self.rows

    @cached_property
    def time(self) -> Tensor:
        """The row numbers, as the model's author writes them."""
        if self.frame.clock == "numpy":
            return pt.as_tensor(np.arange(self.rows))
        if self.frame.clock == "data":
            return self.data(np.arange(self.frame.fitted + self.frame.steps), self.dims())
        return pt.arange(self.length)


def _scan(step: Callable, sequences: list, start: list, others: list) -> Tensor:
    return pytensor.scan(step, sequences, start, others, return_updates=False)


def _zero() -> Tensor:
    return pt.zeros((), dtype="float64")


def _standardised(b: Builder) -> Tensor:
    x = b.covariate()
    return b.parameter() * (x - b.past(x).mean()) / b.past(x).std()


def _min_max(b: Builder) -> Tensor:
    x = b.covariate()
    low = b.past(x).min()
    return b.parameter() * (x - low) / (b.past(x).max() - low)


def _knots(b: Builder) -> np.ndarray:
    """Return four times, of which some may lie in the future."""
    return np.sort(b.rng.uniform(0, b.frame.fitted + b.frame.steps, size=4))


def _changepoints(b: Builder) -> Tensor:
    return pt.maximum(b.time[:, None] - _knots(b), 0) @ b.parameter(4) / 10


def _week(b: Builder) -> Tensor:
    if b.rng.random() < 0.3:
        return pt.concatenate([pt.zeros(1), b.parameter(b.frame.period - 1)])
    return b.parameter(b.frame.period)


def _repeats(b: Builder) -> int:
    """Return how many periods cover the rows. One alone would not show that it repeats."""
    return max(2, -(-b.rows // b.frame.period))


def _cut(b: Builder, series: Tensor) -> Tensor:
    fits = isinstance(b.length, int) and b.length == _repeats(b) * b.frame.period
    return series if fits else series[: b.length]


def _reshaped_season(b: Builder) -> Tensor:
    table = pt.zeros((_repeats(b), b.frame.period)) + _week(b)
    return _cut(b, table.reshape((-1,)))


def _scanned_season(b: Builder) -> Tensor:
    return _scan(lambda i, s: s[i % b.frame.period], [b.time], [None], [_week(b)])


def _fourier(b: Builder) -> Tensor:
    angles = 2 * np.pi * b.time[:, None] * np.array([1.0, 2.0]) / b.frame.period
    return pt.concatenate([pt.sin(angles), pt.cos(angles)], axis=1) @ b.parameter(4)


def _numpy_fourier(b: Builder) -> Tensor:
    angles = 2 * np.pi * np.arange(b.rows) / b.frame.period
    return pt.dot(np.column_stack([np.sin(angles), np.cos(angles)]), b.parameter(2))


def _extent(b: Builder) -> dict:
    """Return the keyword that sizes a latent series. Some authors leave out dims they have."""
    use_dims = b.rng.random() < 0.8
    if use_dims and b.dims():
        return {"dims": b.dims()}
    return {"shape": (b.length,)}


def _innovations(b: Builder) -> Tensor:
    extent = _extent(b)
    return pm.Normal(b.latent(Latent()), **extent)


def _random_walk(b: Builder) -> Tensor:
    extent = _extent(b)
    name = b.latent(Latent(memory=1.0, scale=0.3))
    return pm.GaussianRandomWalk(name, sigma=0.3, init_dist=pm.Normal.dist(), **extent) / 10


def _autoregression(b: Builder) -> Tensor:
    extent = _extent(b)
    name = b.latent(Latent(memory=0.8, scale=0.3))
    return pm.AR(name, rho=[0.8], sigma=0.3, init_dist=pm.Normal.dist(), **extent) / 10


def _sorted(b: Builder) -> Tensor:
    values = b.noise()
    values[-1] = values.min() - 1  # so that the future moves every row of the past
    return b.parameter() * pt.sort(b.data(values, b.dims()))


Source = Callable[[Builder], Tensor]

SOURCES: dict[str, Source] = {
    "trend": lambda b: b.parameter() * b.time / 10,
    "curved trend": lambda b: b.parameter() * pt.log1p(b.time) + (b.time / 20) ** 2,
    "scaled time": lambda b: b.parameter() * b.time / b.past(b.time).max(),
    "numpy trend": lambda b: b.parameter() * (0.5 + np.arange(b.rows) / 10),
    "changepoints": _changepoints,
    "interp": lambda b: interp(b.time, _knots(b), b.parameter(4)),
    "searchsorted": lambda b: b.parameter(5)[pt.searchsorted(_knots(b), b.time)],
    "covariate": lambda b: b.parameter() * b.covariate(),
    "design matrix": lambda b: b.data(b.noise(3)) @ b.parameter(3),
    "categories": lambda b: b.parameter(3)[b.data(np.digitize(b.noise(), [-0.5, 0.5]), b.dims())],
    "standardised": _standardised,
    "min-max": _min_max,
    "indexed season": lambda b: _week(b)[b.time % b.frame.period],
    "tiled season": lambda b: _cut(b, pt.tile(_week(b), _repeats(b))),
    "joined season": lambda b: _cut(b, pt.concatenate([_week(b)] * _repeats(b))),
    "reshaped season": _reshaped_season,
    "scanned season": _scanned_season,
    "fourier": _fourier,
}
LATENTS: dict[str, Source] = {
    "innovations": _innovations,
    "random walk": _random_walk,
    "latent AR": _autoregression,
}
# These continue by themselves if their period is seen three times.
NUMPY_SEASONS: dict[str, Source] = {
    "numpy season": lambda b: _week(b)[np.arange(b.rows) % b.frame.period],
    "numpy fourier": _numpy_fourier,
}
# Only a longer model can tell how these go on.
IRREGULAR: dict[str, Source] = {
    "numpy covariate": lambda b: b.parameter() * b.noise()[: b.rows],
    "numpy curve": lambda b: b.parameter() * np.sqrt(np.arange(b.rows)),
}
# More rows change the past of these, so they have no forecast.
ACAUSAL: dict[str, Source] = {
    "lead": lambda b: b.parameter() * pt.roll(b.covariate(), -2),
    "reversed": lambda b: b.parameter() * b.covariate()[::-1],
    "backward sum": lambda b: _innovations(b)[::-1].cumsum()[::-1],
    "centred window": lambda b: convolve1d(b.covariate(), b.parameter(3))[1:-1],
    "softmax": lambda b: pt.special.softmax(b.between(0.2, 1) * b.covariate(), axis=0),
    "sort": _sorted,
}


def _panel_walk(b: Builder) -> Tensor:
    name = b.latent(Latent(axis=b.frame.time_axis), panel=True)
    return 0.3 * pm.Normal(name, dims=b.dims(panel=True)).cumsum(axis=b.frame.time_axis)


def _panel_covariate(b: Builder) -> Tensor:
    return b.parameter() * b.data(b.noise(b.frame.groups), b.dims(panel=True))


def _panel_season(b: Builder) -> Tensor:
    phase = b.time % b.frame.period
    if b.frame.time_axis:
        return b.parameter(b.frame.groups, b.frame.period)[:, phase]
    return b.parameter(b.frame.period, b.frame.groups)[phase]


PANELS: dict[str, Source] = {
    "panel walk": _panel_walk,
    "panel covariate": _panel_covariate,
    "panel season": _panel_season,
}


def _lag(b: Builder) -> int:
    return int(b.rng.integers(1, 4))


def _scanned_decay(b: Builder, v: Tensor) -> Tensor:
    return _scan(lambda now, level, rho: rho * level + now, [v], [_zero()], [b.between(0.2, 0.9)])


def _indexing_scan(b: Builder, v: Tensor) -> Tensor:
    return _scan(lambda i, level, whole: 0.7 * level + whole[i], [b.time], [_zero()], [v])


def _decay_matrix(b: Builder, v: Tensor) -> Tensor:
    age = b.time[:, None] - b.time
    return pt.where(age >= 0, b.between(0.2, 0.9) ** pt.abs(age), 0) @ v


def _convolved(b: Builder, v: Tensor) -> Tensor:
    lag = _lag(b)
    end = b.length if b.rng.random() < 0.5 else -lag
    return convolve1d(v, b.between(0, 1, lag + 1), mode="full")[:end]


def _valid_convolution(b: Builder, v: Tensor) -> Tensor:
    lag = _lag(b)
    padded = pt.concatenate([pt.zeros(lag), v])
    return convolve1d(padded, b.between(0, 1, lag + 1), mode="valid")


def _padded(b: Builder, v: Tensor) -> Tensor:
    lag = _lag(b)
    return v + 0.5 * pt.pad(v, (lag, 0), mode="constant")[:-lag]


def _shifted(b: Builder, v: Tensor) -> Tensor:
    lag = _lag(b)
    return pt.set_subtensor(pt.zeros(b.length)[lag:], v[:-lag])


def _lag_matrix(b: Builder, v: Tensor) -> Tensor:
    return v[pt.maximum(b.time[:, None] - np.arange(3), 0)] @ b.between(0, 1, 3)


def _stacked_lags(b: Builder, v: Tensor) -> Tensor:
    lagged = [pt.concatenate([pt.zeros(lag), v[:-lag]]) for lag in (1, 2)]
    return pt.stack([v, *lagged], axis=1) @ b.between(0, 1, 3)


def _fitted_lag(b: Builder, v: Tensor) -> Tensor:
    name = b.name("k")
    b.draws[name] = b.rng.integers(0, 4, size=GRID)
    return v[pt.maximum(b.time - pm.DiscreteUniform(name, 0, 3), 0)]


def _switched(b: Builder, v: Tensor) -> Tensor:
    moment = b.between(0, b.frame.fitted + b.frame.steps)
    return pt.switch(b.time > moment, v, b.parameter() - v)


FILTERS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "cumsum": lambda b, v: 0.3 * v.cumsum(),
    "anchored cumsum": lambda b, v: 0.3 * pt.set_subtensor(v[0], 0).cumsum(),
    "joined cumsum": lambda b, v: pt.concatenate([b.parameter(1), 0.3 * v[:-1]]).cumsum(),
    "triangle": lambda b, v: 0.3 * ((b.time[:, None] >= b.time) @ v),
    "strict triangle": lambda b, v: 0.3 * ((b.time[:, None] > b.time[:-1]) @ v[:-1]),
    "tril": lambda b, v: 0.3 * (pt.tril(pt.ones((b.length, b.length))) @ v),
    "decay matrix": _decay_matrix,
    "scan": _scanned_decay,
    "indexing scan": _indexing_scan,
    "prefix scan": lambda b, v: _scan(lambda i, whole: whole[: i + 1].sum(), [b.time], [None], [v]),
    "convolve": _convolved,
    "valid convolve": _valid_convolution,
    "pad": _padded,
    "set_subtensor": _shifted,
    "diff": lambda b, v: pt.concatenate([pt.zeros(1), pt.diff(v)]),
    "lag matrix": _lag_matrix,
    "stacked lags": _stacked_lags,
    "clipped lag": lambda b, v: v[pt.maximum(b.time - _lag(b), 0)],
    "fitted lag": _fitted_lag,
    "switch in time": _switched,
    "switch on data": lambda b, v: pt.switch(b.covariate() > 1, v, b.parameter()),
    "interaction": lambda b, v: v * b.covariate(),
    "tanh": lambda b, v: pt.tanh(v / 3),
    "softplus": lambda b, v: pt.softplus(v),
    "saturation": lambda b, v: v**2 / (b.between(1, 3) + v**2),
}


def _coefficient(b: Builder, *shape: int) -> Tensor:
    return b.between(0.1, 0.3, *shape)


def _lags(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    return rest + sum(_coefficient(b) * lagged for lagged in y[1:])


def _lag_regression(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    return rest + pt.stack(y[1:], axis=-1) @ _coefficient(b, len(y) - 1)


def _threshold(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    return rest + pt.switch(y[-1] > 0, _coefficient(b), -_coefficient(b)) * y[1]


def _vector_lags(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    groups = b.frame.groups
    for lagged in y[1:]:
        matrix = _coefficient(b, groups, groups) / groups
        rest = rest + (matrix @ lagged if b.frame.time_axis else lagged @ matrix)
    return rest


def _smooth(b: Builder, start: Tensor, series: Tensor) -> Tensor:
    step = lambda seen, level, alpha: alpha * seen + (1 - alpha) * level
    return _scan(step, [series], [start], [b.between(0.2, 0.8)])


def _shifted_smoothing(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    start = b.parameter()
    levels = _smooth(b, start, y[0])
    return rest + pt.concatenate([start[None], levels[:-1]])


def _arma(b: Builder, rest: Tensor, y: list[Tensor]) -> Tensor:
    def step(
        seen: Tensor, before: Tensor, base: Tensor, error: Tensor, phi: Tensor, theta: Tensor
    ) -> tuple[Tensor, Tensor]:
        mean = base + phi * before + theta * error
        return seen - mean, mean

    coefficients = [_coefficient(b), _coefficient(b)]
    return _scan(step, [y[0], y[1], rest], [_zero(), None], coefficients)[1]


# Each takes the rest of the mean and the observations at lags 0, 1, ..., and returns the mean.
FEEDBACKS: dict[str, Callable[[Builder, Tensor, list[Tensor]], Tensor]] = {
    "AR": _lags,
    "AR matrix": _lag_regression,
    "nonlinear AR": lambda b, rest, y: rest + b.parameter() * pt.tanh(y[-1]),
    "threshold AR": _threshold,
    "VAR": _vector_lags,
    "smoothing": lambda b, rest, y: rest + _smooth(b, b.parameter(), y[1]),
    "shifted smoothing": _shifted_smoothing,
    "ARMA": _arma,
}
