"""Simulated nonlinear machines with noisy sensors.

Each kind is drawn with its own constants, noise levels and inputs, so that a study of
``cr.gp.identify`` can compare its regions with the true system's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import signal

import pymc_confreg as cr
from models import report
from pymc_confreg.arrays import Array

# The next states, given the states, the inputs and three constants near 1.
type Step = Callable[[Array, Array, Array], list[Array]]


def _spring(x: Array, acceleration: Array) -> list[Array]:
    speed = x[1] + 0.25 * acceleration
    return [x[0] + 0.25 * speed, speed]


def _tanks(x: Array, u: Array, c: Array) -> list[Array]:
    flows = np.sqrt(np.maximum(x + 1, 0))
    return [
        x[0] + 0.2 * c[0] * (flows[1] - flows[0]),
        x[1] + 0.2 * c[1] * (1 + 0.45 * u[0] - flows[1]),
    ]


def _coupled(x: Array, u: Array, c: Array) -> list[Array]:
    return [
        0.75 * x[0] + 0.3 * c[0] * np.tanh(2 * x[1]) + 0.3 * u[0],
        0.8 * x[1] - 0.2 * c[1] * x[0] + 0.3 * c[2] * np.sin(u[1]),
    ]


@dataclass(frozen=True)
class Machine:
    """A system, its constants, and its noise as sds of each state and of each output."""

    step: Step
    n_states: int = 2
    n_inputs: int = 1
    sensor: Callable[[Array], Array] = lambda x: x[:1]
    constants: Array | None = None
    process_sd: Array | float = 0.0
    sensor_sd: Array | float = 0.0

    def run(self, start: Array, u: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return outputs, (path, time, output), and states, (time + 1, state, path)."""
        assert self.constants is not None
        states = [start]
        for row in u:
            noise = self.process_sd * rng.normal(size=start.shape)
            states.append(np.array(self.step(states[-1], row, self.constants)) + noise)
        clean = np.array([self.sensor(x) for x in states[:-1]])
        y = clean + self.sensor_sd * rng.normal(size=clean.shape)
        return np.moveaxis(y, -1, 0), np.array(states)

    def inputs(self, length: int, rng: np.random.Generator) -> Array:
        """Draw inputs: levels held for a while, or filtered noise."""
        if rng.random() < 0.5:
            hold = rng.integers(3, 12)
            levels = rng.uniform(-1.5, 1.5, (length, self.n_inputs))
            return np.repeat(levels, hold, axis=0)[:length]
        pole = rng.uniform(0.5, 0.9)
        white = rng.normal(size=(length, self.n_inputs))
        return signal.lfilter([0.85 * np.sqrt(1 - pole**2)], [1, -pole], white, axis=0)


KINDS = {
    "hardening spring": Machine(
        lambda x, u, c: _spring(x, u[0] - 0.5 * c[0] * x[1] - c[1] * x[0] - 0.5 * c[2] * x[0] ** 3)
    ),
    "pendulum": Machine(
        lambda x, u, c: _spring(x, 0.9 * u[0] - 0.8 * c[0] * x[1] - 2 * c[1] * np.sin(x[0]))
    ),
    "friction": Machine(
        lambda x, u, c: _spring(x, u[0] - 0.4 * c[0] * np.tanh(3 * x[1]) - 0.3 * x[1] - c[1] * x[0])
    ),
    "tanks": Machine(_tanks),
    "saturating valve": Machine(
        lambda x, u, c: _spring(x, np.tanh(2 * c[0] * u[0]) - 0.7 * c[1] * x[1] - c[2] * x[0])
    ),
    "saturating sensor": Machine(
        lambda x, u, c: _spring(x, u[0] - 0.7 * c[0] * x[1] - c[1] * x[0]),
        sensor=lambda x: np.tanh(x[:1]),
    ),
    "heat exchanger": Machine(
        lambda x, u, c: [0.8 * x[0] - 0.1 * c[0] * x[0] * u[0] + 0.3 * c[1] * u[0]], n_states=1
    ),
    "sine map": Machine(
        lambda x, u, c: [0.4 * x[0] + 0.4 * c[0] * np.sin(1.5 * x[0]) + 0.6 * c[1] * u[0]],
        n_states=1,
    ),
    "two by two": Machine(_coupled, n_inputs=2, sensor=lambda x: x),
    "oscillator": Machine(
        lambda x, u, c: _spring(x, 0.5 * c[0] * (1 - x[0] ** 2) * x[1] - c[1] * x[0]), n_inputs=0
    ),
}


def draw_machine(kind: str, length: int, rng: np.random.Generator) -> tuple[Machine, Array]:
    """Draw a machine and its inputs. Noise is 3 to 20% of a signal's sd, or of a state's change."""
    machine = replace(KINDS[kind], constants=rng.uniform(0.75, 1.25, 3))
    u = machine.inputs(length, rng)
    y, x = machine.run(np.full((machine.n_states, 1), 0.5), u, rng)
    process_share, sensor_share = np.exp(rng.uniform(np.log(0.03), np.log(0.2), 2))
    process_sd = process_share * np.diff(x, axis=0).std(axis=0)
    return replace(machine, process_sd=process_sd, sensor_sd=sensor_share * y.std(axis=1).T), u


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    machine, u = draw_machine("tanks", 600, rng)
    (y,), _ = machine.run(np.zeros((2, 1)), u, rng)
    system = cr.gp.identify(y[:500], u[:500])
    print(system)
    report(cr.confidence_region(cr.from_gp(system, steps=100, inputs=u[500:])), "machines")
