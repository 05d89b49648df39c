"""The recursions over time, for one sequence.

``log_lik`` is (time, state). ``P`` is (time, from, to), where ``P[t]`` leads into step t, or has
one matrix.
"""

import numpy as np

from pymc_confreg.arrays import Array, kernel
from pymc_confreg.compilation import machine

# While every predicted probability is above this, whatever underflows is too small to matter later.
_SAFE = 1e-100


@kernel
def forward_backward(
    log_lik: Array, P: Array, first: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Return, for a stack of sequences, the log-likelihood, its three gradients, and the filtered laws.

    The gradient for ``log_lik`` is the smoothed law. ``P`` and ``first`` may have one entry for all
    sequences.
    """
    n = len(log_lik)
    total, filtered, smoothed = np.empty(n), np.empty(log_lik.shape), np.zeros(log_lik.shape)
    d_P, d_first = np.zeros((n, P.shape[1], P.shape[2], P.shape[3])), np.zeros((n, first.shape[1]))
    for i in range(n):
        arrays = (
            log_lik[i],
            P[i % len(P)],
            first[i % len(first)],
            filtered[i],
            smoothed[i],
            d_P[i],
            d_first[i],
        )
        total[i] = _scaled(*arrays)
        if np.isnan(total[i]):
            total[i] = _in_logs(*arrays)
    return total, smoothed, d_P, d_first, filtered


@kernel(fastmath={"contract"})
def _scaled(
    log_lik: Array,
    P: Array,
    first: Array,
    filtered: Array,
    smoothed: Array,
    d_P: Array,
    d_first: Array,
) -> float:
    """Work with probabilities, which is fast. Give NaN, with the gradients untouched, where that is not safe."""
    n, k = log_lik.shape
    total, product, stride = 0.0, 1.0, int(len(P) > 1)
    for t in range(n):
        top = log_lik[t, 0]
        for j in range(1, k):
            top = max(top, log_lik[t, j])
        for j in range(k):
            filtered[t, j] = log_lik[t, j] - top
        total += top
    flat = filtered.reshape(-1)
    for i in range(len(flat)):
        flat[i] = machine.exp(flat[i])
    predicted = np.empty((n, k))
    for t in range(n):
        evidence = 0.0
        for j in range(k):
            prior = 0.0 if t else first[j]
            for i in range(k if t else 0):
                prior += filtered[t - 1, i] * P[t * stride, i, j]
            if not prior > _SAFE and (t or prior != 0):
                return np.nan
            predicted[t, j] = prior
            filtered[t, j] *= prior
            evidence += filtered[t, j]
        if not evidence > _SAFE:
            return np.nan
        inverse = 1 / evidence
        for j in range(k):
            filtered[t, j] *= inverse
        product *= evidence
        if product < _SAFE:
            total, product = total + np.log(product), 1.0
    ratio = np.empty(k)
    for j in range(k):
        smoothed[n - 1, j] = filtered[n - 1, j]
    for t in range(n - 1, 0, -1):
        for j in range(k):
            ratio[j] = smoothed[t, j] / predicted[t, j]
        for i in range(k):
            ahead, here = 0.0, filtered[t - 1, i]
            for j in range(k):
                ahead += P[t * stride, i, j] * ratio[j]
                d_P[t * stride, i, j] += here * ratio[j]
            smoothed[t - 1, i] = here * ahead
    for j in range(k):
        d_first[j] = smoothed[0, j] / first[j] if first[j] > 0 else 0.0
    return total + np.log(product)


@kernel
def _in_logs(
    log_lik: Array,
    P: Array,
    first: Array,
    filtered: Array,
    smoothed: Array,
    d_P: Array,
    d_first: Array,
) -> float:
    """Do the same with logarithms, for structural zeros and outliers. The gradient at a zero is 0."""
    n, k = log_lik.shape
    log_P, stride = np.log(P), int(len(P) > 1)
    log_predicted, log_filtered, total = np.full((n, k), -np.inf), np.empty((n, k)), 0.0
    for t in range(n):
        evidence = -np.inf
        for j in range(k):
            prior = -np.inf if t else np.log(first[j])
            for i in range(k if t else 0):
                if P[t * stride, i, j] != 0:
                    prior = np.logaddexp(prior, log_filtered[t - 1, i] + log_P[t * stride, i, j])
            log_predicted[t, j] = prior
            evidence = np.logaddexp(evidence, prior + log_lik[t, j])
        if not evidence > -np.inf:
            filtered[:] = np.nan
            return evidence
        for j in range(k):
            log_filtered[t, j] = log_predicted[t, j] + log_lik[t, j] - evidence
            filtered[t, j] = np.exp(log_filtered[t, j])
        total += evidence
    for j in range(k):
        smoothed[n - 1, j] = filtered[n - 1, j]
    for t in range(n - 1, 0, -1):
        for i in range(k):
            for j in range(k):
                if smoothed[t, j] > 0 and P[t * stride, i, j] > 0:
                    pair = smoothed[t, j] * np.exp(
                        log_filtered[t - 1, i] + log_P[t * stride, i, j] - log_predicted[t, j]
                    )
                    smoothed[t - 1, i] += pair
                    d_P[t * stride, i, j] += pair / P[t * stride, i, j]
    for j in range(k):
        d_first[j] = smoothed[0, j] / first[j] if first[j] > 0 else 0.0
    return total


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


@kernel
def sample_backward(log_lik: Array, P: Array, first: Array, gumbels: Array) -> Array:
    """Draw a path given all observations. It works with logarithms, by the Gumbel-max trick, so nothing underflows."""
    n, k = log_lik.shape
    log_P, joint = np.log(P), np.full((n, k), -np.inf)
    for t in range(n):
        for j in range(k):
            for i in range(k if t else 0):
                joint[t, j] = np.logaddexp(joint[t, j], joint[t - 1, i] + log_P[t % len(P), i, j])
            joint[t, j] = (joint[t, j] if t else np.log(first[j])) + log_lik[t, j]
    path = np.zeros(n, np.int64)
    for t in range(n - 1, -1, -1):
        best = -np.inf
        for i in range(k):
            score = (
                joint[t, i]
                + gumbels[t, i]
                + (log_P[(t + 1) % len(P), i, path[t + 1]] if t + 1 < n else 0.0)
            )
            if score > best:
                best, path[t] = score, i
    return path
