"""From counts of trajectories to a certified miss probability δ.

``"lederer"`` is Lemma 1 and Theorems 1 and 2 of Lederer, Hao and Hirche (2020). It folds the
confidence into δ, so it ignores ``confidence``. All bounds here are for independent trajectories.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from pymc_confreg.arrays import Array
from pymc_confreg.errors import ConfregError, check_choice, check_probability

__all__ = ["anytime_delta", "delta", "lemma1", "optimal_t", "required_samples"]

METHODS = ("clopper-pearson", "hoeffding", "lederer")


def delta(inside: Any, n: Any, confidence: float = 0.99, method: str = "clopper-pearson") -> Any:
    """Bound the probability that a trajectory leaves a region that was fixed beforehand.

    Parameters
    ----------
    inside, n : int or array_like
        Trajectories that stayed inside, and trajectories drawn. Effective counts may be fractional.
    confidence : float
        Probability that the bound is right.
    method : {"clopper-pearson", "hoeffding", "lederer"}
        ``"lederer"`` is Lemma 1 at the best ``t``.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> round(cr.bounds.delta(3765, 3765, method="lederer"), 4)
    0.0306
    >>> round(cr.bounds.delta(3765, 3765), 4)
    0.0012
    """
    check_choice("method", method, METHODS)
    beta = 1 - check_probability("confidence", confidence)
    inside, n = _counts(inside, n)
    if method == "lederer":
        return lemma1(inside, n, optimal_t(inside, n))
    if method == "hoeffding":
        return _plain(np.minimum(1, (n - inside) / n + np.sqrt(-math.log(beta) / (2 * n))))
    return _plain(
        np.where(inside > 0, scipy.special.betainccinv(n - inside + 1, inside, beta), 1.0)
    )


def lemma1(inside: Any, n: Any, t: Any) -> Any:
    """Evaluate Lemma 1, equation (12): δ = 1 − (P̂ − t)(1 − exp(−2Nt²)).

    Parameters
    ----------
    inside, n : int or array_like
        As for :func:`delta`.
    t : float or array_like
        The slack, between 0 and 1.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> round(cr.bounds.lemma1(1000, 1000, t=0.05), 4)
    0.0564
    """
    inside, n = _counts(inside, n)
    t = np.asarray(t, dtype=float)
    if not np.all((t >= 0) & (t <= 1)):
        raise ConfregError(f"t must lie between 0 and 1; got {t}.")
    return _plain(np.minimum(1, 1 + (inside / n - t) * np.expm1(-2 * n * t**2)))


def optimal_t(inside: Any, n: Any) -> Any:
    """Find the ``t`` that minimises Lemma 1 (Theorem 2).

    It is the root of 2Nt² = log(1 + 4Nt(P̂ − t)) in (0, P̂). The theorem's convex interval is not
    used, because the bound is not convex there once a trajectory has missed.

    Parameters
    ----------
    inside, n : int or array_like
        As for :func:`delta`.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> round(cr.bounds.optimal_t(3765, 3765), 7)
    0.0282947
    """
    inside, n = _counts(inside, n)
    share = inside / n
    return _plain(_bisect(lambda t: 2 * n * t**2 > np.log1p(4 * n * t * (share - t)), share))


def required_samples(
    delta: float, confidence: float = 0.99, method: str = "clopper-pearson"
) -> int:
    """Count the trajectories that certify ``delta`` if none of them misses.

    Parameters
    ----------
    delta : float
        The miss probability to certify.
    confidence : float
        Probability that the bound is right.
    method : {"clopper-pearson", "hoeffding", "lederer"}
        ``"lederer"`` is Theorem 1, N ≥ (11 / (10 √2 δ))³, which holds for δ ≤ 0.19.

    Returns
    -------
    int

    Examples
    --------
    >>> cr.bounds.required_samples(0.05), cr.bounds.required_samples(0.05, method="lederer")
    (90, 3765)
    """
    check_choice("method", method, METHODS)
    delta = check_probability("delta", delta)
    log_beta = math.log1p(-check_probability("confidence", confidence))
    if method == "clopper-pearson":
        return math.ceil(log_beta / math.log1p(-delta))
    if method == "hoeffding":
        return math.ceil(-log_beta / (2 * delta**2))
    if delta > 0.19:
        raise ConfregError(
            f"Theorem 1 holds for delta up to 0.19; got {delta}. Use another method."
        )
    return math.ceil((11 / (10 * math.sqrt(2) * delta)) ** 3)


def anytime_delta(inside: Any, n: Any, confidence: float = 0.99) -> Any:
    """Bound the miss probability validly at any stopping time.

    Parameters
    ----------
    inside, n : int or array_like
        As for :func:`delta`; ``n`` may have been chosen by looking at the counts.
    confidence : float
        Probability that the bound is right at every ``n`` at once.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> round(cr.bounds.anytime_delta(3765, 3765), 4)
    0.0017
    """
    needed = -math.log1p(-check_probability("confidence", confidence))
    inside, n = _counts(inside, n)
    return _plain(_bisect(lambda d: log_evidence(n - inside, n, d) >= needed, np.ones_like(n)))


def log_evidence(misses: Any, n: Any, delta: Any) -> Array:
    """Log likelihood ratio of miss rates uniform on (0, δ) against δ.

    It grows with δ, and is a supermartingale's log when the true rate is δ or more (Ville's
    inequality).
    """
    a, b = misses + 1.0, n - misses + 1.0
    with np.errstate(divide="ignore"):
        mixture = scipy.special.betaln(a, b) + np.log(scipy.special.betainc(a, b, delta))
    return mixture - scipy.special.xlogy(a, delta) - scipy.special.xlog1py(b - 1, -delta)


def allowed_misses(n: Any, delta: float, confidence: float) -> Array:
    """Largest m, fractional, with BinomCDF(m; n, δ) ≤ 1 − confidence; −1 if even 0 is too many."""
    n, beta = np.asarray(n, dtype=float), 1 - confidence
    too_many = lambda m: scipy.special.betaincc(m + 1, n - m, delta) > beta
    return np.where(too_many(0.0), -1.0, _bisect(too_many, n))


def _bisect(is_past: Callable[[Array], Array], high: Array) -> Array:
    """Find, for many problems at once, where ``is_past`` turns true on (0, high)."""
    low = np.zeros_like(high)
    for _ in range(80):
        middle = (low + high) / 2
        past = is_past(middle)
        low, high = np.where(past, low, middle), np.where(past, middle, high)
    return high


def _counts(inside: Any, n: Any) -> tuple[Array, Array]:
    inside, n = np.broadcast_arrays(np.asarray(inside, dtype=float), np.asarray(n, dtype=float))
    if not np.all((inside >= 0) & (inside <= n) & (n > 0) & np.isfinite(n)):
        raise ConfregError(f"Counts need 0 <= inside <= n and n > 0; got inside={inside}, n={n}.")
    return inside, n


def _plain(values: Array) -> Any:
    return float(values) if np.ndim(values) == 0 else values
