"""The backward pass: the smoother's moments, or one joint sample, at the output times.

After a step's reflections, its (ξ, ω) are (innovation, the next ξ, and m values that nothing later
depends on). Going back is therefore undoing the reflections, with those m values drawn or set to
zero.
"""

import numpy as np

from pymc_confreg.arrays import Array, subroutine
from pymc_confreg.ode.control import Control, instant
from pymc_confreg.ode.extremes import widen_extremes
from pymc_confreg.ode.lanes import WIDTH, full, get, put, sqrt, where_positive
from pymc_confreg.ode.square_root import Record, reflect


@subroutine
def _output_rows(
    record: Record,
    k: int,
    series: Array,
    theta: Array,
    polynomials: Array,
    rows: Array,
    base: Array,
) -> None:
    """Write y, at the share ``theta`` of step k, as ``base + rows · (ξ, ω, the further noise terms)``."""
    mean = record.mean[k]
    root = record.root[k]
    noise_sd = record.noise_sd[k]
    h = get(record.span[k], 1)
    (n, m), d, x = root.shape[:2], len(noise_sd), 2.0 * get(theta, 0) - 1.0
    order = m // d
    put(polynomials, 0, 1.0)
    put(polynomials, 1, x)
    for i in range(2, len(polynomials)):
        put(
            polynomials,
            i,
            (2 - 1 / i) * x * get(polynomials, i - 1) - (1 - 1 / i) * get(polynomials, i - 2),
        )
    reach = sqrt(h)
    for _ in range(order):
        reach *= h
    for term in range(len(series)):
        effect = full(0.0)
        for i in range(max(0, term - order - 1), term + order + 2):
            effect += series[term, i] * get(polynomials, i)
        for a in range(d):
            for b in range(d):
                put(
                    rows,
                    (a, m + term * d + b),
                    effect * reach * get(noise_sd, a) if a == b else full(0.0),
                )
    for a in range(d):
        weight, total = full(1.0), full(0.0)
        for r in range(a, n, d):
            total += weight * get(mean, r)
            for j in range(m):
                put(
                    rows,
                    (a, j),
                    weight * get(root, (r, j)) + (get(rows, (a, j)) if r > a else full(0.0)),
                )
            weight *= get(theta, 0) * h * (1 / (r // d + 1))
        put(base, a, total)


@subroutine
def _covariance(
    rows: Array,
    count: int,
    width: int,
    reflections: Array,
    spread: Array,
    scratch: Array,
    result: Array,
) -> None:
    """Find the covariance of some rows, given that of the next ξ. The rows are overwritten."""
    n, m = len(reflections), len(spread)
    for i in range(n):
        for r in range(count):
            reflect(rows, r, reflections, i)
    for r in range(count):
        for i in range(m):
            total = full(0.0)
            for j in range(m):
                total += get(spread, (i, j)) * get(rows, (r, n - m + j))
            put(scratch, i, total)
        for other in range(r + 1):
            total = full(0.0)
            for j in range(m):
                total += get(scratch, j) * get(rows, (other, n - m + j))
            for j in range(n, width):
                total += get(rows, (r, j)) * get(rows, (other, j))
            put(result, (r, other), total)
            put(result, (other, r), total)


@subroutine
def _add_noise(rows: Array, noise: Array, base: Array) -> None:
    for a in range(len(base)):
        total = full(0.0)
        for j in range(noise.shape[1]):
            total += get(rows, (a, j)) * get(noise, (0, j))
        put(base, a, get(base, a) + total)


@subroutine
def _sampled_path(record: Record, k: int, noise: Array, end: Array, path: Array) -> None:
    """Write a sample along step k as a polynomial in θ: Taylor's, and a last term to meet its end."""
    n, m = record.root.shape[1:3]
    d = n - m
    for a in range(d):
        weight, rest = full(1.0), get(end, a)
        for power in range(n // d):
            total = get(record.mean, (k, power * d + a))
            for j in range(m):
                total += get(record.root, (k, power * d + a, j)) * get(noise, (0, j))
            put(path, (power, a), weight * total)
            rest -= weight * total
            weight *= get(record.span, (k, 1)) * (1 / (power + 1))
        put(path, (n // d, a), rest)


@subroutine(allocates=True)
def go_back(
    control: Control,
    record: Record,
    steps: int,
    scale: Array,
    series: Array,
    times: Array,
    rng: np.random.Generator,
    values: Array,
    covariances: Array,
    extremes: Array,
) -> None:
    """Fill ``values`` (time, d, lane) with a sample; or, if there are ``covariances`` to fill, with the mean.

    Any ``extremes``, (lowest or highest, time, d, lane), are widened to hold its path up to each time.
    """
    n, m = record.root.shape[1:3]
    d, is_sample = n - m, len(covariances) == 0
    width = m + len(series) * d
    noise, xi, base = np.zeros((1, width, WIDTH)), np.zeros((m, WIDTH)), np.empty((d, WIDTH))
    rows, scratch = np.empty((m, width, WIDTH)), np.empty((m, WIDTH))
    spread, result = np.zeros((m, m, WIDTH)), np.empty((m, m, WIDTH))
    theta, polynomials = np.zeros((1, WIDTH)), np.empty((series.shape[1], WIDTH))
    waiting, due = np.full(WIDTH, len(times) - 1), np.zeros(WIDTH, np.bool_)
    path = np.empty((n // d + 1, d, WIDTH))
    for i in range(m):
        put(spread, (i, i), 1.0)
        for lane in range(WIDTH if is_sample else 0):
            xi[i, lane] = scale[lane] * rng.standard_normal()
    for k in range(steps - 1, -1, -1):
        span, reflections = record.span[k], record.reflections[k]
        for i in range(n):
            put(noise, (0, i), get(record.innovation, (k, i)) if i < d else get(xi, i - d))
        for j in range(n, width):
            for lane in range(WIDTH):
                noise[0, j, lane] = (
                    scale[lane] * rng.standard_normal() if is_sample and span[1, lane] > 0 else 0.0
                )
        for i in range(n - 1, -1, -1):
            reflect(noise, 0, reflections, i)
        if len(extremes):
            put(theta, 0, 1.0)
            _output_rows(record, k, series, theta, polynomials, rows, base)
            _add_noise(rows, noise, base)
            _sampled_path(record, k, noise, base, path)
            for lane in range(WIDTH):
                if span[1, lane] > 0:
                    widen_extremes(control, path, span, times, waiting[lane] + 1, extremes, lane)
        while True:
            for lane in range(WIDTH):
                begin = span[0, lane] + instant(control, span[0, lane])
                due[lane] = (
                    span[1, lane] > 0 and waiting[lane] >= 0 and times[waiting[lane]] > begin
                )
                theta[0, lane] = (times[waiting[lane]] - span[0, lane]) / span[1, lane]
            n_due = 0
            for lane in range(WIDTH):
                n_due += due[lane]
            if not n_due:
                break
            _output_rows(record, k, series, theta, polynomials, rows, base)
            _add_noise(rows, noise, base)
            if not is_sample:
                _covariance(rows, d, width, reflections, spread, scratch, result)
            for lane in range(WIDTH):
                for a in range(d if due[lane] else 0):
                    values[waiting[lane], a, lane] = base[a, lane]
                    for b in range(0 if is_sample else d):
                        covariances[waiting[lane], a, b, lane] = (
                            scale[lane] ** 2 * result[a, b, lane]
                        )
                waiting[lane] -= due[lane]
        for i in range(m):
            put(xi, i, where_positive(get(span, 1), get(noise, (0, i)), get(xi, i)))
        if not is_sample:
            for i in range(m):
                for j in range(n + m):
                    put(rows, (i, j), 1.0 if i == j else 0.0)
            _covariance(rows, m, n + m, reflections, spread, scratch, result)
            for i in range(m):
                for j in range(m):
                    put(
                        spread,
                        (i, j),
                        where_positive(get(span, 1), get(result, (i, j)), get(spread, (i, j))),
                    )
