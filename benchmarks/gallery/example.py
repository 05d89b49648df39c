"""What an example consists of, and the few tools that forecasts by hand share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm


@dataclass(frozen=True)
class Example:
    """A model, the one call that forecasts it, and the same forecast in NumPy.

    ``by_hand(draws, rng)`` gets each variable of the posterior with one leading axis, and returns
    one path for each draw: (draw, time) or (draw, time, series).
    """

    model: pm.Model
    target: str
    call: dict
    by_hand: Callable


def walk_on(last, sigma, steps, rng):
    """Continue a Gaussian random walk for each draw; the result is (draw, step)."""
    shocks = sigma[:, None] * rng.normal(size=(len(last), steps))
    return last[:, None] + shocks.cumsum(axis=1)


def fourier(time, period, order):
    """Sines, then cosines: (time, 2 * order)."""
    angles = 2 * np.pi * np.outer(time, np.arange(1, order + 1)) / period
    return np.hstack([np.sin(angles), np.cos(angles)])
