"""Algorithm 1: PyMC models, ``from_dynamics``, and the verbs."""

import functools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_confreg as cr
from benchmarks.harness import QUIET, case, draws, jax64, numpy_peers

LIMITS = cr.Band(-9, 9)
PAST = np.sin(np.arange(60.0))


def counting(make, n):
    """Time making the simulator too."""
    return lambda: cr.certify(make(), LIMITS, given="draws", n_samples=n, **QUIET)


def predictive(posterior, model, n):
    call = lambda: pm.sample_posterior_predictive(posterior, model, var_names=["y"], **QUIET)
    return {
        "sample_posterior_predictive": (
            call,
            n / (posterior.sizes["chain"] * posterior.sizes["draw"]),
        )
    }


def stepping(posterior, start, step, steps):
    """Hand-written NumPy: vectorised over paths, keeping only the state and who has left."""
    flat = {name: v.values.reshape(-1, *v.shape[2:]) for name, v in posterior.items()}

    def block(rng, size):
        index = rng.integers(4000, size=size)
        p = {name: np.ascontiguousarray(v[index].T) for name, v in flat.items()}
        state = start
        left = False
        for _ in range(steps):
            state = step(state, p, rng, size)
            left = left | (np.abs(state[0]) > 9)
        return np.sum(left)

    return block


def ar_model(steps=None):
    with pm.Model() as model:
        size = {"observed": PAST} if steps is None else {"steps": steps}
        pm.AR(
            "y",
            pm.Normal("rho", shape=2),
            pm.HalfNormal("s"),
            init_dist=pm.DiracDelta.dist(PAST[-2:]),
            **size,
        )
    return model


AR_DRAWS = draws(rho=([0.6, 0.2], 0.03), s=(1.0, 0.05))
AR_STEP = lambda x, p, rng, size: (
    p["rho"][0] * x[0] + p["rho"][1] * x[1] + p["s"] * rng.standard_normal(size),
    x[0],
)


