"""Formula models against direct computation, and their shared graph."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.inference import Density
from bayesirt.parameters import GaussianSite, StartingPoint

GRID = birt.Grid(-8, 8, 81)
ITEM_FORMATS = np.array(["closed", "open"] * 3)


def simulate_data(seed=1, person_count=90):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 2, (person_count, 6)), columns=list("abcdef"))
    frame = frame.assign(sex=rng.integers(0, 2, person_count), age=rng.normal(10, 2, person_count))
    data = birt.Responses.from_wide(frame.assign(school=np.arange(person_count) % 5), list("abcdef"))
    return data.with_items(pd.DataFrame({"format": ITEM_FORMATS}, data.item_ids))


def compute_loglik(data, mean, sd, slope, difficulty, guessing):
    """Item parameters are by person and item."""
    nodes, scores = GRID.nodes, data.to_wide().to_numpy(float)[..., None]
    probability = guessing[..., None] + (1 - guessing[..., None]) * expit(
        slope[..., None] * (nodes - difficulty[..., None])
    )
    log_weights = stats.norm.logpdf(nodes, mean[:, None], sd[:, None])
    log_joint = np.log(np.where(scores, probability, 1 - probability)).sum(axis=1) + log_weights
    return (logsumexp(log_joint, axis=1) - logsumexp(log_weights, axis=1)).sum()


@pytest.mark.parametrize("seed", range(3))
def test_likelihood_equals_direct_computation(seed):
    data = simulate_data(seed)
    formula = [
        "ability ~ age * sex + (1 + age | school)",
        "sd ~ sex",
        "difficulty ~ format + format:sex + (1 | item)",
        "slope ~ format + (1 | item:sex)",
        "guessing ~ format",
    ]
    graph = birt.IRT(data, "3PL", formula=formula).build_graph(GRID, StartingPoint(), with_priors=False)
    density = Density(graph, "numpy")
    point = density.start + np.random.default_rng(seed).uniform(-0.1, 0.1, len(density.start))
    values = graph.evaluate_outputs(point)
    labels = birt.IRT(data, "3PL", formula=formula).get_labels("coefficient")
    b = dict(zip(labels, values["coefficient"], strict=True))
    sex, school = data.persons["sex"].to_numpy(), data.persons["school"].to_numpy()
    age, is_open = (data.persons["age"] - data.persons["age"].mean()).to_numpy(), ITEM_FORMATS == "open"
    mean = b["ability: age"] * age + b["ability: sex"] * sex + b["ability: age:sex"] * age * sex
    mean += values["school_ability_effect"][school] + values["school_ability_age_effect"][school] * age
    difficulty = (
        b["difficulty: Intercept"]
        + b["difficulty: format[open]"] * is_open
        + values["item_difficulty_effect"]
    )
    difficulty = difficulty + b["difficulty: format[open]:sex"] * np.outer(sex, is_open)
    log_slope = b["slope: Intercept"] + b["slope: format[open]"] * is_open
    slope = np.exp(log_slope + values["item_sex_slope_effect"].reshape(6, 2).T[sex])
    guessing = expit(b["guessing: Intercept"] + b["guessing: format[open]"] * is_open)[None]
    expected = compute_loglik(data, mean, np.exp(b["sd: sex"] * sex), slope, difficulty, guessing)
    assert density(point)[0] == pytest.approx(expected, abs=1e-8)


def test_correlated_effects_have_a_multivariate_normal_density_in_any_coordinates():
    names = ["item_difficulty", "item_difficulty_sex", "item_slope"]
    sd = np.array([0.8, 0.4, 0.3])
    model = birt.IRT(
        simulate_data(),
        formula=["difficulty ~ 0 + (1 + sex | item)", "slope ~ 0 + (1 | item)"],
        fixed={f"sd_{name}": value for name, value in zip(names, sd, strict=True)},
    )
    rng, remainders = np.random.default_rng(1), []
    for _ in range(4):
        site = GaussianSite(rng.uniform(0, 30, 18), rng.normal(0, 5, 18))
        graph = model.build_graph(GRID, StartingPoint(site=site), with_priors=True)
        point = rng.normal(0, 0.7, 21)
        values = graph.evaluate_outputs(np.vstack([point, point + np.eye(21)[3:]]))
        effects = np.hstack([values[f"{name}_effect"] for name in names])
        # The effects are linear in the scores.
        log_jacobian = np.linalg.slogdet(effects[1:] - effects[0])[1]
        draw = {name: array[0] for name, array in values.items()}
        correlation = np.eye(3)
        correlation[np.triu_indices(3, 1)] = draw["correlation_item"]
        covariance = (correlation + correlation.T - np.eye(3)) * np.outer(sd, sd)
        log_density = stats.multivariate_normal.logpdf(effects[0].reshape(3, 6).T, cov=covariance).sum()
        # Under LKJ(2), the partial correlations have Beta shapes 2.5, 2.5 and 2. Their logits are sampled.
        log_density += np.log(expit(point[:3]) * expit(-point[:3])) @ [2.5, 2.5, 2]
        loglik = model.model_data.plan.weight @ model.compute_pattern_loglik(draw, GRID)
        remainders.append(Density(graph, "numpy")(point)[0] - loglik - log_density - log_jacobian)
        restarted = model.build_graph(GRID, StartingPoint(draw, site=site), with_priors=True)
        np.testing.assert_allclose(Density(restarted, "numpy").start, point, atol=1e-6)
    assert np.ptp(remainders) < 1e-7


def test_prior_of_correlations_is_lkj():
    model = birt.IRT(simulate_data(), formula=["difficulty ~ (1 + sex | item)", "slope ~ (1 | item)"])
    draws = model.draw_prior((4000,), np.random.default_rng(1))
    # Each correlation of an LKJ(2) matrix of size 3 is Beta(2.5, 2.5) on (−1, 1).
    for correlation in draws["correlation_item"].T:
        assert stats.kstest((1 + correlation) / 2, stats.beta(2.5, 2.5).cdf).pvalue > 0.001
    product = draws["item_difficulty_effect"] * draws["item_slope_effect"]
    product = product.mean(axis=1) / (draws["sd_item_difficulty"] * draws["sd_item_slope"])[:, 0]
    assert np.polyfit(draws["correlation_item"][:, 1], product, 1)[0] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("family", ["2PL", "Rasch"])
def test_all_formulas_of_a_family_share_one_graph(family):
    formulas = [
        "ability ~ age",
        "difficulty ~ format",
        "intercept ~ item + format:sex",
        ["ability ~ age * sex + (1 | school)", "sd ~ sex", "difficulty ~ (1 + sex | item)"],
        *[["difficulty ~ (1 | item)", "slope ~ (1 | item)"], "slope ~ 1"] * (family == "2PL"),
    ]
    models = [birt.IRT(simulate_data(seed), family, formula=formula) for seed, formula in enumerate(formulas)]
    assert (
        len({model.build_graph(GRID, StartingPoint(), with_priors=True).cache_key for model in models}) == 1
    )


def test_item_term_and_predictors_give_the_plain_model():
    data, options = simulate_data(person_count=300), {"seed": 1, "progressbar": False}
    data = birt.IRT(data).simulate({"slope": 1.2, "intercept": np.linspace(-1, 1, 6)}, seed=1)
    plain = birt.IRT(data, predictors=["age", "sex"]).fit("map", **options)
    formula = ["difficulty ~ item", "slope ~ item"]
    fit = birt.IRT(data, predictors=["age", "sex"], formula=formula).fit("map", **options)
    np.testing.assert_allclose(fit.items(), plain.items(), atol=2e-3)
    np.testing.assert_allclose(fit.coefficients().loc["ability"], plain.coefficients(), atol=1e-3)


def test_prior_by_term_applies_to_the_reported_coefficient():
    priors = {
        "ability: age": birt.Prior("Normal", mu=3, sigma=0.1),
        "difficulty: format[open]": birt.Prior("Gamma", alpha=4, beta=2),
    }
    model = birt.IRT(simulate_data(), formula=["ability ~ age + sex", "difficulty ~ format"], priors=priors)
    draws = model.prior_predictive(2000, seed=1)["prior"]["coefficient"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), [3, 0, 0, 2], atol=0.15)
    np.testing.assert_allclose(draws.std(("chain", "draw")), [0.1, 1, 3, 1], rtol=0.08)
    assert all(f"{name} ~ {prior}" in repr(model) for name, prior in priors.items())


def test_order_of_correlated_terms_does_not_move_the_mode():
    data = birt.datasets.load("verbal_aggression").dichotomise("right")
    formulas = ["slope ~ (1 | item)", "difficulty ~ (1 | item)"]
    first, second = (
        find_optimum(birt.IRT(data, "2PL", formula=formulas[::step]), "sampling").values for step in (1, -1)
    )
    for name in ("correlation_item", "sd_item_slope", "sd_item_difficulty"):
        assert first[name] == pytest.approx(second[name], abs=0.03)
