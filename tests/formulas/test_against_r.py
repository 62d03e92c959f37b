"""Explanatory models of the verbal aggression data, against TAM, mirt and brms."""

import numpy as np
import pytest

import bayesirt as birt
from tests.formulas.verbal import OPTIONS, load_binary_responses
from tests.support import load_dataset, load_reference

ITEM_TERMS = {
    "btypescold": "btype[scold]",
    "btypeshout": "btype[shout]",
    "situself": "situ[self]",
    "modewant": "mode[want]",
}
DIFFICULTY_TERMS = {name: ("difficulty", term) for name, term in ITEM_TERMS.items()}
LLTM = "difficulty ~ btype + situ + mode"


@pytest.mark.parametrize(
    ("name", "formula", "terms"),
    [
        ("rasch", "difficulty ~ item", {}),
        ("rasch_groups", ["ability ~ male", "sd ~ male"], {}),
        ("lltm", LLTM, DIFFICULTY_TERMS | {"(Intercept)": ("difficulty", "Intercept")}),
        (
            "lltm_dif",
            ["ability ~ male", f"{LLTM} + mode:male"],
            {'I((mode == "want") * male)': ("difficulty", "mode[want]:male"), "male": ("ability", "male")},
        ),
        (
            "regression",
            "ability ~ anger + male",
            {"anger": ("ability", "anger"), "male": ("ability", "male")},
        ),
        ("dif", ["ability ~ male", "difficulty ~ item + dif"], {"dif": ("difficulty", "dif")}),
        ("dependence", "difficulty ~ item + dependence", {"dependence": ("difficulty", "dependence")}),
    ],
)
def test_ml_fit_matches_r(name, formula, terms):
    expected = load_reference(f"verbal_{name}")
    fit = birt.IRT(load_binary_responses(), "Rasch", formula=formula).fit("ml", **OPTIONS)
    assert fit.criteria()["loglik"] == pytest.approx(expected["loglik"], abs=0.02)
    assert fit.criteria()["n_parameters"] == expected["n_parameters"]
    for r_name, row in terms.items():
        actual, parameter = fit.coefficients().loc[row], expected["parameters"][r_name]
        assert actual["coefficient"] == pytest.approx(parameter["estimate"], abs=0.02 * parameter["se"])
        assert actual["coefficient_sd"] == pytest.approx(parameter["se"], rel=0.01)


def test_partially_invariant_model_matches_mirt():
    expected = load_reference("verbal_2pl_partial")
    free_by_group = dict.fromkeys(["slope", "difficulty"], expected["free_items"])
    fit = birt.IRT(load_binary_responses(), groups="male", free_by_group=free_by_group).fit("ml", **OPTIONS)
    assert fit.criteria()["loglik"] == pytest.approx(expected["loglik"], abs=0.02)
    assert fit.criteria()["n_parameters"] == expected["n_parameters"]
    items = fit.items()
    assert items.index.names == ["male", "item"] and len(items) == 48
    for (group, item), row in items.iterrows():
        parameters = expected["groups"][str(group)][item]
        assert row["slope"] == pytest.approx(parameters["a1"]["estimate"], abs=0.01)
        assert row["intercept"] == pytest.approx(parameters["d"]["estimate"], abs=0.01)


def create_priors(normal_names, half_normal_names):
    """Return the priors of the brms fits."""
    normal, half_normal = birt.Prior("Normal", mu=0, sigma=5), birt.Prior("HalfNormal", sigma=3)
    return dict.fromkeys(normal_names, normal) | dict.fromkeys(half_normal_names, half_normal)


def assert_matches_brms(fit, name, draws):
    """`draws` has our draws under brms's names and signs."""
    import arviz as az

    parameters = load_reference(f"verbal_brms_{name}")["parameters"]
    for brms_name, values in draws.items():
        expected, by_chain = parameters[brms_name], values.reshape(fit.idata["posterior"].sizes["chain"], -1)
        for statistic, actual in (("mean", values.mean()), ("sd", values.std())):
            error = np.hypot(expected[f"mcse_{statistic}"], az.mcse(by_chain, method=statistic))
            assert actual == pytest.approx(expected[statistic], abs=3.5 * error), (brms_name, statistic)


def get_coefficient_draws(fit, label):
    return fit.get_values("coefficient")[:, fit.model.get_labels("coefficient").get_loc(label)]


def test_hierarchical_2pl_matches_brms():
    priors = create_priors(["difficulty: Intercept"], ["sd_item_difficulty"]) | {
        "slope: Intercept": birt.Prior("Normal", mu=0, sigma=1),
        "sd_item_slope": birt.Prior("HalfNormal", sigma=1),
        "correlation_item": birt.Prior("Beta", alpha=1, beta=1),
    }
    formula = ["difficulty ~ (1 | item)", "slope ~ (1 | item)"]
    fit = birt.IRT(load_binary_responses(), "2PL", formula=formula, priors=priors).fit(**OPTIONS)
    draws = {
        "b_eta_Intercept": -get_coefficient_draws(fit, "difficulty: Intercept"),
        "b_logslope_Intercept": get_coefficient_draws(fit, "slope: Intercept"),
        "sd_item_eta": fit.get_values("sd_item_difficulty"),
        "sd_item_logslope": fit.get_values("sd_item_slope"),
        "cor_item": -fit.get_values("correlation_item"),
    }
    assert_matches_brms(fit, "hierarchical_2pl", draws)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["hierarchical_1pl", "covariates_1pl", "hierarchical_graded", "explanatory_graded"]
)
def test_model_with_random_items_matches_brms(name):
    is_graded, has_covariates = name.endswith("graded"), not name.startswith("hierarchical")
    formula, terms = ["difficulty ~ (1 | item)"], ["difficulty: Intercept"]
    if has_covariates:
        formula = ["ability ~ anger + male", f"{LLTM} {'' if is_graded else '+ mode:male'} + (1 | item)"]
        terms += [
            "ability: anger",
            "ability: male",
            "difficulty: btype",
            "difficulty: situ",
            "difficulty: mode",
        ]
        terms += ["difficulty: mode:male"] * (not is_graded)
    priors = create_priors(terms, ["sd_item_difficulty", "sd"])
    if is_graded:
        # brms's thresholds are ordered Normal(0, 5) variables. Their prior is negligible for the gap.
        priors["difficulty: Intercept"] = birt.Prior("Normal", mu=0, sigma=5 / 2**0.5)
        options = {"formula": [*formula, "gap ~ 1"], "fixed": {"slope": 1, "sd": None}}
        model = birt.IRT(load_dataset("verbal_aggression"), "GRM", priors=priors, **options)
    else:
        model = birt.IRT(load_binary_responses(), "Rasch", formula=formula, priors=priors)
    fit = model.fit(**OPTIONS)
    draws = {"sd_item": fit.get_values("sd_item_difficulty"), "sd_person": fit.get_values("sd")}
    if has_covariates:
        draws |= {
            f"b_{key}": -get_coefficient_draws(fit, f"difficulty: {term}") for key, term in ITEM_TERMS.items()
        }
        draws["b_anger20"] = get_coefficient_draws(fit, "ability: anger")
        draws["b_male"] = get_coefficient_draws(fit, "ability: male")
    assert_matches_brms(fit, name, draws)
