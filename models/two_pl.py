"""The two-parameter logistic model.  python models/two_pl.py

    P(person p solves item i) = logistic(slope[i]·ability[p] + intercept[i])
    ability[p] ~ Normal(0, 1)

Both editions have the posterior of `birt.IRT(data, "2PL", hierarchical_priors=False)`.
"""

import arviz as az
import numpy as np
import pymc as pm

import bayesirt as birt


def build_explicit_2pl(data: birt.Responses) -> pm.Model:
    """Plain PyMC, with a parameter for each person."""
    scores = data.to_wide()[data.item_ids].to_numpy(float)
    person, item = np.nonzero(~np.isnan(scores))

    with pm.Model(coords={"person": data.person_ids, "item": data.item_ids}) as model:
        slope = pm.Normal("slope", 1, 1.5, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")
        ability = pm.Normal("ability", 0, 1, dims="person")

        logit = slope[item] * ability[person] + intercept[item]
        pm.Bernoulli("responses", logit_p=logit, observed=scores[person, item])
    return model


def build_marginal_2pl(data: birt.Responses) -> pm.Model:
    """The same model with the abilities integrated out, which samples far faster."""
    with pm.Model(coords={"item": data.item_ids}) as model:
        slope = pm.Normal("slope", 1, 1.5, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")

        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    return model


if __name__ == "__main__":
    for build_model in (build_explicit_2pl, build_marginal_2pl):
        trace = pm.sample(model=build_model(birt.datasets.load("lsat")), random_seed=1)
        print(az.summary(trace, var_names=["slope", "intercept"]))
