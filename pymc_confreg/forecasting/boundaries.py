"""A Hilbert-space GP stands for its kernel only well inside its boundary.

Its basis is sin(jθ) or cos(jθ) for whole j, but not both, with θ from 0 to π between the
boundaries. With weights of variance Sⱼ, its variance at a row is Σ Sⱼ φⱼ².
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import Cos, Mul, Sin

from pymc_confreg.arrays import Array
from pymc_confreg.binding.bound import BoundModel
from pymc_confreg.compilation.inlining import downstream
from pymc_confreg.compilation.reference import Reference
from pymc_confreg.errors import ModelError
from pymc_confreg.simulators.compiled import at_draws

_FEWEST_BASIS_FUNCTIONS = 3
# Beyond the fitted rows' own, this share of the variance may be lost or gained: 5% of the sd.
_MATERIAL_SHARE = 0.1
# So many draws of the weights give the variance at a row to about 1%.
_DRAWS_OF_WEIGHTS = 4000
_MORE_ROOM = "Raise `c` or `L`, with `m` in proportion, until they lie well inside, and fit again."


@dataclass(frozen=True)
class _Basis:
    """A (row, function) ``matrix``, made from the sines or cosines of ``angles``.

    Its weights are the product of ``factors``, in which each function has its own ``coefficients``.
    """

    angles: Variable
    matrix: Variable
    factors: tuple[Variable, ...]
    coefficients: frozenset[Variable]


def check_boundaries(
    fitted: BoundModel, later: Mapping[Variable, Variable], new: Reference
) -> None:
    """Refuse rows near or past the boundary of a Hilbert-space GP.

    ``later`` has the counterpart of each fitted variable that is read, and ``new`` its value.
    """
    graph = fitted.graph
    bases = _bases(fitted, list(later))
    if not bases:
        return
    observed = _bases(fitted, graph.upstream(map(graph.definition, graph.model.observed_RVs)))
    for basis in bases:
        if basis.angles not in later or basis.matrix not in later:
            continue
        # The rows of gp.conditional have a basis of their own, beside that of the fit.
        alike = [one for one in observed if one.coefficients == basis.coefficients]
        of_fit = basis if basis in alike or not (alike and basis.coefficients) else alike[0]
        if not _is_inside(fitted.values(of_fit.angles)):
            continue
        if not _is_inside(new(later[basis.angles]), fitted.values(basis.angles)):
            raise past_boundary()
        before, after = fitted.values(of_fit.matrix), new(later[basis.matrix])
        if basis.coefficients and not np.array_equal(before, after):
            # The hyperparameters are the fitted ones, but the kernel is in the coefficients' prior.
            redrawn = [*fitted.redrawn, *(one.name for one in basis.coefficients)]
            prior = BoundModel(graph, fitted.posterior, fitted.data, redrawn)
            check_variance(before, after, spectrum_of(prior, basis.factors, before.shape[1]))


def past_boundary() -> ModelError:
    """Say that rows lie outside."""
    return ModelError(
        "The new rows lie past the boundary of the model's HSGP, where it no longer stands for its "
        f"kernel. {_MORE_ROOM}"
    )


def check_variance(fitted: Array, new: Array, spectrum: Array) -> None:
    """Refuse new rows of a basis at which the prior variance is not that of the fitted rows."""
    before, after = fitted**2 @ spectrum, new**2 @ spectrum
    if after.min() < (1 - _MATERIAL_SHARE) * before.min():
        worst = after.min()
    elif after.max() > (1 + _MATERIAL_SHARE) * before.max():
        # A boundary that holds the slope at 0 doubles the variance, as a mirror does.
        worst = after.max()
    else:
        return
    raise ModelError(
        "The new rows lie too near the boundary of the model's HSGP: its prior variance there is "
        f"{worst / np.median(before):.0%} of that at the fitted rows. {_MORE_ROOM}"
    )


def has_sine_basis(variables: Iterable[Variable], values: Reference) -> bool:
    """Tell whether some fitted variables hold the basis of a Hilbert-space GP."""
    angles = [values(one.owner.inputs[0]) for one in variables if _is(one, Sin) and one.ndim == 2]
    return any(_multiples(one) is not None and _is_inside(one) for one in angles)


def _is(variable: Variable, kind: type) -> bool:
    return bool(variable.owner) and isinstance(getattr(variable.owner.op, "scalar_op", None), kind)


def _bases(fitted: BoundModel, variables: Sequence[Variable]) -> list[_Basis]:
    """Find the bases among some variables. Sines with their cosines are a season, which has no end."""
    waves = {kind: [v for v in variables if _is(v, kind) and v.ndim == 2] for kind in (Sin, Cos)}
    found = []
    for kind, other_kind in ((Sin, Cos), (Cos, Sin)):
        others = [fitted.values(wave.owner.inputs[0]) for wave in waves[other_kind]]
        for wave in waves[kind]:
            angles = fitted.values(wave.owner.inputs[0])
            is_season = any(np.array_equal(angles, other) for other in others)
            if not is_season and _multiples(angles) is not None:
                found.append(_with_weights(fitted, wave, variables))
    return found


def _with_weights(fitted: BoundModel, wave: Variable, variables: Sequence[Variable]) -> _Basis:
    """Follow a matrix of waves through its products, until its functions are summed."""
    graph, shape_of = fitted.graph, fitted.values.shape
    n_functions = shape_of(wave)[1]
    reached = downstream([wave], list(variables), graph.leaves).intersection(variables)
    unsummed = {one for one in reached if one.ndim > 1 and n_functions in shape_of(one)}
    matrix, factors = wave, []
    for node in toposort(variables, graph.leaves):
        result = node.outputs[0]
        if result not in reached or unsummed.isdisjoint(node.inputs):
            continue
        if not graph.is_computed_from_data(result):
            others = [one for one in node.inputs if one not in reached]
            factors += [one for one in others if n_functions in shape_of(one)]
        elif _is(result, Mul) and shape_of(result) == shape_of(wave):
            matrix = result
    sources = graph.sources(factors) & graph.free
    coefficients = frozenset(one for one in sources if n_functions in shape_of(one))
    return _Basis(wave.owner.inputs[0], matrix, tuple(factors), coefficients)


def spectrum_of(bound: BoundModel, factors: Sequence[Variable], n_functions: int) -> Array:
    """Return the typical square of each function's weight, which is a product of ``factors``."""
    sizes = bound.posterior.sizes
    n_draws = sizes.get("chain", 1) * sizes.get("draw", 1)
    index = np.linspace(0, n_draws - 1, _DRAWS_OF_WEIGHTS).astype(int)
    lowered = [bound.lower(factor) for factor in factors]
    spectrum = np.ones(n_functions)
    for drawn in at_draws(lowered, index, np.random.default_rng(0)):
        axis = drawn.shape.index(n_functions, 1)
        by_function = np.moveaxis(drawn, axis, 0).reshape(n_functions, -1)
        # The median, since the amplitude's prior may have no variance.
        spectrum = spectrum * np.median(by_function**2, axis=1)
    return spectrum


def _multiples(angles: Array) -> Array | None:
    """Return the j of each column, if the angles are whole multiples of one for each row."""
    row = np.abs(angles[np.argmax(np.abs(angles).sum(axis=1))])
    if len(row) < _FEWEST_BASIS_FUNCTIONS or not row.any():
        return None
    multiples = np.round(row / row[row > 0].min())
    first = angles[:, [np.argmax(multiples == 1)]]
    return multiples if multiples.max() > 1 and np.allclose(angles, first * multiples) else None


def _is_inside(angles: Array, like: Array | None = None) -> bool:
    """Tell whether all rows lie between the boundaries, given the angles of ``like`` rows."""
    multiples = _multiples(angles if like is None else like)
    assert multiples is not None
    first = angles[:, np.argmax(multiples == 1)]
    # With one boundary of each kind, only the odd multiples of a quarter wave fit.
    end = np.pi / 2 if (multiples % 2).all() else np.pi
    return not ((first <= 0) | (first >= end)).any()
