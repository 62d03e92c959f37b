"""The arguments of `IRT`, and `marginal_likelihood`."""

import dataclasses
import pickle

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesirt as birt
from tests.support import get_cached_fit, load_dataset, load_reference, simulate_logistic_frame


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "2pq"}, "Unknown family"),
        ({"family": {"item1": "2PL"}}, "'item2'.* have no family"),
        ({"priors": {"slop": birt.Prior("Normal")}}, "Did you mean 'slope'"),
        ({"priors": {"guessing": birt.Prior("Beta", alpha=1, beta=1)}}, "does not have"),
        ({"family": "3PL", "priors": {"guessing": birt.Prior("Normal")}}, "outside its range"),
        ({"priors": {"slope": birt.Prior("Normal", sigma=-1)}}, "outside the distribution's domain"),
        ({"priors": {"slope": 1}}, "must be a birt.Prior"),
        ({"fixed": {"slopes": 1}}, "Did you mean 'slope'"),
        ({"fixed": {"slope": {"item9": 1}}}, "No item matches 'item9'"),
        ({"fixed": {"slope": [1, 2]}}, "2 values for 5 items"),
        ({"fixed": {"difficulty": {"item1": 0}}}, "only with the slope"),
        ({"family": "3PL", "fixed": {"guessing": 1.5}}, "between 0 and 1"),
        ({"fixed": {"sd": 0}}, "above zero"),
        ({"reference": "nobody"}, "not a group"),
        ({"monotone": True}, "3PLQ and 4PLQ"),
        ({"family": birt.Family("custom", lambda theta, slope: slope * theta)}, "sum to one"),
    ],
)
def test_invalid_arguments_raise_and_are_named(settings, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.IRT(load_dataset("lsat"), **settings)


def test_invalid_data_and_fit_options_raise():
    with pytest.raises(birt.DataError, match="from_wide"):
        birt.IRT(simulate_logistic_frame(1))
    with pytest.raises(birt.ModelError, match="partial credit"):
        birt.IRT(load_dataset("timss"), "3PL")
    with pytest.raises(birt.ModelError, match="Unknown method 'mcmc'"):
        birt.IRT(load_dataset("lsat")).fit("mcmc")
    with pytest.raises(birt.ModelError, match="Did you mean 'draws'"):
        birt.IRT(load_dataset("lsat")).fit(draw=10)


def test_model_is_immutable_printable_and_picklable():
    fixed = {"guessing": {"item1": 0}}
    model = birt.IRT(load_dataset("lsat"), "3PL", fixed=fixed)
    fixed["guessing"]["item2"] = 0
    assert "guessing ~ Beta(alpha=2) with mean guessing_mean, fixed for 1 items" in repr(model)
    assert "P = guessing + (1 − guessing)·Ψ(η)" in repr(model)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.family = "2PL"
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)


def test_changing_the_reference_group_transforms_the_scale_linearly():
    first = get_cached_fit("fims", groups="country").population().loc["JPN"]
    second = birt.IRT(load_dataset("fims"), groups="country", reference="JPN").fit("ml").population()
    np.testing.assert_allclose(
        second[["mean", "sd"]], [[-first["mean"] / first["sd"], 1 / first["sd"]], [0, 1]], atol=1e-3
    )


def test_marginal_likelihood_works_in_a_user_defined_pymc_model():
    data, fit, nodes = load_dataset("fims"), get_cached_fit("fims", groups="country"), np.linspace(-8, 10, 70)
    with pm.Model() as model:
        slope, intercept = pm.Flat("slope", shape=14), pm.Flat("intercept", shape=14)
        log_weights = stats.norm.logpdf(nodes, fit.point["mean"][:, None], fit.point["sd"][:, None])
        logit = slope[:, None] * nodes + intercept[:, None]
        birt.marginal_likelihood("x", data, logit=logit, log_weights=log_weights, groups="country")
        with pytest.raises(birt.ModelError, match=r"\(groups, nodes\) = \(1, 70\)"):
            birt.marginal_likelihood("y", data, logit=logit, log_weights=log_weights)
    point = {name: fit.point[name] for name in ("slope", "intercept")}
    assert model.compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(
        load_reference("fims_2pl_groups")["loglik"], abs=0.01
    )
