"""Mean and covariance of an ODE's solution under uncertain inputs (Yao, Tronarp and Bosch 2025).

The filter solves at each node of a quadrature rule. The result is the mixture of those Gaussians: the mean of
their covariances is the numerical part, and the covariance of their means the model's.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import variates
from pymc_confreg.compilation.graph import Program, Value, ancestors, elementwise, placeholder, substitute
from pymc_confreg.compilation.noise import Draw, normal
from pymc_confreg.draws import open_trace, read_posterior
from pymc_confreg.engine.batches import Batch
from pymc_confreg.engine.runner import Runner
from pymc_confreg.errors import ConfregError, LimitError, ModelError, check_choice, check_count
from pymc_confreg.layout.cells import Layout, output
from pymc_confreg.ode.problem import Problem, check_positive
from pymc_confreg.seeds import Purpose, read_seed
from pymc_confreg.simulators.compiled import Parameter, UserCode
from pymc_confreg.simulators.protocol import Simulator

MAX_NODES = 1_000_000
MAX_COMPONENT_VALUES = 250_000_000
_AUTO_NODES = 1 << 17
_REPLICATES = 8
_RULES = ("auto", "cubature", "gauss-hermite", "sobol", "draws")


class _ByInversion(UserCode):
    """Writes each scalar distribution as its quantile function of a standard normal, where PyMC has one."""

    def bind(self, variable: Variable) -> Value | None:
        super().bind(variable)
        op = variable.owner and variable.owner.op
        if (
            getattr(op, "ndim_supp", None) == 0
            and hasattr(variable.type, "shape")
            and op.name not in ("normal", "lognormal")
        ):
            shape = self.lower.definition(variable).shape
            share = self.symbol(elementwise(special.ndtr, normal(shape)))
            with contextlib.suppress(NotImplementedError):
                return self.lower(pm.icdf(variable, pt.clip(share, 1e-16, 1 - 1e-16), warn_rvs=False))
        return None


class _Nodes(Simulator):
    """The filter's moments at given values of the standard normals, or at given draws."""

    block_size = 128

    def __init__(self, problem: Problem, coords: Mapping[str, Any] | None) -> None:
        graph = ancestors(problem.inputs)
        draws = [value for value in graph if isinstance(value.operation, Draw)]
        normals = {v: placeholder(v.probe) for v in draws if v.operation.sampler is variates.standard_normal}  # type: ignore[union-attr]
        parameters = [value for value in graph if isinstance(value, Parameter)]
        self.is_smooth, self.shapes = (
            len(normals) == len(draws) and not parameters,
            [value.shape for value in normals],
        )
        self.dimension, self.tables = (
            sum(value.size for value in normals),
            [parameter.table for parameter in parameters],
        )
        self.program, self.filter = (
            Program([*normals.values(), *parameters], substitute(problem.inputs, normals)),
            problem.filter,
        )
        labels, shape = problem.labels(coords), (len(problem.times), problem.d)
        labels["other_state"] = labels["state"]
        covariance = output((*shape, problem.d), ["time", "state", "other_state"], labels)
        self.outputs = xr.Dataset({"mean": output(shape, ["time", "state"], labels), "cov": covariance})
        self.points = np.empty((0, 0))

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        pieces = np.split(self.points[index].T, np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes]))
        inputs = [piece.reshape(*shape, -1) for piece, shape in zip(pieces, self.shapes, strict=False)]
        inputs += [np.moveaxis(table[index % len(table)], 0, -1) for table in self.tables]
        moments = self.filter.moments(len(index), *self.program(inputs, rng, len(index)))
        return {name: np.moveaxis(x, -1, 0) for name, x in zip(("mean", "cov"), moments, strict=True)}


@dataclass
class _Mixture:
    """The moments of a weighted set of components."""

    weight: float
    mean: Array
    numerical: Array
    model: Array
    count: int
    components: list[tuple[Array, Array, Array]]

    @classmethod
    def of(cls, weights: Array, means: Array, covariances: Array, keep: bool) -> "_Mixture":
        shares = weights / weights.sum()
        mean = means[..., 0] + (means - means[..., :1]) @ shares
        offsets = means - mean[..., None]
        model = (offsets * shares) @ offsets.swapaxes(1, 2)
        return cls(
            weights.sum(), mean, covariances @ shares, model, len(weights), [(weights, means, covariances)] * keep
        )

    def __add__(self, other: "_Mixture") -> "_Mixture":
        share, gap = other.weight / (self.weight + other.weight), other.mean - self.mean
        model = self.model + share * (other.model - self.model + (1 - share) * gap[:, :, None] * gap[:, None])
        numerical = self.numerical + share * (other.numerical - self.numerical)
        totals = self.count + other.count, self.components + other.components
        return _Mixture(self.weight + other.weight, self.mean + share * gap, numerical, model, *totals)

    @property
    def sd(self) -> Array:
        return np.sqrt(np.diagonal(self.numerical + self.model, axis1=1, axis2=2).clip(min=0))

    def relative(self, other: "_Mixture") -> Array:
        """Give the differences of another mixture's mean and sd, in units of this one's sd."""
        unit = np.maximum(self.sd, 1e-12 * np.abs(self.mean) + 1e-300)
        return np.stack([other.mean - self.mean, other.sd - self.sd]) / unit


