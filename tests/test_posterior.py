"""The one call stays in step with the two that it joins."""

import inspect
from typing import get_overloads

import pytest

import pymc_confreg as cr
from pymc_confreg import posterior
from pymc_confreg.forecasting import entry


def defaults(function):
    return {name: one.default for name, one in inspect.signature(function).parameters.items()}


def region_keywords():
    keywords = defaults(cr.confidence_region)
    del keywords["simulator"], keywords["var_names"]
    return keywords


def test_keywords_and_defaults_are_those_of_both_calls():
    expected = defaults(cr.from_pymc) | region_keywords() | {"derive": None}
    assert defaults(cr.posterior_to_confidence) == expected


def test_overloads_differ_in_the_level_alone():
    def others(function):
        parameters = inspect.signature(function).parameters
        return [one for name, one in parameters.items() if name != "prob"]

    one_level, several = get_overloads(cr.posterior_to_confidence)
    assert others(one_level) == others(several) == others(cr.posterior_to_confidence)
    assert defaults(one_level) == defaults(cr.posterior_to_confidence)


def test_every_keyword_is_handed_on(monkeypatch):
    of_model = {name: object() for name in defaults(cr.from_pymc)}
    of_model["sample_vars"] = ["effect"]
    of_region = {name: object() for name in region_keywords()}

    def from_pymc(idata, model, var_names, **keywords):
        return {"idata": idata, "model": model, "var_names": var_names, **keywords}

    monkeypatch.setattr(entry, "from_pymc", from_pymc)
    monkeypatch.setattr(posterior, "confidence_region", lambda first, **rest: (first, rest))
    assert cr.posterior_to_confidence(**of_model, **of_region) == (of_model, of_region)


def test_a_misspelt_keyword_is_refused_before_any_work():
    with pytest.raises(TypeError, match="Did you mean 'prob'"):
        cr.posterior_to_confidence(None, probs=0.9)
