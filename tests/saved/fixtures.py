"""The format-1 fixtures and their expected tables, as release 0.1.0 wrote and computed them.

Run as a script with that release on the path, it writes any missing fixture and `expected_tables.json`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import bayesirt as birt

DIRECTORY = Path(__file__).parent
EXPECTED_TABLES_PATH = DIRECTORY / "expected_tables.json"
PROBIT = birt.Family("probit", lambda theta, slope, intercept: pm.math.invprobit(slope * theta + intercept))
OPTIONS = {"seed": 1, "chains": 2, "draws": 20, "progressbar": False}


def simulate_data(seed, survey=None, person_count=240, item_count=9, specific_sd=0.0):
    rng = np.random.default_rng(seed)
    school = np.arange(person_count) % 12
    persons = pd.DataFrame(
        {
            "school": [f"school {k}" for k in school],
            "region": np.where(school < 6, "north", "south"),
            "track": rng.choice(["academic", "general", "vocational"], person_count),
            "age": rng.normal(15, 0.5, person_count).round(2),
            "weight": rng.uniform(0.5, 2, person_count).round(3),
        }
    )
    ability = rng.normal(0.4 * (school >= 6) + 0.3 * (persons["age"] - 15))
    specific = rng.normal(0, specific_sd, (person_count, 3))[:, np.arange(item_count) % 3]
    probability = expit(1.3 * ability[:, None] + specific + np.linspace(1, -1, item_count))
    scores = pd.DataFrame((rng.random(probability.shape) < probability) * 1).add_prefix("q")
    return birt.Responses.from_wide(scores.join(persons), "q*", survey=survey)


def fit_priors_and_fixed():
    return birt.IRT(
        simulate_data(1),
        {"*": "2PL", "q8": "3PL"},
        groups="region",
        reference="south",
        predictors=["age", "track"],
        priors={"slope": birt.Prior("LogNormal", mu=0, sigma=0.5), "mean": birt.Prior("StudentT", nu=4)},
        fixed={"slope": {"q0": 1.25}, "guessing": 0.1, "sd": [1.1, 1.0], "coefficient": {"age": 0.3}},
        grid=birt.Grid(-7, 7, 48),
    ).fit("map", **OPTIONS)


def fit_anchored_model():
    source = birt.IRT(simulate_data(2).select(items=["q1", "q4", "q7"]), "Rasch").fit("ml", **OPTIONS)
    return birt.IRT(simulate_data(3), "Rasch", anchors=source).fit("ml", **OPTIONS)


def fit_stacked_survey():
    surveys = {
        2015: birt.Survey("weight", cluster="school", stratum="region"),
        2018: birt.Survey("weight", cluster="school", method="bootstrap", n_replicates=30, seed=5),
    }
    parts = {year: simulate_data(year, survey) for year, survey in surveys.items()}
    return birt.IRT(birt.Responses.concat(parts, "year"), "Rasch", groups="year").fit("ml", **OPTIONS)


def fit_subset_survey():
    data = simulate_data(4, birt.Survey("weight", cluster="school", stratum="region"))
    return birt.IRT(data.select(persons=data.persons["school"] != "school 3"), "Rasch").fit("ml", **OPTIONS)


def fit_bifactor():
    data = simulate_data(7, person_count=600, item_count=12, specific_sd=1.0)
    dimensions = {name: data.item_ids[k::3].tolist() for k, name in enumerate("abc")}
    return birt.Multidimensional(data, dimensions, "bifactor").fit("map", **OPTIONS)


FIT_FUNCTIONS = {
    "priors_and_fixed": fit_priors_and_fixed,
    "anchored": fit_anchored_model,
    "user_family": lambda: birt.IRT(simulate_data(5), PROBIT).fit("ml", **OPTIONS),
    "stacked_survey": fit_stacked_survey,
    "subset_survey": fit_subset_survey,
    "calibration": lambda: birt.IRT(simulate_data(6), groups="region", predictors=["age", "track"]).fit(
        "ml", **OPTIONS
    ),
    "nuts": lambda: birt.IRT(simulate_data(8), "Rasch").fit("nuts", **OPTIONS | {"draws": 50}),
    "bifactor": fit_bifactor,
}


def compute_tables(fit):
    """Deterministic tables that together depend on every part of a saved fit."""
    model, data = fit.model, fit.data
    tables = {"items": fit.items(ci_prob=0.9)}
    for dimension in dict.fromkeys(model.get_labels(name).name for name in fit.get_names()):
        if dimension != "item":
            tables[dimension] = fit.build_table(fit.get_names(dimension), 0.9).head(6)
    tables["draws"] = fit.idata["posterior"].to_dataset().std().to_pandas().sort_index().to_frame("sd")
    if "loglik" in fit.idata.attrs:
        tables["criteria"] = fit.criteria().to_frame("value")
    if data.n_persons:
        tables["responses"] = data.to_wide().iloc[:: data.n_persons // 3, :10]
    if data.survey is not None:
        tables["mean_score"] = birt.estimate(data, data.to_wide().sum(axis=1))[["estimate", "se"]]
    scored = data if data.n_persons else simulate_data(9)
    if isinstance(model, birt.IRT) and scored.item_ids.equals(data.item_ids):
        tables["wle"] = birt.abilities(fit, "wle", data=scored)[["ability"]].head(6)
        if fit.is_optimum:
            tables["eap"] = birt.abilities(fit, data=scored)[["ability", "ability_sd"]].head(6)
    if isinstance(model, birt.Multidimensional):
        tables["dimension_scores"] = birt.dimension_scores(fit, ci_prob=0.9, progressbar=False).head(3)
    if anchors := getattr(model, "anchors", None):
        tables["anchors"] = anchors.table
        if anchors.draws:
            tables["anchor_draws"] = pd.DataFrame(anchors.draws["intercept"][:4])
    return tables


def write_fixtures():
    assert birt.models.saving.FORMAT == 1, "These fixtures must be written by release 0.1.0."
    for name, fit_model in FIT_FUNCTIONS.items():
        if not (path := DIRECTORY / f"{name}_format_1.nc").exists():
            fit_model().save(path, persons=name != "calibration")
    lines = []
    for path in sorted(DIRECTORY.glob("*_format_1.nc")):
        fit = birt.load(path, PROBIT)
        tables = {
            name: json.loads(table.to_json(orient="split", double_precision=9))
            for name, table in compute_tables(fit).items()
        }
        lines.append(f'"{path.name}": {json.dumps({"repr": repr(fit), "tables": tables})}')
    EXPECTED_TABLES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write_fixtures()
