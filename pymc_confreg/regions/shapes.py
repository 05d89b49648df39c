"""The shapes by name, and the choice among them."""

from collections.abc import Callable

from pymc_confreg.errors import ConfregError, check_choice
from pymc_confreg.regions import bands, ellipsoids, unions
from pymc_confreg.regions.design import Design
from pymc_confreg.regions.protocol import Region, log_size
from pymc_confreg.regions.states import with_states

type Shape = Callable[[Design], Region]

# Sizes on a design batch are noisy by about this much, so a more elaborate shape has to win by
# more.
_MARGIN = 0.01


def smallest(design: Design) -> Region:
    """Fit each family on half of the design batch, and take the one that is smallest on the other half."""
    layout = design.layout
    rivals: list[Shape] = [bands.sup_t, bands.rank_envelope]
    rivals += [unions.union] * (layout.size <= unions.MAX_CELLS)
    rivals += [ellipsoids.ellipsoids] * (
        1 <= ellipsoids.dimensions(layout) <= ellipsoids.MAX_DIMENSIONS
    )
    halves = design.halves()

    def size(shape: Shape) -> float:
        """Judge as near the level as ten misses allow: under heavy tails, the ranking changes with it."""
        total = 0.0
        for fit, judge in (halves, halves[::-1]):
            region = shape(fit)
            threshold = judge.threshold(region, max(judge.delta, judge.tail / 5))
            total += log_size(region.at(threshold).widths(), layout).mean() / 2
        return total + _MARGIN * (shape is not bands.optimised)

    return (
        min([bands.optimised, *rivals], key=size) if design.side == "both" else bands.optimised
    )(design)


SHAPES: dict[str, Shape] = {
    "band": bands.optimised,
    "ellipsoid": ellipsoids.ellipsoids,
    "union": unions.union,
    "smallest": smallest,
    "sup-t": bands.sup_t,
    "rank": bands.rank_envelope,
    "bonferroni": bands.bonferroni,
    "envelope": bands.envelope,
}


def read_shape(shape: str | Shape, side: str) -> Shape:
    """Return what shapes a region on a design batch. States get sets, whatever the shape."""
    check_choice("side", side, ("both", "lower", "upper"))
    if callable(shape):
        return shape
    chosen = SHAPES[check_choice("shape", shape, SHAPES)]
    if side != "both" and shape in ("ellipsoid", "union"):
        raise ConfregError(
            f"shape={shape!r} has no one-sided form. Use shape='band', or side='both'."
        )
    return lambda design: (
        with_states(design, chosen) if design.layout.n_states.any() else chosen(design)
    )
