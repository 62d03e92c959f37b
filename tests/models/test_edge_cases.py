import re
import warnings

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.estimation import find_optimum
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    simulate_logistic_data,
    simulate_logistic_frame,
)

FIT_OPTIONS = {"seed": 1, "progressbar": False}


@pytest.mark.parametrize("method", ["nuts", "ml"])
def test_constant_item_warns_and_leaves_other_estimates_unchanged(method):
    frame = simulate_logistic_frame(1)
    with pytest.warns(birt.FitWarning) as caught:
        fit = birt.IRT(create_responses(frame.assign(q9=1))).fit(method, **FIT_OPTIONS)
    assert "same score on the items 'q9'" in str(caught[0].message)
    items = fit.items()
    assert items.attrs["rests_on_prior"] == ["q9"] and items.loc["q9", "intercept"] > 4
    expected = birt.IRT(create_responses(frame)).fit(method, **FIT_OPTIONS).items()
    np.testing.assert_allclose(items["slope"][:8], expected["slope"], atol=0.02)
    assert np.isfinite(birt.abilities(fit, "wle")["ability"]).all()


@pytest.mark.parametrize("family", ["Rasch", "GRM"])
def test_steps_keep_their_labels_when_a_score_is_unused(family):
    frame = simulate_logistic_frame(2, n_items=9)
    frame["q1"] = (frame.pop("q7") + frame.pop("q8") + frame.pop("q9")).replace(1, 0)
    with pytest.warns(birt.FitWarning) as caught:
        items = birt.IRT(create_responses(frame), family).fit("map", seed=1).items()
    assert "Nobody has the score '1 on q1'" in str(caught[0].message)
    assert items.loc["q1", ["step1", "step2", "step3"]].notna().all() and items["step2"].count() == 1


def test_persons_without_responses_are_kept_and_change_no_estimate():
    frame = simulate_logistic_frame(3)
    padded = frame.reindex([-1, *frame.index[:300], -2, *frame.index[300:]])
    fit, unpadded_fit = (birt.IRT(create_responses(scores)).fit("ml", seed=1) for scores in (padded, frame))
    pd.testing.assert_frame_equal(fit.items(), unpadded_fit.items(), atol=1e-4)
    pd.testing.assert_series_equal(fit.criteria(), unpadded_fit.criteria())
    table = birt.abilities(fit)
    assert table.index.tolist() == padded.index.tolist()
    np.testing.assert_allclose(table.loc[-2, ["ability", "ability_sd", "n_responses"]], [0, 1, 0], atol=1e-4)
    assert birt.abilities(fit, "wle")["ability"].isna().equals(table["n_responses"] == 0)
    assert np.isfinite(birt.plausible_values(fit, 2)).all()
    assert fit.idata_with("log_likelihood", draws=8)["log_likelihood"].sizes["person"] == 600


@pytest.mark.parametrize("seed", range(3))
def test_extreme_scores_are_finite_and_all_chains_have_the_same_sign(seed):
    data = simulate_logistic_data(seed, 60, 5, slope=1.0)
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        fit = birt.IRT(data).fit(seed=seed, draws=300, progressbar=False)
    slope = fit.idata["posterior"]["slope"].to_numpy()
    assert (slope @ find_optimum(fit.model, "sampling").values["slope"] > 0).all()
    assert (slope.mean(axis=1).sum(axis=1) > 2).all()
    total = data.to_wide().sum(axis=1)
    for method in ("eap", "wle", "ml"):
        table = birt.abilities(fit, method)
        assert np.isfinite(table[["ability", "ability_sd"]]).all(axis=None)
        assert table["ability"][total == 5].min() > table["ability"][total == 0].max()
    assert table["extreme"][total == 5].all()


@pytest.mark.parametrize(
    ("family", "priors"),
    [("2PL", {}), ("Rasch", {}), ("2PL", {"slope": birt.Prior("LogNormal", mu=0, sigma=0.5)})],
)
def test_a_reverse_keyed_item_is_flagged_under_any_prior(family, priors):
    frame = simulate_logistic_frame(4, 1500)
    with pytest.warns(birt.FitWarning, match="'q3'.*reverse-keyed"):
        fit = birt.IRT(create_responses(frame.assign(q3=1 - frame["q3"])), family, priors=priors).fit(
            "map", seed=1
        )
    if family == "2PL" and not priors:
        assert (fit.items()["slope"] < 0).tolist() == [k == 2 for k in range(8)]


def test_scale_sign_follows_the_majority_of_items():
    slope = np.array([-2.5, -2.5, -2.5, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1])
    with pytest.warns(birt.FitWarning, match="reverse-keyed"):
        fit = birt.IRT(simulate_logistic_data(5, 2000, 14, slope=slope)).fit("ml")
    np.testing.assert_array_equal(np.sign(fit.items()["slope"]), np.sign(slope))


