"""The recursions over time.

For one sequence, ``log_lik`` is (time, state). ``P`` is (time, from, to), where ``P[t]`` leads into
step t, or has one matrix. The forward pass works with probabilities, which is fast. It turns to
logarithms only at the entries where those could underflow: structural zeros and outliers.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.compilation import machine

# While a probability is above this, whatever underflowed in its sum is too small to matter.
_SAFE = 1e-100


class Laws(NamedTuple):
    """What the forward pass leaves for each step.

    ``predicted`` is the law before the step's observation; an entry too small to be safe holds its
    logarithm, and so is negative. ``filtered`` is the law after it. The observation's density is
    ``evidence`` times exp(``top``).
    """

    predicted: Array
    filtered: Array
    top: Array
    evidence: Array


@subroutine(allocates=True, inline=True)
def new_laws(n: int, k: int) -> Laws:
    """Make room for sequences of up to ``n`` steps."""
    return Laws(np.empty((n, k)), np.empty((n, k)), np.empty(n), np.empty(n))


@subroutine
def _log_joint(log_lik: Array, predicted: Array, t: int, j: int) -> float:
    prior = predicted[t, j]
    return log_lik[t, j] + (math.log(prior) if prior > 0 else prior)


@subroutine
def _log_move(log_lik: Array, P: Array, laws: Laws, t: int, i: int, j: int) -> float:
    """Return the log-probability of state i at t − 1 and j at t, given what came before t."""
    log_evidence = laws.top[t - 1] + math.log(laws.evidence[t - 1])
    log_filtered = _log_joint(log_lik, laws.predicted, t - 1, i) - log_evidence
    return log_filtered + math.log(P[min(t, len(P) - 1), i, j])


@subroutine
def _step_in_logs(log_lik: Array, P: Array, first: Array, laws: Laws, t: int) -> float:
    """Work out the small entries of a step again, and its joint law. Return that law's sum."""
    k, top, evidence = len(first), -math.inf, 0.0
    for j in range(k):
        if not laws.predicted[t, j] > _SAFE:
            prior = -math.inf if t else math.log(first[j])
            for i in range(k if t else 0):
                prior = np.logaddexp(prior, _log_move(log_lik, P, laws, t, i, j))
            laws.predicted[t, j] = prior
        joint = _log_joint(log_lik, laws.predicted, t, j)
        top = top if joint <= top else joint + 0 * min(abs(top), 1.0)
    laws.top[t] = top
    for j in range(k):
        laws.filtered[t, j] = math.exp(_log_joint(log_lik, laws.predicted, t, j) - top)
        evidence += laws.filtered[t, j]
    return evidence


@subroutine(inline=True)
def forward(log_lik: Array, P: Array, first: Array, laws: Laws) -> float:
    """Fill the laws, and return the log-likelihood. If that is not finite, the laws are NaN."""
    predicted, filtered, top = laws.predicted, laws.filtered, laws.top
    n, k = log_lik.shape
    flat = filtered.flat
    for t in range(n):
        largest = log_lik[t, 0]
        for j in range(1, k):
            largest = max(largest, log_lik[t, j])
        top[t] = largest
        for j in range(k):
            filtered[t, j] = log_lik[t, j] - largest
    for i in range(n * k):
        flat[i] = machine.exp(flat[i])
    total, product, stride = 0.0, 1.0, int(len(P) > 1)
    for t in range(n):
        evidence, is_safe = 0.0, True
        for j in range(k):
            prior = 0.0 if t else first[j]
            for i in range(k if t else 0):
                prior += filtered[t - 1, i] * P[t * stride, i, j]
            is_safe &= prior > _SAFE
            predicted[t, j] = prior
            filtered[t, j] *= prior
            evidence += filtered[t, j]
        if not (is_safe and evidence > _SAFE):
            evidence = _step_in_logs(log_lik, P, first, laws, t)
            if not evidence > 0:
                for i in range(n * k):
                    flat[i] = math.nan
                return -math.inf if top[t] == -math.inf else math.nan
        laws.evidence[t] = evidence
        inverse = 1 / evidence
        for j in range(k):
            filtered[t, j] *= inverse
        total, product = total + top[t], product * evidence
        if product < _SAFE:
            total, product = total + math.log(product), 1.0
    return total + math.log(product)


@subroutine
def _came_from(log_lik: Array, P: Array, laws: Laws, t: int, i: int, j: int) -> float:
    """Return the probability of state i at t − 1, given a state j at t whose prediction is small."""
    return math.exp(_log_move(log_lik, P, laws, t, i, j) - laws.predicted[t, j])


