"""Hidden Markov models, beside a forward algorithm in ``scan``, dynamax, hmmlearn and JAX."""

import functools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_confreg as cr
from benchmarks.harness import QUIET, case, draws, jax64, note, repeated
from models import paper_hmm


def normal_model(y, k, by_scan):
    with pm.Model() as model:
        P, sigma = pm.Dirichlet("P", np.ones((k, k))), pm.HalfNormal("sigma", initval=0.5)
        mu = pm.Normal(
            "mu",
            0,
            10,
            shape=k,
            transform=pm.distributions.transforms.ordered,
            initval=np.linspace(-3, 5, k),
        )
        if not by_scan:
            cr.HiddenMarkov("y", P, pm.Normal.dist(mu, sigma), observed=y)
            return model
        # Scaled probabilities: far faster in scan than a logsumexp at every step.
        log_lik = pm.logp(pm.Normal.dist(mu, sigma), y[:, None])
        top = log_lik.max(axis=1, keepdims=True)
        likelihoods = pt.exp(log_lik - top)
        step = lambda row, alpha, P: row * pt.dot(alpha, P) / alpha.sum()
        alpha = pytensor.scan(
            step, [likelihoods[1:]], [likelihoods[0] / k], [P], return_updates=False
        )
        pm.Potential(
            "y", top.sum() + pt.log(likelihoods[0].mean()) + pt.log(alpha.sum(axis=1)).sum()
        )
    return model


@case("HiddenMarkov: logp and gradient, 5 states, 1,000 values", k=5, n=1000)
@case("HiddenMarkov: logp and gradient, 2 states, 1,000 values", k=2, n=1000)
@case("HiddenMarkov: logp and gradient, 20 states, 1,000 values", k=20, n=1000)
@case("HiddenMarkov: logp and gradient, 5 states, 100,000 values", k=5, n=100_000)
def gradient(k, n):
    y, times = paper_hmm.training_data(0, n), 200_000 // n

    @functools.cache
    def compiled(by_scan):
        model = normal_model(y, k, by_scan)
        function = model.logp_dlogp_function(ravel_inputs=True)
        function.set_extra_values({})
        return functools.partial(
            function, pm.blocking.DictToArrayBijection.map(model.initial_point()).data
        )

    @functools.cache
    def dynamax():
        jax = jax64()
        from dynamax.hidden_markov_model.inference import hmm_filter

        def logp(logits, mu, sigma):
            log_lik = jax.scipy.stats.norm.logpdf(y[:, None], mu, sigma)
            return hmm_filter(
                jax.numpy.ones(k) / k, jax.nn.softmax(logits), log_lik
            ).marginal_loglik

        function = jax.jit(jax.value_and_grad(logp, (0, 1, 2)))
        point = jax.device_put((np.zeros((k, k)), np.linspace(-3, 5, k), 0.5))
        return lambda: jax.block_until_ready(function(*point))

    calls = {
        "ours": lambda: compiled(False)(),
        "scan": lambda: compiled(True)(),
        "dynamax": lambda: dynamax()(),
    }
    return {name: repeated(call, times) for name, call in calls.items()}


@case("HiddenMarkov: 1,000 effective draws under nutpie")
def effective_draws():
    import arviz_stats
    import nutpie

    y = paper_hmm.training_data(0)

    def sampler(by_scan):
        compiled = nutpie.compile_pymc_model(normal_model(y, 5, by_scan), jitter_rvs=set())
        return lambda: nutpie.sample(
            compiled, chains=2, draws=500, tune=300, seed=0, progress_bar=False
        )

    ours, theirs = sampler(False), sampler(True)
    own, other = (
        float(
            arviz_stats.ess(run(), var_names=["mu", "P", "sigma"])
            .to_dataset()
            .min()
            .to_dataarray()
            .min()
        )
        for run in (ours, theirs)
    )
    note(f"smallest ESS {own:.0f}, scan {other:.0f}")
    return {"ours": ours, "scan": (theirs, own / other)}


