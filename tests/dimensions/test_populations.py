"""Groups, predictors, formulas, anchors and surveys with several abilities, against known parameters."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import bayesirt as birt
from tests.dimensions.simulation import compute_z_scores

DIMENSIONS = {"a": "a?", "b": "b?"}
OPTIONS = {"seed": 1, "progressbar": False}
MEANS, SDS, CORRELATIONS, COEFFICIENTS = [0, 0, 0.5, -0.4], [1, 1, 1.3, 0.8], [0.6, 0.2], [0.3, -0.2]


@cache
def simulate_data(dif=0.0, school_sd=0.0, testlet_sds=(0, 0)):
    """Item a0 is `dif` logits easier in the second group."""
    rng, count = np.random.default_rng(1), 3000
    group, age, school = np.arange(count) % 2, rng.normal(size=count), np.arange(count) // 20
    z, correlation = rng.normal(size=(count, 2)), np.array(CORRELATIONS)[group]
    z[:, 1] = correlation * z[:, 0] + np.sqrt(1 - correlation**2) * z[:, 1]
    theta = np.reshape(MEANS, (2, 2))[group] + np.reshape(SDS, (2, 2))[group] * z
    theta += np.outer(age - age.mean(), COEFFICIENTS) + school_sd * rng.normal(size=(150, 1))[school]
    if any(testlet_sds):
        theta = z[:, :1] + testlet_sds * rng.normal(size=(count, 2))
    logit = np.tile(np.linspace(1, 2, 6), 2) * theta.repeat(6, axis=1) + np.tile(np.linspace(-1, 1, 6), 2)
    logit[:, 0] += dif * group
    items = [f"{name}{k}" for name in "ab" for k in range(6)]
    frame = pd.DataFrame(rng.random(logit.shape) < expit(logit), columns=items, dtype=int)
    return birt.Responses.from_wide(frame.assign(group=group, age=age, school=school), items)


@cache
def fit_groups(**options):
    return birt.Multidimensional(
        simulate_data(), DIMENSIONS, groups="group", predictors="age", **options
    ).fit("ml", **OPTIONS)


def assert_recovered(table, name, expected):
    is_free = (table[f"{name}_sd"] > 0).to_numpy()
    assert np.abs(compute_z_scores(table[is_free], name, np.array(expected)[is_free])).max() < 3
    assert_allclose(table[name][~is_free], np.array(expected)[~is_free])


def test_each_group_has_its_own_moments_and_each_dimension_its_coefficients():
    fit = fit_groups()
    assert fit.population().index.names == ["group", "dimension"]
    assert fit.coefficients().index.tolist() == [("a", "age"), ("b", "age")]
    assert fit.coefficients().index.names == ["dimension", "predictor"]
    assert_recovered(fit.population(), "mean", MEANS)
    assert_recovered(fit.population(), "sd", SDS)
    assert_recovered(birt.dimension_correlations(fit), "correlation", CORRELATIONS)
    assert_recovered(fit.coefficients(), "coefficient", COEFFICIENTS)


@pytest.mark.slow
def test_reference_group_and_formula_leave_the_likelihood_unchanged():
    expected = fit_groups().criteria()["loglik"]
    other_reference = fit_groups(reference=1)
    assert other_reference.population().loc[1, "sd"].tolist() == [1, 1]
    formula = birt.Multidimensional(simulate_data(), DIMENSIONS, groups="group", formula="ability ~ age")
    for fit in (other_reference, formula.fit("ml", **OPTIONS)):
        assert fit.criteria()["loglik"] == pytest.approx(expected, abs=0.02)


def test_fixed_values_are_by_group_dimension_or_both():
    fixed = {"sd": {1: 2, (1, "b"): 3}, "mean": {"a": 0}, "correlation": {("b", "a"): 0.5}}
    values = birt.Multidimensional(simulate_data(), DIMENSIONS, groups="group", fixed=fixed).draw_prior(
        (), np.random.default_rng(1)
    )
    assert values["sd"].tolist() == [1, 1, 2, 3]
    assert (values["mean"] == 0).tolist() == [True, True, True, False]
    assert_allclose(values["correlation"], 0.5)


def test_partial_invariance_recovers_the_planted_difference():
    model = birt.Multidimensional(
        simulate_data(dif=1.0),
        DIMENSIONS,
        groups="group",
        predictors="age",
        free_by_group={"difficulty": "a0"},
    )
    fit = model.fit("ml", **OPTIONS)
    assert np.diff(fit.items()["intercept"].xs("a0", level="item")) == pytest.approx(1, abs=0.25)
    assert_recovered(fit.population(), "mean", MEANS)


def test_anchors_free_only_the_scales_that_they_measure():
    second_group = simulate_data().select(persons=np.arange(3000) % 2 == 1)
    anchors = fit_groups().items().loc[["a0", "a2", "a5"]]
    fit = birt.Multidimensional(second_group, DIMENSIONS, predictors="age", anchors=anchors).fit(
        "ml", **OPTIONS
    )
    assert_recovered(fit.population(), "mean", [0.5, 0])
    assert_recovered(fit.population(), "sd", [1.3, 1])


def test_testlet_sds_are_recovered_with_free_slopes():
    fit = birt.Multidimensional(simulate_data(testlet_sds=(0, 0.9)), {"b": "b?"}, "testlet").fit(
        "ml", **OPTIONS
    )
    assert_recovered(birt.dimension_table(fit), "sd", [1, 0.9])
    assert_recovered(fit.items(), "slope", np.tile(np.linspace(1, 2, 6), 2))


def test_reflecting_a_dimension_reflects_its_means_and_coefficients():
    fit = fit_groups()
    signs = {
        "slope": np.repeat([1, -1], 6),
        "mean": [1, -1, 1, -1],
        "coefficient": [1, -1],
        "correlation": -1,
    }
    signs["difficulty"] = signs["slope"]
    resolved = fit.model.resolve_symmetry(
        {name: values * signs.get(name, 1) for name, values in fit.point.items()}
    )
    for name, values in fit.point.items():
        assert_allclose(resolved[name], values, err_msg=name)


def test_a_group_that_lacks_a_dimension_is_named():
    frame = simulate_data().to_wide().astype(float)
    frame.iloc[1::2, 6:12] = np.nan
    data = birt.Responses.from_wide(frame.iloc[:, :12].assign(group=np.arange(3000) % 2), "[ab]?")
    with pytest.raises(birt.DataError, match="Nobody in the group 1 took two items of the dimensions 'b'"):
        birt.Multidimensional(data, DIMENSIONS, groups="group").fit("ml", **OPTIONS)


def test_a_term_that_is_collinear_within_one_dimension_is_named():
    data = simulate_data().with_items(pd.DataFrame({"is_b": np.repeat([0, 1], 6)}, simulate_data().item_ids))
    with pytest.raises(birt.ModelError, match=r"not identified.*'b: group'"):
        birt.Multidimensional(data, DIMENSIONS, formula=["ability ~ group", "difficulty ~ item + is_b:group"])


def test_booklet_effects_by_domain_need_no_booklet_with_every_domain():
    frame, booklet = simulate_data().to_wide().iloc[:, :12].astype(float), np.arange(3000) % 3
    frame.iloc[booklet == 0, 6:] = np.nan
    data = birt.Responses.from_wide(frame.assign(booklet=booklet), "[ab][0-9]")
    data = data.with_items(pd.DataFrame({"domain": data.item_ids.str[0]}, data.item_ids))
    fit = birt.Multidimensional(data, "domain", formula="difficulty ~ item + domain:booklet").fit(
        "ml", **OPTIONS
    )
    table = fit.coefficients().loc["difficulty"]
    assert table.index.tolist() == ["domain[a]:booklet[1]", "domain[a]:booklet[2]", "domain[b]:booklet[2]"]
    assert_recovered(table, "coefficient", [0, 0, 0])


@pytest.mark.slow
def test_school_effects_are_correlated_across_dimensions():
    formula = "ability ~ age + (1 | school)"
    fit = birt.Multidimensional(
        simulate_data(school_sd=0.5), DIMENSIONS, groups="group", formula=formula
    ).fit(**OPTIONS)
    for name in "ab":
        assert_recovered(fit.build_table([f"sd_school_{name}"]), f"sd_school_{name}", [0.5])
    assert fit.point["correlation_school"] > 0.8
    assert_recovered(birt.dimension_correlations(fit), "correlation", CORRELATIONS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["3PL", "4PL", "3PLQ", "RSM", "GRSM", "sequential", "nominal"])
def test_independent_dimensions_have_the_sum_of_their_separate_likelihoods(family):
    data = simulate_data().select(persons=np.arange(3000) < 600)
    fixed = {
        "3PL": {"guessing": 0.1},
        "4PL": {"guessing": 0.1, "slipping": 0.02},
        "3PLQ": {"quadratic": 0.05},
    }.get(family, {})
    joint = birt.Multidimensional(data, DIMENSIONS, family=family, fixed=fixed | {"correlation": 0})
    parts = [birt.IRT(data.select(items=items), family, fixed=fixed) for items in DIMENSIONS.values()]
    actual, *expected = (model.fit("ml", **OPTIONS).criteria()["loglik"] for model in (joint, *parts))
    assert actual == pytest.approx(sum(expected), abs=0.03)


@pytest.mark.parametrize("method", ["ml", pytest.param("nuts", marks=pytest.mark.slow)])
def test_a_correlation_of_one_gives_the_one_factor_estimates(method):
    data = simulate_data(testlet_sds=(1e-9, 0))
    model = birt.Multidimensional(data, DIMENSIONS)
    fit, expected = model.fit(method, **OPTIONS), model.one_factor().fit("ml", **OPTIONS).items()
    assert birt.dimension_correlations(fit)["correlation"].item() > 0.97
    assert np.abs(compute_z_scores(expected, "slope", fit.items()["slope"])).max() < 0.5
    assert_allclose(fit.items()["slope_sd"], expected["slope_sd"], rtol=0.15)
