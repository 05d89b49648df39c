"""A region of one interval for each cell, in the form in which a simulator can test it."""

from typing import NamedTuple

from pymc_confreg.arrays import Array


class Limits(NamedTuple):
    """Limits on cells, which run through each of ``names`` in turn, in C order.

    A trajectory's *first exit* in a row is the least ``step`` of that row's cells at which it is
    outside, or ``n_steps`` if there is none.

    Attributes
    ----------
    lower, upper, step, row : ndarray
        One value for each cell. The ends are inside.
    """

    names: tuple[str, ...]
    lower: Array
    upper: Array
    step: Array
    row: Array
    n_steps: int
    n_rows: int

    def at(self, cells: Array) -> Limits:
        """Index all cells by an array of their numbers."""
        return self._replace(
            lower=self.lower[cells],
            upper=self.upper[cells],
            step=self.step[cells],
            row=self.row[cells],
        )
