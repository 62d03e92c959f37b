"""Log densities and gradients at the points in recorded/densities.json."""

from dataclasses import replace

import numpy as np
import pytest

import bayesirt as birt
from bayesirt.estimation.objective import repeat_by_coordinate
from bayesirt.inference import Density
from bayesirt.parameters import StartingPoint
from tests.contracts.models import DIMENSIONS, ITEM_IDS, MODELS, define_model
from tests.contracts.records import read_record

TOLERANCE = 1e-10
#: Replaces the 2PL estimates around which families such as the 3PL are reparameterised.
START = StartingPoint({"slope": np.full(9, 1.2), "intercept": np.linspace(1, -1, 9)}, np.full(9, 0.2))
GRID = birt.Grid(-6, 6, 41)
MIXED_FAMILIES = dict(zip(ITEM_IDS, ["2PL", "3PL", "1PCL"] * 3, strict=True))
VARIANTS = {
    **{
        f"irt_{family.lower()}": define_model(birt.IRT, family) for family in birt.FAMILIES if family != "2PL"
    },
    "irt_3plq_monotone": define_model(birt.IRT, "3PLQ", monotone=True),
    "irt_4plq_unconstrained": define_model(birt.IRT, "4PLQ", monotone=False),
    "irt_partial_credit": define_model(birt.IRT, "Rasch", max_score=2),
    "irt_mixed_families": define_model(birt.IRT, MIXED_FAMILIES),
    "irt_priors_and_fixed": define_model(
        birt.IRT, priors={"slope": birt.Prior("Gamma", alpha=4, beta=3)}, fixed={"intercept": {"q1": 1}}
    ),
    "irt_groups_predictors_survey": define_model(birt.IRT, survey=True, groups="group", predictors="age"),
    "crossed_without_schools": define_model(birt.Crossed, None),
    "crossed_predictors": define_model(birt.Crossed, "school", predictors="age", item_predictors="format"),
    "mixture_rasch_predictors": define_model(birt.MixtureRasch, 3, survey=True, predictors="age"),
    "latent_class_polytomous": define_model(birt.LatentClass, 2, max_score=2),
    "correlated_rasch": define_model(birt.Multidimensional, DIMENSIONS, family="Rasch"),
    "bifactor_grm": define_model(
        birt.Multidimensional, DIMENSIONS, "bifactor", family="GRM", max_score=2, survey=True
    ),
}
#: `IRT` under its default priors. All other cases have fixed priors.
HIERARCHICAL = {
    f"irt_{family.lower()}_hierarchical": define_model(birt.IRT, family) for family in ("2PL", "3PL", "4PL")
}
CASES = VARIANTS | MODELS | HIERARCHICAL


def select_quadrature(model):
    """Return `GRID` for one continuous ability, or else the rule that the model's arguments determine."""
    if isinstance(model.quadrature, birt.Grid):
        return GRID
    if isinstance(getattr(model.quadrature, "grid", None), birt.Grid):
        return replace(model.quadrature, grid=GRID)
    return model.quadrature


def build_density(case_name):
    """Return the default initial point, and a function from a point to the log density and its gradient.

    Points and gradients map free variables to unconstrained values. The density includes the priors and the
    Jacobian. This is the only use of internals in this directory: `model.pymc` is not used because an
    optimiser's result sets its quadrature nodes and the origin of its coordinates.
    """
    model = CASES[case_name]()
    if "hierarchical_priors" in model.settings and case_name not in HIERARCHICAL:
        model = model.replace(hierarchical_priors=False)
    start = START if isinstance(model, birt.IRT) else StartingPoint()
    graph = model.build_graph(select_quadrature(model), start, with_priors=True)
    density = Density(graph, "numpy")
    # The graph stacks effects into shared variables, so the record's names come from the parameters.
    parameters = model.parameters + model.hyperpriors.parameters
    names = repeat_by_coordinate(parameters, [p.variable_name for p in parameters])
    masks = {name: names == name for name in dict.fromkeys(names.tolist())}
    initial_point = {name: density.start[mask] for name, mask in masks.items()}

    def evaluate_density(point):
        coordinates = np.empty(len(names))
        for name, mask in masks.items():
            coordinates[mask] = point[name]
        value, gradient = density(coordinates)
        return value, {name: gradient[mask].tolist() for name, mask in masks.items()}

    return initial_point, evaluate_density


def build_record():
    record = {}
    for case_name in sorted(CASES):
        initial_point, evaluate_density = build_density(case_name)
        rng = np.random.RandomState(1)
        point = {
            name: (values + rng.uniform(-0.3, 0.3, len(values))).round(2).tolist()
            for name, values in initial_point.items()
        }
        value, gradient = evaluate_density(point)
        record[case_name] = {"point": point, "log_density": value, "gradient": gradient}
    return record


@pytest.mark.parametrize(
    "case_name", [*MODELS, *(pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS | HIERARCHICAL)]
)
def test_log_density_and_gradient_equal_the_record(case_name):
    expected = read_record("densities")[case_name]
    _, evaluate_density = build_density(case_name)
    value, gradient = evaluate_density(expected["point"])
    assert value == pytest.approx(expected["log_density"], rel=TOLERANCE)
    assert gradient.keys() == expected["gradient"].keys()
    # A component near zero is a difference of large sums, so its rounding error scales with the largest one.
    scale = np.abs(np.concatenate(list(expected["gradient"].values()))).max()
    for name, values in expected["gradient"].items():
        np.testing.assert_allclose(gradient[name], values, rtol=0, atol=TOLERANCE * scale, err_msg=name)
