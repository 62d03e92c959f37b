"""The conditioning model, against the abilities that generated the responses."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayesirt as birt
from bayesirt.scoring.conditioning.regression import BIN_WIDTH, MIN_LOG_SCALE, Block, Regression, Term
from bayesirt.scoring.conditioning.residual_density import ResidualDensity
from tests.scoring import assessment
from tests.support import create_responses, simulate_logistic_frame


def draw_values(ability, persons, columns, *, item_count=12, tested_share=1.0, survey=None, groups=None):
    """The data, and ten values from a fit with the true items, so that both have the generating scale."""
    frame = simulate_logistic_frame(99, len(ability), item_count, slope=1.3, theta=np.asarray(ability, float))
    fixed = {"slope": 1.3, "intercept": frame.attrs["intercept"], "mean": None, "sd": None}
    frame.loc[np.random.default_rng(98).random(len(frame)) > tested_share] = np.nan
    data = create_responses(frame.join(persons), survey=survey)
    fit = birt.IRT(data, "2PL", groups=groups, fixed=fixed).fit("ml", seed=1)
    return data, birt.plausible_values(fit, 10, columns, seed=1)


def assert_recovers(data, values, ability, statistic="mean", **options):
    """The estimate from the values is within 3.5 imputation errors, plus rounding, of that from `ability`."""
    actual = birt.estimate(data, values, statistic, **options)
    expected = birt.estimate(data, pd.Series(ability, data.person_ids), statistic, **options)
    assert ((actual["estimate"] - expected["estimate"]).abs() < 3.5 * actual["se_imputation"] + 0.02).all()


def compute_between_sd(values, cluster):
    grouped = pd.DataFrame(np.asarray(values)).groupby(np.asarray(cluster))
    return np.sqrt(np.mean(grouped.mean().var() - grouped.var().mean() / grouped.size().mean()))


def test_the_regression_chain_has_the_exact_posterior():
    rng = np.random.default_rng(1)
    codes, response = np.repeat(np.arange(4), 5), rng.normal(np.repeat([0.9, -0.4, 0.3, 1.2], 5))
    regression, draws = Regression([Term(Block.INDEPENDENT, codes)], np.ones(20), 20), []
    for _ in range(20_000):
        regression.run_sweep(response - regression.fitted, np.ones(20), rng)
        draws.append(regression.predict_values()[::5])

    # Brute force over both scales, given which the model is normal.
    scales, same_level = (
        np.exp(MIN_LOG_SCALE + BIN_WIDTH * (np.arange(60) + 0.5) / 10),
        codes[:, None] == codes,
    )
    mass, means = [], []
    for intercept_scale, prior in zip(scales[40:], np.repeat([0.85, 0.15], 10), strict=True):
        for scale in scales:
            covariance = intercept_scale**2 + scale**2 * same_level
            mass.append(prior * stats.multivariate_normal.pdf(response, cov=covariance + np.eye(20)))
            means.append((covariance @ np.linalg.solve(covariance + np.eye(20), response))[::5])
    np.testing.assert_allclose(np.mean(draws, axis=0), np.average(means, axis=0, weights=mass), atol=0.02)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.gamma(5), stats.t(7), stats.uniform()])
def test_the_residual_density_is_standardised_and_follows_the_data(distribution):
    rng, density = np.random.default_rng(2), ResidualDensity()
    residual = distribution.rvs(50_000, random_state=rng)
    for _ in range(30):
        density.update_shape(residual, np.ones(len(residual)), rng)
    table, origin, step = density.table
    points = origin + step * np.arange(len(table))
    np.testing.assert_allclose([np.average(points**k, weights=table) for k in (1, 2)], [0, 1], atol=0.002)
    cumulative, shares = (
        integrate.cumulative_trapezoid(table, initial=0) / table.sum(),
        [0.05, 0.3, 0.7, 0.95],
    )
    expected = (distribution.ppf(shares) - distribution.mean()) / distribution.std()
    np.testing.assert_allclose(np.interp(shares, cumulative, points), expected, atol=0.05)


def test_a_questionnaire_of_text_numbers_and_missing_values():
    rng, size = np.random.default_rng(3), 3000
    trait = rng.normal(size=size)
    covariate_values = np.digitize(0.6 * trait[:, None] + rng.normal(size=(size, 120)), [-1, 0, 1])
    persons = pd.DataFrame(np.array(["never", "rarely", "often", "always"])[covariate_values]).add_prefix("x")
    persons = persons.join(pd.DataFrame(rng.normal(size=(size, 30))).add_prefix("x_noise"))
    persons = persons.assign(
        x_date=pd.Timestamp("2010-01-01") + pd.to_timedelta(rng.integers(365, size=size), "D"),
        x_comment=[f"text {index}" for index in range(size)],
        x_constant=1,
        x_count=pd.array(rng.poisson(2, size), "Int64"),
        x_flag=pd.array(rng.random(size) < 0.3, "boolean"),
    )
    persons = persons.mask(rng.random(persons.shape) < 0.05).assign(x_empty=np.nan)
    ability = rng.normal(0.6 * trait - 0.7 * persons["x7"].isna(), 0.7)
    data, values = draw_values(ability, persons, "x*", tested_share=0.6)
    assert_recovers(data, values, ability, "sd")
    assert_recovers(data, values, ability, by="x100", where=persons["x100"].notna())
    missing_mean = birt.estimate(data, values, by="x7").loc["missing"]
    expected = ability[persons["x7"].isna()].mean()
    assert missing_mean["estimate"] == pytest.approx(expected, abs=3.5 * missing_mean["se_imputation"] + 0.02)


def test_noise_columns_do_not_inflate_the_sd_of_a_small_sample():
    rng = np.random.default_rng(4)
    ability, persons = rng.normal(size=800), pd.DataFrame(rng.normal(size=(800, 150))).add_prefix("x")
    data, values = draw_values(ability, persons, "x*", item_count=25, tested_share=0.5)
    unconditioned = draw_values(ability, persons, (), item_count=25, tested_share=0.5)[1]
    assert birt.estimate(data, values, "sd")["estimate"].item() == pytest.approx(
        unconditioned.std().item(), rel=0.04
    )


@pytest.mark.parametrize("groups", [None, "sex"])
def test_a_school_has_one_effect_across_groups_and_columns(groups):
    rng, school = np.random.default_rng(5), np.arange(6000) // 20
    persons = pd.DataFrame(
        {"school": school, "sex": rng.integers(2, size=6000), "grade": rng.integers(4, size=6000)}
    )
    ability = rng.normal(rng.normal(0, 0.7, 300)[school] + 0.2 * persons["sex"], 0.7)
    options = {"tested_share": 0.5, "survey": birt.Survey(cluster="school"), "groups": groups}
    values = draw_values(ability, persons, ["sex", "grade"], **options)[1]
    assert compute_between_sd(values, school) == pytest.approx(compute_between_sd(ability, school), abs=0.05)


@pytest.mark.parametrize("groups", [None, "country"])
def test_school_ids_that_repeat_across_countries_are_different_schools(groups):
    rng, school = np.random.default_rng(6), np.arange(6000) // 20
    persons = pd.DataFrame({"school": school % 100, "country": school // 100})
    ability = rng.normal(rng.normal(0, 0.7, 300)[school], 0.7)
    options = {"tested_share": 0.5, "survey": birt.Survey(cluster="school"), "groups": groups}
    values = draw_values(ability, persons, "country", **options)[1]
    assert compute_between_sd(values, school) == pytest.approx(compute_between_sd(ability, school), abs=0.05)


def test_bands_of_a_column_with_a_nonlinear_effect():
    rng = np.random.default_rng(7)
    persons = pd.DataFrame({"income": rng.lognormal(0, 0.8, 6000)})
    persons["band"] = pd.cut(persons["income"], [0, 0.4, 1, 3, np.inf])
    persons["log_income"] = np.log(persons["income"])
    ability = rng.normal(0.6 * np.sin(1.5 * persons["log_income"]), 0.7)
    data, values = draw_values(ability, persons, "income", item_count=6)
    assert_recovers(data, values, ability, by="band")
    assert_recovers(data, values, ability, "regression", on="log_income")


def test_interactions_and_many_small_groups():
    rng, group = np.random.default_rng(8), np.arange(4000) % 20
    persons = pd.DataFrame({"group": group, "sex": rng.integers(2, size=4000), "x": rng.normal(size=4000)})
    ability = rng.normal(group / 20 + (persons["sex"] - 0.5) * (0.4 + 0.8 * persons["x"]), 0.7)
    data, values = draw_values(ability, persons, ["sex", "x"], groups="group")
    assert_recovers(data, values, ability, by="group")
    assert_recovers(data, values, ability, "regression", by="sex", on="x")


@pytest.mark.parametrize("shape", ["skewed", "bimodal"])
def test_percentiles_of_a_population_that_is_not_normal(shape):
    rng = np.random.default_rng(9)
    ability = (
        rng.gamma(3, 0.5, 12_000) - 1.5 if shape == "skewed" else rng.normal(rng.choice([-1, 1], 12_000), 0.5)
    )
    data, values = draw_values(ability, pd.DataFrame(), (), item_count=25)
    for percentile in (5, 25, 95):
        actual = birt.estimate(data, values, f"p{percentile}")["estimate"].item()
        assert actual == pytest.approx(np.percentile(ability, percentile), abs=0.06)


def test_subsets_are_refused_only_if_they_differ_and_were_not_conditioned_on():
    rng = np.random.default_rng(10)
    persons = pd.DataFrame(rng.random((4000, 4)) < 0.3, columns=["known", "lower", "wider", "random"])
    ability = rng.normal(0.8 * persons["known"] - 0.5 * persons["lower"], 0.7 + 0.6 * persons["wider"])
    data, values = draw_values(ability, persons, "known")
    for name in ("known", "random"):
        assert_recovers(data, values, ability, where=persons[name])
    for name in ("lower", "wider"):
        subset = data.select(persons=persons[name])
        for arguments in [(subset, values), (subset, 500 + 100 * values.sel(person=subset.person_ids))]:
            with pytest.raises(birt.ModelError, match="differ in ability from the others"):
                birt.estimate(*arguments)
        with pytest.raises(birt.ModelError, match="differ in ability from the others"):
            birt.estimate(data, values, "sd", where=persons[name])


def test_values_serve_as_a_regressor_only_for_an_outcome_that_they_were_conditioned_on():
    rng = np.random.default_rng(11)
    ability = rng.normal(size=4000)
    persons = pd.DataFrame({"wage": rng.normal(0.7 * ability), "other": rng.normal(ability)})
    data, values = draw_values(ability, persons, "wage", item_count=6)
    row = birt.estimate(data, "wage", "regression", on=values).loc["ability"]
    assert row["estimate"] == pytest.approx(0.7, abs=3.5 * row["se"]) and row["se_imputation"] > 0
    with pytest.raises(birt.ModelError, match="not conditioned on 'other'"):
        birt.estimate(data, "other", "regression", on=values)
    with pytest.raises(birt.ModelError, match="drawn separately"):
        birt.estimate(data, values, "regression", on=values.rename("reading"))


def test_one_assessment_is_within_its_errors():
    summary = assessment.summarise_replications([assessment.run_replication(0, "ml")])
    assert (summary["bias"].abs() < 3.5).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")  # One short chain suffices for ten values.
@pytest.mark.parametrize(("method", "count"), [("ml", 600), ("nuts", 400)])
def test_statistics_of_repeated_assessments_are_unbiased_and_cover(method, count):
    summary = assessment.summarise_replications(
        [assessment.run_replication(1000 + k, method) for k in range(count)]
    )
    print(summary.round(3))
    assert (summary["bias"].abs() < 0.25).all() and summary["coverage"].between(0.92, 0.98).all()


def test_unmodelled_interactions_and_cluster_level_columns_are_refused():
    rng, school = np.random.default_rng(12), np.arange(6000) // 6
    persons = pd.DataFrame(rng.integers(2, size=(6000, 20))).add_prefix("x").assign(school=school)
    persons = persons.assign(
        budget=rng.normal(size=1000)[school], region=np.arange(6000) % 30, other=rng.random(6000) < 0.3
    )
    main_effects = persons[["x10", "x11", "x12", "x13"]].sum(axis=1) - 2
    ability = rng.normal(
        0.2 * main_effects
        + 0.5 * (persons["x18"] ^ persons["x19"])
        + 0.4 * (persons["budget"] + persons["other"]),
        0.7,
    )
    data, values = draw_values(ability, persons, ["x*", "region"], survey=birt.Survey(cluster="school"))
    for options in [
        {"by": ["x18", "x19"]},
        {"statistic": "regression", "on": "budget"},
        {"by": "region", "where": persons["other"]},
    ]:
        with pytest.raises(birt.ModelError, match="differ in ability from the others"):
            birt.estimate(data, values, **options)
    assert_recovers(data, values, ability, by=["x0", "x1"])
    with pytest.raises(birt.ModelError, match="averaged over `pv`"):
        birt.estimate(data, values.mean("pv"), "sd")


@pytest.mark.parametrize("kind", ["object", "str", "category", "date"])
def test_numbers_and_dates_of_any_dtype_are_conditioned_on(kind):
    rng = np.random.default_rng(13)
    days = rng.permutation(3000)
    dates = (pd.Timestamp("2000-01-01") + pd.to_timedelta(days, "D")).date
    ability = rng.normal((days - 1500) / 1500, 0.8)
    persons = pd.DataFrame({"x": dates if kind == "date" else pd.Series(days).astype(kind)})
    values = draw_values(ability, persons, "x", item_count=5)[1]
    assert np.polyfit(days, values.mean("pv"), 1)[0] == pytest.approx(1 / 1500, rel=0.12)


@pytest.mark.parametrize("tested_count", [0, 3])
def test_many_columns_do_not_inflate_the_sd_under_sparse_responses(tested_count):
    fit, frame = (
        birt.IRT(create_responses(simulate_logistic_frame(14, 2000))).fit("ml", seed=1),
        simulate_logistic_frame(15, 300),
    )
    frame.iloc[tested_count:] = np.nan
    noise = pd.DataFrame(np.random.default_rng(14).normal(size=(300, 60))).add_prefix("x")
    new_data = create_responses(frame.join(noise), max_score=1)
    values = birt.plausible_values(fit, 100, "x*", data=new_data, seed=1)
    assert values.std("person").median() == pytest.approx(1, abs=0.2)
