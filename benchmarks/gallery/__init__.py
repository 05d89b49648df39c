"""Models as the authors of PyMC's gallery and forum write them, each with a forecast by hand."""

from benchmarks.gallery import feedback, gps, regressions, states

EXAMPLES = {
    make.__name__: make
    for module in (regressions, states, feedback, gps)
    for make in module.EXAMPLES
}
