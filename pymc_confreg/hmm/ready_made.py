"""A ready-made model of some data: as PyMC has it, and as the Gibbs sampler does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_confreg.arrays import Array
from pymc_confreg.draws import flat_draws
from pymc_confreg.hmm.conjugate import B_RATE, B_SHAPE, PRECISION_SHAPE, Family, Parameters
from pymc_confreg.hmm.distribution import HiddenMarkov
from pymc_confreg.hmm.modes import Key
from pymc_confreg.hmm.sweeps import Record

# The variables' own dimensions.
DIMS = {"P": ("state", "next_state"), "phi": ("state", "lag")}


@dataclass(frozen=True)
class ReadyMade:
    """``values`` are (time) or (sequence, time), with NaN for gaps and after each one's ``lengths``."""

    values: Array
    lengths: tuple[int, ...] | None
    labels: dict[str, pd.Index]
    n_states: int
    is_poisson: bool
    shares_sigma: bool
    lags: int

    @cached_property
    def span(self) -> tuple[float, float]:
        """The midrange and the range."""
        low, high = np.nanmin(self.values), np.nanmax(self.values)
        return (low + high) / 2, high - low

    @property
    def family(self) -> Family:
        """The sampler's form of the priors."""
        prior_rate = 1 / np.nanmax(self.values) if self.is_poisson else 0.0
        return Family(self.n_states, self.is_poisson, self.shares_sigma, prior_rate)

    @property
    def record(self) -> Record:
        """The sampler's form of the data. Steps after a sequence's last value tell it nothing."""
        middle, width = (0, 1) if self.is_poisson else self.span
        pieces = []
        for sequence in (np.atleast_2d(self.values) - middle) / width:
            end = 1 + np.flatnonzero(~np.isnan(sequence)).max(initial=-1)
            if end > self.lags:
                own = sequence[self.lags : end]
                lagged = [sequence[self.lags - lag : end - lag] for lag in range(1, self.lags + 1)]
                pieces.append(np.nan_to_num(np.column_stack([~np.isnan(own), *lagged, own])))
        begins = np.cumsum([0, *map(len, pieces)])
        return Record(np.concatenate(pieces), begins, self.is_poisson)

    @property
    def observed_labels(self) -> dict[str, pd.Index]:
        """The labels of the values that are modelled, which the first lags are not."""
        *_, time = self.labels
        return {**self.labels, time: self.labels[time][self.lags :]}

    @property
    def coords(self) -> dict[str, Any]:
        """The labels of the parameters."""
        lags = {"lag": range(1, self.lags + 1)} if self.lags else {}
        return {"state": range(self.n_states), "next_state": range(self.n_states), **lags}

    def _means(self, now: Parameters) -> Array:
        middle, width = self.span
        memory = now.coefficients[..., 1:].sum(axis=-1)
        return width * now.coefficients[..., 0] + middle * (1 - memory)

    @property
    def keys(self) -> dict[str, Key]:
        """What the states could be numbered by, the usual one first."""
        if self.is_poisson:
            return {"rate": lambda now: now.scales}
        # With lags, an intercept depends on the offset of y. The mean after usual values does not.
        middle, width = self.span
        usual = np.append(1, np.full(self.lags, (np.nanmean(self.values) - middle) / width))
        keys: dict[str, Key] = {"mu": lambda now: now.coefficients @ usual}
        if not self.shares_sigma:
            keys["sigma"] = lambda now: 1 / now.scales
        if self.lags:
            keys["phi"] = lambda now: now.coefficients[..., 1:].sum(axis=-1)
        return keys

    def variables(self, now: Parameters) -> dict[str, Array]:
        """Give the sampler's parameters the model's names and units."""
        if self.is_poisson:
            return {"P": now.P, "rate": now.scales}
        width = self.span[1]
        variance = width**2 / (now.scales[:, 0] if self.shares_sigma else now.scales)
        noise = {"precision": 1 / variance} if self.shares_sigma else {"variance": variance}
        lags = {"phi": now.coefficients[..., 1:]} if self.lags else {}
        named = {"P": now.P, "mu": self._means(now), **lags, "b": now.b * width**2, **noise}
        return named | {"sigma": np.sqrt(variance)}

    def parameters(self, posterior: xr.Dataset) -> Parameters:
        """Turn a trace's emissions back into the sampler's units."""
        P = flat_draws(posterior["P"])
        if self.is_poisson:
            rates = flat_draws(posterior["rate"])
            return Parameters(P, np.zeros((*rates.shape, 1)), rates, np.ones(len(P)))
        middle, width = self.span
        mu, sigma = flat_draws(posterior["mu"]), flat_draws(posterior["sigma"])
        phi = flat_draws(posterior["phi"]) if self.lags else np.zeros((*mu.shape, 0))
        intercept = (mu - middle * (1 - phi.sum(axis=-1))) / width
        scales = np.broadcast_to((width / sigma.reshape(len(P), -1)) ** 2, mu.shape)
        coefficients = np.concatenate([intercept[..., None], phi], axis=-1)
        return Parameters(P, coefficients, scales, flat_draws(posterior["b"]) / width**2)

    def model(
        self, key: str, labels: dict[str, Any], hold: Callable[[Any], Any] | None = None
    ) -> pm.Model:
        """Build the model, with its states in the order of ``key``. ``hold`` wraps its data."""

        def order(name: str) -> dict[str, Any]:
            return {"transform": pm.distributions.transforms.ordered} if name == key else {}

        wrap = hold or np.asarray
        observed: Any = wrap(self.values[..., self.lags :])
        if self.lengths and not hold:
            observed = [row[:length] for row, length in zip(self.values, self.lengths, strict=True)]
        with pm.Model(coords=self.coords | labels, model=None) as model:
            P = pm.Dirichlet("P", np.ones((self.n_states, self.n_states)), dims=DIMS["P"])
            if self.is_poisson:
                prior_rate = wrap(self.family.prior_rate)
                rate = pm.Exponential("rate", prior_rate, dims="state", **order("rate"))
                HiddenMarkov("y", P, pm.Poisson.dist(rate), observed=observed, dims=tuple(labels))
                return model
            middle, width = map(wrap, self.span)
            carried = 0
            if self.lags:
                phi = pm.Normal("phi", 0, 1, dims=DIMS["phi"])
                middle = middle * (1 - phi.sum(axis=1))
                history = pm.Data("history", self.values)
                observed = history[..., self.lags :]
                for lag in range(1, self.lags + 1):
                    carried += phi[:, lag - 1] * history[..., self.lags - lag : -lag, None]
            mu = pm.Normal("mu", middle, width, dims="state", **order("" if self.lags else "mu"))
            b = pm.Gamma("b", B_SHAPE, B_RATE / width**2)
            if self.shares_sigma:
                sigma = pm.Deterministic("sigma", pm.Gamma("precision", PRECISION_SHAPE, b) ** -0.5)
            else:
                variance = pm.InverseGamma(
                    "variance", PRECISION_SHAPE, b, dims="state", **order("sigma")
                )
                sigma = pm.Deterministic("sigma", variance**0.5, dims="state")
            emission = pm.Normal.dist(mu + carried if self.lags else mu, sigma)
            HiddenMarkov("y", P, emission, observed=observed, dims=tuple(labels))
        return model
