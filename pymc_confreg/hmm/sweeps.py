"""The part of a Gibbs sweep that runs over the data: draw the states, and tally what each saw."""

import math
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array, kernel, subroutine
from pymc_confreg.hmm.recursions import draw_path, forward, new_laws


class Record(NamedTuple):
    """Sequences end to end; sequence i runs from ``begins[i]`` to ``begins[i + 1]``.

    ``rows`` has the regressors, 1 and the lags, and then the value; all 0 where that is missing.
    """

    rows: Array
    begins: Array
    is_poisson: bool


@subroutine(inline=True)
def _log_likelihoods(
    record: Record, coefficients: Array, scales: Array, last: int, log_lik: Array
) -> None:
    """Leave out the terms that are the same for all parameters."""
    rows = record.rows
    for j in range(len(scales)):
        scale, log_scale = scales[j], math.log(scales[j])
        for t in range(len(rows)):
            if record.is_poisson:
                log_lik[t, j] = rows[t, last] * log_scale - rows[t, 0] * scale
                continue
            residual = rows[t, last]
            for q in range(last):
                residual -= coefficients[j, q] * rows[t, q]
            log_lik[t, j] = 0.5 * (rows[t, 0] * log_scale - scale * residual * residual)


@subroutine(inline=True)
def _tally(rows: Array, path: Array, moves: Array, products: Array) -> None:
    for t in range(len(rows)):
        state = path[t]
        if t:
            moves[path[t - 1], state] += 1
        for a in range(products.shape[1]):
            for b in range(a + 1):
                products[state, a, b] += rows[t, a] * rows[t, b]


@subroutine(allocates=True, inline=True)
def _sweep(
    record: Record,
    P: Array,
    coefficients: Array,
    scales: Array,
    uniforms: Array,
    k: int,
    width: int,
) -> tuple[Array, Array, Array]:
    chains, n = len(scales), len(record.rows)
    total, moves = np.zeros(chains), np.zeros((chains, k, k))
    products = np.zeros((chains, k, width, width))
    log_lik, laws, path = np.empty((n, k)), new_laws(n, k), np.zeros(n, np.int64)
    first = np.empty(k)
    for j in range(k):
        first[j] = 1 / k
    for c in range(chains):
        _log_likelihoods(record, coefficients[c], scales[c], width - 1, log_lik)
        for s in range(len(record.begins) - 1):
            begin, end = record.begins[s], record.begins[s + 1]
            total[c] += forward(log_lik[begin:end], P[c : c + 1], first, laws)
            draw_path(log_lik[begin:end], P[c : c + 1], laws, uniforms[c, begin:end], path)
            _tally(record.rows[begin:end], path, moves[c], products[c])
    return total, moves, products


@kernel
def sweep(
    record: Record, P: Array, coefficients: Array, scales: Array, uniforms: Array
) -> tuple[Array, Array, Array]:
    """Return each chain's log-likelihood, and what a drawn path of states holds.

    That is the counts of its moves, and the lower triangle of each state's sums of products.
    """
    k, width = scales.shape[1], record.rows.shape[1]
    # The commonest model is also the one whose loops gain most from lengths that are constants.
    if k == 2 and width == 2:
        return _sweep(record, P, coefficients, scales, uniforms, 2, 2)
    return _sweep(record, P, coefficients, scales, uniforms, k, width)
