"""Requests beyond the memory limit raise an error before they allocate."""

import tracemalloc
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt import validation
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml
from tests.support import simulate_logistic_data, simulate_logistic_frame

PAIR_CHECKS = {
    "q3": birt.q3,
    "odds_ratios": birt.odds_ratios,
    "residuals": partial(birt.residuals, kind="bivariate"),
    "dif": partial(birt.dif, by="group"),
}
DENSE_THETA = np.linspace(-4, 4, 100_000)


@cache
def fit_item_bank(item_count):
    frame = simulate_logistic_frame(31, 24, item_count, 1.0)
    anchors = pd.DataFrame({"slope": 1.0, "intercept": frame.attrs["intercept"]}, frame.columns)
    return fit_ml(frame.assign(group=np.arange(24) % 2), anchors=anchors)


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call",
    [
        *PAIR_CHECKS.values(),
        lambda fit: birt.joint_ml(fit.data),
        lambda fit: birt.item_curves(fit, DENSE_THETA),
        lambda fit: birt.optimal_weights(fit, DENSE_THETA),
        lambda fit: birt.misspecification_bias(fit, fit, DENSE_THETA),
        lambda fit: birt.project_curves(fit, "1PL"),
        lambda fit: birt.item_fit(fit, draws=10**10),
        lambda fit: birt.scaling_study(fit.data, "group", method="ml", n_values=10**7),
        lambda fit: birt.trend(fit.data, "group"),
        lambda fit: birt.information(fit, DENSE_THETA),
        lambda fit: birt.score_table(fit),
    ],
)
def test_large_request_raises_before_allocation(call, monkeypatch):
    fit = fit_item_bank(600)
    monkeypatch.setattr(validation, "MAX_VALUES", 1_000_000)

    def assert_raises_memory_error():
        with pytest.raises(birt.ModelError, match="GB"):
            call(fit)

    assert measure_peak_bytes(assert_raises_memory_error) < 8e6


@pytest.mark.parametrize(
    ("name", "item_count"),
    [pytest.param("q3", 200, marks=pytest.mark.slow), ("odds_ratios", 200), ("residuals", 150), ("dif", 60)],
)
def test_estimate_is_no_lower_than_the_memory_used(name, item_count, monkeypatch):
    call = partial(PAIR_CHECKS[name], fit_item_bank(item_count), draws=40, **FIT_OPTIONS)
    call()  # Compiling allocates too.
    monkeypatch.setattr(validation, "MAX_VALUES", measure_peak_bytes(call) // 8)
    with pytest.raises(birt.ModelError, match="GB"):
        call()


def test_survey_correction_limit_raises_before_fitting(monkeypatch):
    data = simulate_logistic_data(32, 500, 10)
    monkeypatch.setattr(validation, "MAX_VALUES", 9_000)
    with pytest.raises(birt.ModelError, match="survey correction of 20 parameters for 500 persons"):
        birt.IRT(data.with_survey(birt.Survey()), "2PL").fit("ml")


def test_parameter_limit_applies_to_every_optimisation(monkeypatch):
    data = simulate_logistic_data(33, 500, 10)
    fit, model = birt.IRT(data, "2PL").fit("map", **FIT_OPTIONS), birt.IRT(data, "2PL")
    monkeypatch.setattr(validation, "MAX_PARAMETERS", 19)
    for call in (model.fit, lambda: model.pymc, fit.criteria):
        with pytest.raises(birt.ModelError, match="20 free parameters, and the limit is 19"):
            call()
