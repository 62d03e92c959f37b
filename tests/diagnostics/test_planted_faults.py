import numpy as np
import pytest

import bayesirt as birt
from tests.diagnostics.simulation import (
    FIT_OPTIONS,
    fit_ml,
    simulate_clustered_sample,
    simulate_responses,
    simulate_two_groups,
)
from tests.support import create_responses, simulate_logistic_frame

CHECK_OPTIONS = {"draws": 100, **FIT_OPTIONS}


@pytest.mark.parametrize("family", ["Rasch", "2PL"])
def test_weak_and_reversed_items(family):
    slope = np.r_[np.ones(4), 0.25, np.ones(5), -1, np.ones(5)]
    table = birt.item_fit(fit_ml(simulate_logistic_frame(1, 1500, 16, slope), family), **CHECK_OPTIONS)
    assert table["reason"][table["flag"]].to_dict() == {"q5": "weak", "q11": "reversed"}


def test_dependent_pair_is_detected():
    frame = simulate_logistic_frame(2, 1500, 16)
    frame["q8"] = frame["q8"].where(np.arange(1500) % 5 < 3, frame["q7"])
    fit = fit_ml(frame, "2PL")
    q3 = birt.q3(fit, **CHECK_OPTIONS)
    assert q3.index[q3["flag"]].tolist() == [("q7", "q8")]
    assert birt.odds_ratios(fit, **CHECK_OPTIONS)["z"].idxmax() == ("q7", "q8")
    assert birt.residuals(fit, kind="bivariate", draws=0)["z"].abs().idxmax()[:2] == ("q7", "q8")


@pytest.mark.parametrize(("correlation", "is_detected"), [(0.7, True), (1.0, False)])
def test_second_dimension_is_detected(correlation, is_detected):
    rng = np.random.default_rng(3)
    theta = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 1500)
    fit = fit_ml(simulate_responses(rng, 1.3 * np.tile(theta, 8) + np.linspace(-1, 1, 16)), "2PL")
    assert (birt.q3(fit, **CHECK_OPTIONS).attrs["p"] < 0.05) == is_detected


def test_bimodal_ability_is_detected():
    theta = np.random.default_rng(4).normal(np.tile([-1.3, 1.3], 750), 0.3)
    table = birt.score_distribution(
        fit_ml(simulate_logistic_frame(4, 1500, 16, 1.0, theta=theta)), **CHECK_OPTIONS
    )
    assert table.loc[7:9, "flag"].all() and (table.loc[7:9, "z"] < 0).all()


def test_random_responders_are_flagged():
    frame = simulate_logistic_frame(5, 600, 30, 1.0, np.linspace(2.5, -2.5, 30))
    frame.iloc[:20] = np.random.default_rng(5).integers(2, size=(20, 30))
    flag = birt.person_fit(fit_ml(frame), **CHECK_OPTIONS)["flag"]
    assert flag[:20].mean() >= 0.9 and flag[20:].mean() <= 0.05


@pytest.mark.parametrize("groups", [None, "group"])
@pytest.mark.parametrize(("family", "slopes"), [("Rasch", 1.0), ("2PL", np.tile([0.9, 1.5], 8))])
def test_dif_in_one_direction_on_a_quarter_of_the_items(family, slopes, groups):
    dif_sizes = np.r_[np.full(4, 0.8), np.zeros(12)]
    fit = fit_ml(simulate_two_groups(6, dif_sizes, 4000, slopes=slopes), family, groups=groups)
    table = birt.dif(fit, "group", **FIT_OPTIONS)
    # In logits, so that the unit of ability does not matter.
    error = table["logit"] - dif_sizes * slopes
    assert error.abs().max() < 0.2 and abs(error[:4].mean()) < 0.08 and abs(error[4:].mean()) < 0.02
    assert table["flag"].tolist() == (dif_sizes > 0).tolist() and not table["anchor"][:4].any()
    unit = (table["dif"] / table["effect_size"]).mean()
    assert table.attrs["impact"]["b"] / unit == pytest.approx(-0.8, abs=0.08)


def test_dif_equals_a_calibration_with_the_item_split_by_group():
    frame = simulate_two_groups(7, np.r_[0.5, np.zeros(9)])
    is_focal = frame["group"] == "b"
    split = frame.assign(q1=frame["q1"].mask(is_focal), q1b=frame["q1"].where(is_focal))
    items = fit_ml(split, groups="group")
    difference = np.diff(items.get_values("difficulty")[:, [0, -1]], axis=1)
    row = birt.dif(fit_ml(frame), "group", anchors=[f"q{k}" for k in range(2, 11)], **FIT_OPTIONS).iloc[0]
    assert row["dif"] == pytest.approx(difference.mean(), abs=0.015)
    assert row["dif_sd"] == pytest.approx(difference.std(), rel=0.08)


