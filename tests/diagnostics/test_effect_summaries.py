"""`summarise_effects` and `summarise_variances`."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesirt as birt
from bayesirt import summarise_effects, summarise_variances
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml, simulate_clustered_sample, simulate_responses
from tests.support import create_responses, load_dataset, load_reference, simulate_logistic_frame

EFFECT_COLUMNS = ["effect", "effect_sd", "effect_lower", "effect_upper"]


@cache
def load_binary_data():
    return load_dataset("verbal_aggression").dichotomise("right")


def test_rater_effects_and_their_errors_match_tam():
    fit = fit_ml(load_dataset("ratings"), "RSM", formula="difficulty ~ criterion + rater")
    table, expected = summarise_effects(fit, "rater"), load_reference("ratings_facets")
    assert table.columns.tolist() == EFFECT_COLUMNS and table.index.name == "level" and len(table) == 16
    assert table.attrs["parameter"] == "difficulty"
    np.testing.assert_allclose(
        table["effect"], [expected["effects"][f"rater{r}"] for r in table.index], atol=0.005
    )
    # TAM has no error for the last rater, and ours have the Monte Carlo error of 1,000 draws.
    errors = [expected["parameters"][f"rater{rater}"]["se"] for rater in table.index[:-1]]
    np.testing.assert_allclose(table["effect_sd"][:-1], errors, rtol=0.08)
    criteria = np.array([expected["effects"][f"k{k}"] for k in range(1, 6)])
    np.testing.assert_allclose(
        summarise_effects(fit, "criterion")["effect"], criteria - criteria.mean(), atol=0.005
    )


def test_interactions_give_the_anova_decomposition_of_the_difficulties():
    fit = fit_ml(load_binary_data(), formula="difficulty ~ btype * mode + situ")
    items = fit.data.items.assign(difficulty=fit.items()["difficulty"])
    cells = items.pivot_table("difficulty", "btype", "mode").to_numpy()
    cells = cells - cells.mean()
    interaction = cells - cells.mean(axis=0) - cells.mean(axis=1, keepdims=True)
    for factor, expected in {
        "btype": cells.mean(axis=1),
        "mode": cells.mean(axis=0),
        "mode:btype": interaction,
    }.items():
        np.testing.assert_allclose(summarise_effects(fit, factor)["effect"], expected.ravel(), atol=1e-9)
    assert summarise_effects(fit, "btype : `mode`").index[0] == "curse/do"


@pytest.mark.parametrize(
    ("terms", "factors"),
    [("btype * mode", ["btype", "mode", "btype:mode"]), ("mode / btype", ["mode", "mode:btype"])],
)
def test_effects_do_not_depend_on_the_reference_level_in_an_incomplete_design(terms, factors):
    data = load_binary_data()
    data = data.drop(items=data.items.query("btype == 'scold' and mode == 'want'").index.tolist())
    reordered = pd.Categorical(data.items["btype"], ["shout", "scold", "curse"])
    data = data.with_items(pd.DataFrame({"btype": pd.Categorical(data.items["btype"])}, data.item_ids))
    fits = [
        fit_ml(version, formula=f"difficulty ~ {terms}")
        for version in (data, data.with_items(pd.DataFrame({"btype": reordered}, data.item_ids)))
    ]
    assert not fits[0].coefficients().index.equals(fits[1].coefficients().index)
    for factor in factors:
        first, second = (summarise_effects(fit, factor)["effect"].sort_index() for fit in fits)
        np.testing.assert_allclose(first, second, atol=0.003)


@pytest.mark.slow
def test_factor_in_two_formulas_and_prior_on_one_level():
    formula = ["difficulty ~ btype + mode", "slope ~ btype"]
    priors = {"difficulty: btype[scold]": birt.Prior("Normal", mu=0, sigma=5)}
    fit = fit_ml(load_binary_data(), "2PL", formula=formula, priors=priors)
    table = summarise_effects(fit, "btype")
    assert table.index.names == ["parameter", "level"]
    for parameter in ("difficulty", "slope"):
        values = np.r_[0, fit.coefficients().loc[parameter, "coefficient"].filter(like="btype")]
        np.testing.assert_allclose(table.loc[parameter, "effect"], values - values.mean(), atol=1e-9)


def test_item_effects_are_centred_difficulties_without_other_terms():
    fit = fit_ml(load_binary_data())
    table, difficulty = summarise_effects(fit, "item"), fit.items()["difficulty"]
    assert table.index.tolist() == fit.data.item_ids.tolist()
    np.testing.assert_allclose(table["effect"], difficulty - difficulty.mean(), atol=1e-9)

    # Rater 2 scores only the last items, whose difficulties must not absorb that rater's severity.
    rng = np.random.default_rng(1)
    rater = np.where((rng.random((3000, 6)) < 0.5) & (np.arange(6) >= 3), 2, rng.integers(0, 2, (3000, 6)))
    expected = np.linspace(-1, 1, 6)
    scores = simulate_responses(rng, rng.normal(size=(3000, 1)) - expected - np.array([-0.5, -0.5, 1])[rater])
    frame = scores.stack().rename("score").rename_axis(["person", "item"]).reset_index()
    frame["rater"] = np.array(["a", "b", "c"])[rater.ravel()]
    data = birt.Responses.from_long(frame, "person", "item", "score", response_columns=["rater"])
    fit = fit_ml(data, formula="difficulty ~ item + rater")
    np.testing.assert_allclose(summarise_effects(fit, "item")["effect"], expected, atol=0.1)
    np.testing.assert_allclose(summarise_effects(fit, "rater")["effect"], [-0.5, -0.5, 1], atol=0.1)


@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
def test_item_without_a_finite_estimate_does_not_shift_the_others():
    frame = simulate_logistic_frame(2, slope=1.0)
    expected, actual = (summarise_effects(fit_ml(f), "item")["effect"] for f in (frame, frame.assign(q9=1)))
    np.testing.assert_allclose(actual, [*expected, np.nan], atol=0.01)


@pytest.mark.parametrize("options", [{"predictors": "region"}, {"formula": "ability ~ region"}])
def test_person_factor_survives_saving_without_persons(options, tmp_path):
    fit = fit_ml(simulate_logistic_frame(3).assign(region=np.tile(["a", "b", "c"], 200)), **options)
    table, values = summarise_effects(fit, "region"), np.r_[0, fit.coefficients()["coefficient"]]
    np.testing.assert_allclose(table["effect"], values - values.mean(), atol=1e-9)
    fit.save(tmp_path / "fit.nc", persons=False)
    np.testing.assert_allclose(summarise_effects(birt.load(tmp_path / "fit.nc"), "region"), table, atol=1e-6)


def test_crossed_effects_and_variances():
    data = create_responses(simulate_clustered_sample(4).rename(columns={"school": "campus"}))
    fit = birt.Crossed(data, "campus").fit("ml", **FIT_OPTIONS)
    table = summarise_effects(fit, "campus")
    pd.testing.assert_frame_equal(table, summarise_effects(fit, "school"))
    np.testing.assert_allclose(table["effect"], fit.point["school_effect"])
    assert summarise_effects(fit, "item").attrs["parameter"] == "intercept"
    variances = summarise_variances(fit)
    assert variances.index.tolist() == [("school", "ability"), ("item", "intercept"), ("person", "ability")]
    np.testing.assert_allclose(
        variances["sd"], [fit.point[f"sd_{n}"][0] for n in ("school", "item", "pupil")]
    )


def test_unknown_factor_lists_the_known_ones():
    fit = fit_ml(load_binary_data(), formula=["ability ~ anger", "difficulty ~ btype + mode"])
    with pytest.raises(birt.ModelError, match=r"no factor 'anger'.*item.*btype.*mode.*coefficients"):
        summarise_effects(fit, "anger")
    with pytest.raises(birt.ModelError, match="needs a Fit"):
        summarise_variances(fit.model)


@pytest.mark.slow
def test_correlated_random_effects_are_read_from_the_draws():
    model = birt.IRT(load_binary_data(), formula=["difficulty ~ (1 | item)", "slope ~ (1 | item)"])
    # Prior draws stand in for a posterior, so that no sampler is compiled.
    draws = model.to_dataset(model.draw_prior((2, 50), np.random.default_rng(5)))
    groups = {"/": xr.Dataset(attrs={"method": "nuts"}), "posterior": draws, "constant_data": xr.Dataset()}
    fit = birt.Fit(model, xr.DataTree.from_dict(groups))
    means, table = draws.mean(["chain", "draw"]), summarise_variances(fit)
    assert table.index.tolist() == [("item", "difficulty"), ("item", "slope"), ("person", "ability")]
    np.testing.assert_allclose(table["sd"], [*means["sd_item_difficulty"], *means["sd_item_slope"], 1])
    (correlation,) = means["correlation_item"].to_numpy()
    np.testing.assert_allclose(table["correlation_slope"], [correlation, np.nan, np.nan])
    np.testing.assert_allclose(table["correlation_difficulty"], [np.nan, correlation, np.nan])
    effects = summarise_effects(fit, "item")
    assert effects.columns.tolist() == EFFECT_COLUMNS
    np.testing.assert_allclose(effects.loc["slope", "effect"], means["item_slope_effect"])
