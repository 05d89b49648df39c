"""Subroutines that are compiled only inside the kernels that call them."""

import gc

import numba
import numpy as np
import pytest

from pymc_confreg.arrays import subroutine


@subroutine(allocates=True)
def running_total(values):
    if not len(values):
        raise ValueError("nothing to add")
    return np.cumsum(values)


@subroutine(allocates=True)
def last_total(values):
    return running_total(values)[-1]


def test_two_kernels_share_nested_subroutines():
    for factor in (1, 2):
        scaled = numba.njit(lambda values, factor: factor * last_total(values))
        assert scaled(np.arange(4.0), factor) == 6 * factor
        with pytest.raises(ValueError, match="nothing to add"):
            scaled(np.zeros(0), factor)
    assert gc.isenabled()
