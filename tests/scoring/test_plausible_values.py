import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesirt as birt
from tests.support import create_responses, get_cached_fit, load_dataset, simulate_logistic_frame


def test_values_follow_each_persons_posterior():
    # The abilities are normal, as `abilities` assumes: the values estimate the shape.
    rng = np.random.default_rng(1)
    ability = rng.permutation(stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000))
    fit = birt.IRT(create_responses(simulate_logistic_frame(1, len(ability), 20, theta=ability))).fit(
        "ml", seed=1
    )
    values, table = birt.plausible_values(fit, 30, seed=1), birt.abilities(fit)
    assert values.dims == ("person", "pv") and values.indexes["person"].equals(table.index)
    z = ((values - table["ability"].to_xarray()) / table["ability_sd"].to_xarray()).to_numpy()
    assert z.mean() == pytest.approx(0, abs=0.01) and z.std() == pytest.approx(1, abs=0.01)
    assert values.equals(birt.plausible_values(fit, 30, seed=1))
    assert len(np.unique(values[:, 0])) == len(table)


def test_the_true_ability_ranks_uniformly_among_the_draws():
    frame = simulate_logistic_frame(1, 3000, 10)
    draws = birt.ability_draws(birt.IRT(create_responses(frame)).fit("ml", seed=1), 9, seed=1)
    ranks = (draws < np.array(frame.attrs["theta"])).sum(("chain", "draw"))
    assert stats.chisquare(np.bincount(ranks)).pvalue > 0.01


def test_estimates_are_unbiased_only_for_conditioning_columns():
    data, fit = load_dataset("fims"), get_cached_fit("fims", "Rasch")
    with pytest.raises(birt.ModelError, match=r"plausible_values\(fit, 10, condition_on=\['country'\]\)"):
        birt.estimate(data, birt.plausible_values(fit, seed=1), "mean", by="country")
    values, groups = (
        birt.plausible_values(fit, 20, "country", seed=1),
        get_cached_fit("fims", "Rasch", groups="country").population(),
    )
    difference = birt.estimate(data, values, "mean", by="country", against="AUS").loc["JPN"]
    assert difference["estimate"] == pytest.approx(groups.loc["JPN", "mean"], abs=0.02)
    assert difference["se"] == pytest.approx(groups.loc["JPN", "mean_sd"], rel=0.2)
    np.testing.assert_allclose(
        birt.estimate(data, values, "sd", by="country")["estimate"], groups["sd"], atol=0.025
    )


def test_conditioning_on_numbers_rare_labels_and_schools():
    rng, n = np.random.default_rng(2), 6000
    persons = pd.DataFrame(
        {"income": rng.normal(50, 10, n), "school": rng.integers(200, size=n), "rare": np.arange(n) < 40}
    )
    effect = rng.normal(0, 0.5, 200)
    theta = (
        0.05 * (persons["income"] - 50) + effect[persons["school"]] + persons["rare"] + rng.normal(0, 0.6, n)
    )
    frame = simulate_logistic_frame(2, n, 6, slope=1.0, theta=theta.to_numpy(float)).join(persons)
    data = create_responses(frame.assign(label=frame["school"].astype(str)))
    fit = birt.IRT(data, "Rasch").fit("ml", seed=1)

    values = birt.plausible_values(fit, 10, ["income", "label", "rare"], seed=1)
    slopes = birt.estimate(data, values, "regression", on=["income", "rare"])["estimate"]
    assert slopes["income"] == pytest.approx(0.05, abs=0.005) and slopes.iloc[-1] == pytest.approx(1, abs=0.4)
    sd = values.to_pandas().groupby(frame["school"]).mean().std().mean()
    assert sd == pytest.approx(theta.groupby(frame["school"]).mean().std(), rel=0.08)
    # The school ids are numbers here, and still get an effect each.
    means = birt.plausible_values(fit, 10, "school", seed=1).to_pandas().groupby(frame["school"]).mean()
    assert means.std().mean() == pytest.approx(theta.groupby(frame["school"]).mean().std(), rel=0.08)


