"""A Gaussian process with its training data and hyperparameters."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import linalg

from pymc_confreg.arrays import Array, as_floats
from pymc_confreg.draws import Draws
from pymc_confreg.errors import ConfregError, LimitError, check_choice, check_count
from pymc_confreg.gp.basis import Basis
from pymc_confreg.gp.kernels import KERNELS, gram
from pymc_confreg.gp.likelihood import log_marginal
from pymc_confreg.gp.tables import as_rows, column_names, in_order

MAX_EXACT = 5000
MAX_INDUCING = 2000
MEANS = ("zero", "identity", "linear")
KEPT_VALUES = 100_000_000


def training_pairs(
    x: Any, y: Any, kernel: str, mean: str, inducing: int | None
) -> tuple[Array, Array]:
    """Check a training set and its options. Pairs with a gap are left out."""
    check_choice("kernel", kernel, KERNELS)
    check_choice("mean", mean, MEANS)
    x, y = as_rows(x, "x"), as_rows(y, "y")
    if len(x) != len(y):
        raise ConfregError(
            f"There are {len(x)} inputs but {len(y)} targets. Give one row of each per pair."
        )
    whole = ~(np.isnan(x).any(axis=1) | np.isnan(y).any(axis=1))
    x, y = x[whole], y[whole]
    if inducing is None and len(x) > MAX_EXACT:
        raise LimitError(
            f"Exact inference takes up to {MAX_EXACT:,} pairs, not {len(x):,}. Pass inducing=500, "
            "or another count."
        )
    if inducing is not None and check_count("inducing", inducing) > MAX_INDUCING:
        raise LimitError(f"inducing may be up to {MAX_INDUCING:,}; got {inducing:,}.")
    if mean == "identity" and y.shape[1] > x.shape[1]:
        raise ConfregError(
            "mean='identity' needs at least as many inputs as outputs. Use mean='zero' or 'linear'."
        )
    d = x.shape[1]
    if mean == "linear" and (
        len(x) <= d or np.linalg.matrix_rank(trend_features(x, x.T), rtol=1e-6) <= d
    ):
        raise ConfregError(
            "mean='linear' needs inputs that vary, each apart from the others. Drop one, or use "
            "mean='zero'."
        )
    return x, y


def trend_features(training: Array, x: Array) -> Array:
    """Return 1 and the standardised inputs, as rows, for ``x`` shaped (input, point)."""
    sd = training.std(axis=0)[:, None]
    return np.vstack(
        [np.ones(x.shape[1]), (x - training.mean(axis=0)[:, None]) / np.where(sd > 0, sd, 1)]
    )


class GaussianProcess:
    """Independent GPs, one for each column of ``y``, with given hyperparameters.

    Parameters
    ----------
    x, y : array_like
        Training inputs and targets, one row per pair; they may have no rows. For a transition,
        ``x`` is the state followed by any inputs, and ``y`` the next state.
    lengthscale : float or array_like
        One number, one per input, or one row of those per output.
    amplitude, noise_sd : float or array_like
        The sds of the function and of the targets' noise, for all outputs or for each. The noise
        may be 0.
    kernel : {"se", "matern32", "matern52"}
    mean : {"zero", "identity", "linear"}
        ``"identity"`` expects each output to equal the input of the same number. The coefficients
        of ``"linear"`` have a flat prior, and each trajectory draws its own.
    inducing : int, optional
        Approximate the posterior with at most this many inducing points. Needed past 5,000 pairs.

    Attributes
    ----------
    level : ndarray
        A constant in each output's prior mean: 0, unless :func:`fit` has set it.
    posterior : Dataset or None
        Their draws, if they were sampled.

    Examples
    --------
    >>> x = np.linspace(-3, 3, 30)
    >>> gp = cr.gp.GaussianProcess(x, np.sin(x), lengthscale=1.5, amplitude=1, noise_sd=0.01)
    >>> gp.predict([1.0])[0].round(2)
    array([[0.84]])
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        lengthscale: Any,
        amplitude: Any,
        noise_sd: Any,
        kernel: str = "se",
        mean: str = "zero",
        inducing: int | None = None,
    ) -> None:
        self.x, self.y = training_pairs(x, y, kernel, mean, inducing)
        self.kernel = kernel
        self.mean = mean
        self.inducing = None if inducing is None else int(inducing)
        self.n_inputs, self.n_outputs = self.x.shape[1], self.y.shape[1]
        self._given = {
            "lengthscale": _hyperparameter(
                "lengthscale", lengthscale, (self.n_outputs, self.n_inputs)
            ),
            "amplitude": _hyperparameter("amplitude", amplitude, (self.n_outputs,)),
            "noise_sd": _hyperparameter("noise_sd", noise_sd, (self.n_outputs,)),
        }
        self.level = np.zeros(self.n_outputs)
        self.posterior: xr.Dataset | None = None
        self.lags = self.input_lags = 1
        self.input_names, self.output_names = column_names(x), column_names(y)
        self.assumptions: tuple[str, ...] = ("The GP's hyperparameters are taken as given.",)
        self.tables = {name: values[None] for name, values in self._given.items()}
        self._bases: dict[tuple[int, int], Basis] = {}

    @classmethod
    def sampled(
        cls, x: Array, y: Array, posterior: xr.Dataset, assumptions: tuple[str, ...], **options: Any
    ) -> GaussianProcess:
        """Make one whose hyperparameters are draws, shaped (chain, draw, output, ...)."""
        options |= {
            str(name): draws.median(["chain", "draw"]).values for name, draws in posterior.items()
        }
        gp = cls(x, y, **options)
        gp.posterior = posterior
        gp.assumptions = assumptions
        gp.tables = dict(Draws.from_dataset(posterior).values)
        return gp

    def __repr__(self) -> str:
        shape = f"{self.n_inputs} -> {self.n_outputs}"
        return f"<GaussianProcess {self.kernel}, {shape}, {len(self.x):,} pairs, hyperparameter sets: {self.n_draws}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bases": {}}

    @property
    def lengthscale(self) -> Array:
        """One row per output: as given, of maximum likelihood, or the median of draws."""
        return self._given["lengthscale"]

    @property
    def amplitude(self) -> Array:
        """The sd of each output's function. For another, make a new GaussianProcess."""
        return self._given["amplitude"]

    @property
    def noise_sd(self) -> Array:
        """The sd of each output's noise."""
        return self._given["noise_sd"]

    @property
    def n_draws(self) -> int:
        """The number of sets of hyperparameters."""
        return len(self.tables["amplitude"])

    @property
    def kind(self) -> int:
        """The kernel's number."""
        return KERNELS.index(self.kernel)

    def set_level(self, level: Array) -> None:
        """Centre the prior on other constants."""
        self.level, self._bases = level, {}

    def offset(self, x: Array) -> Array:
        """Return the known part of the mean, (output, point), for ``x`` shaped (input, point)."""
        if self.mean == "identity":
            return x[: self.n_outputs]
        return np.broadcast_to(self.level[:, None], (self.n_outputs, x.shape[1]))

    def trend(self, x: Array) -> Array:
        """Return the features of the unknown part of the mean."""
        return trend_features(self.x, x) if self.mean == "linear" else x[:0]

    def scaled(self, x: Array, lengthscale: Array) -> Array:
        """Divide inputs, (input, point), by length scales. Centring first keeps digits where values are large."""
        return np.ascontiguousarray((x - (self.x[:1].T if len(self.x) else 0)) / lengthscale)

    def basis(self, output: int, draw: int = 0) -> Basis:
        """Return the posterior of one output, divided by its amplitude, under one draw."""
        basis = self._bases.get((output, draw))
        if basis is None:
            lengthscale, amplitude, noise_sd = (
                self.tables[n][draw, output] for n in ("lengthscale", "amplitude", "noise_sd")
            )
            x, y = self.x.T, (self.y.T - self.offset(self.x.T))[output] / amplitude
            basis = Basis.of(
                self.kind,
                self.scaled(x, lengthscale[:, None]),
                y,
                noise_sd / amplitude,
                self.trend(x),
                self.inducing,
            )
            if self.posterior is None or 2 * basis.root.size * len(self._bases) < KEPT_VALUES:
                self._bases[output, draw] = basis
        return basis

    def predict(self, x: Any) -> tuple[Array, Array]:
        """Return the mean and sd, (point, output), of the function at ``x``, over up to 100 hyperparameter draws."""
        x = as_rows(
            in_order(x, [self.input_names] * (len(self.input_names) == self.n_inputs), "x"), "x"
        ).T
        if len(x) != self.n_inputs:
            raise ConfregError(
                f"x needs one row per point and {self.n_inputs} columns; got {x.T.shape}."
            )
        draws = np.unique(np.linspace(0, self.n_draws - 1, 100).astype(int))
        means, variances = np.empty((2, len(draws), self.n_outputs, x.shape[1]))
        for i, output in np.ndindex(len(draws), self.n_outputs):
            basis = self.basis(output, draws[i])
            amplitude = self.tables["amplitude"][draws[i], output]
            near = gram(
                self.kind,
                basis.points,
                self.scaled(x, self.tables["lengthscale"][draws[i], output, :, None]),
            )
            own = linalg.solve_triangular(basis.factor, near, lower=True)
            features = np.vstack([self.trend(x), own])
            means[i, output] = self.offset(x)[output] + amplitude * basis.mean @ features
            variances[i, output] = amplitude**2 * (
                (1 - (own**2).sum(0)).clip(0) + ((basis.root.T @ features) ** 2).sum(0)
            )
        return means.mean(axis=0).T, np.sqrt(variances.mean(axis=0) + means.var(axis=0)).T

    @property
    def log_marginal_likelihood(self) -> Array:
        """The exact log marginal likelihood of each output."""
        if len(self.x) > MAX_EXACT:
            raise LimitError(f"The exact marginal likelihood takes up to {MAX_EXACT:,} pairs.")
        x, targets = np.ascontiguousarray(self.x.T), self.y.T - self.offset(self.x.T)
        with np.errstate(divide="ignore"):
            logs = np.log(np.column_stack([self.lengthscale, self.amplitude, self.noise_sd]))
        trend = np.ascontiguousarray(self.trend(x))
        return np.array(
            [
                log_marginal(theta, self.kind, x, y.copy(), trend)[0]
                for theta, y in zip(logs, targets, strict=True)
            ]
        )


def _hyperparameter(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    values = as_floats(given)
    values = values.reshape(shape) if values.size == np.prod(shape) == max(shape) else values.copy()
    fits = values.ndim <= len(shape) and all(
        a in (1, b) for a, b in zip(values.shape[::-1], shape[::-1], strict=False)
    )
    if (
        not fits
        or not np.isfinite(values).all()
        or not (values >= 0 if name == "noise_sd" else values > 0).all()
    ):
        raise ConfregError(
            f"{name} must be positive, and one number or of shape {shape}; got {given!r}."
        )
    return np.broadcast_to(values, shape)
