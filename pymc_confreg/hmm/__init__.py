"""Bayesian hidden Markov models: fit them, decode their states, and forecast them."""

from pymc_confreg.hmm.decoding import likeliest_path, relabel, sample_paths, state_probabilities
from pymc_confreg.hmm.distribution import HiddenMarkov
from pymc_confreg.hmm.fitting import fit
from pymc_confreg.hmm.forecasting import from_state

__all__ = [
    "HiddenMarkov",
    "fit",
    "from_state",
    "likeliest_path",
    "relabel",
    "sample_paths",
    "state_probabilities",
]
