"""The ODE filter beside probdiffeq, per core; and ``solve`` beside diffrax and PyMC's own."""

import functools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.integrate import solve_ivp

import pymc_confreg as cr
from benchmarks.harness import QUIET, case, draws, jax64, note, one_core, repeated
from models import ode_problems, predator_prey


def lorenz(y, t, p):
    i = np.arange(8)
    return (y[(i + 1) % 8] - y[i - 2]) * y[i - 1] - y + 8


PROBLEMS = {
    2: (ode_problems.lotka_volterra, np.array([5.0, 5])),
    8: (lorenz, 8 + np.sin(np.arange(8.0))),
}


def probdiffeq_solver(f, times, strategy, rtol=None):
    jax = jax64()
    from probdiffeq import ivpsolve
    from probdiffeq import probdiffeq as pdq

    field = pdq.ode(
        lambda y, /, *, t: jax.numpy.array(f(y, t, None)), jacobian=pdq.jacobian_materialize()
    )
    model = pdq.state_space_model_dense()
    constraint, strategy = model.constraint_ode_ts1(field), getattr(pdq, f"strategy_{strategy}")()

    def solve(y0):
        prior = model.prior_wiener_integrated(
            pdq.jetexpand_ode_unroll(num=3)(field, (y0,), t=0.0)[0]
        )
        if rtol:
            solver = pdq.solver_dynamic(strategy=strategy, constraint=constraint)
            error = pdq.error_residual_std(constraint=constraint)
            out = ivpsolve.solve_adaptive_save_at(solver=solver, error=error)(
                prior, save_at=times, rtol=rtol, atol=rtol / 1000
            )
        else:
            solver = pdq.solver_mle(
                strategy=strategy, constraint=constraint, correct_asymptotic_underconfidence=False
            )
            out = ivpsolve.solve_fixed_grid(solver=solver)(prior, grid=times)
        return out.u.mean[0], out.u.std[0]

    batched = jax.jit(jax.vmap(solve))
    return lambda starts: jax.block_until_ready(batched(starts))


