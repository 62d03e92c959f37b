"""ML and MAP for formulas with random effects, against lme4, `Crossed` and nested quadrature."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.estimation.estimators import find_posterior_mode, select_estimator
from bayesirt.estimation.laplace import FormulaLaplace, Laplace
from tests.estimation.multilevel_reference import (
    SCHOOLS,
    build_school_loglik,
    differentiate_function,
    get_errors,
    get_estimates_and_errors,
    simulate_multilevel_frame,
)
from tests.support import create_responses, load_dataset, load_reference, simulate_logistic_frame
from tests.variance.support import FIT_OPTIONS, simulate_school_frame

LLTM = "difficulty ~ btype + situ + mode"


def fit_verbal_aggression(formula):
    data = load_dataset("verbal_aggression").dichotomise("right")
    return birt.IRT(data, "Rasch", formula=formula).fit("ml", **FIT_OPTIONS)


def simulate_partial_credit_frame(seed):
    """Return 240 persons in 4 countries, 24 schools and 6 crossed districts, on 5 items with 3 scores."""
    rng, school = np.random.default_rng(seed), np.arange(240) // 10
    country, district, x = school // 6, rng.integers(6, size=240), rng.normal(size=240)
    effects = rng.normal(0, 0.6, (4, 24))
    theta = rng.normal(
        effects[0, country] + effects[1, school] + effects[2, school] * x + effects[3, district]
    )
    logits = (theta[:, None] - rng.normal(0, 0.7, (4, 5))[country])[..., None] * np.arange(3) + [0, 0.4, 0]
    scores = (rng.random((240, 5, 1)) > softmax(logits, axis=-1).cumsum(axis=-1)).sum(axis=-1)
    frame = pd.DataFrame(scores, columns=[f"q{k}" for k in range(5)]).mask(rng.random((240, 5)) < 0.1)
    return frame.assign(
        country=country, school=school, district=district, x=x, w=rng.uniform(1, 4, 24)[school]
    )


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("lltm_residuals", f"{LLTM} + (1 | item)"),
        ("random_items", "difficulty ~ 1 + (1 | item)"),
        pytest.param("item_variance", f"{LLTM} + (0 + mode | item)", marks=pytest.mark.slow),
    ],
)
def test_random_item_models_match_lme4(name, formula):
    """Lme4 applies Laplace's method to the persons too, which lowers its SDs and its log-likelihood."""
    fit, expected = fit_verbal_aggression(formula), load_reference(f"verbal_glmer_{name}")
    coefficients = pd.DataFrame(expected["parameters"]).T
    assert_allclose(-fit.point["coefficient"], coefficients["estimate"], atol=0.005)
    assert_allclose(get_errors(fit)["coefficient"], coefficients["se"], rtol=0.02)
    sds = [values[0] for variable, values in fit.point.items() if variable.startswith("sd")]
    assert_allclose(sds, [term["sd_or_correlation"] for term in expected["random_effects"]], atol=0.01)
    assert 2 < fit.criteria()["loglik"] - expected["loglik"] < 4
    assert fit.criteria()["n_parameters"] == len(coefficients) + len(sds)


@pytest.mark.slow
def test_variance_of_zero_gives_the_single_level_fit():
    fit, expected = fit_verbal_aggression("ability ~ (1 | male)"), load_reference("verbal_glmer_multilevel")
    assert fit.point["sd_male_ability"] == expected["random_effects"][1]["sd_or_correlation"] == 0
    assert get_errors(fit)["sd_male_ability"] > 0
    assert_allclose(fit.point["intercept"], pd.DataFrame(expected["parameters"]).T["estimate"], atol=0.005)
    assert fit.criteria()["loglik"] == pytest.approx(load_reference("verbal_rasch")["loglik"], abs=0.01)


