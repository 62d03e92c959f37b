"""Estimates by expectation propagation against exact quadrature."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp, softmax

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.estimation.criteria import summarise_likelihood
from bayesirt.parameters.correlations import build_correlation_matrix
from tests.dimensions.simulation import build_exchangeable_matrix


def simulate_scores(person_count, slopes, correlation, guessing=0.0):
    rng = np.random.default_rng(person_count + slopes.size)
    abilities = rng.multivariate_normal(np.zeros(len(correlation)), correlation, person_count)
    probabilities = guessing + (1 - guessing) * expit(abilities @ slopes.T + rng.normal(0, 0.8, len(slopes)))
    return pd.DataFrame(rng.random(probabilities.shape) < probabilities, dtype=int).add_prefix("q")


def compute_table_loglik(values, scores, dimension_count):
    """Sum over a product grid for every cell of the contingency table, under simple structure."""
    nodes = np.linspace(-7, 7, 71)
    guessing = values.get("guessing", 0 * values["slope"])[:, None]
    probabilities = guessing + (1 - guessing) * expit(
        values["slope"][:, None] * nodes + values["intercept"][:, None]
    )
    points = np.stack(np.meshgrid(*[nodes] * dimension_count, indexing="ij"), axis=-1)
    precision = np.linalg.inv(build_correlation_matrix(values["correlation"]))
    table = softmax(-np.vecdot(points @ precision, points) / 2)
    patterns = np.array(list(product([0, 1], repeat=scores.shape[1] // dimension_count)))
    for block in np.split(probabilities, dimension_count):
        likelihood = np.where(patterns[..., None], block, 1 - block).prod(axis=1)
        table = np.tensordot(table, likelihood, axes=(0, 1))
    return np.log(table.ravel()[scores @ 2 ** np.arange(scores.shape[1])[::-1]]).sum()


def compute_person_terms(slopes, intercepts, mean, covariance, scores):
    """Return the abilities at the nodes of a whitened product grid, and each person's log terms."""
    axis = np.linspace(-6.3, 6.3, 29 if len(mean) > 2 else 64)
    points = np.array(list(product(axis, repeat=len(mean))))
    points = points[np.linalg.norm(points, axis=1) < 6.4]
    abilities = mean + points @ np.linalg.cholesky(covariance).T
    logit, log_weights = abilities @ slopes.T + intercepts, -np.sum(points**2, axis=1) / 2
    is_observed = ~np.isnan(scores)
    terms = np.nan_to_num(scores) @ logit.T - is_observed @ np.logaddexp(0, logit).T
    return abilities, terms + log_weights - logsumexp(log_weights)


def measure_errors(model, compute_exact_loglik):
    """Return the log-likelihood's error, and the largest shift to the exact optimum in standard errors."""
    result = find_optimum(model, "ml")
    factor = result.mode.normal.covariance_factor
    exact = np.array(
        [
            [
                compute_exact_loglik(result.graph.evaluate_outputs(result.mode.point + sign * step))
                for sign in (1, -1)
            ]
            for step in 1e-3 * factor.T
        ]
    )
    shift = factor @ (exact[:, 0] - exact[:, 1]) / 2e-3 / np.maximum(np.linalg.norm(factor, axis=1), 1e-12)
    errors = summarise_likelihood(result)["loglik"] - compute_exact_loglik(result.values), np.abs(shift).max()
    print(f"log-likelihood error {errors[0]:.3f}, shift {errors[1]:.3f}", result.quadrature.to_attributes())
    return errors


@pytest.mark.parametrize(
    ("person_count", "dimension_count", "item_count", "correlation", "guessing"),
    [
        (100_000, 2, 3, 0.9, 0.0),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (3000, 3, 3, 0.5, 0.0),
                (3000, 2, 8, 0.9, 0.2),
                (100_000, 3, 3, 0.9, 0.0),
                (100_000, 3, 3, 0.9, 0.2),
                (100_000, 2, 9, 0.9, 0.2),
                (100_000, 3, 6, 0.9, 0.2),
            ]
        ),
    ],
)
def test_estimates_and_likelihood_are_those_of_exact_quadrature(
    person_count, dimension_count, item_count, correlation, guessing
):
    pattern = np.eye(dimension_count).repeat(item_count, axis=0)
    slopes = pattern * np.random.default_rng(1).uniform(1, 2.2, (len(pattern), 1))
    frame = simulate_scores(
        person_count, slopes, build_exchangeable_matrix(dimension_count, correlation), guessing
    )
    # Few items or persons do not identify the asymptotes.
    fixed = {"guessing": guessing} if guessing and (item_count < 6 or person_count < 100_000) else {}
    model = birt.Multidimensional(
        birt.Responses.from_wide(frame),
        pd.DataFrame(pattern, frame.columns),
        family="3PL" if guessing else "2PL",
        fixed=fixed,
    )
    scores = frame.to_numpy()
    loglik_error, shift = measure_errors(
        model, lambda values: compute_table_loglik(values, scores, dimension_count)
    )
    assert abs(loglik_error) < 0.5
    assert shift < 0.1


