"""The Laplace approximation around a fitted model, and free runs of functions drawn from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.compilation.variates import standard_normal
from pymc_confreg.gp.identification.filtering import Filtered, run_filter
from pymc_confreg.gp.identification.learning import (
    determined_shares,
    improve_noise,
    inverse_root,
    residual_redundancy,
    symmetric_power,
)
from pymc_confreg.gp.identification.model import Model, Record
from pymc_confreg.gp.identification.ridges import add_along, iterate
from pymc_confreg.gp.identification.stability import stabilising_precision

# The data cannot tell one set of coordinates for the states from another. The likelihood is flat
# along those curved ridges, and a straight step along one leaves it. So draws are held to moving
# the states by the largest of these numbers of sds at which they still fit the record.
_STATE_SHIFTS = (0.1, 0.05, 0.025, 0.012, 0.006, 0.003, 0.001)
_TEST_DRAWS = 6
# Draws fit if they lose at most so many times the nats that the approximation expects, and a few.
_LOSS_FACTOR = 1.5
_SPARE_LOSS = 3.0
_ROWS_FOR_SHIFT = 200
_NOISE_ROUNDS = 15
# A start is sought from this many of the states that the system has been in, each this uncertain.
_VISITED_STATES = 64
_VISITED_VARIANCE = 0.05
_UNVISITED_VARIANCE = 9.0
_NEGLIGIBLE_SHARE = 1e-6
# The multiplications that one tanh, or one normal variate, is worth.
_FUNCTION_COST = 25


class Start(NamedTuple):
    """Gaussian beliefs in a state: their means, roots of covariances, and slopes by the weights."""

    means: Array
    roots: Array
    slopes: Array

    @classmethod
    def at(cls, filtered: Filtered, rows: Array) -> Start:
        """Take the filter's beliefs before some rising rows."""
        _, slopes = filtered.sensitivities(rows)
        roots = symmetric_power(filtered.trail.state_covs[rows], 0.5)
        return cls(filtered.trail.states[rows], roots, slopes)


@dataclass(frozen=True)
class Posterior:
    """A fitted model, a ``root`` of its weights' covariance, and some states that it has visited.

    ``freedom`` is the effective number of its weights.
    """

    model: Model
    root: Array
    visited: Array
    freedom: float

    @classmethod
    def around(cls, fitted: Filtered, has_noise: bool, rng: np.random.Generator) -> Posterior:
        """Approximate the posterior. Unless the fit ``has_noise`` of its own, learn that now."""
        root, freedom = _laplace(fitted, rng)
        for _ in range(0 if has_noise else _NOISE_ROUNDS):
            fitted = improve_noise(fitted)
        states = fitted.trail.states
        return cls(fitted.model, root, states[_spread(len(states), _VISITED_STATES)], freedom)

    def _from_visited(self, run: Record, chosen: Array) -> Filtered:
        """Filter one run from some visited states. The first stands for all those never visited."""
        variances = np.where(chosen == 0, _UNVISITED_VARIANCE, _VISITED_VARIANCE)
        model = self.model._replace(starts=self.visited[chosen])
        return run_filter(model, run.take(run.spans * len(chosen)), start_variance=variances)

    def shares_of_visited(self, run: Record) -> Array:
        """Say how probable it is that a run began near each visited state."""
        filtered = self._from_visited(run, np.arange(len(self.visited)))
        losses = filtered.residuals**2 + np.log(filtered.trail.variances)
        losses = losses.reshape(len(self.visited), -1).sum(axis=1) / 2
        return special.softmax(-np.nan_to_num(losses, nan=np.inf))

    def start_after(self, run: Record) -> tuple[Start, Array, float]:
        """Return beliefs in the state at a run's last row, their shares, and the typical residual."""
        shares = self.shares_of_visited(run)
        likely = np.flatnonzero(shares > _NEGLIGIBLE_SHARE)
        if not len(likely):
            raise np.linalg.LinAlgError("The filter broke down.")
        filtered = self._from_visited(run, likely)
        typical = np.median(np.abs(filtered.residuals[~np.isnan(filtered.record.y)]))
        start = Start.at(filtered, filtered.record.edges[1:] - 1)
        return start, shares[likely] / shares[likely].sum(), float(typical)

    @property
    def cost(self) -> float:
        """Roughly the multiplications in one row of one trajectory."""
        model = self.model
        n_steps = model.transition.n_steps + model.sensor.n_steps
        n_normals = model.n_states + len(model.sensor_variance)
        return 2 * len(self.root) + _FUNCTION_COST * (n_steps + n_normals)