def test_dif_changes_sign_with_reference_group():
    frame = simulate_two_groups(8, np.r_[0.9, np.zeros(9)])
    fit = fit_ml(frame, groups="group", reference="b")
    default, swapped = birt.dif(fit, "group", draws=0), birt.dif(fit, "group", reference="a", draws=0)
    np.testing.assert_allclose(default.loc["a", "dif"], -swapped.loc["b", "dif"])
    assert swapped.loc[("b", "q1"), "dif"] > 0.6


def test_rmsd_detects_dif_and_ignores_impact():
    fit = fit_ml(simulate_two_groups(9, np.r_[1.8, np.zeros(15)], impact=-1))
    table = birt.item_fit(fit, "group", **CHECK_OPTIONS)
    assert set(table.index[table["flag"]].get_level_values("item")) == {"q1"}
    assert table.loc[("b", "q1"), "md"] < -0.1 and table.drop("q1", level="item")["md"].abs().max() < 0.04


def test_clusters_increase_standard_errors():
    frame = simulate_clustered_sample(10)
    unclustered, surveyed = (
        fit_ml(create_responses(frame, survey=survey)) for survey in (None, birt.Survey(cluster="school"))
    )
    for check, column in ((birt.dif, "dif_sd"), (birt.item_fit, "md_sd"), (birt.residuals, "expected_sd")):
        unclustered_sd, clustered_sd = (
            check(fit, "group", **CHECK_OPTIONS)[column].mean() for fit in (unclustered, surveyed)
        )
        assert clustered_sd > 1.2 * unclustered_sd


def compute_rejection_rates(fit, seed):
    """By p-value or flag, the proportion of rows that are rejected."""
    options = {"seed": seed, "progressbar": False}
    tables = {
        "item_fit": birt.item_fit(fit, "group", **options),
        "person_fit": birt.person_fit(fit, **options),
        "q3": birt.q3(fit, **options),
        "residuals": birt.residuals(fit, "group", **options),
        "bivariate": birt.residuals(fit, kind="bivariate", **options),
        "scores": birt.score_distribution(fit, **options),
        "odds_ratios": birt.odds_ratios(fit, **options),
        "dif": birt.dif(fit, "group", **options),
    }
    rates = {"q3 overall": float(tables["q3"].attrs["p"] < 0.05)}
    for name, table in tables.items():
        rates |= {f"{name} {p}": (table[p] < 0.05).mean() for p in table.filter(regex="(^|_)p$")}
        rates[f"{name} flag"] = table["flag"].mean()
    return rates