@case("propagate: EK1 smoother, d = 2, 200 steps, one core", d=2, sampled=False)
@case("propagate: EK1 smoother, d = 8, 200 steps, one core", d=8, sampled=False)
@case("from_ode: EK1 samples, d = 2, 200 steps, one core", d=2, sampled=True)
@case("from_ode: EK1 samples, d = 8, 200 steps, one core", d=8, sampled=True)
def fixed_grid(d, sampled):
    one_core()
    f, y0 = PROBLEMS[d]
    # Any later, these steps would lose the chaotic system, and be refused.
    times = np.linspace(0, {2: 2, 8: 0.5}[d], 201)
    n = {2: 20_000, 8: 800}[d]
    few = {2: 256, 8: 32}[d]
    posterior = draws(length=n // 4, y0=(y0, 0.1))
    options = {"y0": lambda p: p["y0"], "times": times, "dt": times[1]}
    starts = posterior["y0"].values[0, :few]

    @functools.cache
    def smoother():
        solver = probdiffeq_solver(f, times, "smoother_fixedinterval")
        own = cr.ode.propagate(f, y0=starts[0], times=times, dt=times[1])
        means, sds = (np.array(moment[0]) for moment in solver(starts))
        note(
            f"means differ by {abs(own['mean'].values - means).max():.1e}, sds by "
            f"{abs(own['sd'].values - sds).max():.1e}"
        )
        return solver

    if sampled:
        ours = lambda: cr.simulate(cr.from_ode(posterior, f, **options), n, **QUIET)
    else:
        ours = lambda: cr.ode.propagate(f, idata=posterior, **options, **QUIET)
    return {"ours": ours, "probdiffeq smoother": (lambda: smoother()(starts), n / few)}


@case("the EK1 filter alone, d = 2, 200 steps, one core", d=2)
@case("the EK1 filter alone, d = 8, 200 steps, one core", d=8)
def filter_alone(d):
    """Users always get the backward pass too, so this times the kernel."""
    from pymc_confreg.arrays import kernel
    from pymc_confreg.ode import filtering, forward, lanes, prior, square_root, uncertain
    from pymc_confreg.simulators.compiled import UserCode

    one_core()
    (f, y0), times, few = PROBLEMS[d], np.linspace(0, 2, 201), {2: 256, 8: 32}[d]
    stated = uncertain.Statement(f, y0, times, 0, None, None, None, None, 1e-6, None, None)
    own = uncertain.Uncertain(UserCode(None), stated, filtering.Method(3, 0.01, "ek1", None))
    taylor = np.repeat(own.inputs[0].probe.reshape(-1, 1), lanes.WIDTH, axis=1)
    problem, at_end = own.filter.problem, prior.noise_tables(3)[0]

    @kernel
    def tiles(settings, control, kinds, atol, taylor, at_end, count):
        record = square_root.new_record(201, 3, len(atol))
        none = np.zeros((0, lanes.WIDTH)), np.zeros((lanes.WIDTH, 0, 5))
        for _ in range(count):
            tile = forward.new_tile(settings, control, kinds, len(atol), taylor, *none)
            forward.run_filter(tile, settings, control, atol, at_end, record)

    def ours():
        settings = forward.Settings(own.filter.code.address, 0, 0.01, 0.0, True)
        count = 10 * few // lanes.WIDTH
        tiles(settings, problem.control, problem.kinds, problem.atol, taylor, at_end, count)

    peer = functools.cache(lambda: probdiffeq_solver(f, times, "filter"))
    return {
        "ours": ours,
        "probdiffeq filter": (lambda: peer()(np.tile(y0, (few, 1))), 10),
    }


@case("propagate: adaptive steps at equal error, one core")
def adaptive(n=4000, few=32):
    one_core()
    (f, y0), times = PROBLEMS[2], np.linspace(0, 2, 21)
    posterior = draws(y0=(y0, 0.1))
    starts = posterior["y0"].values[0, :few]
    exact = solve_ivp(
        lambda t, y: f(y, t, None), (0, 2), starts[0], "DOP853", times, rtol=1e-13, atol=1e-13
    ).y.T

    @functools.cache
    def peer():
        ours = float(abs(cr.ode.propagate(f, y0=starts[0], times=times)["mean"] - exact).max())
        loosest = None
        for rtol in 10.0 ** -np.arange(3, 10, 0.5):
            solver = probdiffeq_solver(f, times, "smoother_fixedpoint", rtol)
            error = abs(solver(starts)[0][0] - exact).max()
            if error < ours and loosest:
                break
            loosest = solver, rtol, error
        note(f"our error {ours:.1e}; probdiffeq's {loosest[2]:.1e} at rtol {loosest[1]:.0e}")
        return loosest[0]

    ours = lambda: cr.ode.propagate(f, y0=lambda p: p["y0"], times=times, idata=posterior, **QUIET)
    return {"ours": ours, "probdiffeq": (lambda: peer()(starts), n / few)}


@case("ode.solve: 2,000 values and gradients, Lotka-Volterra")
def gradient(repeats=2000):
    names = list(predator_prey.TRUE)
    times = np.arange(21.0)
    point = np.array([34, 6, *predator_prey.TRUE.values()])
    rates = lambda y, t, theta: predator_prey.rates(
        y, t, {name: theta[i] for i, name in enumerate(names)}
    )
    exact = solve_ivp(
        lambda t, y: rates(y, t, point[2:]),
        (0, 20),
        point[:2],
        "DOP853",
        times,
        rtol=1e-13,
        atol=1e-13,
    ).y.T

    @functools.cache
    def compiled(own):
        theta = pt.vector(shape=(6,))
        if own:
            y = cr.ode.solve(
                lambda y, t, p: rates(y, t, p["theta"]),
                y0=theta[:2],
                times=times,
                params={"theta": theta[2:]},
            )
        else:
            y = pm.ode.DifferentialEquation(rates, times[1:], n_states=2, n_theta=4)(
                y0=theta[:2], theta=theta[2:]
            )
        function = pytensor.function(
            [theta], [y, pytensor.grad(pt.log(y).sum(), theta)], trust_input=True
        )
        note(
            f"{'our' if own else 'PyMC'} error "
            f"{abs(function(point)[0][-20:] / exact[1:] - 1).max():.1e}"
        )
        return function

    @functools.cache
    def in_diffrax(adjoint):
        import diffrax

        jax = jax64()

        def loss(theta):
            term = diffrax.ODETerm(lambda t, y, p: jax.numpy.array(rates(y, t, p)))
            control = diffrax.PIDController(1e-6, 1e-9)
            options = {
                "saveat": diffrax.SaveAt(ts=times),
                "stepsize_controller": control,
                "adjoint": getattr(diffrax, adjoint)(),
                "max_steps": 256,
            }
            y = diffrax.diffeqsolve(
                term, diffrax.Tsit5(), 0, 20, None, theta[:2], theta[2:], **options
            ).ys
            return jax.numpy.log(y).sum(), y

        function = jax.jit(
            (jax.jacfwd if adjoint == "ForwardMode" else jax.grad)(loss, has_aux=True)
        )
        start = jax.device_put(point)
        note(f"diffrax error {abs(function(start)[1] / exact - 1).max():.1e}")
        return lambda: jax.block_until_ready(function(start))

    calls = {
        "ours": repeated(lambda: compiled(True)(point), repeats),
        "pm.ode": (repeated(lambda: compiled(False)(point), 20), repeats / 20),
    }
    return calls | {
        f"diffrax {a}": (repeated(lambda a=a: in_diffrax(a)(), 200), repeats / 200)
        for a in ("ForwardMode", "RecursiveCheckpointAdjoint")
    }


def accurate_solves(problem, n=20_000):
    """Solve at fresh draws with SciPy, all as one system."""
    rng, times, names = np.random.default_rng(1), problem["times"], list(problem.get("params", ()))
    inputs = pm.draw(
        [pt.atleast_1d(pt.as_tensor(problem["y0"])), *(problem["params"][name] for name in names)],
        n,
        rng,
    )
    starts, params = inputs[0].T.astype(float), dict(zip(names, inputs[1:], strict=True))
    rates = lambda t, y: np.ravel(problem["f"](y.reshape(starts.shape), t, params))
    return (
        solve_ivp(rates, times[[0, -1]], starts.ravel(), "DOP853", times, rtol=1e-11, atol=1e-11)
        .y.reshape(*starts.shape, -1)
        .transpose(1, 2, 0)
    )


if __name__ == "__main__":
    for name, (problem, _) in ode_problems.problems().items():
        exact, end = accurate_solves(problem), problem["times"][-1]
        for label, options in {
            "default": {},
            "order 3, 20 steps": {"dt": end / 20},
            "order 1, 20 steps": {"dt": end / 20, "order": 1},
        }.items():
            try:
                result = cr.confidence_region(
                    cr.from_ode(None, **problem, **options), n_samples=20_000, **QUIET
                )
                print(f"{name}, {label}: {float(result.contains(exact).mean()):.3f}")
            except cr.ConfregError:
                print(f"{name}, {label}: refused")
