"""Random models are forecast as the same model built on more rows, or refused."""

import numpy as np
import pytest

from models.composed import ROUTES, build, compose, evaluate, judge


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(120))
def test_a_random_model_is_forecast_rightly_or_refused(seed, route):
    outcome = judge(compose(seed), route)
    assert outcome.verdict in ("right", "refused"), f"{outcome}\n{outcome.traceback}"


@pytest.mark.parametrize("seed", range(20))
def test_a_model_has_an_answer_if_and_only_if_more_rows_leave_its_past_alone(seed):
    recipe = compose(seed)
    frame = recipe.frame
    rng = np.random.default_rng(seed)

    def future_of(past, axis):
        shape = list(past.shape)
        shape[axis] = frame.steps
        return rng.normal(size=shape)

    fitted = build(recipe, frame.fitted)
    point = {name: draws[0, 0] for name, draws in fitted.draws.items()}
    [past] = evaluate(fitted.model, [point])
    for name, law in fitted.latents.items():
        point[name] = np.concatenate([point[name], future_of(point[name], law.axis)], law.axis)
    longer = build(recipe, frame.fitted + frame.steps, future_of(past, frame.time_axis))
    [whole] = evaluate(longer.model, [point])
    start = whole.take(range(past.shape[frame.time_axis]), axis=frame.time_axis)
    assert np.allclose(start, past, rtol=1e-9) == recipe.has_answer("future")


def test_a_scan_reads_on_in_an_array_that_is_cut_to_the_length_of_time():
    recipe = compose(1463)
    assert "trend > convolve > prefix scan" in str(recipe)
    assert judge(recipe, "steps").verdict == "right"
