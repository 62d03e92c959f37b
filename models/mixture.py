"""The constrained mixture Rasch model, for scores 0 and 1.  python models/mixture.py

    P(a person of class c solves item i) = logistic(location[c] + intercept[i])
    P(responses of p) = Σ_c share[c] · Π_i P(response of p to i | c)

It has the posterior of `birt.MixtureRasch`. NUTS cannot sample a discrete class, so the sum over classes is
part of the model. There is no `ItemResponses` edition, because that variable has normal abilities.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesirt as birt


def explicit_mixture(data: birt.Responses, classes: int) -> pm.Model:
    """Plain PyMC, with a term for each person."""
    scores = data.to_wide()[data.item_ids].to_numpy(float)
    # A missing response is neither correct nor incorrect.
    is_correct, is_incorrect = 1.0 * (scores == 1), 1.0 * (scores == 0)
    coords = {"person": data.person_ids, "item": data.item_ids, "class": np.arange(1, classes + 1)}

    with pm.Model(coords=coords) as model:
        share = pm.Dirichlet("share", np.full(classes, 4.0), dims="class")
        # Positive spacings order the classes, so that their labels cannot switch. The mean ability is 0.
        offset = pt.concatenate([[0.0], pm.Gamma("spacing", 2, 1, shape=classes - 1)]).cumsum()
        location = pm.Deterministic("location", offset - share @ offset, dims="class")
        intercept = pm.Normal("intercept", 0, 3, dims="item")

        # Items × classes, then persons × classes.
        probability = pm.math.sigmoid(location + intercept[:, None])
        log_joint = pt.log(share) + is_correct @ pt.log(probability) + is_incorrect @ pt.log(1 - probability)
        pm.Potential("responses", pt.logsumexp(log_joint, axis=1).sum())
        pm.Deterministic("membership", pt.special.softmax(log_joint, axis=1), dims=("person", "class"))
    return model


if __name__ == "__main__":
    trace = pm.sample(model=explicit_mixture(birt.datasets.load("lsat"), 2), random_seed=1)
    print(az.summary(trace, var_names=["share", "location", "intercept"]))
