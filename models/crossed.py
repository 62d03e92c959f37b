"""The Rasch model with random pupils, schools and items, for scores 0 and 1.  python models/crossed.py

    P(pupil p solves item i) = logistic(ability[p] + intercept[i])
    ability[p] ~ Normal(school_effect[school of p], sd_pupil)
    school_effect[s] ~ Normal(0, sd_school)
    intercept[i] ~ Normal(grand_intercept, sd_item)

Both editions have the posterior of `birt.Crossed`.
"""

import arviz as az
import numpy as np
import pymc as pm

import bayesirt as birt


def explicit_crossed(data: birt.Responses, school: str | list[str] = "school") -> pm.Model:
    """Plain PyMC, with a parameter for each pupil."""
    scores = data.to_wide()[data.item_ids].to_numpy(float)
    person, item = np.nonzero(~np.isnan(scores))
    school_index, schools = data.grouping(school)

    with pm.Model(coords={"person": data.person_ids, "school": schools, "item": data.item_ids}) as model:
        sd_pupil = pm.LogNormal("sd_pupil", 0, 0.5)
        sd_school = pm.HalfNormal("sd_school", 1.5)
        sd_item = pm.HalfNormal("sd_item", 2.5)
        grand_intercept = pm.Normal("grand_intercept", 0, 3)

        # Items have many responses, so they are centred. Schools and pupils have fewer, and are non-centred.
        intercept = pm.Normal("intercept", grand_intercept, sd_item, dims="item")
        school_score = pm.Normal("school_score", dims="school")
        school_effect = pm.Deterministic("school_effect", sd_school * school_score, dims="school")
        pupil_score = pm.Normal("pupil_score", dims="person")
        ability = pm.Deterministic(
            "ability", school_effect[school_index] + sd_pupil * pupil_score, dims="person"
        )

        pm.Bernoulli("responses", logit_p=ability[person] + intercept[item], observed=scores[person, item])
        pm.Deterministic("ratio", sd_item**2 / (sd_pupil**2 + sd_school**2))
    return model


def build_marginal_crossed(data: birt.Responses, school: str | list[str] = "school") -> pm.Model:
    """The same model with the pupils integrated out, which samples far faster."""
    with pm.Model(coords={"school": data.grouping(school)[1], "item": data.item_ids}) as model:
        sd_pupil = pm.LogNormal("sd_pupil", 0, 0.5)
        sd_school = pm.HalfNormal("sd_school", 1.5)
        sd_item = pm.HalfNormal("sd_item", 2.5)
        grand_intercept = pm.Normal("grand_intercept", 0, 3)

        intercept = pm.Normal("intercept", grand_intercept, sd_item, dims="item")
        school_score = pm.Normal("school_score", dims="school")
        school_effect = pm.Deterministic("school_effect", sd_school * school_score, dims="school")

        birt.ItemResponses(
            "responses", data, "Rasch", intercept=intercept, mean=school_effect, sd=sd_pupil, groups=school
        )
        pm.Deterministic("ratio", sd_item**2 / (sd_pupil**2 + sd_school**2))
    return model


if __name__ == "__main__":
    for build_model in (explicit_crossed, build_marginal_crossed):
        trace = pm.sample(model=build_model(birt.datasets.load("pisa_math")), random_seed=1)
        print(az.summary(trace, var_names=["grand_intercept", "sd_pupil", "sd_school", "sd_item", "ratio"]))
