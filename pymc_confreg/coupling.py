"""Generators that give two scenarios the same luck.

A seed alone does not: a sampler that rejects uses more random words at some parameters than at
others, and all later noise falls out of step. So the second scenario does not sample such laws. It
takes the quantiles at which the first one's values lie.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ModelError

# Quantiles of exactly 0 and 1 are infinite.
_SMALLEST_SHARE, _LARGEST_SHARE = 1e-300, 1 - 2.0**-53

# By NumPy's name of a sampler: SciPy's law, and its parameters, given NumPy's.
_LAWS: dict[str, tuple[str, Callable[..., tuple[Any, ...]]]] = {
    "poisson": ("poisson", lambda lam=1.0, size=None: (lam,)),
    "binomial": ("binom", lambda n, p, size=None: (n, p)),
    "negative_binomial": ("nbinom", lambda n, p, size=None: (n, p)),
    "geometric": ("geom", lambda p, size=None: (p,)),
    "standard_gamma": ("gamma", lambda shape, size=None: (shape,)),
    "gamma": ("gamma", lambda shape, scale=1.0, size=None: (shape, 0, scale)),
    "chisquare": ("chi2", lambda df, size=None: (df,)),
    "beta": ("beta", lambda a, b, size=None: (a, b)),
    "standard_t": ("t", lambda df, size=None: (df,)),
}


class _Drawn(NamedTuple):
    sampler: str
    parameters: list[Array]
    values: Array


class SharedNoise(np.random.Generator):
    """The generator of one scenario. One that has a ``leader`` repeats that generator's luck."""

    def __init__(self, seed: int, leader: SharedNoise | None = None, source: str = "") -> None:
        name = int(pd.util.hash_array(np.array([source], dtype=object))[0])
        main, *sides = np.random.SeedSequence([seed, name]).spawn(3)
        super().__init__(np.random.SFC64(main))
        self._seed = seed
        self._source = source
        self._leader = leader
        self._side = np.random.Generator(np.random.SFC64(sides[leader is not None]))
        self._drawn: deque[_Drawn] = deque()
        self._parts: dict[str, SharedNoise] = {}

    def follower(self) -> SharedNoise:
        """Return the generator of the second scenario."""
        return SharedNoise(self._seed, self)

    def of(self, source: str) -> SharedNoise:
        """Return the stream of one random variable, which does not depend on what else is drawn."""
        if source not in self._parts:
            leader = self._leader._parts.get(source) if self._leader else None
            self._parts[source] = SharedNoise(self._seed, leader, source)
        return self._parts[source]

    def spawn(self, n_children: int) -> list[SharedNoise]:
        """Make generators that are kept in step too."""
        seeds = self.integers(1 << 63, size=n_children)
        return [self.of(f"generator {seed}") for seed in seeds]

    def multivariate_normal(self, mean: Any, cov: Any, *arguments: Any, **keywords: Any) -> Array:
        """Draw by the symmetric root of ``cov``. NumPy's root swaps and flips axes as it changes."""
        # NumPy's own draw checks the parameters.
        shape = self._side.multivariate_normal(mean, cov, *arguments, **keywords).shape
        variances, axes = np.linalg.eigh(cov)
        root = (axes * np.sqrt(variances.clip(min=0))) @ axes.T
        return np.asarray(mean) + self.standard_normal(shape) @ root

    def require_in_step(self) -> None:
        """Refuse unless this follower has used exactly the noise that its leader did."""
        leader = self._leader
        if leader and (leader._drawn or _position(leader) != _position(self)):
            raise self._out_of_step()
        for part in self._parts.values():
            part.require_in_step()

    def _out_of_step(self) -> ModelError:
        of = f" of {self._source!r}" if self._source else ""
        return ModelError(
            f"The two simulators do not draw the noise{of} alike, so they cannot share it. Make "
            "both from one model, with the same steps and other values of its inputs. If that "
            "noise comes from a sampler that rejects, such as a multinomial, contrast its mean."
        )

    def _coupled(self, sampler: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, read = _LAWS[sampler]
        # SciPy loads its statistics here, which only a contrast should wait for.
        law = getattr(scipy.stats, name)
        # NumPy's own draw also checks the parameters, and has the right type.
        values = np.array(getattr(self._side, sampler)(*arguments, **keywords))
        given = read(*arguments, **keywords)
        parameters = [np.broadcast_to(np.array(one), values.shape) for one in given]
        if self._leader is None:
            self._drawn.append(_Drawn(sampler, parameters, values.copy()))
            return values[()]
        led = self._leader._drawn.popleft() if self._leader._drawn else None
        if led is None or (led.sampler, led.values.shape) != (sampler, values.shape):
            raise self._out_of_step()
        is_same = np.all([a == b for a, b in zip(parameters, led.parameters, strict=True)], axis=0)
        values[is_same] = led.values[is_same]
        moved = ~is_same & np.isfinite(led.values)
        shares = self._shares(law, led.values[moved], [one[moved] for one in led.parameters])
        quantiles = _quantiles(law, shares, [one[moved] for one in parameters])
        # A law with no spread has no quantiles in SciPy, and nothing to couple.
        values[moved] = np.where(np.isnan(quantiles), values[moved], quantiles)
        return values[()]

    def _shares(self, law: Any, values: Array, parameters: list[Array]) -> Array:
        """Return the uniforms behind some values. Within the step of a count, any is as likely."""
        shares = law.cdf(values, *parameters)
        if isinstance(law, scipy.stats.rv_discrete):
            shares = shares - self._side.random(values.shape) * law.pmf(values, *parameters)
        return shares.clip(_SMALLEST_SHARE, _LARGEST_SHARE)


def _quantiles(law: Any, shares: Array, parameters: list[Array]) -> Array:
    if law is not scipy.stats.poisson:
        return law.ppf(shares, *parameters)
    # SciPy's Poisson quantile solves an equation. Cornish and Fisher's guess is seldom off by one.
    (mean,) = parameters
    z = scipy.stats.norm.ppf(shares)
    guess = np.round(mean + np.sqrt(mean) * z + (z**2 - 1) / 6).clip(min=0)
    is_off = (law.cdf(guess, mean) < shares) | (law.cdf(guess - 1, mean) >= shares)
    guess[is_off] = law.ppf(shares[is_off], mean[is_off])
    return guess


def _position(generator: np.random.Generator) -> list[int]:
    return generator.bit_generator.state["state"]["state"].tolist()


def _method(sampler: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: self._coupled(sampler, arguments, keywords)


for _sampler in _LAWS:
    setattr(SharedNoise, _sampler, _method(_sampler))


def stream_of(rng: Any, source: str) -> Any:
    """Return the generator for a random variable: its own where noise is shared, else ``rng``."""
    return rng.of(source) if source and isinstance(rng, SharedNoise) else rng


def unshared(rng: np.random.Generator) -> np.random.Generator:
    """Return a generator for noise that is each scenario's own, such as a solver's error."""
    return rng._side if isinstance(rng, SharedNoise) else rng
