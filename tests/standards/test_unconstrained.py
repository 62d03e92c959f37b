"""Mixtures with class-specific item parameters."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax, logsumexp, softmax

import bayesirt as birt
from tests.standards.simulation import compute_log_likelihoods, fit_mixture
from tests.support import create_responses, load_dataset, load_reference

# Two strategies of about equal ability: the order of item difficulties is reversed between them.
DIFFICULTY = np.linspace(-1.5, 1.5, 12) * np.array([[1], [-1]])
SD = np.array([0.6, 1.1])


@cache
def simulate_strategies(sd=True):
    rng = np.random.default_rng(1)
    is_girl = rng.integers(2, size=2000)
    class_index = 1 * (rng.random(2000) < expit(is_girl - 1))
    probability = expit(
        rng.normal(0.5 * class_index, sd * SD[class_index])[:, None] - DIFFICULTY[class_index]
    )
    frame = pd.DataFrame(
        (rng.random(probability.shape) < probability) * 1, columns=[f"q{k}" for k in range(12)]
    )
    return create_responses(frame.assign(girl=is_girl, truth=class_index + 1))


def test_trace_with_class_specific_items_raises_for_shared_item_model():
    with pytest.raises(birt.ModelError, match="another model's"):
        birt.Fit(
            birt.MixtureRasch(load_dataset("fims"), 3), fit_mixture("fims", 3, model_name="LatentClass").idata
        )


def test_latent_classes_are_a_fixed_point_of_em():
    fit, scores = fit_mixture("fims", 3, model_name="LatentClass"), load_dataset("fims").to_wide().to_numpy()
    probability, share = fit.items().filter(regex=r"^probability_class\d$").to_numpy(), fit.point["share"]
    joint = scores @ np.log(probability) + (1 - scores) @ np.log1p(-probability) + np.log(share)
    assert fit.criteria()["loglik"] == pytest.approx(logsumexp(joint, axis=1).sum())
    assert fit.criteria()["n_parameters"] == 3 * 14 + 2
    assert fit.criteria()["loglik"] > load_reference("fims_cmrm3")["loglik"]
    posterior = softmax(joint, axis=1)
    np.testing.assert_allclose(scores.T @ posterior / posterior.sum(axis=0), probability, atol=1e-4)
    np.testing.assert_allclose(birt.classify(fit)[[1, 2, 3]], posterior, atol=1e-9)
    np.testing.assert_allclose(birt.class_profiles(fit)["probability"], probability.T.ravel())
    assert (np.diff(probability.mean(axis=0)) > 0).all()


def test_one_latent_class_has_the_shares_of_each_score():
    counts = load_dataset("timss").category_counts
    expected = np.sum(counts * np.log(np.maximum(counts, 1) / counts.sum(axis=1, keepdims=True)))
    assert fit_mixture("timss", 1, model_name="LatentClass").criteria()["loglik"] == pytest.approx(
        expected, abs=1e-4
    )


def test_one_unconstrained_class_matches_tam_partial_credit_model():
    data = load_dataset("timss")
    fixed = {"slope": dict.fromkeys(data.item_ids[data.max_score > 1], 0.5)}
    fit = birt.UnconstrainedMixtureRasch(data, 1, fixed=fixed).fit("ml")
    assert fit.criteria()["loglik"] == pytest.approx(load_reference("timss_pcm_half")["loglik"], abs=0.02)


def test_the_unconstrained_mixture_recovers_two_strategies():
    data, z = simulate_strategies(), np.linspace(-7, 7, 101)
    fit = birt.UnconstrainedMixtureRasch(data, 2, predictors="girl").fit("ml", seed=1)
    items, classes, effect = fit.items(), birt.classes(fit), fit.coefficients().iloc[0]
    assert abs(effect["coefficient"] - 1) < 3 * effect["coefficient_sd"]
    assert (abs(classes["sd"] - SD) < 3 * classes["sd_sd"]).all()
    assert (abs(classes["location"] - [0, 0.5]) < 3 * classes["location_sd"]).all()
    joint = log_softmax(
        np.log(fit.point["base_share"]) + np.outer(data.persons["girl"], [0, effect["coefficient"]]), axis=1
    )
    for g, class_row in classes.iterrows():
        difficulty = items[f"difficulty_class{g}"].to_numpy()
        assert (abs(difficulty - DIFFICULTY[g - 1]) < 3.5 * items[f"difficulty_class{g}_sd"]).all()
        theta = class_row["location"] + class_row["sd"] * z
        at_nodes = compute_log_likelihoods(data.to_wide().to_numpy(), np.ones(12), difficulty[:, None], theta)
        joint[:, g - 1] += logsumexp(at_nodes + log_softmax(-(z**2) / 2), axis=1)
    assert fit.criteria()["loglik"] == pytest.approx(logsumexp(joint, axis=1).sum(), abs=0.02)
    simulated_data = fit.model.simulate(fit, seed=1)
    simulated = simulated_data.to_wide().groupby(simulated_data.persons["true_class"]).mean()
    np.testing.assert_allclose(simulated.stack(), birt.class_profiles(fit)["probability"], atol=0.06)


def test_label_switching_is_corrected():
    fit = birt.LatentClass(simulate_strategies(sd=False), 2, predictors="girl").fit("map", seed=1)
    point = fit.point
    switched = {name: values[::-1] if len(values) == 2 else values for name, values in point.items()}
    switched |= {name: point[name[:-1] + "21"[int(name[-1]) - 1]] for name in point if "_class" in name}
    switched["coefficient"] = -point["coefficient"]
    draws = {name: np.array([[point[name], switched[name]]]) for name in point}
    for name, values in fit.model.resolve_symmetry(draws, point).items():
        np.testing.assert_allclose(values[0], [point[name]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nuts", "advi"])
@pytest.mark.parametrize("model_name", ["LatentClass", "UnconstrainedMixtureRasch"])
def test_posteriors_agree_with_ml(model_name, method):
    model = getattr(birt, model_name)(simulate_strategies(sd=model_name != "LatentClass"), 2)
    actual, expected = (birt.classes(model.fit(name, seed=1, progressbar=False)) for name in (method, "ml"))
    columns = ["share", "location"]
    np.testing.assert_allclose(actual[columns], expected[columns], atol=0.02)
    np.testing.assert_allclose(actual["share_sd"], expected["share_sd"], rtol=0.2)


def test_invalid_arguments_raise():
    with pytest.raises(birt.ModelError, match="at most 5 classes"):
        birt.LatentClass(load_dataset("lsat"), 6)
    with pytest.raises(birt.ModelError, match="each class has its own"):
        birt.abilities(fit_mixture("fims", 3, model_name="LatentClass"), "wle")
