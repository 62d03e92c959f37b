"""Class probabilities, their summaries, and draws of membership."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import bayesirt as birt
from tests.standards.simulation import (
    compute_log_joint,
    fit_mixture,
    simulate_class_data,
    simulate_class_frame,
)
from tests.support import create_responses, get_cached_fit


def test_entropy_and_acp_match_definitions():
    fit = fit_mixture("fims", 3)
    probability, table = softmax(compute_log_joint(fit), axis=1), birt.classes(fit)
    modal = probability.argmax(axis=1)
    assert table.attrs["entropy"] == pytest.approx(
        1 + np.sum(probability * np.log(probability)) / (len(probability) * np.log(3))
    )
    np.testing.assert_allclose(table["acp"], [probability[modal == g, g].mean() for g in range(3)])
    np.testing.assert_array_equal(birt.classify(fit)["modal"], modal + 1)


def test_cuts_separate_wles_of_adjacent_classes():
    fit = fit_mixture("fims", 4)
    wle = birt.abilities(fit, "wle")["ability"].groupby(birt.classify(fit)["modal"])
    cut = birt.classes(fit)["cut"].to_numpy()
    assert (wle.max()[:-1] < cut[:-1]).all() and (cut[:-1] < wle.min()[1:]).all() and np.isnan(cut[-1])


def test_probabilities_are_calibrated():
    data = simulate_class_data(5, 20_000, 12)
    probability = birt.classify(birt.MixtureRasch(data, 3).fit("ml"))[[1, 2, 3]].to_numpy()
    is_member = data.persons[["truth"]].to_numpy() == [1, 2, 3]
    bins = (
        pd.DataFrame({"predicted": probability.ravel(), "observed": is_member.ravel()})
        .groupby((probability.ravel() * 5).astype(int))
        .mean()
    )
    np.testing.assert_allclose(bins["predicted"], bins["observed"], atol=0.025)


def test_draws_follow_the_probabilities():
    fit = fit_mixture("simulated", 3)
    draws = birt.class_draws(fit, 200, seed=1)
    assert np.abs((draws == 1).mean("pv") - birt.classify(fit)[1].to_numpy()).max() < 0.15
    shares, classes = birt.estimate(fit.data, draws, "shares"), birt.classes(fit)
    np.testing.assert_allclose(shares["estimate"], classes["share"], atol=0.003)
    np.testing.assert_allclose(shares["se"], classes["share_sd"], rtol=0.15)
    np.testing.assert_array_equal(draws, birt.class_draws(fit, 200, seed=1))
    with pytest.raises(birt.ModelError, match=r"birt.class_draws\(fit, 200, condition_on=\['truth'\]"):
        birt.estimate(fit.data, draws, "shares", by="truth")


def test_conditioned_draws_preserve_covariances():
    rng = np.random.default_rng(1)
    group, x = rng.integers(2, size=4000), rng.normal(size=4000)
    class_index = 1 * (rng.random(4000) < expit(2 * group - 1 + x))
    data = create_responses(
        simulate_class_frame(1, item_count=6, class_index=class_index, location=[-1, 1]).assign(
            group=group, x=x
        )
    )
    fit = birt.MixtureRasch(data, 2).fit("ml", seed=1)
    conditioned, unconditioned = (
        birt.class_draws(fit, 10, condition_on, seed=1).to_numpy() for condition_on in (["group", "x"], ())
    )
    for column in (group, x):
        expected = np.cov(column, class_index)[0, 1]
        assert np.cov(column, conditioned.mean(axis=1))[0, 1] == pytest.approx(expected, rel=0.07)
        assert np.cov(column, unconditioned.mean(axis=1))[0, 1] < 0.75 * expected


def test_draws_keep_the_clustering_of_a_survey():
    rng = np.random.default_rng(2)
    school = np.repeat(np.arange(150), 25)
    class_index = 1 * (rng.random(len(school)) < rng.beta(1.5, 1.5, 150)[school])
    frame = simulate_class_frame(2, item_count=6, class_index=class_index, location=[-1, 1]).assign(
        school=school
    )
    data = create_responses(frame, survey=birt.Survey(cluster="school"))
    draws = birt.class_draws(birt.MixtureRasch(data, 2).fit("ml", seed=1), 10, seed=1)
    actual, expected = (birt.estimate(data, values, "shares") for values in (draws, "truth"))
    np.testing.assert_allclose(actual["se_sampling"], expected["se"], rtol=0.08)


@pytest.mark.parametrize("function", [birt.classes, birt.classify, birt.class_draws, birt.class_profiles])
def test_non_mixture_models_raise(function):
    with pytest.raises(birt.ModelError, match="not a fit of IRT"):
        function(get_cached_fit("lsat"))
