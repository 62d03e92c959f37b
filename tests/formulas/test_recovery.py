"""Known parameters, and simulation-based calibration of a hierarchical model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import bayesirt as birt
from tests.formulas.verbal import OPTIONS, load_binary_responses
from tests.support import create_responses, simulate_logistic_data, simulate_logistic_frame


def test_items_freed_for_one_group_keep_the_others_tied():
    rng = np.random.default_rng(1)
    group = np.repeat([0, 1, 2], 2000)
    difficulty = np.linspace(-1, 1, 8) + np.outer(group == 2, np.arange(8) == 3)
    logit = 1.3 * (rng.normal(0.4 * group)[:, None] - difficulty)
    frame = pd.DataFrame(rng.random(logit.shape) < expit(logit), columns=[f"q{k}" for k in range(8)]) * 1
    data = create_responses(frame.assign(country=np.array(list("abc"))[group]))
    fit = birt.IRT(data, groups="country", free_by_group={"difficulty": {"c": "q3"}}).fit("ml", **OPTIONS)
    estimates = fit.items()["difficulty"].unstack("country")
    assert (estimates["a"] == estimates["b"]).all() and (estimates["a"] != estimates["c"]).sum() == 1
    assert estimates.loc["q3", "c"] - estimates.loc["q3", "a"] == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(fit.population()["mean"], [0, 0.4, 0.8], atol=0.1)
    assert fit.criteria()["n_parameters"] == 16 + 4 + 1


@pytest.mark.slow
def test_effects_are_added_to_anchored_items():
    booklet = np.arange(4000) % 2
    theta = np.random.default_rng(2).normal(0.3, 1, 4000)
    frame = simulate_logistic_frame(1, 4000, slope=1.0, theta=theta - 0.5 * booklet).assign(booklet=booklet)
    anchors = pd.DataFrame({"slope": 1.0, "intercept": frame.attrs["intercept"]}, frame.columns[:8])
    fit = birt.IRT(create_responses(frame), anchors=anchors, formula="difficulty ~ item + booklet").fit(
        "ml", **OPTIONS
    )
    assert fit.coefficients().loc[("difficulty", "booklet"), "coefficient"] == pytest.approx(0.5, abs=0.12)
    assert fit.population()["mean"].item() == pytest.approx(0.3, abs=0.09)
    np.testing.assert_allclose(fit.items().loc[0, "intercept"], frame.attrs["intercept"])


@pytest.mark.slow
def test_hierarchical_2pl_is_calibrated():
    """The rank of each true value among its posterior draws is uniform (Talts et al., 2018)."""
    data = simulate_logistic_data(1, 120, 10)
    data = data.with_persons(pd.DataFrame({"school": np.arange(120) % 12}, data.person_ids))
    options = {
        "formula": ["ability ~ (1 | school)", "difficulty ~ (1 | item)", "slope ~ (1 | item)"],
        "priors": {
            "difficulty: Intercept": birt.Prior("Normal", mu=0, sigma=0.7),
            "slope: Intercept": birt.Prior("Normal", mu=0, sigma=0.3),
            "sd_item_difficulty": birt.Prior("HalfNormal", sigma=1),
            "sd_item_slope": birt.Prior("HalfNormal", sigma=0.3),
            "sd_school_ability": birt.Prior("HalfNormal", sigma=0.6),
        },
    }
    model, rng, ranks = birt.IRT(data, **options), np.random.default_rng(1), []
    names = ["coefficient", "sd_item_difficulty", "sd_item_slope", "sd_school_ability", "correlation_item"]
    for seed in range(100):
        truth = model.draw_prior((), rng)
        with birt.errors.collect_warnings():
            simulated = model.simulate(model.to_dataset(truth), seed=rng)
            fit = birt.IRT(simulated, **options).fit(seed=seed, draws=400, chains=1, progressbar=False)
        ranks.append(np.concatenate([(fit.get_values(name) < truth[name]).mean(axis=0) for name in names]))
    p_values = [stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks)]
    print("p values:", np.round(p_values, 3))
    assert min(p_values) > 0.002


def test_dif_on_an_item_property_has_one_coefficient_beside_the_item_values():
    data = load_binary_responses()
    data = data.with_persons(data.persons["male"].map({0: "f", 1: "m"}).rename("gender"))
    model = birt.IRT(data, "Rasch", groups="gender", formula="difficulty ~ item + mode:gender")
    assert model.get_labels("coefficient").tolist() == ["difficulty: mode[want]:gender[m]"]
