"""Worked models. Each runs with ``python -m models.NAME``, prints its results and saves ``NAME.png``."""

from typing import Any

import pymc_confreg as cr


def report(result: Any, name: str, **plot_options: Any) -> None:
    """Print a result's summary and save its figure."""
    print(cr.summary(result))
    cr.plot_region(result, **plot_options).savefig(f"{name}.png", dpi=130)
