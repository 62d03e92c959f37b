"""Scores and checks of fits with several abilities, against brute force and planted faults."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import multivariate_normal

import bayesirt as birt
from tests.contracts.models import DIMENSIONS, add_facets, ignore_fit_warnings

ITEMS = [f"{name}{k}" for name in "ab" for k in range(6)]
SIMPLE = {"a": "a*", "b": "b*"}
PATTERN = pd.DataFrame({"a": [1] * 6 + [0] * 6, "b": [1] + [0] * 5 + [1] * 6}, ITEMS)
OPTIONS = {"seed": 1, "progressbar": False}
NODES = np.stack(np.meshgrid(*[np.linspace(-7, 7, 57)] * 2), axis=-1).reshape(-1, 2)


def simulate_frame(person_count=1000, cross_slope=0.0, dif=0.0, seed=1):
    rng, group = np.random.default_rng(seed), np.arange(person_count) % 2
    theta = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], person_count) + np.outer(group, [0.5, -0.4])
    logit = 1.4 * theta.repeat(6, axis=1) + np.tile(np.linspace(-1, 1, 6), 2)
    logit[:, 0] += cross_slope * theta[:, 1]
    logit[:, 8] -= dif * group
    frame = pd.DataFrame(rng.random(logit.shape) < expit(logit), columns=ITEMS, dtype=float)
    return frame.assign(group=np.array(["x", "y"])[group])


def fit_frame(frame, dimensions=SIMPLE, *arguments, **options):
    data = birt.Responses.from_wide(frame, ITEMS)
    return birt.Multidimensional(data, dimensions, *arguments, **options).fit("ml", **OPTIONS)


def build_prior_fit(model):
    """Wrap one draw of the prior, for identities that hold at any values. Random effects would need NUTS."""
    draws = model.draw_prior((1, 1), np.random.default_rng(1))
    groups = {"/": xr.Dataset(attrs={"method": "nuts"}), "constant_data": xr.Dataset()}
    return birt.Fit(model, xr.DataTree.from_dict(groups | {"posterior": model.to_dataset(draws)}))


@cache
def fit_groups(has_cross_loading=False):
    frame = simulate_frame(cross_slope=0.8 * has_cross_loading)
    frame.loc[:49, ITEMS[6:]] = np.nan
    return frame, fit_frame(frame, PATTERN if has_cross_loading else SIMPLE, groups="group")


def compute_exact_posterior(frame, fit, items=ITEMS):
    """Return the posterior given `items` as persons × nodes, and the probabilities as nodes × all items."""
    slopes = birt.summarise_slopes(fit)["slope"].unstack(fill_value=0).loc[ITEMS].to_numpy()
    p = expit(NODES @ slopes.T + fit.point["intercept"])
    mean, sd = (fit.point[name].reshape(2, 2) for name in ("mean", "sd"))
    priors = [
        multivariate_normal(mean[k], np.outer(sd[k], sd[k]) * [[1, r], [r, 1]]).pdf(NODES)
        for k, r in enumerate(fit.point["correlation"])
    ]
    scores = frame[items].reindex(columns=ITEMS).to_numpy()
    likelihood = np.exp((scores == 1) @ np.log(p).T + (scores == 0) @ np.log1p(-p).T)
    posterior = likelihood * np.array(priors)[(frame["group"] == "y") * 1]
    return posterior / posterior.sum(axis=1, keepdims=True), p


def test_eap_and_reliability_use_the_joint_posterior():
    frame, fit = fit_groups()
    posterior = compute_exact_posterior(frame, fit)[0]
    mean = posterior @ NODES
    variance = posterior @ NODES**2 - mean**2
    table = birt.abilities(fit)
    assert_allclose(table["ability"].unstack(), mean, atol=0.01)
    assert_allclose(table["ability_sd"].unstack(), np.sqrt(variance), atol=0.01)
    expected = [1 / (1 + variance[n:, k].mean() / mean[n:, k].var()) for k, n in enumerate([0, 50])]
    assert_allclose(birt.reliability(fit)[["a", "b"]], expected, atol=0.002)


def test_selected_dimension_is_the_marginal_model():
    frame, fit = fit_groups()
    marginal = birt.select_dimension(fit, "b")
    pd.testing.assert_frame_equal(marginal.items(), fit.items().loc[ITEMS[6:]])
    assert_allclose(marginal.population(), fit.population().xs("b", level="dimension"))
    expected = compute_exact_posterior(frame, fit, ITEMS[6:])[0] @ NODES[:, 1]
    assert_allclose(birt.abilities(marginal)["ability"], expected, atol=1e-3)
    with pytest.raises(birt.ModelError, match="no dimension 'c'"):
        birt.select_dimension(fit, "c")


def test_item_selections_and_new_data_are_split_by_dimension():
    _, fit = fit_groups()
    p = expit(fit.point["slope"] * 0.5 + fit.point["intercept"])
    expected = fit.point["slope"] ** 2 * p * (1 - p)
    assert_allclose(birt.information(fit, 0.5)["information"], expected.reshape(2, 6).sum(axis=1))
    table = birt.information(fit, 0.5, items="b[01]")
    assert table.index.tolist() == [("b", 0.5)]
    assert_allclose(table["information"], expected[6:8].sum())
    scores = birt.abilities(fit, "wle")
    assert scores.index.equals(birt.abilities(fit).index)
    assert scores["ability"].isna().sum() == 50
    new_scores = birt.abilities(fit, "wle", data=fit.data.select(items="a*"))
    assert_allclose(new_scores, scores.xs("a", level="dimension"), atol=1e-5)
    with pytest.raises(birt.ModelError, match="dimension='a'"):
        birt.plot_wright_map(fit)
    scale = birt.Scale.from_constants({"a": 500, "b": 250}, {"a": 100, "b": 50})
    limits = [birt.plot_wright_map(fit, items="b*", scale=x).axes[0].get_ylim() for x in (None, scale)]
    assert_allclose(limits[1], 250 + 50 * np.array(limits[0]))
    with pytest.raises(birt.ModelError, match="the fit has one ability"):
        birt.plot_wright_map(birt.select_dimension(fit, "a"), scale=scale)


@pytest.mark.parametrize("has_cross_loading", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_q3_equals_brute_force(has_cross_loading):
    frame, fit = fit_groups(has_cross_loading)
    posterior, p = compute_exact_posterior(frame, fit)
    expected = (frame[ITEMS] - posterior @ p).corr().to_numpy()[np.triu_indices(12, 1)]
    table = birt.q3(fit, draws=0)
    assert_allclose(table["q3"], expected, atol=0.008)
    # Q3 has a negative bias within a dimension, and almost none across dimensions.
    is_within = [first[0] == second[0] for first, second in table.index]
    assert table["adjusted"].groupby(is_within).mean().abs().max() < 0.02


@pytest.mark.slow
def test_joint_mean_squares_equal_brute_force():
    frame, fit = fit_groups(True)
    posterior, p = compute_exact_posterior(frame, fit)
    scores = frame[ITEMS]
    squares = scores * (posterior @ (1 - p) ** 2) + (1 - scores) * (posterior @ p**2)
    variances = 0 * scores + posterior @ (p * (1 - p))
    ratios = scores * (posterior @ (1 / p - 1)) + (1 - scores) * (posterior @ (p / (1 - p)))
    items = birt.item_fit(fit, draws=0)
    assert_allclose(items["infit"], squares.sum() / variances.sum(), atol=0.008)
    assert_allclose(items["outfit"], ratios.mean(), atol=0.03)
    error = birt.person_fit(fit, draws=0)["infit"] - squares.sum(axis=1) / variances.sum(axis=1)
    assert abs(error.mean()) < 0.003 and error.std() < 0.04
    by_group = birt.item_fit(fit, "group", draws=0)["infit"]
    assert_allclose(by_group["y"], squares[1::2].sum() / variances[1::2].sum(), atol=0.012)
    with pytest.raises(birt.ModelError, match="'a0' have cross-loadings"):
        birt.dif(fit, "group")
    assert birt.select_dimension(fit, "a").data.item_ids.tolist() == ITEMS[1:6]


@pytest.mark.slow
def test_q3_flags_only_a_dependent_pair_across_dimensions():
    frame = simulate_frame(2000)
    frame.loc[::3, "b3"] = frame["a2"]
    table = birt.q3(fit_frame(frame), **OPTIONS)
    assert table.index[table["flag"]].tolist() == [("a2", "b3")]
    assert (birt.q3(fit_groups()[1], **OPTIONS)["p"] < 0.05).mean() < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["correlated", "testlet"])
def test_planted_item_and_person_misfit_is_flagged(structure):
    frame, rng = simulate_frame(2000), np.random.default_rng(2)
    frame["b2"] = rng.integers(2, size=len(frame))
    frame.loc[0, ITEMS] = [1, 1, 1, 0, 0, 0] * 2
    fit = fit_frame(frame, SIMPLE, structure, family="Rasch")
    items, persons = birt.item_fit(fit, **OPTIONS), birt.person_fit(fit, **OPTIONS)
    assert items.index.get_level_values("item")[items["flag"]].tolist() == ["b2"]
    assert persons.loc[[0], "flag"].any() and persons["flag"].mean() < 0.06


@pytest.mark.slow
def test_planted_dif_is_found_in_its_dimension():
    fit = fit_frame(simulate_frame(4000, dif=1.0), groups="group")
    table = birt.dif(fit, "group", **OPTIONS)
    assert table.index[table["flag"]].tolist() == [("b", "y", "b2")]
    assert table.loc[("b", "y", "b2"), "dif"] == pytest.approx(1 / 1.4, abs=0.15)
    assert_allclose([table.attrs["impact"][name]["y"] for name in "ab"], [0.5, -0.4], atol=0.12)
    levels = birt.compare_invariance_levels(fit.model, method="ml", **OPTIONS)
    assert levels.index[-1] == "scalar"
    assert levels.attrs["free_by_group"] == {"difficulty": {"y": ["b2"]}}
    partial = fit.model.replace(free_by_group=levels.attrs["free_by_group"]).fit("ml", **OPTIONS)
    assert not birt.dif(partial, "group", **OPTIONS)["flag"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"predictors": ["age", "group"], "family": "Rasch"},
        {"formula": ["ability ~ group + (1 | school)", "sd ~ group"]},
        {"formula": "difficulty ~ item + rater", "groups": "group", "reference": "y"},
        {"anchors": pd.DataFrame({"slope": 1.2, "intercept": [0.3, 0.0]}, ["q4", "q5"])},
    ],
)
def test_marginal_likelihood_equals_that_of_the_joint_model_on_the_same_items(arguments, tmp_path):
    model = birt.Multidimensional(add_facets(), DIMENSIONS, **arguments)
    with ignore_fit_warnings():
        fit = build_prior_fit(model) if model.effects.random_terms else model.fit("ml", **OPTIONS)
    for name, items in DIMENSIONS.items():
        marginal, data = birt.select_dimension(fit, name), fit.data.select(items=items)
        expected = birt.abilities(fit, data=data).xs(name, level="dimension")
        columns = ["ability", "ability_sd"]
        assert_allclose(birt.abilities(marginal)[columns], expected[columns], atol=0.01)
    if "predictors" in arguments:
        assert_allclose(marginal.coefficients(), fit.coefficients().loc["c"])
        effects = birt.summarise_effects(fit, "group")["effect"].unstack()
        assert_allclose(effects["y"] - effects["x"], fit.coefficients()["coefficient"].iloc[1::2])
        marginal.save(tmp_path / "fit.nc")
        pd.testing.assert_frame_equal(birt.load(tmp_path / "fit.nc").items(), marginal.items())
    if "school" in str(arguments):
        expected = birt.summarise_variances(fit).loc[[("school", "c"), ("person", "c")], "sd"]
        assert_allclose(birt.summarise_variances(marginal)["sd"], expected)
        effects = birt.summarise_effects(fit, "group").loc["c", "effect"]
        assert_allclose(effects, birt.summarise_effects(marginal, "group").loc["ability", "effect"])
