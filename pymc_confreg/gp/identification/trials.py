"""Judging models by free runs over stretches of a record, some of which they were not fitted to."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_confreg.arrays import Array
from pymc_confreg.gp.identification.filtering import run_filter
from pymc_confreg.gp.identification.model import Record
from pymc_confreg.gp.identification.posterior import FreeRun, Posterior, Start

HELD_BACK_SHARE = 0.25
_LONG = 300
_SHORT = 10
# Without inputs, every model's long run forgets where it began.
_LONG_WITHOUT_INPUTS = 30
_MOST_WINDOWS = 40
_PATHS = 48
_BAND_PATHS = 200
_BAND_STEPS = 1000
# A path that runs away counts as this many sds off, so that it has a score.
_FARTHEST = 30.0
_FEW = 0.05


def held_back(record: Record) -> list[range]:
    """Return the last rows of each run, which trial fits do not see."""
    return [span[len(span) - int(HELD_BACK_SHARE * len(span)) :] for span in record.spans]


def without_held_back(record: Record) -> Record:
    """Cut those rows off."""
    pairs = zip(record.spans, held_back(record), strict=True)
    return record.take([range(span.start, held.start) for span, held in pairs])


def _settling(span: range) -> int:
    """Count the first rows of a run, which go to finding the state."""
    return min(_SHORT, len(span) // 4)


class Windows(NamedTuple):
    """Stretches of a record: their ``rows``, (step, window), and the outputs there, NaN past an end."""

    rows: Array
    truth: Array

    @classmethod
    def over(cls, record: Record, spans: list[range], length: int) -> Windows:
        """Cut spans of rows into stretches of up to some length."""
        stretches = [span[i : i + length] for span in spans for i in range(0, len(span), length)]
        stretches = stretches[:: 1 + len(stretches) // _MOST_WINDOWS]
        firsts, stops = np.array([(rows.start, rows.stop) for rows in stretches]).T
        rows = firsts + np.arange((stops - firsts).max())[:, None]
        inside = np.minimum(rows, stops - 1)
        return cls(inside, np.where((rows < stops)[..., None], record.y[inside], np.nan))

    def envelope_score(self, paths: Array) -> float:
        """Return the log of the interval score of the paths' envelope, averaged over the outputs."""
        low, high = paths.min(axis=-1), paths.max(axis=-1)
        missed = np.abs(self.truth - self.truth.clip(low, high))
        scores = high - low + (paths.shape[-1] + 1) * missed
        return np.mean(np.log(np.nanmean(scores, axis=(0, 1))))

    def error_score(self, paths: Array) -> float:
        """Return the log of the continuous ranked probability score, averaged over the outputs."""
        count = paths.shape[-1]
        distance = np.abs(paths - self.truth[..., None]).mean(axis=-1)
        spread = np.sort(paths) @ (2 * np.arange(count) - count + 1) / count**2
        return np.mean(np.log(np.nanmean(distance - spread, axis=(0, 1))))

    def errors(self, paths: Array) -> Array:
        """Return the errors of the mean path, (step, window, output)."""
        return self.truth - paths.mean(axis=-1)

    def rmse(self, paths: Array) -> Array:
        """Return each output's root mean squared error."""
        return np.sqrt(np.nanmean(self.errors(paths) ** 2, axis=(0, 1)))


# A model's paths over each set of windows, (step, window, output, path).
type Runs = list[Array]


@dataclass(frozen=True)
class Trial:
    """Long and short windows, over the held-back rows and then over the others."""

    record: Record
    windows: list[Windows]

    @classmethod
    def of(cls, record: Record) -> Trial:
        """Lay out the windows."""
        held = held_back(record)
        seen = [
            range(span.start + _settling(span), later.start)
            for span, later in zip(record.spans, held, strict=True)
        ]
        long = _LONG if record.u.size else _LONG_WITHOUT_INPUTS
        windows = [Windows.over(record, part, n) for part in (held, seen) for n in (long, _SHORT)]
        return cls(record, windows)

    def run(self, posterior: Posterior, seed: int) -> Runs:
        """Run a model free over each window, from the state that the rows before it give."""
        return self._run(posterior, self.windows, _PATHS, seed)

    def band_width(self, posterior: Posterior, seed: int) -> float:
        """Return the mean width of a band that holds whole runs. Paths that stray set it."""
        spans = [span[_settling(span) :] for span in self.record.spans]
        windows = Windows.over(self.record, spans, _BAND_STEPS if self.record.u.size else _SHORT)
        (paths,) = self._run(posterior, [windows], _BAND_PATHS, seed)
        sd = paths.std(axis=-1, keepdims=True)
        farthest = np.abs((paths - paths.mean(axis=-1, keepdims=True)) / sd).max(axis=(0, 2))
        return 2 * np.quantile(farthest, 1 - _FEW) * sd.mean()

    def _run(self, posterior: Posterior, windows: list[Windows], n_paths: int, seed: int) -> Runs:
        filtered = run_filter(posterior.model, self.record)
        if filtered.loss == np.inf:
            raise np.linalg.LinAlgError("The filter broke down.")
        rng, runs = np.random.default_rng(seed), []
        for rows, _ in windows:
            steps, count = rows.shape
            beliefs = np.tile(np.arange(count), n_paths)
            free = FreeRun(posterior, Start.at(filtered, rows[0]), beliefs, steps, rng, True)
            free.apply(0, self.record.u[rows[:, beliefs]].mT)
            paths = np.nan_to_num(free.outputs(0, steps) + free.sensor_noise, nan=_FARTHEST)
            paths = paths.clip(-_FARTHEST, _FARTHEST).reshape(steps, -1, n_paths, count)
            runs.append(np.moveaxis(paths, -1, 1))
        return runs

    def scores(self, runs: Runs) -> Array:
        """Score runs over the held-back rows and over the others. 0.01 less is 1% less error."""
        pairs = list(zip(self.windows, runs, strict=True))
        held_back = [windows.error_score(paths) for windows, paths in pairs[:2]]
        # The errors there flatter a model, but paths that stray from the others still show.
        seen = [windows.envelope_score(paths) for windows, paths in pairs[2:]]
        return np.mean([held_back, seen], axis=1)

    def held_back_rmse(self, runs: Runs) -> Array:
        """Return each output's error in long free runs over the held-back rows."""
        return self.windows[0].rmse(runs[0])

    def diverges(self, runs: Runs) -> bool:
        """Tell whether more than a few long runs get away."""
        are_gone = [(np.abs(paths) == _FARTHEST).any(axis=(0, 2)).mean() for paths in runs]
        return bool(max(are_gone) > _FEW)


def mixed(several: list[Runs]) -> Runs:
    """Pool the paths of several models."""
    return [np.concatenate(paths, axis=-1) for paths in zip(*several, strict=True)]
