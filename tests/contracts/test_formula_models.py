"""Analyses of models with formulas and `free_by_group`, against planted values and plain models."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayesirt as birt
from bayesirt.batch.cache import compute_fingerprint
from tests.contracts.models import add_facets, fit_model

pytestmark = pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
QUIET = {"seed": 1, "progressbar": False}
OPTIONS = {"draws": 100, **QUIET}
ITEM_IDS = [f"q{number}" for number in range(1, 13)]
DIFFICULTY = pd.Series(np.linspace(-1.5, 1.5, 12), ITEM_IDS)
SEVERITY, DIF = pd.Series({"A": 0.0, "B": 1.5, "C": -0.5}), 1.2
FACET_FORMULA = "difficulty ~ item + rater"
DIF_ARGUMENTS = {
    "term": {"formula": "difficulty ~ item + is_biased:group"},
    "freed": {"free_by_group": {"difficulty": ITEM_IDS[:4]}},
}


@cache
def simulate_data(facet, seed=1, person_count=2000, mean=0.0):
    """Rasch responses of two equally able groups, of which "y" has DIF or mostly the severe rater "B"."""
    rng = np.random.default_rng(seed)
    frame = pd.MultiIndex.from_product([range(person_count), ITEM_IDS], names=["person", "item"]).to_frame(
        False
    )
    is_y, is_biased = frame["person"] % 2 == 1, frame["item"].isin(ITEM_IDS[:4])
    frame = frame.assign(
        group=np.where(is_y, "y", "x"),
        true_ability=rng.normal(mean, size=person_count).repeat(12),
        is_biased=is_biased.astype(int),
        rater=np.where(is_y & (rng.random(len(frame)) < 0.7), "B", rng.choice(SEVERITY.index, len(frame))),
    )
    shift = frame["rater"].map(SEVERITY) if facet == "rater" else DIF * (is_y & is_biased)
    probability = expit(frame["true_ability"] - frame["item"].map(DIFFICULTY) - shift)
    return birt.Responses.from_long(frame.assign(score=(rng.random(len(frame)) < probability).astype(int)))


@cache
def fit_simulated_effects(name):
    if name == "rater":
        return birt.IRT(simulate_data("rater"), "Rasch", formula=FACET_FORMULA).fit("ml", **OPTIONS)
    return birt.IRT(simulate_data("dif"), "Rasch", groups="group", **DIF_ARGUMENTS[name]).fit("ml", **OPTIONS)


def compute_group_bias(data, values):
    """The mean error of group "y" minus that of group "x". Its standard error is about 0.03."""
    error = (np.asarray(values) - data.persons["true_ability"]).groupby(data.persons["group"]).mean()
    return error["y"] - error["x"]


@pytest.mark.parametrize("name", ["rater", "term", "freed"])
def test_abilities_and_plausible_values_are_free_of_planted_effects(name):
    fit = fit_simulated_effects(name)
    plain = birt.IRT(fit.data, "Rasch", groups="group").fit("ml", **OPTIONS)
    assert compute_group_bias(fit.data, birt.abilities(plain)["ability"]) < -0.3
    for values in (
        birt.abilities(fit)["ability"],
        birt.abilities(fit, "wle")["ability"],
        birt.plausible_values(fit, 5, "group", **QUIET).mean("pv"),
    ):
        assert compute_group_bias(fit.data, values) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("name", ["rater", "term", "freed"])
def test_anchors_from_a_fit_are_the_pooled_values(name):
    model = birt.IRT(
        simulate_data("dif").drop(items="q12"), anchors=fit_simulated_effects(name), groups="group"
    )
    expected = DIFFICULTY.iloc[4 * (name == "freed") : -1]
    assert model.anchors.table.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(-model.anchors.table["intercept"], expected, atol=0.2)
    np.testing.assert_allclose(-model.anchors.draws["intercept"].mean(axis=0), expected, atol=0.2)


@pytest.mark.slow
def test_pooled_values_do_not_depend_on_the_coding_of_the_facet():
    data = simulate_data("rater")
    contrasts, cells = (
        birt.IRT(data, anchors=birt.IRT(data, "Rasch", formula=formula).fit("ml", **OPTIONS)).anchors.table
        for formula in ("difficulty ~ is_biased + rater", "difficulty ~ 0 + rater + is_biased")
    )
    pd.testing.assert_frame_equal(contrasts, cells, atol=1e-3)


@pytest.mark.slow
def test_anchors_hold_at_the_first_rater_of_the_new_data():
    data = simulate_data("rater", seed=2, mean=0.5)
    frame = pd.DataFrame({"person": data.cells.person, "item": data.item_ids[data.cells.item]})
    frame = frame.assign(score=data.cells.score, rater=data.response_columns["rater"].astype(str))
    data = birt.Responses.from_long(frame[frame["rater"] != "A"])
    fit = birt.IRT(data, formula=FACET_FORMULA, anchors=fit_simulated_effects("rater")).fit("ml", **OPTIONS)
    assert fit.population().loc["all", "mean"] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    "name",
    [pytest.param("rater", marks=pytest.mark.slow), pytest.param("term", marks=pytest.mark.slow), "freed"],
)
def test_uncertain_anchors_recover_a_new_population(name):
    source = fit_simulated_effects(name)
    data = simulate_data("rater" if name == "rater" else "dif", seed=2, mean=0.5)
    arguments = {"formula": FACET_FORMULA} if name == "rater" else {"groups": "group", **DIF_ARGUMENTS[name]}
    uncertain = birt.IRT(data, anchors=source, **arguments).fit("ml", **OPTIONS)
    table = uncertain.model.anchors.table
    exact = birt.IRT(data, "Rasch", anchors=table, **arguments).fit("ml", **OPTIONS)
    np.testing.assert_allclose(uncertain.population()["mean"], 0.5, atol=0.15)
    np.testing.assert_allclose(uncertain.population()["mean"], exact.population()["mean"], atol=1e-3)
    assert (uncertain.population()["mean_sd"] > 1.1 * exact.population()["mean_sd"]).all()


def test_anchors_keep_the_facet_of_a_formula_without_item_values():
    data, anchors = simulate_data("rater"), DIFFICULTY.iloc[:10].to_frame("difficulty")
    fit = birt.IRT(data, "Rasch", formula="difficulty ~ rater", anchors=anchors).fit("ml", **OPTIONS)
    difficulty = fit.items()["difficulty"]
    assert difficulty["B", "q1"] - difficulty["A", "q1"] == pytest.approx(SEVERITY["B"], abs=0.15)


def test_unusable_anchors_are_refused():
    fit = fit_simulated_effects("freed")
    with pytest.raises(birt.ModelError, match="frees all the common items"):
        birt.IRT(fit.data.select(items=ITEM_IDS[:4]), anchors=fit)
    with pytest.raises(birt.ModelError, match="Pass the fit itself"):
        birt.IRT(fit.data, "Rasch", anchors=fit.items())


def test_item_statistics_equal_those_of_a_plain_model_if_no_item_is_freed():
    plain, split = (
        birt.IRT(add_facets(), groups="group", free_by_group=freed).fit("ml", **OPTIONS)
        for freed in (None, {"difficulty": []})
    )
    for analyse in (
        lambda fit: birt.item_fit(fit, draws=0),
        lambda fit: birt.item_fit(fit, "group", at="wle"),
        lambda fit: birt.person_fit(fit, draws=0),
        lambda fit: birt.information(fit, items=["q1", "q2"])[["information"]],
        lambda fit: birt.Bookmark(fit).booklet[["page", "difficulty", "rp_location"]],
    ):
        pd.testing.assert_frame_equal(analyse(split), analyse(plain), atol=5e-3, rtol=5e-3)


def test_items_are_selected_by_their_labels_or_by_curve():
    fit = fit_simulated_effects("freed")
    for items, expected in [("q1", ["x/q1", "y/q1"]), ("y/q1?", ["y/q10", "y/q11", "y/q12"])]:
        assert birt.item_curves(fit, 0, items=items).index.unique("item").tolist() == expected
    with pytest.raises(birt.DataError, match="q13"):
        birt.item_curves(fit, items="q13")
    groups = fit.idata_with("posterior_predictive", draws=4, **QUIET)
    assert set(groups["observed_data"]["item"].to_numpy()) == set(ITEM_IDS)


def test_score_tables_are_by_group():
    fit = fit_simulated_effects("freed")
    table, estimates = birt.score_table(fit, "group", method="wle"), birt.abilities(fit, "wle")
    keys = zip(fit.data.persons["group"], fit.data.to_wide()[ITEM_IDS].sum(axis=1), strict=True)
    np.testing.assert_allclose(table.loc[list(keys), "ability"], estimates["ability"], atol=1e-4)
    with pytest.raises(birt.ModelError, match="one curve for each item"):
        birt.score_table(fit, {"short": ITEM_IDS[:6]})


def test_bookmark_uses_pooled_or_selected_curves():
    fit = fit_simulated_effects("rater")
    for items, rater in [(None, "A"), ("B/*", "B")]:
        booklet = birt.Bookmark(fit, 0.5, items=items).booklet
        expected = fit.items().loc[rater].loc[booklet.index, "difficulty"]
        np.testing.assert_allclose(booklet["rp_location"], expected, atol=1e-3)
    new_persons = fit.data.select(persons=fit.data.person_ids[:500])
    assert birt.Bookmark(fit).impact(0.0, data=new_persons)["share_below"].item() == pytest.approx(
        0.5, abs=0.06
    )


def test_link_compares_the_invariant_items():
    new = birt.IRT(simulate_data("rater", seed=2, mean=0.5), "Rasch", formula=FACET_FORMULA).fit(
        "ml", **OPTIONS
    )
    link = birt.link(fit_simulated_effects("freed"), new)
    assert link.table.index.tolist() == ITEM_IDS[4:]
    assert link.shift == pytest.approx(0.5, abs=0.15)
    np.testing.assert_allclose(link.items()["difficulty"], new.items()["difficulty"] + link.shift)
    assert link.items().index.equals(new.items().index)
    with pytest.raises(birt.ModelError, match="without `by`"):
        birt.link(new, new, by="group")


@pytest.mark.parametrize(
    "arguments",
    [*DIF_ARGUMENTS.values(), {"formula": "difficulty ~ centred_index + is_biased:group"}],
    ids=["term", "freed", "lltm"],
)
def test_screening_keeps_the_dif_effects(arguments):
    data = simulate_data("dif").with_items(pd.DataFrame({"centred_index": DIFFICULTY}))
    noise = np.random.default_rng(3).integers(2, size=data.n_responses)
    data = data.with_scores(np.where(data.cells.item == 0, noise, data.cells.score))
    model = birt.IRT(data, "Rasch", groups="group", **arguments)
    screening = birt.screen(model, (0.7, 1.15), None, method="ml", **OPTIONS)
    assert screening.items.index[screening.items["dropped"]].tolist() == ["q1"]
    for fit in (screening.calibration, screening.fit):
        difficulty = fit.items()["difficulty"]
        assert difficulty["y", "q2"] - difficulty["x", "q2"] == pytest.approx(DIF, abs=0.4)


@pytest.mark.slow
def test_screening_keeps_the_random_effects_of_schools_and_the_facet():
    data = add_facets()
    data = data.with_scores(np.where(data.cells.item == 0, 1 - data.cells.score, data.cells.score))
    formula = ["ability ~ age + (1 | school)", "difficulty ~ format + rater + (1 | item)"]
    screening = birt.screen(
        birt.IRT(data, "Rasch", formula=formula), (0.5, 1.2), None, method="map", **OPTIONS
    )
    assert screening.kept.item_ids.tolist() == data.item_ids[1:].tolist()
    assert "difficulty ~ item + rater" in repr(screening.fit)
    for name in ("sd", "sd_school_ability"):
        assert screening.fit.point[name] == pytest.approx(screening.calibration.point[name])


@pytest.mark.slow
def test_simulation_takes_a_posterior_draw_or_a_table_by_item():
    fit = fit_model("lltm")
    draw = fit.idata["posterior"].isel(chain=0, draw=0)
    np.testing.assert_array_equal(
        fit.model.simulate(draw, seed=1).items["true_difficulty"], draw["difficulty"]
    )
    fit = fit_simulated_effects("rater")
    simulated = fit.model.simulate((-10 * np.sign(DIFFICULTY)).to_frame("difficulty"), seed=1)
    np.testing.assert_allclose(simulated.to_wide()[ITEM_IDS].mean(), DIFFICULTY > 0, atol=0.05)
    with pytest.raises(birt.ModelError, match="several rows for each item"):
        fit.model.simulate(fit.items())


def test_integer_id_components_are_categorical():
    frame = pd.MultiIndex.from_product([range(40), [1, 2], [3, 7, 20]], names=["essay", "task", "rater"])
    frame = frame.to_frame(False).assign(score=np.random.default_rng(1).integers(2, size=240))
    data = birt.Responses.from_long(frame, "essay", ["task", "rater"], "score")
    labels = birt.IRT(data, "Rasch", formula="difficulty ~ task + rater").get_labels("coefficient")
    assert labels[1:].tolist() == ["difficulty: task[2]", "difficulty: rater[7]", "difficulty: rater[20]"]


def test_cache_key_depends_on_the_response_columns():
    data = add_facets()
    raters = data.response_columns.iloc[::-1]
    other = birt.Responses(data.cells, data.persons, data.items, response_columns=raters)
    keys = [compute_fingerprint(birt.IRT(d, formula=FACET_FORMULA)) for d in (data, data, other)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "model_name",
    [
        pytest.param("lltm", marks=pytest.mark.slow),
        pytest.param("dif_term", marks=pytest.mark.slow),
        pytest.param("facets", marks=pytest.mark.slow),
        "partial_invariance",
        pytest.param("multilevel", marks=pytest.mark.slow),
    ],
)
def test_saving_pickling_and_the_cache_keep_the_fit(model_name, tmp_path):
    fit = fit_model(model_name)
    fit.save(tmp_path / "fit.nc")
    for copy in (birt.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert repr(copy) == repr(fit)
        pd.testing.assert_frame_equal(copy.items(), fit.items())
        pd.testing.assert_frame_equal(birt.abilities(copy), birt.abilities(fit))
    first, second = (
        birt.fit_many({"a": fit.model}, "map", folder=tmp_path / "cache", **OPTIONS) for _ in "12"
    )
    pd.testing.assert_frame_equal(first["a"].items(), second["a"].items())
    assert len(list((tmp_path / "cache").glob("*.nc"))) == 1


@pytest.mark.slow
def test_persons_of_an_unknown_school_get_the_marginal_prior():
    fit = fit_model("multilevel")
    frame = pd.DataFrame({"q1": [np.nan, np.nan, 1, 0], "group": "x", "school": [3, 99, 99, 3]})
    table = birt.abilities(fit, data=birt.Responses.from_wide(frame, ["q1"]))
    np.testing.assert_allclose(table["ability"][:2], [fit.point["school_ability_effect"][3], 0], atol=1e-3)
    expected_sd = [1, np.hypot(1, fit.point["sd_school_ability"][0])]
    np.testing.assert_allclose(table["ability_sd"][:2], expected_sd, atol=1e-3)


def test_reporting_scale_counts_the_variance_between_schools():
    fit = fit_model("multilevel")
    expected = 100 / np.hypot(1, fit.point["sd_school_ability"][0])
    assert birt.reporting_scale(fit).stretch == pytest.approx(expected)


@pytest.mark.slow
def test_plausible_values_condition_on_two_crossed_factors():
    rng, data = np.random.default_rng(4), simulate_data("dif").select(items=ITEM_IDS[4:8])
    codes, effects = rng.integers(70, size=(2, data.n_persons)), rng.normal(0, 0.7, size=(2, 70))
    ability = effects[0, codes[0]] + effects[1, codes[1]] + rng.normal(0, 0.7, data.n_persons)
    scores = rng.random(data.n_responses) < expit(ability[data.cells.person])
    data = data.with_scores(scores.astype(int)).with_persons(
        pd.DataFrame(codes.T, data.person_ids, ["a", "b"])
    )
    fit = birt.IRT(data, "Rasch", formula="ability ~ (1 | a) + (1 | b)").fit("map", **OPTIONS)
    values = birt.plausible_values(fit, 5, **QUIET).to_numpy()
    for factor in codes:
        variance = pd.DataFrame(values).groupby(factor).mean().var().mean()
        assert variance == pytest.approx(pd.Series(ability).groupby(factor).mean().var(), rel=0.25)


@pytest.mark.slow
def test_trace_of_the_pymc_model_makes_a_fit():
    import pymc as pm

    expected = fit_model("dif_term")
    trace = pm.sample(200, tune=200, chains=1, model=expected.model.pymc, random_seed=1, progressbar=False)
    fit = birt.Fit(expected.model, trace)
    np.testing.assert_allclose(
        fit.coefficients()["coefficient"], expected.coefficients()["coefficient"], atol=0.15
    )
    assert fit.items().index.equals(expected.items().index)
