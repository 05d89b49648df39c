"""From a trace to a certified region in one call."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from pymc_confreg.arrays import as_names
from pymc_confreg.certification.shaping import confidence_region
from pymc_confreg.engine.workers import Workers
from pymc_confreg.errors import ConfregError, listing
from pymc_confreg.regions.shapes import Shape
from pymc_confreg.results.result import CertifiedRegion
from pymc_confreg.seeds import Seed
from pymc_confreg.simulators.derived import Derivation
from pymc_confreg.simulators.derived import derive as derived
from pymc_confreg.simulators.paths import from_paths
from pymc_confreg.simulators.protocol import Simulator
from pymc_confreg.trace import TraceLike

if TYPE_CHECKING:
    import pymc as pm

# An alias is evaluated only when it is read, so help() works before PyMC is loaded.
type Model = pm.Model
type Names = str | Sequence[str]


@overload
def posterior_to_confidence(
    idata: TraceLike,
    model: Model | None = None,
    var_names: Names | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: Names = (),
    time_dim: str | None = None,
    future: Model | None = None,
    derive: Derivation | None = None,
    prob: float = 0.95,
    confidence: float = 0.99,
    shape: str | Shape = "band",
    side: str = "both",
    support: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    given: str = "posterior",
    n_samples: int | None = None,
    by: Names | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> CertifiedRegion: ...


@overload
def posterior_to_confidence(
    idata: TraceLike,
    model: Model | None = None,
    var_names: Names | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: Names = (),
    time_dim: str | None = None,
    future: Model | None = None,
    derive: Derivation | None = None,
    prob: Sequence[float],
    confidence: float = 0.99,
    shape: str | Shape = "band",
    side: str = "both",
    support: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    given: str = "posterior",
    n_samples: int | None = None,
    by: Names | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> list[CertifiedRegion]: ...


def posterior_to_confidence(
    idata: TraceLike,
    model: Model | None = None,
    var_names: Names | None = None,
    *,
    steps: int | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    sample_vars: Names = (),
    time_dim: str | None = None,
    future: Model | None = None,
    derive: Derivation | None = None,
    prob: float | Sequence[float] = 0.95,
    confidence: float = 0.99,
    shape: str | Shape = "band",
    side: str = "both",
    support: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    given: str = "posterior",
    n_samples: int | None = None,
    by: Names | None = None,
    random_seed: Seed = None,
    cores: int | None = None,
    executor: Workers | None = None,
    progressbar: bool = True,
) -> CertifiedRegion | list[CertifiedRegion]:
    """Certify a region that holds whole trajectories of a fitted PyMC model.

    This is :func:`from_pymc` followed by :func:`confidence_region`, which have the details.

    Parameters
    ----------
    idata : DataTree, Dataset, path or None
        What ``pm.sample`` returns; None for a known system.
    model : pm.Model, optional
        By default the one in context. With none, the trace's stored ``predictions`` or
        ``posterior_predictive`` are used, and the result says which.
    var_names : str or sequence of str, optional
        The random variables or Deterministics to cover, jointly. By default the observed ones.
    steps : int, optional
        Forecast this many points.
    data, coords : mapping, optional
        New values of ``pm.Data``, and their labels. With ``steps``, those of the future.
    sample_vars : str or sequence of str
        Free variables to draw afresh, such as the effects of new groups.
    time_dim : str, optional
        The dimension along which trajectories run, if the model does not show it.
    future : pm.Model, optional
        The same model built on the fitted rows and then the new ones.
    derive : callable, optional
        Certify this function of the trajectories instead; see :func:`derive`.
    prob : float or sequence of float
        The probability that a whole trajectory stays inside. Several give nested regions.
    confidence : float
        The probability that the certificate is right.
    shape : str or callable
        ``"band"``, ``"ellipsoid"``, ``"union"``, or another that :func:`confidence_region` lists.
    side : {"both", "lower", "upper"}
        The edges to find; ``"upper"`` gives a ceiling alone.
    support : (low, high), or a mapping of such pairs by variable, optional
        A value past a limit stands for that limit.
    given : {"posterior", "draws"}
        Whether the claim is about the posterior, or only about the stored draws.
    n_samples : int, optional
        The trajectories to calibrate on.
    by : str or sequence of str, optional
        Dimensions whose groups each get a guarantee of their own.
    random_seed : int or Generator, optional
        Equal seeds give equal results.
    cores : int, optional
        Threads; all cores by default.
    executor : distributed.Client or concurrent.futures.Executor, optional
        Run there instead.
    progressbar : bool
        Show a bar on long runs.

    Returns
    -------
    CertifiedRegion, or a list of them if ``prob`` is a sequence

    Raises
    ------
    ModelError
        If the model cannot give the trajectories that were asked for.
    NotCertifiableError
        If the chains have not converged, or the draws are too few for the level.

    Examples
    --------
    >>> with pm.Model(coords={"year": [2021, 2022, 2023]}) as model:
    ...     y = pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=[3.0, 4.0, 4.5], dims="year")
    >>> result = cr.posterior_to_confidence(None, model, "y", steps=3, random_seed=1)
    >>> bool(result.contains([4.0, 5.0, 6.0]))
    True
    """
    simulator = _simulator(
        idata,
        model,
        var_names,
        time_dim,
        steps=steps,
        data=data,
        coords=coords,
        sample_vars=as_names(sample_vars) or None,
        future=future,
    )
    if derive is not None:
        simulator = derived(simulator, derive)
    return confidence_region(
        simulator,
        prob=prob,
        confidence=confidence,
        shape=shape,
        side=side,
        support=support,
        given=given,
        n_samples=n_samples,
        by=by,
        random_seed=random_seed,
        cores=cores,
        executor=executor,
        progressbar=progressbar,
    )


def _simulator(
    idata: TraceLike,
    model: Model | None,
    var_names: Names | None,
    time_dim: str | None,
    **of_model: Any,
) -> Simulator:
    """Simulate the model if there is one, and otherwise read the trace's stored predictions."""
    of_model = {name: value for name, value in of_model.items() if value is not None}
    # A model can be in context only if PyMC is loaded, and stored predictions should not wait for
    # it.
    if model is None and "pymc" in sys.modules:
        model = sys.modules["pymc"].Model.get_context(error_if_none=False)
    if model is not None:
        from pymc_confreg.forecasting.entry import from_pymc

        return from_pymc(idata, model, var_names, time_dim=time_dim, **of_model)
    if of_model or idata is None:
        raise ConfregError(
            f"{listing(of_model or ['idata=None'])} needs the model. Pass it, or call this "
            "inside `with model:`."
        )
    return from_paths(idata, var_names, time_dim=time_dim)