@pytest.mark.slow
def test_zero_slope_item_is_sampled_with_free_guessing():
    slope = np.r_[0, np.full(11, 1.5)]
    fit = birt.IRT(simulate_logistic_data(6, 2000, 12, slope=slope, guessing=0.15), "3PL").fit(**FIT_OPTIONS)
    items = fit.items()
    assert items.loc["q1", "guessing_sd"] > 0.05 and fit.model.parameter_count == 36
    assert ((items["slope"] - slope).abs() / items["slope_sd"]).max() < 3.5


def test_map_gives_a_very_difficult_item_a_guessing_parameter_near_its_posterior_mean():
    intercept = np.r_[-5.5, -5, np.linspace(-2, 2, 14)]
    model = birt.IRT(
        simulate_logistic_data(11, 1200, 16, slope=1.8, intercept=intercept, guessing=0.22), "3PL"
    )
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        mode, posterior = (model.fit(method, **FIT_OPTIONS).items() for method in ("map", "nuts"))
    assert (mode["guessing"][:2] > 0.12).all()
    assert ((mode["guessing"] - posterior["guessing"]).abs() / posterior["guessing_sd"]).max() < 1


@pytest.mark.parametrize(
    ("slope", "missing_share"),
    [
        ([-2.4, -2.0, -1.6, 1.2, 1.4, 1.0, 1.5], 0),
        ([-1.3] * 9 + [1.3] * 10, 0),
        ([-2, -2, 1, 1, 1, 1, 1], 0.3),
        ([-1.3] * 8 + [1.3] * 10, 0.4),
    ],
)
def test_the_reverse_key_warning_names_the_minority_direction(slope, missing_share):
    frame = simulate_logistic_frame(12, 900, len(slope), slope=slope)
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < missing_share)
    with pytest.warns(birt.FitWarning, match="reverse-keyed") as caught:
        birt.IRT(create_responses(frame)).check_data()
    assert re.findall(r"q\d+", str(caught[0].message)) == list(frame.columns[np.less(slope, 0)])


def test_difficulty_decreases_with_the_proportion_correct():
    items, proportion_correct = (
        get_cached_fit("fims", "Rasch").items(),
        load_dataset("fims").describe()["mean"],
    )
    assert items["difficulty"].corr(proportion_correct, method="spearman") == pytest.approx(-1)
    items_2pl = get_cached_fit("fims").items()
    np.testing.assert_allclose(items_2pl["difficulty"], -items_2pl["intercept"] / items_2pl["slope"])


class TestDisjointItems:
    @pytest.fixture
    def data(self):
        frame = simulate_logistic_frame(8, 800).assign(group=np.repeat(["a", "b"], 400))
        frame.iloc[:400, :4] = frame.iloc[400:, 4:8] = np.nan
        return create_responses(frame)

    def test_unlinked_groups_raise_and_list_their_items(self, data):
        with pytest.raises(birt.DataError, match=r"'b' took 'q1'.*'a' took 'q5'"):
            birt.IRT(data, "Rasch", groups="group").fit("ml")

    def test_single_population_warns_unless_its_mean_is_fixed(self, data):
        with pytest.warns(birt.FitWarning, match="No person links these 2 sets"):
            assumed = birt.IRT(data, "Rasch").fit("ml")
        declared = birt.IRT(data, "Rasch", fixed={"mean": 0}).fit("ml")
        assert declared.criteria()["loglik"] == assumed.criteria()["loglik"]

    def test_anchors_link_the_groups(self, data):
        anchors = pd.DataFrame({"difficulty": [-1.2, 1.2]}, ["q1", "q8"])
        population = birt.IRT(data, "Rasch", groups="group", anchors=anchors).fit("ml").population()
        assert (population["mean"].abs() < 3 * population["mean_sd"]).all()


def test_item_without_responses_raises():
    with pytest.raises(birt.DataError, match="The items 'q9' have no responses"):
        birt.IRT(create_responses(simulate_logistic_frame(9).assign(q9=np.nan))).fit("ml")


@pytest.mark.parametrize("seed", range(3))
def test_order_and_labels_change_no_result(seed):
    rng, frame = np.random.default_rng(seed), simulate_logistic_frame(seed, 400)
    frame = frame.mask(rng.random(frame.shape) < 0.2)
    shuffled = frame.iloc[rng.permutation(400), rng.permutation(8)]
    first, second = (birt.IRT(create_responses(scores)).fit("ml") for scores in (frame, shuffled))
    assert second.items().index.tolist() == list(shuffled)
    pd.testing.assert_frame_equal(first.items(), second.items().loc[list(frame)], atol=2e-3)
    pd.testing.assert_frame_equal(
        birt.abilities(first), birt.abilities(second).sort_index(), atol=2e-3, check_index_type=False
    )


def test_plan_size_is_bounded_by_the_response_count():
    rng = np.random.default_rng(1)
    person = np.repeat(np.arange(3000), 30)
    item = (rng.integers(300, size=3000)[:, None] + np.arange(30)).ravel() % 300
    frame = pd.DataFrame({"person": person, "item": item, "score": rng.integers(2, size=len(item))})
    plan = birt.IRT(birt.Responses.from_long(frame)).model_data.plan
    assert len(plan.factors) + 2 * len(plan.pairs) < len(frame)
