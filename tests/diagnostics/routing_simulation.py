"""Simulated tests whose items depend on the earlier responses."""

import numpy as np
import pandas as pd
from scipy.special import expit


def draw_scores(rng, logit, max_score=1):
    """Partial credit scores with steps at -0.5 and 0.5, or binary scores."""
    if max_score == 1:
        return 1.0 * (rng.random(logit.shape) < expit(logit))
    logits = np.stack([0 * logit, logit + 0.5, 2 * logit], axis=-1)
    return 1.0 * (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)


def apply_routing(scores):
    """Six items route to one of three modules of six."""
    total = scores[:, :6].sum(axis=1)
    module = np.digitize(total, np.quantile(total, [0.35, 0.7]))
    return np.where(
        np.isin(np.arange(24) // 6, 0) | (np.arange(24) // 6 == module[:, None] + 1), scores, np.nan
    )


def apply_stopping(scores):
    """The test ends after two scores of 0 in a row."""
    has_stopped = np.logical_or.accumulate((scores[:, 1:] == 0) & (scores[:, :-1] == 0), axis=1)
    return np.where(np.pad(has_stopped, [(0, 0), (2, 0)])[:, :-1], np.nan, scores)


def apply_adaptation(scores, difficulty, rng, test_length=10):
    """Each item is near a target that a correct response raises and an incorrect one lowers."""
    rows, target, result = np.arange(len(scores)), np.zeros(len(scores)), np.full(scores.shape, np.nan)
    for step in range(test_length):
        distance = np.abs(target[:, None] - difficulty) + rng.uniform(0, 0.5, scores.shape)
        item = np.where(np.isnan(result), distance, np.inf).argmin(axis=1)
        result[rows, item] = scores[rows, item]
        target += (2 * (scores[rows, item] > 0) - 1) * 2 / (step + 2)
    return result


def simulate_routed_test(design, seed, person_count=1500, max_score=1, modify=None, ability=None, offset=0):
    """`modify` changes the complete scores in place, before routing is applied."""
    rng = np.random.default_rng(seed)
    ability = rng.normal(0, 1.2, person_count) if ability is None else ability
    difficulty = np.linspace(-2, 2, 24)
    if design == "multistage":
        difficulty = np.repeat([0, -1.2, 0, 1.2], 6) + np.tile(np.linspace(-0.6, 0.6, 6), 4)
    elif design == "discontinue":
        difficulty = np.linspace(-2.5, 1.5, 24)
    scores = draw_scores(rng, ability[:, None] - difficulty + offset, max_score)
    if modify:
        modify(scores, rng)
    if design == "adaptive":
        scores = apply_adaptation(scores, difficulty, rng)
    elif design == "random":
        scores[rng.random(scores.shape) < 0.4] = np.nan
    else:
        scores = (apply_routing if design == "multistage" else apply_stopping)(scores)
    return pd.DataFrame(scores).add_prefix("q")
