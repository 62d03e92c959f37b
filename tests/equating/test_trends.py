from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.equating.contrasts import classify_effect_size, compute_significance, compute_years_of_learning
from bayesirt.estimation import find_optimum
from tests.equating.simulation import (
    CHANGES,
    FIT_OPTIONS,
    SDS,
    YEARS,
    get_cached_trend,
    simulate_frames,
    simulate_surveys,
    stack_frames,
)

EQUATINGS = ["concurrent", "anchor", "difference"]


def fit_ml_trend(data, equating="difference", **options):
    return birt.trend(data, "year", equating, method="ml", **FIT_OPTIONS, **options)


@pytest.mark.parametrize("method", ["ml", "jml"])
@pytest.mark.parametrize("equating", EQUATINGS)
def test_every_method_recovers_the_trend_of_a_partial_credit_test(equating, method):
    actual = get_cached_trend(equating, method, steps=2)
    changes, sds = actual.changes, actual.means
    assert (np.abs(changes["change"] - CHANGES) < 2.5 * changes["se"]).all()
    assert changes["change"].to_numpy() == pytest.approx(get_cached_trend(steps=2).changes["change"], abs=7)
    assert (changes.filter(like="se_") ** 2).sum(axis=1).to_numpy() == pytest.approx(changes["se"] ** 2)
    assert actual.items().loc[2000, "difficulty"].mean() == pytest.approx(500)
    if method == "ml":
        assert (np.abs(sds["sd"] - 100 * np.array(SDS)) < 3 * sds["sd_se"]).all()


def test_concurrent_changes_and_errors_are_those_of_the_model_with_groups():
    population = (
        birt.IRT(simulate_surveys(), "Rasch", groups="year").fit("ml", **FIT_OPTIONS).population().iloc[1:]
    )
    changes = get_cached_trend().changes.loc[2000]
    assert changes["change"].to_numpy() == pytest.approx(100 * population["mean"], abs=0.01)
    combined_se = np.hypot(changes["se_sampling"], changes["se_calibration"])
    assert combined_se.to_numpy() == pytest.approx(100 * population["mean_sd"], rel=0.06)


@pytest.mark.parametrize("equating", EQUATINGS)
def test_errors_without_a_survey_match_the_multigroup_model(equating):
    data = simulate_surveys().with_survey(None)
    simple_sample = birt.IRT(data.with_survey(birt.Survey()), "Rasch", groups="year")
    population = simple_sample.fit("ml", **FIT_OPTIONS).population()
    actual = fit_ml_trend(data, equating, error="fixed")
    assert actual.changes.loc[2000, "se"].to_numpy() == pytest.approx(
        100 * population["mean_sd"][1:], rel=0.07
    )
    assert actual.means["sd_se"].to_numpy() == pytest.approx(100 * population["sd_sd"], rel=0.07)
    assert actual.means["deff"].to_numpy() == pytest.approx(1, abs=1e-3)


def test_sampling_errors_match_replicate_refits():
    actual = get_cached_trend("difference", n_schools=24)
    fit = actual.fits[2005]
    frame, anchors, design = simulate_frames(0, n_schools=24)[2005], fit.items(), fit.data.design

    def refit_population(weight):
        data = birt.Responses.from_wide(
            frame.assign(weight=weight), "q*", survey=birt.Survey(weight="weight")
        )
        optimum = find_optimum(birt.IRT(data, "Rasch", anchors=anchors), "ml", fit.grid)
        return 100 * np.concatenate([optimum.values["mean"], optimum.values["sd"]])

    replicates = np.array([refit_population(weight) for weight in design.replicate_weights().T])
    mean_se, sd_se = np.sqrt(np.diag(design.covariance(refit_population(design.weight), replicates)))
    assert actual.means.loc[2005, "se_sampling"] == pytest.approx(mean_se, rel=0.01)
    sampling_se = actual.report(calibration_error="persons").means.loc[2005, "sd_se"]
    assert sampling_se == pytest.approx(sd_se, rel=0.02)


