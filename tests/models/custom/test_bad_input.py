"""Each error of a `CustomModel` names the variable."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import bayesirt as birt
from tests.contracts.models import simulate_responses

OPTIONS = {"seed": 1, "draws": 20, "progressbar": False}


def build_rasch_model(build_difficulty=lambda: pm.Normal("b", dims="item"), **builders):
    data = simulate_responses()
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        arguments = {name: build() for name, build in builders.items()}
        birt.ItemResponses("responses", data, "Rasch", difficulty=build_difficulty(), **arguments)
    return birt.CustomModel(pymc_model)


def test_model_needs_exactly_one_term():
    with pytest.raises(birt.ModelError, match=r"takes a pm\.Model"):
        birt.CustomModel(simulate_responses())
    with pm.Model() as pymc_model:
        difficulty = pm.Normal("b")
        with pytest.raises(birt.ModelError, match=r"has 'b', but no observed birt\.ItemResponses"):
            birt.CustomModel(pymc_model)
        for name in ("first", "second"):
            birt.ItemResponses(name, simulate_responses(), "Rasch", difficulty=difficulty)
    with pytest.raises(birt.ModelError, match="'first', 'second'"):
        birt.CustomModel(pymc_model)


@pytest.mark.parametrize(
    ("build_difficulty", "message"),
    [
        (lambda: pm.Bernoulli("is_hard", 0.5, dims="item"), "'is_hard' are discrete"),
        (lambda: pm.Normal("b", shape=8), r"'b'.*\(8,\)"),
        (lambda: pm.Normal("b", pm.Normal.dist(), dims="item"), "'b' depends on a random variable"),
        (lambda: np.zeros(9), "no free variable"),
    ],
)
def test_invalid_variables_are_named(build_difficulty, message):
    with pytest.raises(birt.ModelError, match=message):
        build_rasch_model(build_difficulty)


@pytest.mark.parametrize(
    ("nodes", "log_probability", "message"),
    [
        (None, np.log(0.5), "`nodes=`"),
        (np.linspace(-2, 2, 9) ** 3, np.log(0.5), "equally spaced"),
        (np.linspace(-4, 4, 9), 0.0, "do not sum to 1"),
    ],
)
def test_invalid_tables_are_named(nodes, log_probability, message):
    with pm.Model() as pymc_model:
        tables = {"log_table": np.full((2, 9, 9), log_probability), "log_weights": pm.Normal("w", shape=9)}
        birt.marginal_likelihood("x", simulate_responses(), nodes=nodes, **tables)
    with pytest.raises(birt.ModelError, match=message) as error:
        birt.CustomModel(pymc_model)
    assert "'x'" in str(error.value)


@pytest.mark.parametrize(
    ("builders", "message"),
    [
        ({"build_difficulty": lambda: pm.Normal("b", 0, pm.HalfNormal("tau"), shape=9)}, "identify 'tau'"),
        ({"mean": lambda: pm.Normal("origin")}, "identify 'origin', 'b'"),
        ({"sd": lambda: 1 + 0 * pm.Potential("penalty", pm.math.zeros(()))}, "also has 'penalty'"),
    ],
)
def test_ml_names_what_it_cannot_estimate(builders, message):
    with pytest.raises(birt.ModelError, match=f'{message}.*"nuts"'):
        build_rasch_model(**builders).fit("ml")


def test_map_names_a_degenerate_scale():
    def build_difficulty():
        return pm.Normal("b", shape=9) + pm.GaussianRandomWalk(
            "walk", sigma=pm.HalfNormal("tau"), init_dist=pm.Normal.dist(), shape=9
        )

    with pytest.raises(birt.ModelError, match=r"'tau'.*\"nuts\""):
        build_rasch_model(build_difficulty).fit("map", **OPTIONS)


def test_draws_of_another_model_are_refused():
    model = build_rasch_model(lambda: pm.Deterministic("twice", 2 * pm.Normal("b", dims="item"), dims="item"))
    with pytest.raises(birt.ModelError, match="lack 'b'"):
        birt.Fit(model, birt.IRT(model.data, "Rasch").fit("ml", **OPTIONS).idata)
    draws = model.prior_predictive(5, seed=1)["prior"].to_dataset()
    for trace, message in (
        (draws.drop_vars("b"), "lack 'b'"),
        (draws.isel(item=slice(5)), "'b' must have the item labels"),
        (draws.assign(twice=3 * draws["b"]), "'twice' has values"),
    ):
        with pytest.raises(birt.ModelError, match=message):
            birt.Fit(model, xr.DataTree.from_dict({"posterior": trace}))
    with pytest.raises(birt.ModelError, match="'twice' is not a free variable"):
        model.simulate({"twice": 1.0})