def _laplace(fitted: Filtered, rng: np.random.Generator) -> tuple[Array, float]:
    """Return a root of the covariance, checked by filtering draws, and the effective number of weights."""
    model, record = fitted.model, fitted.record
    slopes, shifts = fitted.sensitivities(_spread(len(record.y), _ROWS_FOR_SHIFT))
    movement = np.concatenate(shifts).T @ np.concatenate(shifts) / len(shifts)
    curvature = slopes.T @ slopes
    redundancy = residual_redundancy(fitted)
    precision = curvature / redundancy + np.diag(model.prior_precision)
    freedom = determined_shares(model, curvature / redundancy).sum()
    precision += stabilising_precision(model)
    normals = rng.normal(size=(len(precision), _TEST_DRAWS))
    for shift in _STATE_SHIFTS:
        root = inverse_root(precision + movement / shift**2)
        steps = (root @ normals).T
        expected = np.mean([step @ curvature @ step / 2 for step in steps])
        draws = [model.with_weights(model.weights + step) for step in (*steps, *-steps)]
        lost = np.mean([run_filter(draw, record).loss for draw in draws]) - fitted.loss
        if lost <= _LOSS_FACTOR * expected + _SPARE_LOSS:
            return root, freedom
    raise np.linalg.LinAlgError("The likelihood is not smooth around this fit.")


def _spread(n_rows: int, count: int) -> Array:
    return np.unique(np.linspace(0, n_rows - 1, count).astype(int))


class FreeRun:
    """Trajectories under way, each with its own function, start and noise. Lanes are last.

    Lane i starts from belief ``beliefs[i]``. If ``is_mirrored``, the second half of the lanes has
    the opposite luck to the first, which makes their mean precise.
    """

    def __init__(
        self,
        posterior: Posterior,
        start: Start,
        beliefs: Array,
        steps: int,
        rng: np.random.Generator,
        is_mirrored: bool = False,
    ) -> None:
        self.model = model = posterior.model
        n, lanes = model.n_states, len(beliefs)

        def normals(*shape: int) -> Array:
            if not is_mirrored:
                return standard_normal(rng, (*shape, lanes))
            half = standard_normal(rng, (*shape, lanes // 2))
            return np.concatenate([half, -half], axis=-1)

        shifts = posterior.root @ normals(len(posterior.root))
        self.transition, self.sensor = model.split(model.weights[:, None] + shifts)
        self.z = np.ones((steps + 1, model.transition.width, lanes))
        self.z[0, 1 : 1 + n] = (
            start.means[beliefs].T
            + np.einsum("lij,jl->il", start.roots[beliefs], normals(n))
            + np.einsum("lij,jl->il", start.slopes[beliefs], shifts)
        )
        self.z[1:, 1 : 1 + n] = symmetric_power(model.process_cov, 0.5) @ normals(steps, n)
        sd = np.sqrt(model.sensor_variance)[:, None]
        self.sensor_noise = sd * normals(steps, len(sd))

    def apply(self, first: int, inputs: Array) -> None:
        """Give the inputs of the rows from ``first`` on, and move the states past those rows."""
        stop = first + len(inputs)
        self.z[first:stop, 1 + self.model.n_states :] = inputs
        iterate(self.model.transition.ridges, self.transition, self.z[first : stop + 1])

    def outputs(self, first: int, stop: int) -> Array:
        """Return the outputs of some rows, (row, output, lane), without the sensors' noise."""
        values = np.zeros_like(self.sensor_noise[first:stop])
        add_along(self.model.sensor.ridges, self.sensor, self.z[first:stop], values)
        return values