def test_jml_mean_is_the_weighted_mean_of_score_table_logits():
    actual = get_cached_trend("difference", "jml")
    frame, tables = simulate_frames(0)[2005], [birt.score_table(actual.fits[year]) for year in YEARS[:2]]
    old, new = (actual.fits[year].items()["difficulty"] for year in YEARS[:2])
    constant, persons = (new - old).mean(), tables[1].loc[frame.filter(like="q").sum(axis=1)]
    frame = frame.assign(scaled=500 + 100 * (persons["ability"].to_numpy() - constant))
    survey = birt.Survey(weight="weight", cluster="school", stratum="state")
    expected = birt.estimate(frame, "scaled", survey=survey).iloc[0]
    means = actual.report(calibration_error="persons").means.loc[2005]
    assert actual.links.loc[2005, "constant"] == pytest.approx(constant)
    assert means[["mean", "se_sampling", "deff", "effective_n"]].tolist() == pytest.approx(
        expected[["estimate", "se", "deff", "effective_n"]].tolist(), rel=1e-5
    )
    mean_square = np.average(persons["ability_sd"] ** 2, weights=frame["weight"])
    assert means["se_calibration"] == pytest.approx(100 * np.sqrt(mean_square / len(frame)), rel=1e-3)


def test_difference_link_has_the_classical_error_and_counts_calibration_error_once():
    actual = get_cached_trend("difference", drift=0.3)
    old, new = (actual.fits[year].items()["difficulty"] for year in YEARS[:2])
    change = actual.changes.loc[(2000, 2005)]
    assert change["link_error"] == pytest.approx(100 * (new - old).sem())
    errors = [
        actual.fits[year].get_values("difficulty") - actual.fits[year].point["difficulty"] for year in YEARS
    ]
    calibration_variance = 100**2 * np.var(errors[1][:, :12] - errors[0][:, 8:], axis=1, ddof=1).mean() / 12
    assert change["se_link"] ** 2 == pytest.approx(change["link_error"] ** 2 - calibration_variance, rel=1e-3)
    assert change["se"] == pytest.approx(100 * actual.item_links[2005].summary().loc["shift", "se"], rel=0.05)


def test_the_concurrent_link_error_is_the_jackknife_of_recalibrations():
    by_year = simulate_frames(1, drift=0.3)
    data, link_items = (
        stack_frames({year: by_year[year] for year in YEARS[:2]}, None),
        [f"q{k}" for k in range(8, 20)],
    )

    def compute_change_without_item(item):
        unlinked = stack_frames(
            {2000: by_year[2000], 2005: by_year[2005].rename(columns={item: "q99"})}, None
        )
        return 100 * find_optimum(birt.IRT(unlinked, "Rasch", groups="year"), "ml").values["mean"][1]

    expected = np.sqrt(11 * np.var([compute_change_without_item(item) for item in link_items]))
    assert fit_ml_trend(data, "concurrent").changes["link_error"].item() == pytest.approx(expected, rel=0.06)


def test_drift_in_the_middle_of_a_chain_cancels():
    by_year = simulate_frames(0)
    middle = by_year[2005].rename(columns={"q16": "q17", "q17": "q16"})
    actual = fit_ml_trend(stack_frames(by_year | {2005: middle}), items=[f"q{k}" for k in range(15, 21)])
    errors = actual.changes["link_error"]
    assert actual.links["onto"].tolist() == [2000, 2005]
    assert errors[2000, 2010] < errors[2000, 2005] / 3


def test_errors_add_along_a_chain_of_separate_links():
    actual = fit_ml_trend(
        simulate_surveys(drift=0.3), items=[f"q{k}" for k in (*range(8, 16), *range(20, 28))]
    )
    first, combined, second = actual.changes["link_error"]
    assert combined == pytest.approx(np.hypot(first, second))
    supplied_se = fit_ml_trend(simulate_surveys(), error=0.104).changes["se_link"]
    assert supplied_se.tolist() == pytest.approx([10.4, 10.4 * np.sqrt(2), 10.4])


