"""Samejima's graded response model, for items with the same scores 0, ..., K.  python models/graded.py

    P(score of p on i ≥ k) = logistic(slope[i]·ability[p] + step_intercept[i, k]),  k = 1, ..., K
    P(score = k) = P(score ≥ k) − P(score ≥ k + 1)
    ability[p] ~ Normal(0, 1)

An item's step intercepts have the mean `intercept`, and each lies a positive `gap` below the previous one.
Both editions have the posterior of `birt.IRT(data, "GRM", hierarchical_priors=False)`.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesirt as birt


def build_explicit_graded(data: birt.Responses) -> pm.Model:
    """Plain PyMC, with a parameter for each person."""
    scores = data.to_wide()[data.item_ids].to_numpy(float)
    person, item = np.nonzero(~np.isnan(scores))
    coords = {"person": data.person_ids, "item": data.item_ids, "step": np.arange(1, data.max_score.max())}

    with pm.Model(coords=coords) as model:
        slope = pm.Normal("slope", 1, 1.5, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")
        gap = pm.Gamma("gap", 2, 1, dims=("item", "step"))
        ability = pm.Normal("ability", 0, 1, dims="person")

        offset = pt.concatenate([pt.zeros((data.n_items, 1)), gap], axis=1).cumsum(axis=1)
        step_intercept = intercept[:, None] - offset + offset.mean(axis=1, keepdims=True)

        # Responses × k. Every score is at least 0, and none is at least K + 1.
        at_least = pm.math.sigmoid((slope[item] * ability[person])[:, None] + step_intercept[item])
        at_least = pt.concatenate([pt.ones((len(item), 1)), at_least, pt.zeros((len(item), 1))], axis=1)
        pm.Categorical("responses", p=at_least[:, :-1] - at_least[:, 1:], observed=scores[person, item])
    return model


def build_marginal_graded(data: birt.Responses) -> pm.Model:
    """The same model with the abilities integrated out, which samples far faster."""
    with pm.Model(coords={"item": data.item_ids, "step": np.arange(1, data.max_score.max())}) as model:
        slope = pm.Normal("slope", 1, 1.5, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")
        gap = pm.Gamma("gap", 2, 1, dims=("item", "step"))

        birt.ItemResponses("responses", data, "GRM", slope=slope, intercept=intercept, gap=gap)
    return model


if __name__ == "__main__":
    for build_model in (build_explicit_graded, build_marginal_graded):
        trace = pm.sample(model=build_model(birt.datasets.load("verbal_aggression")), random_seed=1)
        print(az.summary(trace, var_names=["slope", "intercept"]))
