import matplotlib
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_confreg as cr

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(cr=cr, np=np, pm=pm, xr=xr)
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