def test_testlets_are_the_units_of_the_link_error():
    data = simulate_surveys(drift=0.3)
    data = data.with_items(pd.DataFrame({"passage": np.arange(36) // 4}, data.item_ids))
    actual = fit_ml_trend(data, testlets="passage")
    differences = actual.item_links[2005].table["difference"].groupby(np.arange(12) // 4).mean()
    assert actual.links.loc[2005, "error"] == pytest.approx(differences.sem())


@pytest.mark.slow
def test_the_papers_chain_links_by_state():
    actual = fit_ml_trend(simulate_surveys(), {2005: "anchor", 2010: "difference"}, link_by="state")
    assert actual.changes["change"].to_numpy() == pytest.approx(get_cached_trend().changes["change"], abs=3)
    assert actual.links["equating"].tolist() == ["anchor", "difference"]
    assert actual.links.loc[2010, "constant_min"] < actual.links.loc[2010, "constant_max"]
    items = actual.items()["difficulty"].unstack("occasion")
    assert items.loc["q8", 2000] == pytest.approx(items.loc["q8", 2005])
    mixed = fit_ml_trend(simulate_surveys(), {2005: "concurrent", 2010: "anchor"})
    assert mixed.changes["change"].to_numpy() == pytest.approx(get_cached_trend().changes["change"], abs=1)


def test_an_occasion_can_link_through_a_later_one():
    by_year = {
        year: frame.drop(columns=["q16", "q17", "q18", "q19"]) for year, frame in simulate_frames(0).items()
    }
    actual = fit_ml_trend(stack_frames({2000: by_year[2000], 2001: by_year[2010], 2005: by_year[2005]}))
    assert actual.links["onto"].to_dict() == {2005: 2000, 2001: 2005}
    assert actual.changes.loc[(2000, 2001), "change"] == pytest.approx(
        get_cached_trend().changes["change"].iloc[1], abs=8
    )


def test_trend_is_invariant_to_rescaling_one_occasions_weights():
    by_year = simulate_frames(0)
    by_year[2005]["weight"] *= 1000
    actual = fit_ml_trend(stack_frames(by_year), "concurrent")
    pd.testing.assert_frame_equal(actual.changes, get_cached_trend().changes, rtol=1e-3)


def test_shared_clusters_reduce_the_sampling_error():
    frame = simulate_frames(0)[2000]
    repeated = stack_frames({1: frame, 2: frame}, None).with_survey(birt.Survey(cluster="school"))
    change = fit_ml_trend(repeated).changes.iloc[0]
    assert change[["change", "se_sampling"]].tolist() == pytest.approx([0, 0], abs=1e-3)


def test_groups_are_domains_and_do_not_change_overall_results():
    actual = get_cached_trend().report(by="state")
    pd.testing.assert_frame_equal(actual.changes.loc["all"], get_cached_trend().changes)
    subset_report = get_cached_trend().report(where=simulate_surveys().persons["state"] == "B")
    pd.testing.assert_frame_equal(actual.changes.loc["B"], subset_report.changes)
    difference = actual.means.loc["A", "mean"] - actual.means.loc["B", "mean"]
    assert difference.mean() == pytest.approx(64, abs=20)


def test_years_of_learning_require_a_gain_or_an_effect_size():
    assert get_cached_trend().changes["years"].isna().all()
    by_gain, by_effect = (
        get_cached_trend().report(grade_gain=37).changes,
        get_cached_trend().report(grade_effect_size=0.3).changes,
    )
    assert by_gain["years"].to_numpy() == pytest.approx(by_gain["change"] / 37)
    assert by_effect["years"].to_numpy() == pytest.approx(by_effect["effect_size"] / 0.3)
    assert (by_gain.attrs["years"], by_effect.attrs["years"]) == ("change / 37", "effect_size / 0.3")
    sd = get_cached_trend().means["sd"]
    assert by_gain["effect_size"].iloc[1] == pytest.approx(
        by_gain["change"].iloc[1] / np.sqrt(np.mean(sd[::2] ** 2))
    )


def test_the_grade_gain_comes_from_adjacent_grades():
    by_year = simulate_frames(0)
    by_year[2010]["grade"] = by_year[2010]["state"].map({"B": 7, "A": 8})
    actual = fit_ml_trend(stack_frames(by_year), grade_gain="grade", by="state")
    difference = actual.means.loc[("A", 2010), "mean"] - actual.means.loc[("B", 2010), "mean"]
    assert actual.grade_gains("grade")["gain"].to_dict() == pytest.approx({(2010, 7, 8): difference})
    assert actual.changes.attrs["grade_gain"] == pytest.approx(difference)


def test_the_papers_comparisons_reproduce():
    published = pd.read_csv(
        Path(__file__).with_name("afrassa1997_comparisons.csv"), index_col=["year_2", "state"]
    )
    published = published.dropna(subset="t")
    np.testing.assert_array_equal(
        compute_significance(published["t"], np.inf)["significant_at"], published["significant_at"]
    )
    # The paper labels 0.83 as large, 0.59 as medium, and 0.37 and 0.28 as small.
    labels = pd.Series(classify_effect_size(published["effect_size"]), published.index)
    assert labels[1978][list("ABCD")].tolist() == ["trivial"] * 3 + ["small"]
    assert labels[1994][list("BCD")].tolist() == ["large", "small", "moderate"]

    constants = pd.read_csv(Path(__file__).with_name("afrassa1997_constants.csv"), index_col=0)["value"]
    sizes = published["abs_difference"], published["effect_size"]
    by_gain = compute_years_of_learning(*sizes, constants["growth_per_year_centilogit"], None)
    by_effect = compute_years_of_learning(*sizes, None, constants["growth_per_year_effect_size"])
    assert by_gain[[(1978, "D"), (1978, "Australia"), (1994, "C")]].round(2).tolist() == [0.97, 0.51, 0.73]
    assert by_effect[[(1978, "D"), (1978, "Australia"), (1994, "E")]].round(2).tolist() == [1.23, 0.63, 0.47]


def test_nuts_agrees_with_ml():
    actual, expected = get_cached_trend(method="nuts").changes, get_cached_trend().changes
    assert actual["change"].to_numpy() == pytest.approx(expected["change"], abs=0.7)
    assert actual["se"].to_numpy() == pytest.approx(expected["se"], rel=0.02)
    assert actual["p_decline"].to_numpy() == pytest.approx(1 - actual["p"] / 2)


def test_disconnected_chains_raise():
    by_year = simulate_frames(0)
    renamed = by_year[2010].rename(columns=lambda name: name.replace("q", "qq"))
    with pytest.raises(
        birt.DataError, match=r"No chain of link items connects 2010 .*qq16.* to 2000 and 2005"
    ):
        fit_ml_trend(stack_frames(by_year | {2010: renamed}))
    single_link_data = stack_frames(by_year | {2010: renamed.rename(columns={"qq25": "q25"})})
    for equating in EQUATINGS:
        with pytest.raises(birt.DataError, match=r"one item \('q25'\) links 2005 and 2010"):
            fit_ml_trend(single_link_data, equating)
        assert np.isfinite(fit_ml_trend(single_link_data, equating, error="fixed").changes["se"]).all()


def test_differently_scored_link_item_raises():
    by_year = simulate_frames(0)
    frame = by_year[2005]
    graded = stack_frames(by_year | {2005: frame.assign(q9=frame["q9"] + frame["q27"])})
    with pytest.raises(birt.DataError, match=r"'q9' are scored differently in 2000 and 2005"):
        fit_ml_trend(graded)
    actual = fit_ml_trend(graded, "concurrent", items=graded.item_ids.drop("q9"))
    assert actual.items().xs("q9", level="item")["step2"].isna().tolist() == [True, False]
    with pytest.raises(birt.DataError, match=r"'q9'.*reversed in 2005"):
        fit_ml_trend(stack_frames(by_year | {2005: frame.assign(q9=1 - frame["q9"])}))


def test_unreliable_trends_warn():
    by_year = simulate_frames(0)
    with pytest.warns(birt.FitWarning) as caught:
        actual = fit_ml_trend(stack_frames(by_year | {2000: by_year[2000].assign(q9=1)}))
    assert "'q9 in 2000'" in str(caught[0].message)
    assert actual.changes["change"].to_numpy() == pytest.approx(get_cached_trend().changes["change"], abs=4)
    persons = simulate_surveys().persons
    with pytest.warns(birt.FitWarning, match=r"'B' were not sampled on every occasion"):
        get_cached_trend().report(by="state", where=(persons["state"] == "A") | (persons["year"] != 2010))
    with pytest.warns(birt.FitWarning, match="one sampling unit"):
        assert get_cached_trend().report(where=persons["school"] == 3).changes["se"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equating": "ancor"}, "Did you mean 'anchor'"),
        ({"equating": {2005: "anchor"}}, "2005, 2010, not 2005"),
        ({"method": "mcmc"}, "Unknown method"),
        ({"by": "stat"}, "Did you mean 'state'"),
        ({"link_by": "state"}, "is for equating="),
        ({"grade_gain": -37}, "above 0"),
        ({"grade_gain": "year"}, "No occasion tested two adjacent"),
        ({"where": "state"}, "True or False"),
        ({"testlet": "unit"}, "Unknown option 'testlet'"),
        ({"ci_prob": 95}, "between 0 and 1"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        birt.trend(simulate_surveys(), "year", **options)


def test_scales_give_populations_with_the_link_error():
    actual = get_cached_trend("difference", drift=0.3)
    link_se = actual.means.loc[2010, "se_link"]
    assert link_se > 5 and actual.scales[2010].population()["mean_sd"].item() > link_se
