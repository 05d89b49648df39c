"""Values and gradients of stiff and dosed problems, beside diffrax and SUNDIALS, at equal error.

The loss is the sum of the logarithms of the outputs, and the error is their largest relative one.
Each peer runs at the loosest tolerance at which it is as accurate as our default. CVODES is called
through CasADi, with its functions compiled to C, and the quicker of its two kinds of gradient counts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy.integrate import solve_ivp

import pymc_confreg as cr
from benchmarks.harness import case, jax64, note, one_core, repeated
from models import dosing, ode_problems

TOLERANCES = 10.0 ** -np.arange(3, 12.5, 0.5)


@dataclass
class Study:
    """``params`` and ``times`` have a row for each subject. Doses go to the first state, at 0 and 12."""

    f: Callable
    y0: list
    names: list
    params: np.ndarray
    times: np.ndarray
    smallest: list
    amounts: np.ndarray | None = None

    def rates(self, y, theta):
        return self.f(y, 0, {name: theta[i] for i, name in enumerate(self.names)})

    @property
    def observed(self):
        return slice(None) if self.amounts is None else slice(1, None)

    def stretches(self, subject):
        """List the bolus, the start, the output times and the end of each smooth stretch."""
        times = self.times[subject]
        if self.amounts is None:
            return [(0.0, 0.0, times, times[-1])]
        amount, n_first = self.amounts[subject], int((self.times[0] < 12).sum())
        return [(amount, 0.0, times[:n_first], 12.0), (amount, 12.0, times[n_first:], times[-1])]

    @functools.cached_property
    def exact(self):
        rows = []
        for subject, theta in enumerate(self.params):
            y, rate = np.array(self.y0, dtype=float), lambda t, y, p=theta: self.rates(y, p)
            for amount, start, times, end in self.stretches(subject):
                y[0] += amount
                options = {"rtol": 1e-13, "atol": 1e-14 * np.array(self.smallest)}
                solved = solve_ivp(
                    rate, (start, end), y, "LSODA", np.union1d(times, end), **options
                )
                rows.append(solved.y.T[: len(times)])
                y = solved.y[:, -1]
        return np.concatenate(rows)

    def error(self, y):
        ratio = np.reshape(y, self.exact.shape) / self.exact
        return np.abs(ratio - 1)[:, self.observed].max()


def robertson():
    rates, times = ode_problems.ROBERTSON, np.geomspace(1e-2, 1e11, 14)
    params = np.array([list(rates.values())])
    return Study(
        ode_problems.robertson, [1, 0, 0], list(rates), params, times[None], [1e-8, 1e-13, 1e-4]
    )


def binding():
    params, times = np.array([[1e4, 1e3, 0.1]]), np.linspace(4, 48, 12)
    return Study(
        ode_problems.binding, [2, 1, 0], ["on", "off", "loss"], params, times[None], [0.1] * 3
    )


def population():
    samples, doses = dosing.simulated_study()
    rng, times = np.random.default_rng(0), samples["time"].values.reshape(dosing.N_SUBJECTS, -1)
    params = rng.lognormal(np.log(list(dosing.TYPICAL.values())), 0.15, (len(times), 3))
    amounts = doses["amount"].values[::2]
    return Study(dosing.rates, [0, 0], list(dosing.TYPICAL), params, times, [10, 1], amounts)


def with_solve(study):
    theta, (n, each) = pt.matrix(shape=study.params.shape), study.times.shape
    options = {"params": {name: theta[0, i] for i, name in enumerate(study.names)}}
    if study.amounts is not None:
        doses = {"subject": np.repeat(range(n), 2), "time": [0, 12] * n}
        options = {
            "params": {name: theta[:, i] for i, name in enumerate(study.names)},
            "subjects": np.repeat(range(n), each),
            "doses": doses | {"amount": np.repeat(study.amounts, 2)},
        }
    y = cr.ode.solve(study.f, y0=study.y0, t0=0, times=study.times.ravel(), **options)
    gradient = pytensor.grad(pt.log(y[:, study.observed]).sum(), theta)
    function = pytensor.function([theta], [y, gradient], trust_input=True)
    return lambda: function(study.params)


def with_diffrax(study, adjoint):
    import diffrax

    jax = jax64()
    jnp = jax.numpy
    term = diffrax.ODETerm(lambda t, y, theta: jnp.array(study.rates(y, theta)))
    method = diffrax.Kvaerno5() if study.amounts is None else diffrax.Tsit5()
    each = [study.stretches(subject) for subject in range(len(study.params))]
    stretches = jax.tree.map(lambda *parts: jnp.array(parts), *each)

    def loss(theta, own, rtol):
        control = diffrax.PIDController(rtol, rtol * jnp.array(study.smallest))
        y, rows = jnp.array(study.y0, dtype=float), []
        for amount, start, times, end in own:
            options = {"saveat": diffrax.SaveAt(ts=times, t1=True), "stepsize_controller": control}
            options |= {"adjoint": getattr(diffrax, adjoint)(), "throw": False}
            options["max_steps"] = 4096 if study.amounts is None else 256
            start_state = y.at[0].add(amount)
            ys = diffrax.diffeqsolve(
                term, method, start, end, None, start_state, theta, **options
            ).ys
            rows.append(ys[:-1])
            y = ys[-1]
        y = jnp.concatenate(rows)
        return jnp.log(y[:, study.observed]).sum(), y

    one = (jax.jacfwd if adjoint == "ForwardMode" else jax.grad)(loss, has_aux=True)
    if study.amounts is None:
        first = lambda tree: jax.tree.map(lambda x: x[0], tree)
        function = jax.jit(lambda theta, own, rtol: one(theta[0], first(own), rtol))
    else:
        function = jax.jit(jax.vmap(one, (0, 0, None)))
    params = jax.device_put(study.params)
    return lambda rtol: lambda: jax.block_until_ready(function(params, stretches, rtol))[::-1]


def with_cvodes(study, reverse):
    import casadi

    y, p = casadi.SX.sym("y", len(study.y0)), casadi.SX.sym("p", len(study.names))
    equations = {"x": y, "p": p, "ode": casadi.vertcat(*study.rates(y, p))}

    def at(rtol, is_compiled=False):
        options = {"reltol": rtol, "abstol": rtol * min(study.smallest), "max_num_steps": 100_000}
        options["linear_solver"] = "qr"
        if is_compiled:
            options |= {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2"]}}
        results, gradients = [], []
        thetas = casadi.MX.sym("theta", *study.params.T.shape)
        theta = casadi.MX.sym("own", len(study.names))
        for subject in range(len(study.params)):
            state, columns = casadi.DM(study.y0), []
            for amount, start, times, end in study.stretches(subject):
                grid = np.union1d(times, end).tolist()
                solver = casadi.integrator("solver", "cvodes", equations, start, grid, options)
                solved = solver(x0=state + amount * np.eye(len(study.y0))[0], p=theta)["xf"]
                columns.append(solved[:, : len(times)])
                state = solved[:, -1]
            own = casadi.horzcat(*columns)
            loss = casadi.sum1(casadi.sum2(casadi.log(own[study.observed, :])))
            gradient = casadi.jacobian(loss, theta, {"helper_options": {"ad_weight": int(reverse)}})
            both = casadi.Function("both", [theta], [own, gradient])(thetas[:, subject])
            results.append(both[0])
            gradients.append(both[1])
        outputs = [casadi.horzcat(*results).T, casadi.vertcat(*gradients)]
        function = casadi.Function("all", [thetas], outputs)
        return lambda: function(study.params.T)

    return at


def at_equal_error(name, study, at, ours):
    """Find the loosest tolerance at which a peer's values and gradient are as good as ours."""
    for rtol in TOLERANCES:
        try:
            y, gradient = at(rtol)()
        except RuntimeError:
            continue
        gradient = np.reshape(gradient, study.params.shape)
        if study.error(y) <= study.error(ours[0]) and np.allclose(gradient, ours[1], rtol=1e-2):
            note(f"{name}: error {study.error(y):.1e} at rtol {rtol:.0e}")
            return rtol
    note(f"{name} never reaches our error")
    return TOLERANCES[-1]


@case("ode.solve: 200 values and gradients, Robertson to 1e11", make=robertson)
@case("ode.solve: 200 values and gradients, stiff binding", make=binding)
@case("ode.solve: 200 values and gradients, 12 dosed subjects", make=population)
def gradients(make, repeats=200, few=5):
    one_core()
    study = make()

    @functools.cache
    def ours():
        call = with_solve(study)
        note(f"our error {study.error(call()[0]):.1e}")
        return call

    @functools.cache
    def peer(name):
        library, kind = name.split(", ")
        if library == "diffrax":
            at = with_diffrax(
                study, "ForwardMode" if kind == "forward" else "RecursiveCheckpointAdjoint"
            )
            return at(at_equal_error(name, study, at, ours()()))
        at = with_cvodes(study, kind == "reverse")
        return at(at_equal_error(name, study, at, ours()()), is_compiled=True)

    names = [f"{one}, {kind}" for one in ("diffrax", "CVODES") for kind in ("forward", "reverse")]
    peers = {name: (repeated(lambda name=name: peer(name)(), few), repeats / few) for name in names}
    return {"ours": repeated(lambda: ours()(), repeats), **peers}
