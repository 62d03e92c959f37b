"""Weighted likelihoods, their correction for the design, and plausible values under a survey."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import linalg

import bayesirt as birt
from tests.scoring.assessment import link_to_true_scale
from tests.support import create_responses, get_cached_fit, load_dataset, simulate_logistic_frame

SLOPE, INTERCEPT, MEAN_DIFFERENCE = np.linspace(0.8, 1.6, 10), np.linspace(1.5, -1.5, 10), 0.5
REPLICATE_SURVEY = {"weight": "weight", "replicates": "replicate*", "fay": 0.5}


def simulate_school_sample(seed, stratum_count=40, school_size=12):
    """Two countries, in which able schools and weak pupils are oversampled, and pupils take 60% of the items.

    Tilting a normal by exp(k·x) moves its mean by k times its variance, and requires the weights exp(−k·x).
    """
    rng, school_count = np.random.default_rng(seed), 4 * stratum_count
    school = np.repeat(np.arange(school_count), school_size)
    between, within = (
        rng.normal(0.6 * 0.4, 0.4**0.5, school_count)[school],
        rng.normal(-0.3 * 0.6, 0.6**0.5, len(school)),
    )
    country, stratum = np.divmod(school // 2, stratum_count)
    theta = MEAN_DIFFERENCE * country + between + within
    frame = simulate_logistic_frame(seed + 10**6, len(school), 10, SLOPE, INTERCEPT, theta=theta)
    frame = frame.mask(rng.random(frame.shape) < 0.4).assign(theta=theta)
    weight = np.exp(0.3 * within - 0.6 * between)
    # The countries get different columns, so that their replicates are independent.
    signs = linalg.hadamard(128)[:, 1 + school // 2].T * (2 * (school % 2) - 1)[:, None]
    replicates = pd.DataFrame(weight[:, None] * (1 + signs / 2)).add_prefix("replicate")
    persons = {
        "country": np.array(["a", "b"])[country],
        "school": school,
        "stratum": stratum,
        "weight": weight,
    }
    return pd.concat([frame, pd.DataFrame(persons), replicates], axis=1)


def compute_coverage(seed, method, survey):
    data = create_responses(simulate_school_sample(seed), survey=birt.Survey(**survey))
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        options = {"chains": 1, "draws": 600} if method == "nuts" else {}
        fit = birt.IRT(data, "2PL", groups="country").fit(method, seed=seed, progressbar=False, **options)
    # Plausible values are on the scale of the item estimates, and the expected means on the generating one.
    shift, stretch = link_to_true_scale(fit.items(), SLOPE, -INTERCEPT / SLOPE)
    values = shift + stretch * birt.plausible_values(fit, 10, seed=seed)

    def compute_covered_fraction(table, name, truth):
        return np.mean((table[f"{name}_lower"] < truth) & (truth < table[f"{name}_upper"]))

    items, options = fit.items(ci_prob=0.95), {"by": "country", "ci_prob": 0.95}
    return {
        "slope": compute_covered_fraction(items, "slope", SLOPE),
        "intercept": compute_covered_fraction(items, "intercept", INTERCEPT),
        "fitted mean": compute_covered_fraction(
            fit.population(ci_prob=0.95).loc["b"], "mean", MEAN_DIFFERENCE
        ),
        "mean": compute_covered_fraction(
            birt.estimate(data, values, "mean", **options).loc["b"], "estimate", MEAN_DIFFERENCE
        ),
        "difference": compute_covered_fraction(
            birt.estimate(data, values, "mean", against="a", **options), "estimate", MEAN_DIFFERENCE
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "survey"),
    [
        ("nuts", REPLICATE_SURVEY),
        ("ml", REPLICATE_SURVEY),
        ("ml", {"weight": "weight", "cluster": "school", "stratum": ["country", "stratum"]}),
    ],
)
def test_intervals_cover_over_repeated_cluster_samples(method, survey):
    coverage = pd.DataFrame([compute_coverage(seed, method, survey) for seed in range(300)]).mean()
    print(coverage.round(3).to_dict())
    assert coverage.between(0.92, 0.98).all()


@pytest.mark.filterwarnings("ignore:The survey has fewer than")
def test_standard_errors_match_refits_under_each_replicate():
    frame = simulate_school_sample(1, stratum_count=7, school_size=60).loc[:, :"replicate15"]

    def fit_with_weight(weight, **survey):
        data = create_responses(frame, survey=birt.Survey(weight=weight, **survey))
        return birt.IRT(data, "Rasch", groups="country").fit("ml", seed=1, draws=2000)

    fit = fit_with_weight("weight", replicates="replicate*", fay=0.5)
    refits = [fit_with_weight(f"replicate{k}").point for k in range(16)]
    for name, table in (("intercept", fit.items()), ("mean", fit.population())):
        expected = np.sqrt(np.sum([(refit[name] - fit.point[name]) ** 2 for refit in refits], axis=0) / 4)
        np.testing.assert_allclose(table[f"{name}_sd"], expected, rtol=0.05)
        np.testing.assert_allclose(fit.get_values(name).std(axis=0), expected, rtol=0.07)
    assert fit.get_values("mean")[:, 1].std() > 2 * fit.get_values("mean", raw=True)[:, 1].std()


@pytest.mark.slow
def test_corrected_nuts_draws_agree_with_the_sandwich():
    sampled, optimum = (
        birt.IRT(load_dataset("pisa").dichotomise(), groups="country").fit(
            method, draws=2500, seed=1, progressbar=False
        )
        for method in ("nuts", "ml")
    )
    assert sampled.items().attrs["weighted"] and "posterior_raw" in sampled.idata
    np.testing.assert_allclose(sampled.population(), optimum.population(), atol=0.04)
    np.testing.assert_allclose(sampled.population()["mean_sd"], optimum.population()["mean_sd"], rtol=0.1)
    assert birt.compare({"nuts": sampled, "ml": optimum}).attrs["weighted"]


@pytest.mark.slow
def test_user_supplied_trace_is_corrected():
    model = birt.IRT(
        create_responses(simulate_school_sample(2), survey=birt.Survey(**REPLICATE_SURVEY)), groups="country"
    )
    wrapped = birt.Fit(model, pm.sample(model=model.pymc, chains=4, random_seed=1, progressbar=False))
    np.testing.assert_allclose(
        wrapped.population(), model.fit(seed=1, progressbar=False).population(), atol=0.03
    )


def test_estimates_are_invariant_to_the_scale_of_the_weights():
    frame = simulate_school_sample(3, stratum_count=10)
    fits = [
        birt.IRT(create_responses(table, survey=birt.Survey(weight="weight"))).fit("map", seed=1)
        for table in (frame, frame.assign(weight=1000 * frame["weight"]))
    ]
    pd.testing.assert_frame_equal(fits[0].items(), fits[1].items(), atol=1e-4)
    assert fits[0].items().attrs["weighted"] and not get_cached_fit("lsat").items().attrs["weighted"]


def test_plausible_values_preserve_the_between_school_variance():
    frame = simulate_school_sample(4)
    data = create_responses(frame, survey=birt.Survey(**REPLICATE_SURVEY))
    fit = birt.IRT(
        data, groups="country", fixed={"slope": SLOPE, "intercept": INTERCEPT, "mean": None, "sd": None}
    )
    values = birt.plausible_values(fit.fit("ml", seed=1), 20, seed=1)
    expected = birt.estimate(data, "theta", "mean", by="country")
    table = birt.estimate(data, values, "mean", by="country")
    assert values.attrs["clustered"]
    np.testing.assert_allclose(table["se_sampling"], expected["se"], rtol=0.12)
    assert ((table["estimate"] - expected["estimate"]).abs() < 3 * table["se_imputation"]).all()


def test_zero_weight_persons_do_not_change_the_criteria():
    frame = simulate_logistic_frame(1).assign(weight=np.repeat([1.0, 0.0], 300))
    full_fit, subset_fit = (
        birt.IRT(create_responses(table, survey=birt.Survey(weight="weight"))).fit("ml")
        for table in (frame, frame[:300])
    )
    pd.testing.assert_series_equal(full_fit.criteria(), subset_fit.criteria(), atol=1e-3)


def test_a_group_within_one_cluster_is_reported():
    frame = simulate_logistic_frame(1).assign(school=np.arange(600) // 30, group=np.arange(600) < 30)
    with pytest.warns(birt.FitWarning, match="degrees of freedom for the groups True"):
        birt.IRT(create_responses(frame, survey=birt.Survey(cluster="school")), groups="group").fit("ml")