@subroutine
def _smooth(log_lik: Array, P: Array, laws: Laws, smoothed: Array, d_P: Array) -> None:
    """Fill the smoothed laws, from zeros, and add to the gradient by P. That at a zero is 0."""
    n, k = log_lik.shape
    stride = int(len(P) > 1)
    for j in range(k):
        smoothed[n - 1, j] = laws.filtered[n - 1, j]
    for t in range(n - 1, 0, -1):
        for j in range(k):
            if laws.predicted[t, j] > 0:
                ratio = smoothed[t, j] / laws.predicted[t, j]
                for i in range(k):
                    slope = laws.filtered[t - 1, i] * ratio
                    smoothed[t - 1, i] += slope * P[t * stride, i, j]
                    d_P[t * stride, i, j] += slope
                continue
            for i in range(k if smoothed[t, j] > 0 else 0):
                if P[t * stride, i, j] > 0:
                    pair = smoothed[t, j] * _came_from(log_lik, P, laws, t, i, j)
                    smoothed[t - 1, i] += pair
                    d_P[t * stride, i, j] += pair / P[t * stride, i, j]


@subroutine(inline=True)
def draw_path(log_lik: Array, P: Array, laws: Laws, uniforms: Array, path: Array) -> None:
    """Draw the states given all observations, from the last one back."""
    n, k = log_lik.shape
    stride, state, running = int(len(P) > 1), 0, 0.0
    for i in range(k - 1):
        running += laws.filtered[n - 1, i]
        state += running <= uniforms[n - 1]
    path[n - 1] = state
    for t in range(n - 1, 0, -1):
        j, state, running = state, 0, 0.0
        if laws.predicted[t, j] > 0:
            level = uniforms[t - 1] * laws.predicted[t, j]
            for i in range(k - 1):
                running += laws.filtered[t - 1, i] * P[t * stride, i, j]
                state += running <= level
        else:
            for i in range(k - 1):
                running += _came_from(log_lik, P, laws, t, i, j)
                state += running <= uniforms[t - 1]
        path[t - 1] = state


@kernel
def forward_backward(
    log_lik: Array, P: Array, first: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Return, for a stack of sequences, the log-likelihood, its three gradients, and the filtered laws.

    The gradient for ``log_lik`` is the smoothed law. ``P`` and ``first`` may have one entry for all
    sequences.
    """
    count, n, k = log_lik.shape
    total, filtered, smoothed = np.empty(count), np.empty((count, n, k)), np.zeros((count, n, k))
    d_P, d_first = np.zeros((count, P.shape[1], k, k)), np.zeros((count, k))
    predicted, _, top, evidence = new_laws(n, k)
    for s in range(count):
        own_P, own_first = P[min(s, len(P) - 1)], first[min(s, len(first) - 1)]
        laws = Laws(predicted, filtered[s], top, evidence)
        total[s] = forward(log_lik[s], own_P, own_first, laws)
        if math.isfinite(total[s]):
            _smooth(log_lik[s], own_P, laws, smoothed[s], d_P[s])
        for j in range(k):
            d_first[s, j] = smoothed[s, 0, j] / own_first[j] if own_first[j] > 0 else 0.0
    return total, smoothed, d_P, d_first, filtered


@kernel
def filtered_at(log_lik: Array, P: Array, first: Array, ends: Array) -> Array:
    """Return the filtered law of each of a stack of sequences, at its step in ``ends``."""
    count, n, k = log_lik.shape
    laws, last = new_laws(n, k), np.empty((count, k))
    for s in range(count):
        forward(log_lik[s], P[s], first[s], laws)
        for j in range(k):
            last[s, j] = laws.filtered[ends[s], j]
    return last


@kernel
def sample_backward(log_lik: Array, P: Array, first: Array, uniforms: Array) -> Array:
    """Draw a path for each of a stack of sequences, given all its observations."""
    count, n, k = log_lik.shape
    laws, paths = new_laws(n, k), np.zeros((count, n), np.int64)
    for s in range(count):
        if not math.isfinite(forward(log_lik[s], P[s], first[s], laws)):
            paths[s, 0] = -1
            continue
        draw_path(log_lik[s], P[s], laws, uniforms[s], paths[s])
    return paths


@kernel
def viterbi(log_lik: Array, log_P: Array, log_first: Array) -> Array:
    """Return the likeliest path."""
    n, k = log_lik.shape
    best, came_from = log_first + log_lik[0], np.zeros((n, k), np.int64)
    for t in range(1, n):
        following = np.full(k, -np.inf)
        for j in range(k):
            for i in range(k):
                score = best[i] + log_P[t % len(log_P), i, j] + log_lik[t, j]
                if score > following[j]:
                    following[j], came_from[t, j] = score, i
        best = following
    path = np.full(n, np.argmax(best))
    for t in range(n - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path
