"""The level and power of M2 and S-X² on simulated booklets. `pytest -s` prints the rates."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import bayesirt as birt
from tests.diagnostics.routing_simulation import simulate_routed_test
from tests.diagnostics.simulation import fit_ml
from tests.support import create_responses

pytestmark = pytest.mark.slow

REPLICATION_COUNT, POWER_REPLICATION_COUNT = 200, 20
SCHOOL_COUNT, SCHOOL_SIZE, ITEM_COUNT = 100, 21, 42
FAMILIES = {"rasch": "Rasch", "2pl": "2PL", "partial_credit": "GPCM", "survey": "2PL", "weights": "2PL"}
MISFIT_ITEM = 20


def fit_booklets(design, seed, fault=None):
    """Seven booklets, each with three of seven blocks of six items. Any two blocks share one booklet."""
    rng, school = np.random.default_rng(seed), np.arange(SCHOOL_COUNT).repeat(SCHOOL_SIZE)
    school_mean, group = rng.normal(0, 0.5, SCHOOL_COUNT), school % 2
    has_clusters, has_groups = design == "survey", design == "partial_credit"
    ability = rng.normal(size=len(school))
    if has_clusters:
        ability = school_mean[school] + np.sqrt(0.75) * ability
    ability = np.tile(ability + 0.5 * group * has_groups, (ITEM_COUNT, 1)).T
    if fault == "second_ability":
        ability[:, ::2] = 0.6 * ability[:, ::2] + 0.8 * rng.normal(size=(len(school), 1))
    slope = 1 if design == "rasch" else np.tile([0.8, 1.1, 1.4], 14)
    logit = slope * (ability - np.tile(np.linspace(-1.5, 1.5, 7), 6))
    if has_clusters:
        logit += rng.normal(0, 0.4, (SCHOOL_COUNT, ITEM_COUNT))[school]
    if fault == "non_monotone":
        logit[:, MISFIT_ITEM] = np.abs(1.5 * ability[:, MISFIT_ITEM] + 0.75) - 1.5
    top_logit = np.where(has_groups & (np.arange(ITEM_COUNT) % 4 == 0), 2 * logit - 0.5, -np.inf)
    logits = np.stack([0 * logit, logit, top_logit], axis=-1)
    scores = 1.0 * (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)
    is_administered = np.isin((np.arange(ITEM_COUNT) // 6 - np.arange(len(school))[:, None]) % 7, [0, 1, 3])
    if has_groups:
        reached_count = np.where(rng.random(len(school)) < 0.15, rng.integers(8, 18, len(school)), 18)
        is_administered &= is_administered.cumsum(axis=1) <= reached_count[:, None]
    weight = (
        rng.lognormal(0, 0.5, SCHOOL_COUNT)[school] if has_clusters else rng.lognormal(0, 0.6, len(school))
    )
    frame = pd.DataFrame(np.where(is_administered, scores, np.nan)).add_prefix("q")
    survey = {"survey": birt.Survey("weight", cluster="school"), "weights": birt.Survey("weight")}.get(design)
    data = create_responses(frame.assign(school=school, group=group, weight=weight), survey=survey)
    return fit_ml(data, FAMILIES[design], groups="group" if has_groups else None)


def compute_p_values(fits):
    results = [(birt.assess_model_fit(fit)["p"], birt.item_fit(fit, draws=0)["s_x2_p"]) for fit in fits]
    return map(np.array, zip(*results, strict=True))


@pytest.mark.parametrize("design", FAMILIES)
def test_level_under_booklets(design):
    model_p, item_p = compute_p_values(fit_booklets(design, seed) for seed in range(REPLICATION_COUNT))
    print(f"{design}: M2 {np.mean(model_p < 0.05):.1%}, S-X2 {np.mean(item_p < 0.05):.1%}")
    lower, upper = binom.interval(0.999, REPLICATION_COUNT, 0.05)
    assert lower <= np.sum(model_p < 0.05) <= upper
    assert np.isfinite(item_p).all()
    assert (0.01 if design in ("survey", "weights") else 0.03) < np.mean(item_p < 0.05) < 0.07


@pytest.mark.parametrize("design", ["2pl", "survey"])
def test_power_under_booklets(design):
    seeds = range(POWER_REPLICATION_COUNT)
    model_p, _ = compute_p_values(fit_booklets(design, seed, "second_ability") for seed in seeds)
    _, item_p = compute_p_values(fit_booklets(design, seed, "non_monotone") for seed in seeds)
    powers = np.mean(model_p < 0.05), np.mean(item_p[:, MISFIT_ITEM] < 0.05)
    print(f"{design}: M2 {powers[0]:.0%}, S-X2 {powers[1]:.0%}")
    assert min(powers) >= 0.8


@pytest.mark.parametrize("design", ["multistage", "discontinue", "adaptive"])
def test_level_and_power_under_routing(design):
    def copy_responses(scores, rng):
        for source, target in [(0, 1), (2, 3), (11, 12), (13, 14)]:
            scores[:, target] = np.where(rng.random(len(scores)) < 0.4, scores[:, source], scores[:, target])

    model_p, item_p = compute_p_values(fit_ml(simulate_routed_test(design, seed)) for seed in range(50))
    fault_p, _ = compute_p_values(
        fit_ml(simulate_routed_test(design, seed, modify=copy_responses)) for seed in range(10)
    )
    print(f"{design}: level {np.mean(model_p < 0.05):.0%}, power {np.mean(fault_p < 0.05):.0%}")
    assert np.isnan(item_p).all()
    assert np.sum(model_p < 0.05) <= binom.ppf(0.999, 50, 0.05)
    assert np.mean(fault_p < 0.05) >= 0.8
