"""Small simulated data sets, and one model of each kind."""

import warnings
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import bayesirt as birt

PERSON_COUNT = 240
ITEM_IDS = [f"q{number}" for number in range(1, 10)]
DIMENSIONS = {"a": ITEM_IDS[:3], "b": ITEM_IDS[3:6], "c": ITEM_IDS[6:]}
STRUCTURES = ["correlated", "higher-order", "bifactor", "nested"]
ANCHORS = pd.DataFrame({"slope": [1.2, 1.5, 1.1], "intercept": [1.0, 0.6, 0.4]}, index=ITEM_IDS[:3])
FIT_OPTIONS = {"seed": 1, "draws": 50, "chains": 2, "cores": 1, "progressbar": False}


@cache
def simulate_responses(max_score=1, survey=False, seed=1):
    """Graded responses with three correlated abilities. Every tenth person has no response to q9."""
    # Unlike Generator, RandomState keeps its stream in every NumPy release.
    rng = np.random.RandomState(seed)
    index = np.arange(PERSON_COUNT)
    school, group, age = index // 20, index % 2, rng.normal(size=PERSON_COUNT)
    general = rng.normal(size=PERSON_COUNT) + 0.5 * rng.normal(size=12)[school] + 0.4 * group + 0.3 * age
    ability = general[:, None] + 0.8 * rng.normal(size=(PERSON_COUNT, 3)).repeat(3, axis=1)
    logit = 1.2 * ability + np.linspace(1.2, -1.2, len(ITEM_IDS))
    thresholds = 1.5 * (np.arange(max_score) - (max_score - 1) / 2)
    scores = (rng.random_sample((*logit.shape, 1)) < expit(logit[..., None] - thresholds)).sum(axis=-1)
    frame = pd.DataFrame(scores, columns=ITEM_IDS, dtype=float)
    frame.loc[::10, "q9"] = np.nan
    frame = frame.assign(
        group=np.array(["x", "y"])[group], school=school, age=age, weight=rng.uniform(0.5, 2, PERSON_COUNT)
    )
    data = birt.Responses.from_wide(frame, ITEM_IDS)
    data = data.with_items(pd.DataFrame({"format": ["open", "closed", "closed"] * 3}, index=ITEM_IDS))
    return data.with_survey(birt.Survey("weight", cluster="school")) if survey else data


@cache
def add_facets(max_score=1):
    """`simulate_responses` with the 0/1 person column "is_y" and the response column "rater"."""
    data = simulate_responses(max_score)
    raters = np.random.RandomState(2).choice(["A", "B", "C"], data.n_responses)
    persons = data.persons.assign(is_y=(data.persons["group"] == "y").astype(int))
    return birt.Responses(data.cells, persons, data.items, response_columns=pd.DataFrame({"rater": raters}))


def define_longitudinal_model(**options):
    """The occasions "a" and "b" have the same persons, and share q4 to q9."""

    def build_model():
        first, second = simulate_responses(), simulate_responses().drop(items="q[1-3]")
        # A third of the scores are redrawn.
        rng = np.random.RandomState(3)
        is_redrawn = rng.random_sample(second.n_responses) < 1 / 3
        second = second.with_scores(
            np.where(is_redrawn, rng.permutation(second.cells.score), second.cells.score)
        )
        return birt.Longitudinal(birt.Responses.concat({"a": first, "b": second}, "occasion"), **options)

    return build_model


def define_formula_model(family, max_score=1, **options):
    return lambda: birt.IRT(add_facets(max_score), family, **options)


def define_model(model_class, *arguments, max_score=1, survey=False, **options):
    """Return a constructor whose keyword arguments are added to `options`."""
    return lambda **extra: model_class(simulate_responses(max_score, survey), *arguments, **options, **extra)


def build_custom_model(kind):
    """A hand-written 2PL with group means. `kind` adds DIF or a mean by person, or tabulates the curves."""
    data = simulate_responses()
    with pm.Model(coords={"item": data.item_ids, "group": ["x", "y"]}) as pymc_model:
        slope = pm.LogNormal("slope", 0, 0.5, dims="item")
        intercept = pm.Normal("intercept", 0, 2, dims="item")
        mean = pm.Normal("shift") * (data.persons["age"].to_numpy() if kind == "person" else np.array([0, 1]))
        if kind == "dif":
            intercept = intercept + pm.Normal("dif", 0, 0.3, dims=("group", "item")) * (np.arange(9) < 2)
        if kind == "table":
            nodes = np.linspace(-6, 6, 41)
            logit, log_weights = (
                slope[:, None] * nodes + intercept[:, None],
                -((nodes - mean[:, None]) ** 2) / 2,
            )
            birt.marginal_likelihood(
                "responses", data, logit=logit, log_weights=log_weights, groups="group", nodes=nodes
            )
        else:
            birt.ItemResponses(
                "responses", data, "2PL", slope=slope, intercept=intercept, mean=mean, groups="group"
            )
    return birt.CustomModel(pymc_model)


