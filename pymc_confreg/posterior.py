"""From a trace to a certified region in one call."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pymc_confreg.certification.shaping import confidence_region
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.simulators.derived import Derivation
from pymc_confreg.simulators.derived import derive as derived
from pymc_confreg.simulators.paths import from_paths


def posterior_to_confidence(
    idata: Any,
    model: Any = None,
    var_names: str | Sequence[str] | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: str | Sequence[str] = (),
    time_dim: str | None = None,
    future: Any = None,
    derive: Derivation | None = None,
    **options: Any,
) -> Any:
    """Certify a region that holds whole trajectories of a fitted PyMC model.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        What ``pm.sample`` returns; None for a known system.
    model : pm.Model, optional
        By default the one in context. With none, the trace's stored ``predictions`` or
        ``posterior_predictive`` are used, and the result says which.
    var_names, steps, data, coords, sample_vars, time_dim, future
        As for :func:`from_pymc`.
    derive : callable, optional
        Certify this function of the trajectories instead; see :func:`derive`.
    **options
        ``prob``, ``confidence``, ``shape``, ``support``, ``random_seed`` and the other keywords of
        :func:`confidence_region`.

    Returns
    -------
    CertifiedRegion

    Examples
    --------
    >>> with pm.Model(coords={"year": [2021, 2022, 2023]}) as model:
    ...     y = pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=[3.0, 4.0, 4.5], dims="year")
    >>> result = cr.posterior_to_confidence(None, model, "y", steps=3, random_seed=1)
    >>> bool(result.contains([4.0, 5.0, 6.0]))
    True
    """
    # A model can be in context only if PyMC is loaded, and stored predictions should not wait for
    # it.
    if model is None and "pymc" in sys.modules:
        model = sys.modules["pymc"].Model.get_context(error_if_none=False)
    if model is not None:
        from pymc_confreg.forecasting.entry import from_pymc

        simulator = from_pymc(
            idata,
            model,
            var_names,
            steps=steps,
            data=data,
            coords=coords,
            sample_vars=sample_vars,
            time_dim=time_dim,
            future=future,
        )
        return confidence_region(derived(simulator, derive) if derive else simulator, **options)
    given = {
        "steps": steps,
        "data": data,
        "coords": coords,
        "future": future,
        "sample_vars": sample_vars or None,
    }
    needing_model = [name for name, value in given.items() if value is not None]
    if needing_model or idata is None:
        raise ConfregError(
            f"{listing(needing_model or ['idata=None'])} needs the model. Pass it, or call this "
            "inside `with model:`."
        )
    simulator = from_paths(idata, var_names, time_dim=time_dim)
    return confidence_region(derived(simulator, derive) if derive else simulator, **options)