@case("hmm.fit: 2 states, 1,000 values", k=2, n=1000)
@case("hmm.fit: 5 states, 1,000 values", k=5, n=1000)
@case("hmm.fit: 3 states, 10,000 values", k=3, n=10_000)
@case("hmm.fit: 2 states, 100,000 values", k=2, n=100_000)
@case("hmm.fit: 5 states, 100,000 values", k=5, n=100_000)
def fit(k, n, draws=400):
    """The whole posterior, beside the best of ten point estimates by EM."""
    rng = np.random.default_rng(1)
    moves = (rng.random(n) < 0.1) * rng.integers(1, k, n)
    y = rng.normal(2.0 * (moves.cumsum() % k), 0.6)

    @functools.cache
    def note_ess():
        import arviz_stats

        idata = cr.hmm.fit(y, k, draws=draws, **QUIET)[0]
        note(f"ESS of the means {float(arviz_stats.ess(idata, var_names=['mu'])['mu'].min()):.0f}")

    def by_em():
        from hmmlearn.hmm import GaussianHMM

        note_ess()
        options = {"n_iter": 100, "implementation": "scaling"}
        fits = [
            GaussianHMM(k, "tied", random_state=i, **options).fit(y[:, None]) for i in range(10)
        ]
        return max(fits, key=lambda one: one.monitor_.history[-1])

    return {"ours": lambda: cr.hmm.fit(y, k, draws=draws, **QUIET), "hmmlearn": by_em}


@case("hmm.state_probabilities: 4,000 draws, 100 values", n=100)
@case("hmm.state_probabilities: 4,000 draws, 3,000 values", n=3000)
def decoding(n):
    posterior = draws(mu=(paper_hmm.MEANS, 0.02), sigma=(0.5, 0.01), P=(paper_hmm.P, 0))
    y = paper_hmm.training_data(0, n)
    model = normal_model(y, 5, False)

    @functools.cache
    def dynamax():
        jax = jax64()
        from dynamax.hidden_markov_model.inference import hmm_smoother

        def laws(mu, sigma, P):
            out = hmm_smoother(
                jax.numpy.ones(5) / 5, P, jax.scipy.stats.norm.logpdf(y[:, None], mu, sigma)
            )
            return out.filtered_probs, out.smoothed_probs

        total = jax.jit(lambda *block: [law.sum(0) for law in jax.vmap(laws)(*block)])
        tables = [
            posterior[name].values.reshape(40, 100, *posterior[name].shape[2:])
            for name in ("mu", "sigma", "P")
        ]
        return lambda: jax.block_until_ready([total(*block) for block in zip(*tables, strict=True)])

    return {
        "ours": lambda: cr.hmm.state_probabilities(posterior, model),
        "dynamax": lambda: dynamax()(),
    }


@case("certify: HMM rollouts, 100 steps, 300,000 paths")
def rollouts(n=300_000, steps=100):
    posterior = draws(mu=(paper_hmm.MEANS, 0.02), sigma=(0.5, 0.01), P=(paper_hmm.P, 0))
    model = normal_model(paper_hmm.training_data(0, 50), 5, False)

    @functools.cache
    def in_jax():
        jax = jax64()
        mu, sigma, P = (
            jax.numpy.array(posterior[name].values.reshape(4000, *posterior[name].shape[2:]))
            for name in ("mu", "sigma", "P")
        )
        running = P.cumsum(-1)[..., :-1]

        @jax.jit
        def block(key, size=50_000):
            index = jax.random.randint(key, size, 0, 4000)

            def step(carry, key):
                a, b = jax.random.split(key)
                state = (running[index, carry[0]] <= jax.random.uniform(a, (size, 1))).sum(1)
                return (
                    state,
                    carry[1]
                    | (abs(mu[index, state] + sigma[index] * jax.random.normal(b, size)) > 6),
                ), None

            return jax.lax.scan(step, (index * 0, index < 0), jax.random.split(key, steps))[0][
                1
            ].sum()

        return lambda: int(
            sum(block(key) for key in jax.random.split(jax.random.key(0), n // 50_000))
        )

    ours = lambda: cr.certify(
        cr.from_pymc(posterior, model, "y", steps=steps),
        cr.Band(-6, 6),
        given="draws",
        n_samples=n,
        **QUIET,
    )
    return {"ours": ours, "JAX": lambda: in_jax()()}