MODELS = {
    "irt": define_model(birt.IRT, "2PL"),
    "irt_rasch": define_model(birt.IRT, "Rasch"),
    "irt_3pl": define_model(birt.IRT, "3PL"),
    "irt_gpcm": define_model(birt.IRT, "GPCM", max_score=2),
    "irt_grm": define_model(birt.IRT, "GRM", max_score=2),
    "irt_groups": define_model(birt.IRT, "2PL", groups="group"),
    "irt_predictors": define_model(birt.IRT, "2PL", predictors=["age", "group"]),
    "irt_anchors": define_model(birt.IRT, "2PL", anchors=ANCHORS),
    "irt_survey": define_model(birt.IRT, "2PL", survey=True),
    "crossed": define_model(birt.Crossed, "school"),
    "mixture_rasch": define_model(birt.MixtureRasch, 2, starts=1),
    "latent_class": define_model(birt.LatentClass, 2, starts=1),
    "unconstrained_mixture": define_model(birt.UnconstrainedMixtureRasch, 2, starts=1),
    **{name: define_model(birt.Multidimensional, DIMENSIONS, name, nodes=256) for name in STRUCTURES},
}
FORMULA_MODELS = {
    "lltm": define_formula_model("Rasch", formula="difficulty ~ format"),
    "dif_term": define_formula_model("2PL", formula=["ability ~ is_y", "difficulty ~ item + format:is_y"]),
    "facets": define_formula_model("RSM", 2, formula="difficulty ~ item + rater"),
    "partial_invariance": define_formula_model(
        "2PL", groups="group", free_by_group={"slope": "q2", "difficulty": ["q1", "q2"]}
    ),
    "multilevel": define_formula_model("2PL", groups="group", formula="ability ~ (1 | school)"),
    "hierarchical": define_formula_model("2PL", formula=["difficulty ~ (1 | item)", "slope ~ (1 | item)"]),
    "item_by_group": define_formula_model(
        "Rasch", groups="group", formula="difficulty ~ item + (1 | item:group)"
    ),
    "spline": define_formula_model("2PL", groups="group", distribution="spline"),
    "grsm": define_formula_model("GRSM", 2),
    "sequential": define_formula_model("sequential", 2),
    "nominal": define_formula_model("nominal", 2),
}
LOADING_PATTERN = pd.DataFrame(np.eye(3, dtype=int).repeat(3, axis=0), ITEM_IDS, list(DIMENSIONS))
LOADING_PATTERN.loc["q3", "b"] = 1
DIMENSION_MODELS = {
    "dimension_groups": define_model(
        birt.Multidimensional, DIMENSIONS, groups="group", free_by_group={"difficulty": "q2"}
    ),
    "dimension_formula": define_model(
        birt.Multidimensional, DIMENSIONS, formula=["ability ~ age + group", "difficulty ~ format"]
    ),
    "cross_loadings": define_model(birt.Multidimensional, LOADING_PATTERN),
    "longitudinal": define_longitudinal_model(groups="group"),
    "linear_growth": define_longitudinal_model(growth="linear", predictors="age"),
    "testlet": define_model(birt.Multidimensional, DIMENSIONS, "testlet", predictors="age", survey=True),
}
CUSTOM_MODELS = {
    f"custom_{kind}": partial(build_custom_model, kind) for kind in ("groups", "dif", "person", "table")
}
#: The columns of support.csv.
ANALYSED_MODELS = MODELS | FORMULA_MODELS | DIMENSION_MODELS | CUSTOM_MODELS
#: For the models that "map" does not estimate.
DEFAULT_METHODS = {"hierarchical": "advi"}


@contextmanager
def ignore_fit_warnings():
    """Small samples and short chains raise FitWarning, which is not part of these contracts."""
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        yield


@cache
def fit_model(model_name, method=None):
    method = method or DEFAULT_METHODS.get(model_name, "map")
    options = FIT_OPTIONS | ({"tune": 50} if method == "nuts" else {})
    with ignore_fit_warnings():
        return ANALYSED_MODELS[model_name]().fit(method, **options)
