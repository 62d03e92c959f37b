"""Sizes, responses, fixed values and prior settings are inputs of a graph, so new data compile nothing."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.inference import Density, density
from bayesirt.parameters import StartingPoint
from tests.support import create_responses, mark_slow, simulate_logistic_frame

DIMENSIONS = {"a": "q[1-3]", "b": "q[4-6]", "c": ["q[7-9]", "q9*"]}
#: Each takes the data, and a number that differs between the two data sets.
MODEL_FACTORIES = {
    "groups": lambda data, _: birt.IRT(data, groups="group"),
    "rasch": lambda data, _: birt.IRT(data, "Rasch"),
    "mixed_families": lambda data, _: birt.IRT(data, {"*": "2PL", "q[12]": "3PL"}),
    "predictors": lambda data, _: birt.IRT(data, predictors=["age", "group"]),
    "fixed": lambda data, value: birt.IRT(data, fixed={"slope": {f"q{value}": value}}),
    "priors": lambda data, value: birt.IRT(data, priors={"slope": birt.Prior("Normal", mu=1, sigma=value)}),
    "nested_priors": lambda data, value: birt.IRT(
        data,
        priors={"slope": birt.Prior("Normal", mu={"*": value}, sigma=birt.Prior("Exponential", lam=value))},
    ),
    "crossed": lambda data, _: birt.Crossed(data, "school", predictors="group"),
    "mixture_rasch": lambda data, _: birt.MixtureRasch(data, 2, predictors="group"),
    "latent_class": lambda data, _: birt.LatentClass(data, 2),
    "unconstrained_mixture": lambda data, _: birt.UnconstrainedMixtureRasch(data, 2),
    "correlated": lambda data, _: birt.Multidimensional(data, DIMENSIONS),
    "bifactor": lambda data, _: birt.Multidimensional(data, DIMENSIONS, "bifactor"),
}


def simulate_data(seed, person_count, item_count, group_count):
    index = np.arange(person_count)
    frame = simulate_logistic_frame(seed, person_count, item_count).rename(
        columns={"q10": "q90", "q11": "q91"}
    )
    persons = pd.DataFrame({"group": (index % group_count).astype(str), "school": index // 20})
    return create_responses(
        frame.join(persons).assign(age=np.random.default_rng(seed).normal(size=person_count))
    )


def evaluate_model(model, with_priors):
    graph = model.build_graph(model.quadrature, StartingPoint(), with_priors)
    log_density = Density(graph, "numpy")
    point = log_density.start + np.linspace(0.1, 0.2, len(log_density.start))
    return *log_density(point), graph.evaluate_outputs(point)


@pytest.mark.parametrize("with_priors", [False, True])
@pytest.mark.parametrize("name", mark_slow(MODEL_FACTORIES, quick=["groups", "fixed", "priors", "crossed"]))
def test_new_data_compile_nothing(name, with_priors, monkeypatch):
    create_model = MODEL_FACTORIES[name]
    evaluate_model(create_model(simulate_data(1, 200, 9, 2), 1), with_priors)
    model = create_model(simulate_data(2, 300, 11, 3), 2)
    with monkeypatch.context() as patch:
        patch.setattr(density, "compile_graph", lambda *_: pytest.fail("A graph was compiled again."))
        actual = evaluate_model(model, with_priors)
    # A value that the cached graph had kept as a constant would differ from a new graph's.
    monkeypatch.setattr(density, "_get_compiled_functions", density._get_compiled_functions.__wrapped__)
    np.testing.assert_equal(actual, evaluate_model(model, with_priors))
