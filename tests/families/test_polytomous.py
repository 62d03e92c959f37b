"""The families for several scores, against closed forms, TAM and mirt."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import bayesirt as birt
from bayesirt.families import family_named
from tests.support import get_cached_fit, load_dataset, load_reference

THETA = np.linspace(-3, 3, 7)
SLOPE, STEPS = 1.3, np.array([-0.9, 0.4, 0.8])
NEW_FAMILIES = ["RSM", "GRSM", "sequential", "nominal"]


def compute_adjacent_probabilities(slope, steps):
    return softmax(np.cumulative_sum(slope * (THETA - steps[:, None]), axis=0, include_initial=True), axis=0)


def compute_sequential_probabilities(slope, steps):
    passes = expit(slope * (THETA - steps[:, None]))
    return np.array(
        [passes[:k].prod(axis=0) * (1 - passes[k] if k < len(steps) else 1) for k in range(len(steps) + 1)]
    )


def build_empty_data(max_score):
    frame = pd.DataFrame(0, range(2), list(max_score))
    return birt.Responses.from_wide(frame, list(max_score), max_score=max_score)


def evaluate_fixed_curves(family, fixed, max_score):
    curves = birt.IRT(build_empty_data(max_score), family, fixed=fixed).curves
    return np.exp(curves.compute_log_probabilities(curves.fixed_values, THETA)[0])


@cache
def get_verbal_scores():
    data = load_dataset("verbal_aggression")
    return data.to_wide()[data.item_ids].astype(int)


def read_scores(frame, **options):
    return birt.Responses.from_wide(frame, list(frame), **options)


def read_mirt_table(name, statistic):
    items = load_reference(f"verbal_{name}")["groups"]["all"]
    return pd.DataFrame({item: {k: v[statistic] for k, v in row.items()} for item, row in items.items()}).T


def assert_matches_loglik(fit, expected):
    assert fit.criteria()["loglik"] == pytest.approx(expected["loglik"], abs=0.05)
    assert fit.criteria()["n_parameters"] == expected["n_parameters"]


@pytest.mark.parametrize(
    ("family", "slope", "compute_probabilities"),
    [
        ("PCM", 1, compute_adjacent_probabilities),
        ("RSM", 1, compute_adjacent_probabilities),
        ("GRSM", SLOPE, compute_adjacent_probabilities),
        ("sequential", SLOPE, compute_sequential_probabilities),
    ],
)
def test_curves_with_steps_match_closed_forms(family, slope, compute_probabilities):
    max_score = {"long": 3, "short": 2, "binary": 1}
    fixed = {"slope": slope} | {f"step{k}": step for k, step in enumerate(STEPS, 1)}
    probabilities = evaluate_fixed_curves(family, fixed, max_score)
    for item, step_count in enumerate(max_score.values()):
        expected = compute_probabilities(slope, STEPS[:step_count])
        np.testing.assert_allclose(probabilities[: step_count + 1, item], expected, atol=1e-12)
        assert not probabilities[step_count + 1 :, item].any()


def test_nominal_curves_match_closed_form():
    slopes, intercepts = np.array([0, 0.7, -1.1, 1.9]), np.array([0, -0.3, 0.5, 0.2])
    fixed = {f"category_slope{k}": slopes[k] for k in (1, 2, 3)}
    fixed |= {f"category_intercept{k}": intercepts[k] for k in (1, 2, 3)}
    probabilities = evaluate_fixed_curves("nominal", fixed, {"short": 2, "long": 3, "binary": 1})
    for item, count in enumerate([3, 4, 2]):
        expected = softmax(np.outer(slopes[:count], THETA) + intercepts[:count, None], axis=0)
        np.testing.assert_allclose(probabilities[:count, item], expected, atol=1e-12)
        assert not probabilities[count:, item].any()


@pytest.mark.parametrize("name", ["GRSM", "sequential", "nominal"])
def test_derivatives_match_finite_differences(name):
    family = family_named(name)
    values = family.build_probe_values(3, 2, offset=0.3) | {"present": np.array([[1, 1], [1, 1], [0, 1]])}
    theta = np.tile(THETA, (2, 1))
    _, first, second = family.compute_log_probabilities(theta, values, 2)
    above, below = (family.compute_log_probabilities(theta + step, values, 1) for step in (1e-4, -1e-4))
    for order, derivative in enumerate((first, second)):
        np.testing.assert_allclose(derivative, (above[order] - below[order]) / 2e-4, atol=1e-6)
    assert np.isfinite(family.compute_log_probabilities(100 * theta, values, 2)).all()


def test_pcm_matches_tam():
    fit, expected = get_cached_fit("verbal_aggression", "PCM"), load_reference("verbal_pcm")
    assert_matches_loglik(fit, expected)
    for step in ("step1", "step2"):
        rows = pd.DataFrame([expected["parameters"][f"{item}.{step}"] for item in fit.data.item_ids])
        np.testing.assert_allclose(fit.items()[[step, f"{step}_sd"]], rows[["estimate", "se"]], atol=0.01)


def test_rsm_matches_tam():
    fit, expected = get_cached_fit("verbal_aggression", "RSM"), load_reference("verbal_rsm")
    assert_matches_loglik(fit, expected)
    items, rows = fit.items(), pd.DataFrame(expected["parameters"]).T
    np.testing.assert_allclose(
        items[["difficulty", "difficulty_sd"]], rows.loc[items.index, ["estimate", "se"]], atol=0.005
    )
    np.testing.assert_allclose(
        items["step1"] - items["difficulty"], rows["estimate"]["threshold1"], atol=0.002
    )
    assert fit.population()["sd"].item() == pytest.approx(rows["estimate"]["sd"], abs=0.002)


def test_grsm_matches_mirt():
    fit = get_cached_fit("verbal_aggression", "GRSM")
    assert_matches_loglik(fit, load_reference("verbal_grsm"))
    items, names = fit.items(), ["slope", "difficulty"]
    estimates, errors = (read_mirt_table("grsm", key).loc[items.index] for key in ("estimate", "se"))
    np.testing.assert_array_less(abs(items[names] - estimates[names]) / errors[names], 0.05)
    np.testing.assert_allclose(items[["slope_sd", "difficulty_sd"]], errors[names], rtol=0.02)
    np.testing.assert_allclose(
        items["step1"] - items["difficulty"], estimates["threshold1"].iloc[0], atol=0.002
    )


def test_sequential_matches_mirt():
    fit = get_cached_fit("verbal_aggression", "sequential")
    assert_matches_loglik(fit, load_reference("verbal_sequential"))
    items, names = fit.items(), ["a1", "d1", "d2"]
    estimates, errors = (read_mirt_table("sequential", k).loc[items.index, names] for k in ("estimate", "se"))
    actual = np.column_stack(
        [items["slope"], *(-items["slope"] * items[step] for step in ("step1", "step2"))]
    )
    np.testing.assert_array_less(abs(actual - estimates) / errors, 0.05)


def test_nominal_matches_mirt():
    fit = get_cached_fit("verbal_aggression", "nominal")
    assert_matches_loglik(fit, load_reference("verbal_nominal"))
    items, names = fit.items(), ["ak1", "ak2", "d1", "d2"]
    estimates, errors = (read_mirt_table("nominal", k).loc[items.index, names] for k in ("estimate", "se"))
    columns = [f"category_{name}{k}" for name in ("slope", "intercept") for k in (1, 2)]
    np.testing.assert_array_less(abs(items[columns].to_numpy() - estimates) / errors, 0.05)
    np.testing.assert_allclose(items[[f"{name}_sd" for name in columns]], errors, rtol=0.03)


@pytest.mark.parametrize("is_range_declared", [pytest.param(True, marks=pytest.mark.slow), False])
def test_facets_model_matches_tam(is_range_declared):
    data, expected = load_dataset("ratings"), load_reference("ratings_facets")
    if not is_range_declared:
        table = data.items[["criterion", "rater"]]
        data = read_scores(data.to_wide()[data.item_ids], item_table=table)
        assert (data.max_score == 2).sum() == 6
    fit = birt.IRT(data, "RSM", formula="difficulty ~ criterion + rater").fit("ml", seed=1)
    assert_matches_loglik(fit, expected)
    effects = pd.Series(expected["effects"])
    difficulty = (
        effects[data.items["criterion"]].to_numpy()
        + effects[[f"rater{r}" for r in data.items["rater"]]].to_numpy()
    )
    steps = ["step1", "step2", "step3"]
    np.testing.assert_allclose(fit.items()[steps], difficulty[:, None] + effects[steps].to_numpy(), atol=0.01)


@pytest.mark.parametrize("family", ["RSM", "GRSM"])
@pytest.mark.parametrize("formula", [None, pytest.param("ability ~ male", marks=pytest.mark.slow)])
def test_each_number_of_scores_has_its_own_thresholds(family, formula):
    rng, male = np.random.default_rng(1), np.arange(1500) % 2
    theta, thresholds = rng.normal(size=1500), [[-0.3, 0.3]] * 4 + [[-1.5, 0.2, 1.3]] * 4
    frame = pd.DataFrame({"male": male})
    for item, (difficulty, values) in enumerate(
        zip(np.tile([-0.6, -0.2, 0.2, 0.6], 2), thresholds, strict=True)
    ):
        logits = np.cumulative_sum(theta[:, None] - difficulty - values, axis=1, include_initial=True)
        frame[f"q{item}"] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    data = birt.Responses.from_wide(frame, "q*")
    fit = birt.IRT(data, family, formula=formula).fit("ml", seed=1)
    assert "with the same number of scores" in str(fit.model)
    assert fit.criteria()["n_parameters"] == 8 + 3 + (1 if family == "RSM" else 8) + bool(formula)
    items = fit.items()
    estimates = items[["step1", "step2", "step3"]].sub(items["difficulty"], axis=0).to_numpy()
    np.testing.assert_allclose(estimates[:4], np.tile([*estimates[0, :2], np.nan], (4, 1)))
    np.testing.assert_allclose(estimates[4:], np.tile(estimates[4], (4, 1)))
    np.testing.assert_allclose([*estimates[0, :2], *estimates[4]], thresholds[0] + thresholds[4], atol=0.15)


@pytest.mark.parametrize("family", ["RSM", "GRSM"])
@pytest.mark.parametrize("unobserved", [0, 1, 2])
def test_unobserved_score_on_one_item_is_ordinary_under_shared_thresholds(family, unobserved):
    frame = get_verbal_scores().astype(float)
    frame["S1WantCurse"] = frame["S1WantCurse"].mask(frame["S1WantCurse"] == unobserved)
    fit = birt.IRT(read_scores(frame, max_score=2), family).fit("ml", seed=1)
    assert np.isfinite(fit.items()).all(axis=None)


@pytest.mark.parametrize("family", NEW_FAMILIES)
@pytest.mark.parametrize("observed", [(1, 2, 3), (0, 2, 3), (0, 1, 3), (0, 1, 2), (0, 3, 4), (0, 1, 3, None)])
def test_ml_with_an_empty_category_equals_ml_without_it(family, observed):
    frame = get_verbal_scores().iloc[:, :8]
    expected = birt.IRT(read_scores(frame), family).fit("ml", seed=1)
    recoded_items = list(frame.columns if family_named(family).has_shared_thresholds else frame.columns[:2])
    max_score = 4 if 4 in observed or None in observed else 3
    recoded = frame.assign(**{item: np.array(observed[:3])[frame[item]] for item in recoded_items})
    data = read_scores(recoded, max_score=dict.fromkeys(recoded_items, max_score), lowest=0)
    with pytest.warns(birt.FitWarning, match="Nobody has the score"):
        fit = birt.IRT(data, family).fit("ml", seed=1)
    # Under the adjacent-category models, an empty inner score doubles the distance between its neighbours.
    if family in ("sequential", "nominal") or observed[2] - observed[0] == 2:
        assert fit.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.02)
    assert fit.items().loc[recoded_items].filter(like="_sd").isna().any(axis=1).all()
    assert np.isfinite(fit.items().iloc[-1].filter(regex="slope1?_sd")).all()


@pytest.mark.parametrize("family", NEW_FAMILIES)
@pytest.mark.parametrize("score", [0, 2])
def test_constant_item_leaves_the_ml_fit_unchanged(family, score):
    frame = get_verbal_scores().iloc[:, :8]
    expected = birt.IRT(read_scores(frame), family).fit("ml", seed=1)
    with pytest.warns(birt.FitWarning, match="Everyone has the same score on the items 'constant'"):
        fit = birt.IRT(read_scores(frame.assign(constant=score), max_score=2, lowest=0), family).fit(
            "ml", seed=1
        )
    assert fit.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.02)
    np.testing.assert_allclose(fit.items().iloc[:-1], expected.items(), atol=0.02)


@pytest.mark.parametrize("family", NEW_FAMILIES)
@pytest.mark.parametrize("from_table", [False, True])
def test_anchors_reproduce_the_calibration(family, from_table):
    calibration = get_cached_fit("verbal_aggression", family)
    table = calibration.items()
    if from_table:
        model = birt.IRT(calibration.data, family, anchors=table.iloc[:12].round(3))
    else:
        model = birt.IRT(calibration.data, anchors=calibration)
    fit = model.fit("ml", seed=1)
    assert fit.population()["mean"].item() == pytest.approx(0, abs=0.01)
    columns = [name for name in table if f"{name}_sd" in table]
    np.testing.assert_allclose(fit.items()[columns], table[columns], atol=0.05)
    if family == "RSM" and from_table:
        assert fit.criteria()["n_parameters"] == 12 + 2


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_saving_simulation_and_reflection(family, tmp_path):
    fit = get_cached_fit("verbal_aggression", family)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(birt.load(tmp_path / "fit.nc").items(), fit.items())

    columns = [name for name in fit.items() if f"{name}_sd" in fit.items()]
    for parameters in (fit, fit.items()):
        simulated = fit.model.simulate(parameters, seed=1)
        np.testing.assert_allclose(
            simulated.items[[f"true_{name}" for name in columns]], fit.items()[columns], atol=1e-8
        )
        np.testing.assert_allclose(
            simulated.category_counts.mean(axis=0), fit.data.category_counts.mean(axis=0), atol=12
        )

    if family != "RSM":
        is_reflected = {name: fit.model.variables[name].reflection_point == 0 for name in fit.point}
        reflected = {
            name: np.where(is_reflected[name], -values, values) for name, values in fit.point.items()
        }
        curves = fit.model.curves
        np.testing.assert_allclose(
            curves.compute_log_probabilities(reflected, -THETA)[0],
            curves.compute_log_probabilities(fit.point, THETA)[0],
        )
        for name, values in fit.model.resolve_symmetry(reflected).items():
            np.testing.assert_allclose(values, fit.point[name])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["PCM", *NEW_FAMILIES])
def test_default_nuts_converges_without_warning(family):
    fit, optimum = (
        get_cached_fit("verbal_aggression", family, "nuts"),
        get_cached_fit("verbal_aggression", family),
    )
    column = "category_slope1" if family == "nominal" else "intercept"
    difference = (fit.items()[column] - optimum.items()[column]) / optimum.items()[f"{column}_sd"]
    assert difference.abs().max() < 1


@pytest.mark.parametrize(
    ("person_count", "short_items"), [(40, [0, 1, 3, 4, 12, 15]), (316, [6, 7, 9, 10, 15, 16]), (316, [0])]
)
def test_shorter_scale_keeps_its_range(person_count, short_items):
    """In 40 persons, only items whose score 2 is frequent can show that they have no score 3."""
    scores = get_verbal_scores().iloc[:person_count]
    sums = {f"sum{k}": scores.iloc[:, k] + scores.iloc[:, k + 12].clip(upper=1) for k in range(6)}
    frame = scores.iloc[:, short_items].assign(**sums)
    data = read_scores(frame)
    np.testing.assert_array_equal(birt.IRT(data, "RSM").data.max_score, data.max_score)


def test_freed_thresholds_are_common_within_each_group():
    invariant = birt.IRT(load_dataset("verbal_aggression"), "RSM", groups="male")
    assert invariant.replace(free_by_group={"gap": "*"}).parameter_count == invariant.parameter_count + 1


@pytest.mark.slow
def test_anchors_keep_the_effects_of_raters():
    data = load_dataset("ratings")
    frame = data.to_wide()[data.item_ids].stack().dropna().rename_axis(["person", "cell"]).rename("score")
    frame = frame.reset_index().join(data.items[["criterion", "rater"]], on="cell")
    # Each pair of a person and a rater counts as a person, so that the rater is a person column.
    frame["person"] = frame["person"].astype(str) + frame["rater"].astype(str)
    data = birt.Responses.from_long(frame, "person", "criterion", "score", keep=["rater"])
    expected = birt.IRT(data, "RSM", formula="difficulty ~ item + rater").fit("ml", seed=1)
    anchors = expected.items().xs("R01", level="rater").loc[["k1", "k2", "k3", "k4"]]
    fit = birt.IRT(data, "RSM", formula="difficulty ~ rater", anchors=anchors).fit("ml", seed=1)
    assert fit.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.02)
