"""The questions that follow a forecast, beside what a user would write by hand."""

import numpy as np

import pymc_confreg as cr
from benchmarks.harness import QUIET, best, case, draws, note, numpy_peers

POSTERIOR = {"rho": ([0.5, 0.3], 0.02), "sigma": (1.0, 0.03)}
PAST = np.random.default_rng(0).normal(size=200)


def autoregression():
    import pymc as pm

    with pm.Model(coords={"week": range(len(PAST))}) as model:
        rho, sigma = pm.Normal("rho", shape=2), pm.HalfNormal("sigma")
        pm.AR("y", rho, sigma, init_dist=pm.Normal.dist(), observed=PAST, dims="week")
    return model


@case("derive: a running total, 20 steps, default size", steps=20, n=None)
@case("derive: a running total, 100 steps, 2,000,000 paths", steps=100, n=2_000_000)
def running_total(steps, n):
    """The peer is the same call without the total, so a ratio of 0.77 is 30% more time."""
    model, posterior = autoregression(), draws(**POSTERIOR)

    def call(derive=None):
        options = {"steps": steps, "derive": derive, "n_samples": n}
        return cr.posterior_to_confidence(posterior, model, **options, **QUIET)

    return {"ours": lambda: call(lambda paths: paths["y"].cumsum("week")), "without it": call}


@case("forecast: AR(2), 4,000 draws, 20 steps", steps=20)
@case("forecast: AR(2), 4,000 draws, 500 steps", steps=500)
def forecast(steps):
    import pymc as pm

    model, posterior = autoregression(), draws(**POSTERIOR)

    def by_hand():
        with pm.Model(coords={"week": range(len(PAST) - 2, len(PAST) + steps)}):
            start = pm.DiracDelta.dist(PAST[-2:])
            pm.AR("y", pm.Flat("rho", shape=2), pm.Flat("sigma"), init_dist=start, dims="week")
            options = {"var_names": ["y"], "predictions": True}
            return pm.sample_posterior_predictive(posterior, **options, **QUIET)

    return {"ours": lambda: cr.forecast(posterior, model, steps=steps, **QUIET), "PyMC": by_hand}


@case("contrast: Poisson sales at two prices, 20 steps, 100,000 paths")
def contrast(n=100_000, steps=20):
    import pymc as pm
    from scipy import stats

    with pm.Model() as model:
        mean = pm.math.exp(pm.Normal("base") - pm.Data("price", np.ones(50)))
        pm.Poisson("y", mean, observed=np.arange(50))
    posterior = draws(base=(4.0, 0.05))
    base = posterior["base"].values.ravel()

    def ours():
        prices = ({"price": np.full(steps, price)} for price in (0.8, 1.0))
        effect = cr.contrast(*(cr.from_pymc(posterior, model, steps=steps, data=d) for d in prices))
        return cr.certify(effect, cr.Band(0, 9), n_samples=n, **QUIET)

    def block(rng, size):
        shares, level = rng.random((size, steps)), rng.choice(base, (size, 1))
        first, second = (stats.poisson.ppf(shares, np.exp(level - price)) for price in (0.8, 1.0))
        return (first - second > 9).any(axis=1).sum()

    peers = numpy_peers(block, n // 10, 1000)
    return {"ours": ours, **{name: (call, 10) for name, call in peers.items()}}


@case("recalibrate: 1,000 results against one check of them")
def pooled(n=1000):
    noise = cr.from_function(None, lambda p, rng, size: rng.normal(size=(size, 12)))
    result = cr.confidence_region(noise, **QUIET)
    outcomes = list(np.random.default_rng(0).standard_t(5, (10 * n, 12)))

    def recalibrate(count):
        past = cr.check([result] * count, outcomes[:count])
        return [cr.recalibrate(result, past) for _ in range(count)]

    times = [best(lambda count=count: recalibrate(count), budget=0) for count in (n, 10 * n)]
    note(f"ten times as many take {times[1] / times[0]:.1f} times as long")
    return {"ours": lambda: recalibrate(n)}