def assert_nominal_rates(rows):
    rates = np.array([list(row.values()) for row in rows])
    mean, error = rates.mean(axis=0), rates.std(axis=0) / np.sqrt(len(rates))
    print(dict(zip(rows[0], mean.round(3).tolist(), strict=True)))
    assert [
        name for name, lower_bound in zip(rows[0], mean - 2 * error, strict=True) if lower_bound > 0.05
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize(("family", "slopes"), [("Rasch", 1.0), ("2PL", np.tile([0.9, 1.5], 6))])
def test_false_positive_rates_under_true_model(family, slopes):
    fits = (
        fit_ml(simulate_two_groups(k, np.zeros(12), 300, slopes=slopes), family, groups="group")
        for k in range(30)
    )
    assert_nominal_rates([compute_rejection_rates(fit, k) for k, fit in enumerate(fits)])


@pytest.mark.slow
def test_false_positive_rates_under_survey_design():
    survey = birt.Survey(weight="weight", cluster="school")
    assert_nominal_rates(
        [
            compute_rejection_rates(
                fit_ml(create_responses(simulate_clustered_sample(k), survey=survey), groups="group"), k
            )
            for k in range(15)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("surveyed", [False, True])
def test_dif_intervals_have_nominal_coverage(surveyed):
    dif_sizes, survey = (
        np.zeros(10) if surveyed else np.r_[np.full(3, 0.8), np.zeros(13)],
        birt.Survey(weight="weight", cluster="school"),
    )
    covered = []
    for k in range(100):
        data = (
            create_responses(simulate_clustered_sample(k), survey=survey)
            if surveyed
            else simulate_two_groups(k, dif_sizes, 800)
        )
        table = birt.dif(fit_ml(data), "group", ci_prob=0.95, seed=k, progressbar=False)
        covered.append((table["dif_lower"] < dif_sizes) & (dif_sizes < table["dif_upper"]))
    print(np.mean(covered))
    assert 0.93 <= np.mean(covered) <= 0.98


def test_ability_shift_of_new_persons_is_not_flagged():
    def simulate_sample(seed, means):
        group = np.arange(1200) % 2
        theta = np.random.default_rng(seed).normal(np.take(means, group))
        return create_responses(
            simulate_logistic_frame(seed + 9, 1200, 10, 1.0, theta=theta).assign(group=group)
        )

    fit = birt.IRT(simulate_sample(1, [0, 0]), "Rasch", groups="group").fit("ml", seed=1)
    table = birt.item_fit(fit, data=simulate_sample(2, [1.3, -1]), seed=1)
    assert (
        not table["flag"].any() and table["md"].abs().max() < 0.05 and table["infit"].between(0.9, 1.1).all()
    )


def test_persons_who_answer_steep_items_as_expected_have_a_small_t():
    frame = simulate_logistic_frame(3, 1500, 10, 3.0, np.linspace(-4.5, 4.5, 10))
    table = birt.person_fit(birt.IRT(create_responses(frame)).fit("ml", seed=1), draws=0)
    assert table.query("outfit < 1")["outfit_t"].max() < 0.5


def test_dif_is_positive_where_a_reversed_item_is_harder():
    frame = simulate_logistic_frame(4, 3000, 10, np.r_[-1, np.ones(9)], np.zeros(10)).assign(
        group=np.arange(3000) % 2
    )
    frame["q1"] *= (frame["group"] == 0) | (np.arange(3000) % 4 == 1)
    with pytest.warns(birt.FitWarning, match="reverse-keyed"):
        fit = birt.IRT(create_responses(frame), groups="group").fit("ml", seed=1)
    assert (birt.dif(fit, "group", draws=0).loc[(1, "q1"), ["dif", "logit", "effect_size"]] > 0.5).all()


@pytest.mark.parametrize(("family", "slopes"), [("Rasch", 1.0), ("2PL", 1.5)])
def test_grade_c_item_is_not_an_anchor_under_overdispersion(family, slopes):
    dif_sizes = np.array([-0.45, -0.25, 0, 0.05, 0.25, 0.4, 1.05]) / slopes
    fit = fit_ml(simulate_two_groups(21, dif_sizes, 12_000, impact=0, slopes=slopes), family, groups="group")
    table = birt.dif(fit, "group", **FIT_OPTIONS)
    assert table["anchor"].tolist() == [True] * 6 + [False] and table["grade"].iloc[-1] == "C"
    assert table["logit"].iloc[-1] == pytest.approx(1.05, abs=0.15)
    expected = birt.dif(fit, "group", anchors="q[1-6]", draws=0)
    np.testing.assert_allclose(table["dif"], expected["dif"])
    assert table.attrs["impact"]["b"] == pytest.approx(0, abs=0.07)


def test_ability_shift_of_small_new_sample_does_not_bias_md():
    fit = fit_ml(simulate_logistic_frame(22, 1500, 10, 1.0))
    ability = np.random.default_rng(23).normal(2, 0.7, 45)
    table = birt.item_fit(
        fit, data=create_responses(simulate_logistic_frame(24, 45, 10, 1.0, theta=ability)), **CHECK_OPTIONS
    )
    assert abs(table["md"].mean()) < 0.02


@pytest.mark.filterwarnings("ignore:Everyone has the same score")
@pytest.mark.parametrize("method", ["ml", "map"])
def test_constant_item_changes_no_person_or_pair_statistic(method):
    frame = simulate_logistic_frame(25, 700, 9, 1.2)
    expected, actual = (
        birt.IRT(create_responses(scores), "Rasch").fit(method, **FIT_OPTIONS)
        for scores in (frame, frame.assign(q10=1))
    )
    for at in ("posterior", "wle"):
        tables = [birt.person_fit(fit, at=at, draws=0).median() for fit in (actual, expected)]
        np.testing.assert_allclose(*tables, atol=0.02)
    assert birt.person_fit(actual, **CHECK_OPTIONS)["outfit_sd"].median() == pytest.approx(
        birt.person_fit(expected, **CHECK_OPTIONS)["outfit_sd"].median(), rel=0.05
    )
    tables = [birt.q3(fit, draws=0)["adjusted"].dropna() for fit in (actual, expected)]
    np.testing.assert_allclose(*tables, atol=0.002)