class _Quadrature:
    """Runs rules. Each returns the mixture, and an estimate of its largest relative error."""

    def __init__(self, nodes: _Nodes, runner: Runner, seed: int, keep: bool) -> None:
        self.nodes, self.runner, self.seeds, self.keep = nodes, runner, np.random.default_rng(seed), keep
        self.layout = Layout(nodes.outputs)

    def mixture(self, points: Array, weights: Array | None = None, first: int = 0) -> _Mixture:
        """Solve at the points from ``first`` on."""
        layout, keep, n = self.layout, self.keep, len(points) - first
        weight = np.ones(n) if weights is None else weights
        if keep and len(points) * layout.size > MAX_COMPONENT_VALUES:
            raise LimitError("The components would take over 2 GB. Ask for fewer times or nodes, or components=False.")

        def reduce(values: Array, numbers: Array) -> _Mixture:
            means, covariances = (values[layout.rows[name]].reshape(*layout.shapes[name], -1) for name in layout.names)
            return _Mixture.of(weight[numbers], means, covariances, keep)

        self.nodes.points = points
        batch = Batch(self.nodes, layout, read_seed(self.seeds), Purpose.SIMULATE, n, np.arange(first, len(points)))
        with self.runner.map(batch, reduce) as blocks:
            return sum(blocks, next(blocks))

    def cubature(self) -> tuple[_Mixture, float]:
        axes = np.sqrt(self.nodes.dimension) * np.eye(self.nodes.dimension)
        return self.mixture(np.vstack([axes, -axes])), np.nan

    def gauss_hermite(self, per_axis: int) -> _Mixture:
        _check_nodes(per_axis**self.nodes.dimension)
        points, weights = special.roots_hermitenorm(per_axis)
        grid = np.indices([per_axis] * self.nodes.dimension).reshape(self.nodes.dimension, -1).T
        weights = (weights / weights.sum())[grid].prod(axis=1)
        # The far corners weigh nothing, and are where solves blow up.
        return self.mixture(points[grid][weights > 1e-12], weights[weights > 1e-12])

    def refined_gauss_hermite(self, tolerance: float) -> tuple[_Mixture, float] | None:
        """Refine until two changes in a row are small; None if that does not happen soon."""
        previous, errors = None, [np.inf]
        for per_axis in itertools.takewhile(lambda n: n**self.nodes.dimension <= 4000, (3, 4, 6, 9, 14, 21, 32)):
            current = self.gauss_hermite(per_axis)
            errors.append(np.abs(current.relative(previous)).max() if previous else np.inf)
            if errors[-1] < tolerance / 2 and errors[-2] < 5 * tolerance:
                return current, errors[-1]
            previous = current
        return None

    def sobol(self, sizes: Iterator[int], tolerance: float) -> tuple[_Mixture, float]:
        """Extend independent scramblings until they agree."""
        from scipy.stats import qmc

        dimension = self.nodes.dimension
        parts: list[_Mixture] = []
        engines = [qmc.Sobol(max(dimension, 1), rng=rng) for rng in self.seeds.spawn(_REPLICATES)]
        for size in sizes:
            more = [
                self.mixture(special.ndtri(e.random(size - e.num_generated) + 2.0**-31)[:, :dimension]) for e in engines
            ]
            parts = [a + b for a, b in zip(parts, more, strict=True)] if parts else more
            total, error = _pooled(parts)
            if not error > tolerance:
                break
        return total, error

    def draws(self, n: int) -> tuple[_Mixture, float]:
        """Use stretches of the draws as replicates, which allows for their autocorrelation."""
        points, ends = (
            self.seeds.normal(size=(n, self.nodes.dimension)),
            np.unique(np.linspace(0, n, _REPLICATES + 1).astype(int)),
        )
        return _pooled([self.mixture(points[:stop], first=start) for start, stop in itertools.pairwise(ends)])


def _pooled(parts: list[_Mixture]) -> tuple[_Mixture, float]:
    total = sum(parts[1:], parts[0])
    if len(parts) < 2:
        return total, np.nan
    return total, 2 * float(np.std([total.relative(part) for part in parts], axis=0, ddof=1).max()) / len(parts) ** 0.5


def _check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(
            f"That rule has {count:,} nodes; the limit is {MAX_NODES:,}. Lower n_nodes, or use rule='sobol'."
        )


