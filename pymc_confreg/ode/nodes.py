"""An ODE's uncertain inputs as a function of standard normals, so that a quadrature rule can place them."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from scipy import special

from pymc_confreg.arrays import Array
from pymc_confreg.compilation import variates
from pymc_confreg.compilation.graph import (
    Program,
    Value,
    ancestors,
    elementwise,
    placeholder,
    substitute,
)
from pymc_confreg.compilation.noise import Draw, normal
from pymc_confreg.layout.cells import output
from pymc_confreg.ode.filtering import Filter
from pymc_confreg.ode.uncertain import Uncertain
from pymc_confreg.simulators.compiled import Parameter, UserCode
from pymc_confreg.simulators.protocol import Simulator


class ByInversion(UserCode):
    """Writes each scalar distribution as its quantile function of a standard normal, where PyMC has one."""

    def bind(self, variable: Variable) -> Value | None:
        """Lower a distribution that can be inverted."""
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
                return self.lower(
                    pm.icdf(variable, pt.clip(share, 1e-16, 1 - 1e-16), warn_rvs=False)
                )
        return None


class Nodes(Simulator):
    """The filter's moments at given values of the standard normals, or at given draws."""

    block_size = 128

    def __init__(self, problem: Uncertain, checked: Filter) -> None:
        graph = ancestors(problem.inputs)
        draws = [value for value in graph if isinstance(value.operation, Draw)]
        normals = {
            v: placeholder(v.probe)
            for v in draws
            if v.operation.sampler is variates.standard_normal  # type: ignore[union-attr]
        }
        parameters = [value for value in graph if isinstance(value, Parameter)]
        self.is_smooth = len(normals) == len(draws) and not parameters
        self.shapes = [value.shape for value in normals]
        self.dimension = sum(value.size for value in normals)
        self.tables = [parameter.table for parameter in parameters]
        self.program = Program(
            [*normals.values(), *parameters], substitute(problem.inputs, normals)
        )
        self.filter = checked
        labels, shape = dict(problem.labels), (len(checked.times), checked.problem.task.d)
        labels["other_state"] = labels["state"]
        covariance = output((*shape, shape[1]), ["time", "state", "other_state"], labels)
        self.outputs = xr.Dataset(
            {"mean": output(shape, ["time", "state"], labels), "cov": covariance}
        )
        self.points = np.empty((0, 0))

    def sample(self, index: Array, rng: np.random.Generator) -> Mapping[str, Array]:
        """Solve at some of the points."""
        pieces = np.split(
            self.points[index].T, np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        )
        inputs = [
            piece.reshape(*shape, -1) for piece, shape in zip(pieces, self.shapes, strict=False)
        ]
        inputs += [np.moveaxis(table[index % len(table)], 0, -1) for table in self.tables]
        moments = self.filter.moments(len(index), *self.program(inputs, rng, len(index)))[:2]
        return {
            name: np.moveaxis(x, -1, 0) for name, x in zip(("mean", "cov"), moments, strict=True)
        }
