"""Exact GP rollouts, beside BoTorch's approximate pathwise sampler and a batched NumPy Algorithm 2."""

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

import pymc_confreg as cr
from benchmarks.harness import QUIET, case
from models import pendulum
from models.machines import draw_machine


def botorch_paths(gp, x0, steps, n):
    import torch
    from botorch.models import SingleTaskGP
    from botorch.sampling.pathwise import draw_matheron_paths
    from gpytorch import kernels, means

    paths = []
    for i in range(gp.n_outputs):
        kernel = kernels.ScaleKernel(
            (kernels.RBFKernel if gp.kernel == "se" else kernels.MaternKernel)(
                ard_num_dims=gp.n_inputs
            )
        ).double()
        kernel.base_kernel.lengthscale = torch.tensor(gp.lengthscale[i])
        kernel.outputscale = gp.amplitude[i] ** 2
        y = torch.tensor(gp.y[:, [i]])
        model = SingleTaskGP(
            torch.tensor(gp.x),
            y,
            torch.full_like(y, gp.noise_sd[i] ** 2),
            covar_module=kernel,
            mean_module=means.ZeroMean(),
            outcome_transform=None,
        )
        with torch.no_grad():
            paths.append(draw_matheron_paths(model.eval(), torch.Size([n])))
    with torch.no_grad():
        x = torch.tensor(x0).expand(n, 1, -1)
        for _ in range(steps):
            x = torch.stack([path(x) for path in paths], dim=-1)
    return x


def numpy_paths(gp, x0, steps, n):
    """A growing inverse Cholesky factor for each path, all paths at once. Squared-exponential only."""
    rng, x, states = np.random.default_rng(0), np.tile(x0, (n, 1)), []
    for i in range(gp.n_outputs):
        z = gp.x / gp.lengthscale[i]
        gram = np.exp(-cdist(z, z, "sqeuclidean") / 2) + (
            gp.noise_sd[i] / gp.amplitude[i]
        ) ** 2 * np.eye(len(z))
        whiten = linalg.solve_triangular(np.linalg.cholesky(gram), np.eye(len(z)), lower=True)
        own = (
            np.zeros((n, steps, len(z))),
            np.zeros((n, steps, gp.n_inputs)),
            np.zeros((n, steps, steps)),
            rng.normal(size=(n, steps)),
        )
        states.append((z, whiten, whiten @ gp.y[:, i], *own))
    for k in range(steps):
        following = []
        for i, (z, whiten, alpha, features, visited, inverse, normals) in enumerate(states):
            here = visited[:, k] = x / gp.lengthscale[i]
            phi = features[:, k] = np.exp(-cdist(here, z, "sqeuclidean") / 2) @ whiten.T
            cross = (
                np.exp(-((visited[:, :k] - here[:, None]) ** 2).sum(2) / 2)
                - (features[:, :k] @ phi[..., None])[..., 0]
            )
            row = (inverse[:, :k, :k] @ cross[..., None])[..., 0]
            sd = np.sqrt((1 - (phi**2).sum(1) - (row**2).sum(1)).clip(1e-10))
            inverse[:, k, :k], inverse[:, k, k] = (
                -(row[:, None] @ inverse[:, :k, :k])[:, 0] / sd[:, None],
                1 / sd,
            )
            following.append(
                phi @ alpha + gp.amplitude[i] * ((row * normals[:, :k]).sum(1) + sd * normals[:, k])
            )
        x = np.column_stack(following)
    return x


def beside_peers(gp, x0, steps, n, few, method="exact"):
    options = {"x0": x0, "steps": steps, "process_sd": 0, "method": method}
    calls = {"ours": lambda: cr.simulate(cr.from_gp(gp, **options), n, **QUIET)}
    calls["BoTorch"] = (lambda: botorch_paths(gp, x0, steps, few), n / few)
    if gp.kernel == "se":
        fewer = few if steps <= 100 else 8
        calls["NumPy"] = (lambda: numpy_paths(gp, x0, steps, fewer), n / fewer)
    return calls


@case("from_gp: pendulum, 100 pairs, 100 steps", pairs=100, steps=100, n=10_000)
@case(
    "from_gp: pendulum, 100 pairs, 100 steps, default mixture",
    pairs=100,
    steps=100,
    n=30_000,
    method="mixture",
)
@case("from_gp: pendulum, 500 pairs, 100 steps", pairs=500, steps=100, n=10_000)
@case("from_gp: pendulum, 500 pairs, 1,000 steps", pairs=500, steps=1000, n=2000)
def pendulum_rollouts(pairs, steps, n, method="ml"):
    x, y = pendulum.training_pairs(1)
    chosen = np.random.default_rng(0).permutation(500)[:pairs]
    return beside_peers(cr.gp.fit(x[chosen], y[chosen], method=method), np.zeros(2), steps, n, 256)


@case("from_gp: Matérn, 8 states, 2,000 pairs, 50 steps", steps=50, n=256, few=128)
@case("from_gp: Matérn, 8 states, 2,000 pairs, 1,000 steps", steps=1000, n=8, few=8)
@case(
    "from_gp: Matérn, 8 states, 2,000 pairs, 1,000 steps, pathwise",
    steps=1000,
    n=8,
    few=8,
    method="pathwise",
)
def full_rank(steps, n, few, method="exact"):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 8))
    y = np.sin(x @ rng.normal(0, 0.5, (8, 8))) + 0.05 * rng.normal(size=x.shape)
    gp = cr.gp.GaussianProcess(x, y, lengthscale=3, amplitude=1, noise_sd=0.05, kernel="matern52")
    return beside_peers(gp, np.full(8, 0.5), steps, n, few, method)


@case("confidence_region: a GP of 80 pairs under a policy, 20 steps, defaults")
def small_certificate():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-2, 2, (2, 80))
    gp = cr.gp.fit(x, np.sin(x) + 0.5 * u + rng.normal(0, 0.05, 80), u)
    options = {"x0": 1.0, "steps": 20, "policy": lambda x: -x}
    return {"ours": lambda: cr.confidence_region(cr.from_gp(gp, **options), **QUIET)}


@case("gp.identify and a band: two tanks, 1,000 rows and 1,000 steps")
def identified_band():
    rng = np.random.default_rng(0)
    machine, u = draw_machine("tanks", 2000, rng)
    (y,), _ = machine.run(np.zeros((2, 1)), u[:1000], rng)

    def identified():
        system = cr.gp.identify(y, u[:1000])
        return cr.confidence_region(cr.from_gp(system, steps=1000, inputs=u[1000:]), **QUIET)

    return {"ours": identified}


@case("gp.fit: pendulum, 500 pairs, maximum likelihood", pairs=500, method="ml")
@case("gp.fit: pendulum, 500 pairs, default mixture", pairs=500, method="mixture")
@case("gp.fit: pendulum, 50 pairs, default mixture", pairs=50, method="mixture")
def fit(pairs, method):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, y = (table[:: 500 // pairs] for table in pendulum.training_pairs(1))
    peer = GaussianProcessRegressor(
        kernels.ConstantKernel() * kernels.RBF([1, 1]) + kernels.WhiteKernel(),
        n_restarts_optimizer=5,
        random_state=0,
    )
    return {
        "ours": lambda: cr.gp.fit(x, y, method=method),
        "scikit-learn": lambda: [peer.fit(x, one) for one in y.T],
    }