def propagate(
    f: Callable[..., Any],
    *,
    y0: Any,
    times: Any,
    params: Mapping[str, Any] | None = None,
    idata: Any = None,
    t0: float | None = None,
    rule: str = "auto",
    n_nodes: int | None = None,
    tolerance: float = 0.01,
    components: bool = False,
    order: int = 3,
    dt: float | None = None,
    max_step: float | None = None,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    method: str = "ek1",
    diffusion: float | None = None,
    coords: Mapping[str, Any] | None = None,
    random_seed: Any = 0,
    cores: int | None = None,
    executor: Any = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Propagate uncertain parameters and initial values through an ODE filter.

    Parameters
    ----------
    f, y0, times, params, idata, t0
        As for :func:`pymc_confreg.from_ode`. Distributions may be correlated, or built from one another.
    rule : {"auto", "cubature", "gauss-hermite", "sobol", "draws"}
        ``"auto"`` uses all draws of a posterior. Otherwise it refines Gauss–Hermite, then Sobol, until its error
        estimate is under ``tolerance`` or it has used 131,072 nodes. ``"cubature"`` is the paper's rule of 2d
        nodes, which can be far off.
    n_nodes : int, optional
        For ``"gauss-hermite"``, per input (7); for ``"sobol"`` (4,096) and ``"draws"``, in all.
    tolerance : float
        Of the mean and the sd, at every time, as a share of the sd.
    components : bool
        Also return each node's ``weight``, ``component_mean`` and ``component_cov``.
    order, dt, max_step, rtol, atol, method, diffusion, coords
        As for :func:`pymc_confreg.from_ode`.
    random_seed, cores, executor, progressbar
        As for :func:`pymc_confreg.confidence_region`.

    Returns
    -------
    Dataset
        ``mean`` and ``sd`` (time, state); ``cov``, and its parts ``cov_numerical`` and ``cov_model`` (time, state,
        other_state). Its attrs give the ``rule``, ``n_nodes`` and ``error_estimate``, NaN if the rule has none.

    Examples
    --------
    >>> out = cr.ode.propagate(lambda y, t, p: -y, y0=pm.Normal.dist(1, 0.1), times=[0, 1])
    >>> round(out["mean"][1].item(), 5), round(out["sd"][1].item(), 6)
    (0.36788, 0.036788)
    """
    check_choice("rule", rule, _RULES)
    check_positive(tolerance=tolerance)
    _check_nodes(0 if n_nodes is None else (n_nodes := check_count("n_nodes", n_nodes)))
    code = _ByInversion(read_posterior(open_trace(idata)))
    problem = Problem(
        code,
        f,
        y0,
        times,
        t0,
        params,
        order=order,
        dt=dt,
        max_step=max_step,
        rtol=rtol,
        atol=atol,
        method=method,
        diffusion=diffusion,
    )
    nodes = _Nodes(problem, coords)
    quadrature = _Quadrature(nodes, Runner(cores, executor, progressbar), read_seed(random_seed), components)
    if not nodes.is_smooth and rule not in ("auto", "draws"):
        raise ConfregError(
            f"rule={rule!r} needs distributions that have a quantile function, and no posterior. Use rule='auto'."
        )

    found: tuple[_Mixture, float] | None
    if nodes.is_smooth and not nodes.dimension:
        rule, found = "single solve", (quadrature.mixture(np.zeros((1, 0))), 0.0)
    elif rule == "draws" or (rule == "auto" and nodes.tables):
        total = len(nodes.tables[0]) if nodes.tables else 4096
        if nodes.tables and n_nodes and n_nodes < total:
            nodes.tables = [table[np.linspace(0, total - 1, n_nodes).astype(int)] for table in nodes.tables]
        rule, found = "draws", quadrature.draws(n_nodes or total)
    elif rule == "cubature":
        found = quadrature.cubature()
    elif rule == "gauss-hermite":
        found = quadrature.gauss_hermite(n_nodes or 7), np.nan
    elif rule == "sobol":
        found = quadrature.sobol(iter([1 << max(0, ((n_nodes or 4096) - 1).bit_length() - 3)]), tolerance)
    else:
        rule, found = ("gauss-hermite", quadrature.refined_gauss_hermite(tolerance) if nodes.is_smooth else None)
        if found is None:
            sizes = (1 << power for power in range(7, (_AUTO_NODES // _REPLICATES).bit_length()))
            rule, found = "sobol" if nodes.is_smooth else "draws", quadrature.sobol(sizes, tolerance)
    mixture, error = found
    if not np.isfinite(mixture.mean).all():
        raise ModelError(
            "The solve fails at some values of the inputs: the solution blows up, or needs too many steps. It then has "
            "no mean. Narrow the inputs or shorten the time, or use cr.from_ode, which counts such solves as outside."
        )
    return _labelled(mixture, nodes.outputs).assign_attrs(rule=rule, n_nodes=mixture.count, error_estimate=error)


def _labelled(mixture: _Mixture, outputs: xr.Dataset) -> xr.Dataset:
    vector, matrix = outputs["mean"].dims, outputs["cov"].dims
    variables = {
        "mean": (vector, mixture.mean),
        "sd": (vector, mixture.sd),
        "cov": (matrix, mixture.numerical + mixture.model),
        "cov_numerical": (matrix, mixture.numerical),
        "cov_model": (matrix, mixture.model),
    }
    if mixture.components:
        weights, means, covariances = (
            np.moveaxis(np.concatenate(x, -1), -1, 0) for x in zip(*mixture.components, strict=True)
        )
        variables["weight"] = (("node",), weights / weights.sum())
        variables |= {"component_mean": (("node", *vector), means), "component_cov": (("node", *matrix), covariances)}
    return xr.Dataset(variables, outputs.coords)
