"""The files in models/ against the densities of the built-in models. tests/standards has the mixture's."""

import numpy as np
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import special, stats

import bayesirt as birt
from bayesirt._backend import compile_graph
from models.crossed import build_marginal_crossed, explicit_crossed
from models.graded import build_explicit_graded, build_marginal_graded
from models.two_pl import build_explicit_2pl, build_marginal_2pl
from tests.contracts.models import simulate_responses

NODES = np.linspace(-8, 8, 81)


def compute_density(pymc_model, point, data, person_variable=None):
    """Return the log prior and the log-likelihood. `person_variable` is integrated out."""
    model = remove_value_transforms(pymc_model)
    priors = [variable for variable in model.free_RVs if variable.name != person_variable]
    function = compile_graph(
        model.value_vars, [model.logp(priors), *model.logp(model["responses"], sum=False)]
    )
    terms = []
    for node in NODES if person_variable else [0.0]:
        values = point | {person_variable: np.full(data.n_persons, node)}
        log_prior, logp = function(*(np.asarray(values[variable.name]) for variable in model.value_vars))
        terms.append(np.bincount(data.cells.person, logp) if person_variable else logp)
    log_weights = special.log_softmax(-(NODES**2) / 2)[:, None] if person_variable else 0
    return log_prior, special.logsumexp(np.add(terms, log_weights), axis=0).sum()


def compute_built_in_density(model, values):
    loglik = model.model_data.plan.weight @ model.compute_pattern_loglik(values, birt.Grid(-10, 10, 201))
    return sum(array.sum() for array in model.compute_log_priors(values).values()), loglik


@pytest.mark.parametrize(
    ("family", "max_score", "build_explicit", "build_marginal"),
    [
        ("2PL", 1, build_explicit_2pl, build_marginal_2pl),
        pytest.param("GRM", 3, build_explicit_graded, build_marginal_graded, marks=pytest.mark.slow),
    ],
)
def test_irt_editions_have_the_built_in_density(family, max_score, build_explicit, build_marginal):
    data, rng = simulate_responses(max_score), np.random.default_rng(0)
    point = {
        "slope": rng.uniform(0.5, 2, 9),
        "intercept": rng.normal(size=9),
        "gap": rng.uniform(1, 2, (9, 2)),
    }
    values = point | {
        "gap1": point["gap"][:, 0],
        "gap2": point["gap"][:, 1],
        "mean": np.zeros(1),
        "sd": np.ones(1),
    }
    expected = compute_built_in_density(birt.IRT(data, family, hierarchical_priors=False), values)
    assert compute_density(build_explicit(data), point, data, "ability") == pytest.approx(expected, abs=1e-4)
    assert compute_density(build_marginal(data), point, data) == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_crossed_editions_have_the_built_in_density():
    data, rng = simulate_responses(), np.random.default_rng(0)
    scalars = {"sd_pupil": 1.2, "sd_school": 0.5, "sd_item": 0.9, "grand_intercept": 0.3}
    point = scalars | {"intercept": rng.normal(size=9), "school_score": rng.normal(size=12)}
    values = {name: np.atleast_1d(value) for name, value in point.items()} | {
        "slope": np.ones(9),
        "mean": np.zeros(1),
        "school_effect": 0.5 * point["school_score"],
        "item_effect": point["intercept"] - 0.3,
    }
    log_prior, loglik = compute_built_in_density(birt.Crossed(data, "school"), values)
    log_prior += (
        stats.norm.logpdf(point["school_score"]).sum() + stats.norm(0.3, 0.9).logpdf(point["intercept"]).sum()
    )
    explicit = compute_density(explicit_crossed(data), point, data, "pupil_score")
    assert explicit == pytest.approx((log_prior, loglik), abs=1e-4)
    assert compute_density(build_marginal_crossed(data), point, data) == pytest.approx(
        (log_prior, loglik), abs=0.01
    )
