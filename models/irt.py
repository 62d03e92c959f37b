"""Any binary family, with groups and a parameter for each person.  python models/irt.py

It takes the curve and the priors from the package, and has the posterior of `birt.IRT` with
`hierarchical_priors=False`. For the equations written out, read two_pl.py first.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesirt as birt
from bayesirt.families import family_named


def explicit_irt(
    data: birt.Responses, family: str | birt.Family = "2PL", groups: str | None = None
) -> pm.Model:
    """For items scored 0 or 1. The first group sets the scale."""
    chosen = family_named(family)
    chosen = chosen.binary or chosen
    person, item, score = data.cells.person, data.cells.item, data.cells.score
    group, labels = data.grouping(groups) if groups else (np.zeros(data.n_persons, int), ["all"])
    coords = {"person": data.person_ids, "item": data.item_ids, "group": labels}

    with pm.Model(coords=coords) as model:
        mean, sd = pt.zeros(1), pt.ones(1)
        if chosen.unit_slope:  # The Rasch model holds the slopes, and frees the SD instead.
            sd = pm.LogNormal("reference_sd", 0, 0.5, shape=1)
        if len(labels) > 1:
            mean = pt.concatenate([mean, pm.Normal("other_mean", 0, 2, shape=len(labels) - 1)])
            sd = pt.concatenate([sd, pm.LogNormal("other_sd", 0, 0.5, shape=len(labels) - 1)])
        mean, sd = pm.Deterministic("mean", mean, dims="group"), pm.Deterministic("sd", sd, dims="group")
        ability = pm.Deterministic(
            "ability", mean[group] + sd[group] * pm.Normal("z", dims="person"), dims="person"
        )

        parameters = {}
        for name in chosen.parameters:
            prior = chosen.kind(name).prior
            if name == "slope" and chosen.unit_slope:
                value = pt.ones(1)
            else:
                dims = None if name in chosen.common else "item"
                value = getattr(pm, prior.distribution)(name, **dict(prior.settings), dims=dims)
            parameters[name] = (value * pt.ones(data.n_items))[item]

        # One row for each response: its person's ability, and its item's parameters.
        log_p = chosen.log_probabilities(ability[person, None], parameters)[..., 0]
        pm.Bernoulli("responses", logit_p=log_p[1] - log_p[0], observed=score)
    return model


if __name__ == "__main__":
    trace = pm.sample(model=explicit_irt(birt.datasets.load("lsat")), random_seed=1)
    print(az.summary(trace, var_names=["slope", "intercept"]))
