"""The Hessian by Louis's identity, against a finite difference in every coordinate."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.special import expit

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.estimation.item_hessian import ItemHessian
from bayesirt.inference import Density, find_mode
from benchmarks.workloads import draw_booklet_mask

ITEM_COUNT = 56


def simulate_booklets(max_score=1, person_count=1500):
    rng = np.random.default_rng(max_score)
    group, weight = rng.integers(2, size=person_count), rng.lognormal(0, 0.3, person_count)
    logits = rng.lognormal(0.1, 0.3, ITEM_COUNT) * rng.normal(0.4 * group)[:, None]
    scores = rng.binomial(
        np.resize([max_score, 1], ITEM_COUNT), expit(logits + rng.normal(0, 0.7, ITEM_COUNT))
    )
    is_observed = draw_booklet_mask(rng, scores.shape, 5, 2) & (rng.random(scores.shape) < 0.97)
    frame = pd.DataFrame(np.where(is_observed, scores, np.nan)).add_prefix("i")
    return birt.Responses.from_wide(frame.assign(group=group, weight=weight), "i*")


def create_hessian(result):
    return ItemHessian.create_if_faster(
        result.model, result.quadrature, result.graph, result.density, result.bounds
    )


@pytest.mark.parametrize(
    ("objective_type", "build_model"),
    [
        ("ml", lambda: birt.IRT(simulate_booklets(), groups="group", fixed={"slope": {"i3": 1}})),
        ("ml", lambda: birt.IRT(simulate_booklets(), "1PL")),
        ("ml", lambda: birt.IRT(simulate_booklets(), "Rasch", predictors="group")),
        ("ml", lambda: birt.IRT(simulate_booklets(3).with_survey(birt.Survey(weight="weight")), "GPCM")),
        (
            "ml",
            lambda: birt.IRT(simulate_booklets(), groups="group", free_by_group={"intercept": ["i1", "i9"]}),
        ),
        ("map", lambda: birt.IRT(simulate_booklets(), "3PL")),
    ],
)
def test_precision_matches_finite_differences_in_every_direction(objective_type, build_model):
    result = find_optimum(build_model(), objective_type)
    point, expected = result.mode.point, find_mode(result.density, result.mode.point, result.bounds).precision
    assert_allclose(linalg.eigvalsh(result.mode.precision, expected), 1, atol=0.04)
    # The 3PL's hyperparameters are so weakly determined that its fit needs the finite differences.
    if objective_type == "ml":
        actual = create_hessian(result).compute_precision(point, result.density(point)[1])
        assert_allclose(linalg.eigvalsh(actual, expected), 1, atol=0.02)


def test_gradient_count_does_not_grow_with_the_items(monkeypatch):
    calls, evaluate_density = [], Density.__call__
    monkeypatch.setattr(
        Density, "__call__", lambda *arguments: calls.append(1) or evaluate_density(*arguments)
    )
    find_optimum(birt.IRT(simulate_booklets()), "ml")
    assert len(calls) < ITEM_COUNT


def test_inaccurate_precision_is_replaced(monkeypatch):
    result = find_optimum(birt.IRT(simulate_booklets()), "ml")
    monkeypatch.setattr(ItemHessian, "compute_precision", lambda *_: np.diag(np.diag(result.mode.precision)))
    assert_allclose(
        create_hessian(result).find_mode(result.mode.point).normal.sd, result.mode.normal.sd, rtol=0.005
    )