@functools.cache
def jax_ar(steps):
    jax = jax64()
    rho, s = (jax.numpy.array(AR_DRAWS[name].values.reshape(4000, -1).T) for name in ("rho", "s"))

    @jax.jit
    def block(key, size=50_000):
        pick, key = jax.random.split(key)
        index = jax.random.randint(pick, size, 0, 4000)
        (a, b), (sd,) = rho[:, index], s[:, index]

        def step(carry, key):
            x = a * carry[0] + b * carry[1] + sd * jax.random.normal(key, size)
            return (x, carry[0], carry[2] | (abs(x) > 9)), None

        start = (a * 0 + PAST[-1], a * 0 + PAST[-2], a > 99)
        return jax.lax.scan(step, start, jax.random.split(key, steps))[0][2].sum()

    return lambda n: int(
        sum(block(key) for key in jax.random.split(jax.random.key(0), n // 50_000))
    )


@case("certify: pm.AR, 100 steps, 1e6 paths", dynamics=False)
@case("certify: from_dynamics AR, 100 steps, 1e6 paths", dynamics=True)
def ar(dynamics, n=10**6, steps=100):
    model = ar_model()
    transition = lambda x, p: {
        "x": pm.Normal.dist(p["rho"][0] * x["x"] + p["rho"][1] * x["lag"], p["s"]),
        "lag": x["x"],
    }
    start = {"x": PAST[-1], "lag": PAST[-2]}
    if dynamics:
        make = lambda: cr.from_dynamics(AR_DRAWS, transition, x0=start, steps=steps)
        ours = lambda: cr.certify(
            make(), LIMITS, var_names="x", given="draws", n_samples=n, **QUIET
        )
    else:
        ours = counting(lambda: cr.from_pymc(AR_DRAWS, model, steps=steps), n)
    by_hand = stepping(AR_DRAWS, tuple(start.values()), AR_STEP, steps)
    return {
        "ours": ours,
        **numpy_peers(by_hand, n),
        "JAX": lambda: jax_ar(steps)(n),
        **predictive(AR_DRAWS, ar_model(steps), n),
    }


@case("posterior_to_confidence: pm.AR, 20 steps, defaults")
def default_call():
    model = ar_model()
    return {
        "ours": lambda: cr.posterior_to_confidence(AR_DRAWS, model, steps=20, **QUIET),
        **predictive(AR_DRAWS, ar_model(20), 4000),
    }


@case("sample_posterior_predictive itself: pm.AR, 20 steps")
def predictive_first_call():
    return {"ours": predictive(AR_DRAWS, ar_model(20), 4000)["sample_posterior_predictive"][0]}


@case("certify: random walk, 37 steps", kind="walk", steps=37)
@case("certify: GARCH11, 250 steps", kind="garch", steps=250)
@case("certify: EulerMaruyama, 500 steps", kind="sde", steps=500)
def built_in(kind, steps):
    posterior, n = draws(a=(0.2, 0.02)), 10**8 // steps // 10_000 * 10_000
    with pm.Model() as model:
        a, start = pm.Normal("a"), {"init_dist": pm.Normal.dist(), "observed": PAST}
        if kind == "walk":
            pm.GaussianRandomWalk("y", 0, a, **start)
            step = lambda x, p, rng, size: (x[0] + p["a"] * rng.standard_normal(size),)
        elif kind == "sde":
            pm.EulerMaruyama("y", 0.1, lambda x, a: (x - x**3, a), (a,), **start)
            step = lambda x, p, rng, size: (
                x[0] * (1.1 - 0.1 * x[0] * x[0]) + 0.316 * p["a"] * rng.standard_normal(size),
            )
        else:
            pm.GARCH11("y", 0.1, a, 0.7, 1.0, observed=PAST)

            def step(x, p, rng, size):
                variance = 0.1 + p["a"] * x[0] ** 2 + 0.7 * x[1]
                return np.sqrt(variance) * rng.standard_normal(size), variance

    by_hand = stepping(posterior, (PAST[-1], 1.0), step, steps)
    return {
        "ours": counting(lambda: cr.from_pymc(posterior, model, steps=steps), n),
        **numpy_peers(by_hand, n),
    }


@case("certify: from_dynamics, neural network of 8 units, 50 steps")
def network(n=300_000, steps=50):
    posterior = draws(w=(np.ones(8), 0.5), b=(np.zeros(8), 0.5), v=(np.zeros(8), 0.5))
    transition = lambda x, p: pm.Normal.dist(pt.tanh(p["w"] * x + p["b"]) @ p["v"], 0.3)
    step = lambda x, p, rng, size: (
        (np.tanh(p["w"] * x[0] + p["b"]) * p["v"]).sum(0) + 0.3 * rng.standard_normal(size),
    )
    ours = counting(lambda: cr.from_dynamics(posterior, transition, x0=0.0, steps=steps), n)
    return {"ours": ours, **numpy_peers(stepping(posterior, (0.0,), step, steps), n, 4000)}


@case("certify: from_dynamics, Poisson feedback, 40 steps")
def counts(n=500_000, steps=40):
    posterior = draws(a=(0.6, 0.05))
    ours = counting(
        lambda: cr.from_dynamics(
            posterior, lambda x, p: pm.Poisson.dist(1 + p["a"] * x), x0=3, steps=steps
        ),
        n,
    )
    step = lambda x, p, rng, size: (rng.poisson(1 + p["a"] * x[0], size),)
    return {"ours": ours, **numpy_peers(stepping(posterior, (3,), step, steps), n)}


def scanned(a, size):
    def step(x, rng, a):
        return pm.Normal.dist(a * pt.sin(x), 0.5, rng=rng, return_next_rng=True)[::-1]

    return pytensor.scan(
        step,
        None,
        [pt.ones(()), pt.random.shared_rng(seed=None)],
        [a],
        n_steps=100,
        return_updates=False,
    )[0]


LIKELIHOODS = {
    "normal": lambda mean: pm.Normal("y", mean, 1),
    "Student-t": lambda mean: pm.StudentT("y", nu=4, mu=mean),
    "negative binomial": lambda mean: pm.NegativeBinomial("y", pt.exp(mean), 3),
    "mixture": lambda mean: pm.NormalMixture("y", [0.3, 0.7], pt.stack([mean, -mean], axis=1), 1),
    "truncated normal": lambda mean: pm.TruncatedNormal("y", mean, 1, lower=0),
    "scan": lambda mean: pm.CustomDist("y", mean[0], dist=scanned, shape=100),
}


def regression(likelihood, points, n):
    posterior = draws(length=1000 if points <= 100 else 100, b=(np.ones(5), 0.1))
    with pm.Model() as model:
        LIKELIHOODS[likelihood](
            np.random.default_rng(0).normal(0, 0.4, (points, 5)) @ pm.Normal("b", shape=5)
        )
    return {
        "ours": counting(lambda: cr.from_pymc(posterior, model, "y"), n),
        **predictive(posterior, model, n),
    }


for _name in LIKELIHOODS:
    case(f"certify: from_pymc, {_name}, 100 values", likelihood=_name, points=100, n=300_000)(
        regression
    )
for _name in ("normal", "negative binomial"):
    case(f"certify: from_pymc, {_name}, 50,000 values", likelihood=_name, points=50_000, n=4000)(
        regression
    )


@case("confidence_region: panel of 1,000 series, 100 steps, joint", by=None)
@case("confidence_region: panel of 1,000 series, 100 steps, by series", by="firm")
def panel(by):
    posterior = draws(rho=(np.full((1000, 1), 0.5), 0.05))
    with pm.Model(coords={"firm": range(1000), "time": range(60)}) as model:
        pm.AR(
            "y",
            pm.Normal("rho", shape=(1000, 1)),
            1,
            init_dist=pm.Normal.dist(),
            observed=np.tile(PAST, (1000, 1)),
            dims=("firm", "time"),
        )
    rho = posterior["rho"].values.reshape(4000, 1000)
    sd = np.sqrt(np.cumsum(0.25 ** np.arange(100)))

    def block(rng, size):
        """Only the sup-t scores, about a mean and sd that are taken as known."""
        a, x, worst = rho[rng.integers(4000, size=size)], PAST[-1], 0
        for k in range(100):
            x = a * x + rng.standard_normal(a.shape)
            worst = np.maximum(worst, np.abs(x) / sd[k])
        return worst.max(axis=1).sum()

    ours = lambda: cr.posterior_to_confidence(posterior, model, steps=100, by=by, **QUIET)
    return {
        "ours": ours,
        **{name: (call, 10) for name, call in numpy_peers(block, 2000, 50).items()},
    }