def test_cross_loadings_have_the_optimum_of_exact_quadrature():
    slopes = np.array([[1.5, 0], [1, 0], [2, 0], [1, 1], [1.5, -0.7], [0, 1.2], [0, 1.8], [0, 1]])
    frame = simulate_scores(20_000, slopes, build_exchangeable_matrix(2, 0.6))
    model = birt.Multidimensional(
        birt.Responses.from_wide(frame), pd.DataFrame((slopes != 0) * 1, frame.columns)
    )
    scores, counts = np.unique(frame.to_numpy(float), axis=0, return_counts=True)

    def compute_exact_loglik(values):
        matrix = np.zeros((8, 2))
        matrix[:5, 0], matrix[5:, 1], matrix[3:5, 1] = *np.split(values["slope"], [5]), values["cross_slope"]
        correlation = build_correlation_matrix(values["correlation"])
        terms = compute_person_terms(matrix, values["intercept"], np.zeros(2), correlation, scores)[1]
        return counts @ logsumexp(terms, axis=1)

    loglik_error, shift = measure_errors(model, compute_exact_loglik)
    assert abs(loglik_error) < 0.5
    assert shift < 0.1


@pytest.mark.parametrize("structure", ["correlated", "testlet", "bifactor"])
def test_likelihood_and_scores_with_groups_and_predictors_match_brute_force(structure):
    rng, membership = np.random.default_rng(3), np.eye(2).repeat(4, axis=0)
    frame = simulate_scores(60, membership + 0.5, np.eye(2)).mask(rng.random((60, 8)) < 0.3)
    frame.iloc[0, :4], frame.iloc[1] = np.nan, np.nan
    persons = pd.DataFrame({"group": np.arange(60) % 2, "age": rng.normal(size=60)})
    data = birt.Responses.from_wide(frame.join(persons), list(frame))
    model = birt.Multidimensional(
        data,
        {"a": "q[0-3]", "b": "q[4-7]"},
        structure,
        groups="group",
        predictors="age",
        fixed={"sd": {(0, "a"): 1}},
    )
    values = model.draw_prior((), rng) | {"slope": rng.uniform(0.8, 1.8, 8), "intercept": rng.normal(size=8)}
    values["sd"] = rng.uniform(0.6, 1.3, len(values["sd"]))
    slopes = values["slope"][:, None] * membership
    if structure != "correlated":
        specific = values.get("specific_slope", values["slope"])[:, None] * membership
        slopes = np.column_stack([values["slope"], specific])
    integrand = model.build_integrand(values)
    rule, pattern = model.quadrature.refine_nodes(integrand, may_coarsen=True), model.model_data.plan.pattern
    loglik, moments = (
        rule.compute_loglik(integrand)[pattern],
        rule.compute_posterior_moments(integrand)[:, pattern],
    )

    age = (persons["age"] - persons["age"].mean()).to_numpy()
    for person in range(0, 60, 1 if structure == "correlated" else 5):
        mean, sd = (values[name].reshape(2, -1)[person % 2] for name in ("mean", "sd"))
        mean = mean + age[person] * np.pad(values["coefficient"], (0, len(mean) - len(values["coefficient"])))
        correlation = (
            np.eye(3) if len(sd) == 3 else build_correlation_matrix(values["correlation"][[person % 2]])
        )
        abilities, (terms,) = compute_person_terms(
            slopes, values["intercept"], mean, correlation * np.outer(sd, sd), frame.to_numpy()[[person]]
        )
        assert loglik[person] == pytest.approx(logsumexp(terms), abs=0.005)
        assert_allclose(
            moments[:, person], softmax(terms) @ np.stack([abilities, abilities**2]), rtol=0.01, atol=0.01
        )