def simulate_rasch_data(theta, persons, **options):
    return create_responses(
        simulate_logistic_frame(3, len(theta), 8, slope=1.0, theta=theta).join(persons), **options
    )


def test_a_predictor_may_act_differently_in_each_group():
    rng = np.random.default_rng(3)
    persons = pd.DataFrame({"country": rng.integers(2, size=6000), "sex": rng.integers(2, size=6000)})
    data = simulate_rasch_data(rng.normal(persons["sex"] * (0.5 - persons["country"])), persons)
    fit = birt.IRT(data, "Rasch", groups="country", predictors="sex").fit("ml", seed=1)
    means = birt.estimate(data, birt.plausible_values(fit, seed=1), "mean", by=["country", "sex"])
    np.testing.assert_allclose(np.diff(means["estimate"].to_numpy())[::2], [0.5, -0.5], atol=0.1)


def test_new_persons_are_not_shrunk_to_the_old_population():
    rng = np.random.default_rng(4)
    old, new = (simulate_rasch_data(rng.normal(mean, 1, 3000), pd.DataFrame()) for mean in (0, 1))
    values = birt.plausible_values(birt.IRT(old, "Rasch").fit("ml", seed=1), data=new, seed=1)
    assert values.mean() == pytest.approx(1, abs=0.08)


def test_high_cardinality_column_is_used_with_clusters():
    rng = np.random.default_rng(5)
    job, school = rng.integers(150, size=6000), rng.integers(200, size=6000)
    theta = rng.normal(rng.normal(0, 0.5, 150)[job] + rng.normal(0, 0.5, 200)[school], 0.7)
    persons = pd.DataFrame({"job": job.astype(str), "school": school})
    data = simulate_rasch_data(theta, persons, survey=birt.Survey(cluster="school"))
    values = birt.plausible_values(birt.IRT(data, "Rasch").fit("ml", seed=1), 5, "job", seed=1).to_pandas()
    for level in (job, school):
        assert values.groupby(level).mean().std().mean() == pytest.approx(
            pd.Series(theta).groupby(level).mean().std(), rel=0.08
        )


def test_survey_declared_after_drawing_raises():
    data, survey = load_dataset("pisa_math"), birt.Survey(cluster="school")
    fit = get_cached_fit("pisa_math", "Rasch")
    with pytest.raises(birt.ModelError, match=r"without the survey's clusters.*data=data\.with_survey"):
        birt.estimate(data, birt.plausible_values(fit, seed=1), "mean", survey=survey)
    values = birt.plausible_values(fit, data=data.with_survey(survey), seed=1)
    assert birt.estimate(data, values, "mean", survey=survey)["deff"].item() > 2


def test_persons_without_responses_follow_the_conditional_distribution():
    frame = simulate_logistic_frame(6, 900).assign(booklet=np.repeat(["a", "b", "none"], 300))
    frame.iloc[600:, :8] = np.nan
    fit = birt.IRT(create_responses(frame)).fit("ml", seed=1)
    with pytest.warns(birt.FitWarning, match="'none' of 'booklet'"):
        values = birt.plausible_values(fit, 10, "booklet", seed=1)
    assert np.abs(values[600:].mean("person")).max() < 0.3


def test_rare_level_does_not_change_the_sd_of_other_levels():
    sex = np.repeat(["f", "m", "x"], [3000, 3000, 10])
    theta = np.random.default_rng(7).normal(0, np.where(sex == "f", 0.7, 1.3))
    data = simulate_rasch_data(theta, pd.DataFrame({"sex": sex}))
    values = birt.plausible_values(birt.IRT(data, "Rasch").fit("ml", seed=1), 10, "sex", seed=1)
    np.testing.assert_allclose(
        birt.estimate(data, values, "sd", by="sex")["estimate"][:2], [0.7, 1.3], atol=0.08
    )