@pytest.mark.parametrize(
    "survey", [None, pytest.param(birt.Survey(weight="w", cluster="school"), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("method", ["ml", pytest.param("map", marks=pytest.mark.slow)])
def test_formula_matches_crossed(method, survey):
    frame = simulate_school_frame(1, n_items=20, administration_rate=0.7)
    data = create_responses(frame.assign(w=1 + frame["school"] % 3 + frame.index % 2), survey=survey)
    priors = {"sd": birt.Prior("LogNormal", mu=0, sigma=0.5)}
    model = birt.IRT(data, "Rasch", formula=[SCHOOLS, "difficulty ~ (1 | item)"], priors=priors)
    assert not Laplace().supports_model(model)
    actual, expected = (m.fit(method, **FIT_OPTIONS) for m in (model, birt.Crossed(data, "school")))
    names = {
        "sd": "sd_pupil",
        "sd_school_ability": "sd_school",
        "sd_item_difficulty": "sd_item",
        "school_ability_effect": "school_effect",
        "difficulty": "difficulty",
    }
    for name, crossed_name in names.items():
        errors = get_errors(expected)[crossed_name]
        assert_allclose(actual.point[name], expected.point[crossed_name], atol=0.002, err_msg=name)
        assert_allclose(get_errors(actual)[name], errors, rtol=0.03, err_msg=name)
        for fit, variable in ((actual, name), (expected, crossed_name)):
            assert_allclose(fit.get_values(variable).std(axis=0), errors, rtol=0.15, err_msg=variable)
    if method == "ml":
        assert_allclose(actual.criteria(), expected.criteria(), atol=0.03)
    else:
        assert actual.idata.attrs["pareto_k"] == pytest.approx(expected.idata.attrs["pareto_k"], abs=0.4)


@pytest.mark.parametrize(
    ("school_count", "size", "tolerance"), [pytest.param(25, 20, 0.02, marks=pytest.mark.slow), (150, 4, 0.1)]
)
def test_multilevel_2pl_matches_nested_quadrature(school_count, size, tolerance):
    frame = simulate_multilevel_frame(2, school_count, size, item_count=5)
    fit = birt.IRT(create_responses(frame), "2PL", formula=SCHOOLS).fit("ml", **FIT_OPTIONS)
    compute_loglik, (point, errors) = build_school_loglik(frame), get_estimates_and_errors(fit)
    compute_gradient = differentiate_function(lambda x: compute_loglik(x).sum())
    covariance = np.linalg.inv(-differentiate_function(compute_gradient)(point))
    assert fit.criteria()["loglik"] == pytest.approx(compute_loglik(point).sum(), abs=5 * tolerance)
    assert np.abs(covariance @ compute_gradient(point) / errors).max() < tolerance
    assert_allclose(errors, np.diag(covariance) ** 0.5, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "formula", "objective_type"),
    [
        ("GPCM", "ability ~ x + (1 + x | school) + (1 | country) + (1 | district)", "ml"),
        ("GRM", ["ability ~ (1 + x | school)", "sd ~ x"], "map"),
        ("PCM", ["ability ~ (1 + x | school)", "difficulty ~ item + (1 | item:country)"], "ml"),
        ("RSM", ["ability ~ (1 | district)", "sd ~ x", "difficulty ~ (1 | item)"], "map"),
    ],
)
def test_derivatives_match_finite_differences(family, formula, objective_type):
    data = create_responses(
        simulate_partial_credit_frame(3), survey=birt.Survey(weight="w", cluster="school")
    )
    result = find_optimum(birt.IRT(data, family, formula=formula), objective_type)
    density, mode = result.integrated_effects.density, result.mode
    point = mode.point + mode.normal.sd * np.random.default_rng(0).uniform(-0.5, 0.5, len(mode.point))
    state, steps = density.integrate_effects(point), 1e-3 * np.diag(mode.normal.sd)
    expected = [
        density.integrate_effects(point + h).value - density.integrate_effects(point - h).value for h in steps
    ]
    assert mode.converged
    assert_allclose(density.compute_gradient(state) * mode.normal.sd, np.array(expected) / 2e-3, atol=0.01)

    vector, count = np.append(point[: len(density.likelihood.indices)], state.factor @ state.z), len(state.z)
    gradients = density.likelihood.evaluate_batch(vector + 1e-6 * np.eye(len(vector))[-count:])[1]
    expected_hessian = (state.graph_gradient - gradients)[:, -count:] / 1e-6
    assert_allclose(state.precision.hessian.toarray(), expected_hessian, atol=1e-3)
    precision = np.eye(count) + state.factor.T @ expected_hessian @ state.factor
    assert state.precision.log_pivots.sum() == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-3)
    factor = state.precision.transform_standard_normal(np.eye(count))
    assert_allclose(factor.T @ factor, np.linalg.inv(precision), atol=1e-4)


@pytest.mark.slow
def test_random_slopes_and_their_correlation_are_recovered():
    data = create_responses(simulate_multilevel_frame(4, 200, 20, slope_sd=0.4))
    fit = birt.IRT(data, "2PL", groups="sex", formula="ability ~ x + (1 + x | school)").fit(
        "ml", **FIT_OPTIONS
    )
    expected = {"sd_school_ability": 0.6, "sd_school_ability_x": 0.4, "correlation_school": 0.5}
    for name, value in expected.items():
        error = get_errors(fit)[name].item()
        assert abs(fit.point[name].item() - value) < 3 * error < 0.3
        assert fit.get_values(name).std() == pytest.approx(error, rel=0.1)


@pytest.mark.slow
def test_correlation_on_its_bound_or_without_variance_has_no_error():
    frame, formula = simulate_multilevel_frame(1, 40, 12), "ability ~ x + (1 + x | school)"
    fit = birt.IRT(create_responses(frame), "Rasch", formula=formula).fit("ml", **FIT_OPTIONS)
    assert fit.point["correlation_school"] == pytest.approx(1, abs=0.01)
    assert np.isnan(get_errors(fit)["correlation_school"])
    model = birt.IRT(create_responses(frame.assign(school=frame.index % 12)), "Rasch", formula=formula)
    with pytest.warns(birt.FitWarning, match="do not determine 'correlation_school"):
        fit = model.fit("ml", **FIT_OPTIONS)
    assert fit.point["sd_school_ability"] == fit.point["sd_school_ability_x"] == 0
    assert_allclose(fit.get_values("correlation_school"), 0, atol=1e-12)


@pytest.mark.slow
def test_3pl_with_guessing_on_its_bound_keeps_the_other_errors():
    data = create_responses(
        simulate_multilevel_frame(5, 60, 25, item_count=8, guessing=np.arange(8) // 4 * 0.15)
    )
    fit, simpler = (
        birt.IRT(data, family, formula=SCHOOLS).fit("ml", **FIT_OPTIONS) for family in ("3PL", "2PL")
    )
    assert (fit.point["guessing"] == 0).any()
    assert fit.criteria()["loglik"] > simpler.criteria()["loglik"]
    assert_allclose(
        get_errors(fit)["school_ability_effect"], get_errors(simpler)["school_ability_effect"], rtol=0.2
    )


@pytest.mark.slow
def test_empty_category_is_on_its_boundary():
    frame = simulate_partial_credit_frame(6).replace({"q0": {1: 0}})
    with pytest.warns(birt.FitWarning, match="q0"):
        fit = birt.IRT(create_responses(frame), "GPCM", formula=SCHOOLS).fit("ml", **FIT_OPTIONS)
    assert np.isnan(get_errors(fit)["step1"]).tolist() == [True, False, False, False, False]


@pytest.mark.slow
def test_uncertain_anchors_widen_the_errors():
    items = {"slope": 1.2, "intercept": np.linspace(-1, 1, 6)}
    calibration = birt.IRT(create_responses(simulate_logistic_frame(7, 300, 6, **items))).fit(
        "ml", **FIT_OPTIONS
    )
    data = create_responses(simulate_multilevel_frame(8, 40, 20, **items))

    def compute_anchor_variance(**options):
        uncertain, exact = (
            birt.IRT(data, anchors=anchors, **options).fit("ml", **FIT_OPTIONS)
            for anchors in (calibration, calibration.items())
        )
        assert uncertain.get_values("mean").std() == pytest.approx(get_errors(uncertain)["mean"], rel=0.1)
        return get_errors(uncertain)["mean"] ** 2 - get_errors(exact)["mean"] ** 2

    assert compute_anchor_variance(formula=SCHOOLS) == pytest.approx(compute_anchor_variance(), rel=0.1)


@pytest.mark.slow
def test_spline_distribution_nests_the_normal_one():
    data = create_responses(simulate_multilevel_frame(9, 40, 20, item_count=15, slope=1.0))
    spline, normal = (
        birt.IRT(data, "Rasch", formula=SCHOOLS, distribution=name).fit("ml", **FIT_OPTIONS)
        for name in ("spline", "normal")
    )
    assert 0 < spline.criteria()["loglik"] - normal.criteria()["loglik"] < 7
    assert spline.point["sd_school_ability"] == pytest.approx(normal.point["sd_school_ability"], abs=0.02)


def test_fixed_sds_need_no_coordinates():
    data = create_responses(simulate_multilevel_frame(10, 20, 10))
    model = birt.IRT(data, "2PL", formula=SCHOOLS, fixed={"sd_school_ability": 0})
    actual, expected = (m.fit("ml", **FIT_OPTIONS) for m in (model, birt.IRT(data, "2PL")))
    assert_allclose(actual.criteria(), expected.criteria(), atol=0.05)
    assert_allclose(get_errors(actual)["slope"], get_errors(expected)["slope"], rtol=0.02)


def test_pymc_model_uses_the_joint_mode():
    model = birt.IRT(create_responses(simulate_multilevel_frame(10, 20, 10)), "2PL", formula=SCHOOLS)
    assert isinstance(select_estimator(model), FormulaLaplace)
    assert len(find_posterior_mode(model).mode.point) == model.parameter_count


@pytest.mark.parametrize("formula", ["difficulty ~ (1 | item)", "slope ~ (1 | item)", "sd ~ (1 | school)"])
@pytest.mark.parametrize("method", ["ml", "map"])
def test_other_random_effects_name_the_methods_that_work(formula, method):
    model = birt.IRT(create_responses(simulate_multilevel_frame(10, 20, 10)), "2PL", formula=formula)
    with pytest.raises(birt.ModelError, match='method="nuts" or "advi"'):
        model.fit(method)