@pytest.mark.parametrize("other_count", [0, 300, 2000])
def test_a_few_new_persons_with_perfect_scores_stay_near_the_fitted_population(other_count):
    frame = simulate_logistic_frame(2, 4000, 8).assign(form=np.arange(4000) % 2, sex=np.arange(4000) // 2 % 2)
    fit = birt.IRT(create_responses(frame), groups="form").fit("ml", seed=1)
    small_sample = frame.query("form == 1").head(3).assign(**dict.fromkeys(frame.filter(like="q"), 1))
    new = create_responses(pd.concat([small_sample, frame.query("form == 0").head(other_count)]))
    values, table = birt.plausible_values(fit, 100, "sex", data=new, seed=1), birt.abilities(fit, data=new)
    # Their likelihood is monotone, so only the prior bounds their group's mean.
    assert 0 < values[:3].median() - table["ability"].iloc[0] < 1.5
    if other_count:
        assert values[3:].mean() == pytest.approx(table["ability"].iloc[3:].mean(), abs=0.05)


def test_single_new_person_approximates_their_posterior():
    fit = get_cached_fit("fims")
    person = fit.data.select(persons=fit.data.person_ids[[3]])
    values, row = (
        birt.plausible_values(fit, 400, data=person, seed=1),
        birt.abilities(fit, data=person).iloc[0],
    )
    assert values.mean() == pytest.approx(row["ability"], abs=0.15)
    assert values.std() == pytest.approx(row["ability_sd"], rel=0.2)


@pytest.mark.slow
def test_intervals_of_small_new_cohorts_cover():
    rng = np.random.default_rng(8)
    fit = birt.IRT(create_responses(simulate_logistic_frame(8, 5000, 10, slope=1.2))).fit("ml", seed=1)
    is_covered = []
    for seed, mean in enumerate(np.linspace(-1.2, 1.2, 40)):
        new_data = create_responses(
            simulate_logistic_frame(seed, 30, 10, slope=1.2, theta=rng.normal(mean, 1, 30))
        )
        row = birt.estimate(
            new_data, birt.plausible_values(fit, data=new_data, seed=seed), ci_prob=0.95
        ).iloc[0]
        is_covered.append(row["estimate_lower"] < mean < row["estimate_upper"])
    assert np.mean(is_covered) >= 0.8


@pytest.mark.parametrize("family", ["Rasch", "2PL", "GRM"])
def test_the_sampling_error_of_the_mean_and_the_sd_counts_once(family):
    data = create_responses(simulate_logistic_frame(9, 1000, 60, slope=1.0 if family == "Rasch" else 1.5))
    values = birt.plausible_values(birt.IRT(data, family).fit("ml", seed=1), 40, seed=1)
    # With a reliability above 0.9, measurement adds under a tenth to the errors of complete data.
    for statistic in ("mean", "sd"):
        row = birt.estimate(data, values, statistic).iloc[0]
        assert row["se"] == pytest.approx(row["se_sampling"], rel=0.2)


def test_the_error_against_fixed_anchors_stays_in_the_values():
    frame = simulate_logistic_frame(10, 1500, 30, slope=1.0)
    anchors = pd.DataFrame({"slope": 1.0, "intercept": frame.attrs["intercept"][14:16]}, ["q15", "q16"])
    fit = birt.IRT(data := create_responses(frame), "Rasch", anchors=anchors).fit("ml", seed=1)
    row = birt.estimate(data, birt.plausible_values(fit, 100, seed=1)).iloc[0]
    assert row["se"] == pytest.approx(fit.population()["mean_sd"].item(), rel=0.2)
    assert row["se"] > 1.5 * row["se_sampling"]


def test_calibration_without_persons_matches_the_full_fit(tmp_path):
    fit = get_cached_fit("fims", groups="country")
    fit.save(tmp_path / "calibration.nc", persons=False)
    tables = [
        birt.estimate(fit.data, birt.plausible_values(source, 20, data=fit.data, seed=1), by="country")
        for source in (fit, birt.load(tmp_path / "calibration.nc"))
    ]
    np.testing.assert_allclose(*(table[["estimate", "se"]] for table in tables), atol=0.015)
