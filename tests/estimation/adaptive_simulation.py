"""Adaptive tests, simulated without the package's own curves."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from tests.support import create_responses


def simulate_adaptive_test(
    seed, person_count, difficulty, length, sd=1.3, slope=1.0, guessing=0.0, steps=(0,)
):
    """Each item is chosen near the person's current EAP. `steps` are partial credit offsets."""
    rng, rows = np.random.default_rng(seed), np.arange(person_count)
    ability, nodes = rng.normal(0, sd, person_count), np.linspace(-4.5, 4.5, 41) * sd
    slope = np.broadcast_to(slope, len(difficulty))

    def compute_probabilities(theta, item):
        logits = slope[item, None, None] * (theta[..., None] - difficulty[item, None, None] - np.array(steps))
        probability = softmax(np.cumulative_sum(logits, axis=-1, include_initial=True), axis=-1)
        return (1 - guessing) * probability + guessing * (np.arange(len(steps) + 1) == len(steps))

    log_table = np.log(compute_probabilities(nodes[None], np.arange(len(difficulty))))
    log_posterior = np.tile(-((nodes / sd) ** 2) / 2, (person_count, 1))
    scores = np.full((person_count, len(difficulty)), np.nan)
    for _ in range(length):
        distance = abs((softmax(log_posterior, axis=1) @ nodes)[:, None] - difficulty)
        item = np.where(np.isnan(scores), distance + rng.uniform(0, 0.5, scores.shape), np.inf).argmin(axis=1)
        cumulative = compute_probabilities(ability[:, None], item)[:, 0].cumsum(axis=1)
        scores[rows, item] = score = (rng.random((person_count, 1)) > cumulative[:, :-1]).sum(axis=1)
        log_posterior += log_table[item, :, score]
    return create_responses(pd.DataFrame(scores).add_prefix("q").dropna(axis=1, how="all"))


def simulate_multistage_test(seed, person_count, module_length, stage_count, sd=1.3, spacing=1.0):
    """Rasch modules: after each, a score of at least half leads to a harder one, and otherwise an easier."""
    rng, level, modules = np.random.default_rng(seed), np.zeros(person_count), []
    ability = rng.normal(0, sd, person_count)
    for stage in range(stage_count):
        next_level = level.copy()
        for module_level in np.unique(level):
            difficulty = spacing * module_level + rng.normal(0, 0.3, module_length)
            scores = 1.0 * (rng.random((person_count, module_length)) < expit(ability[:, None] - difficulty))
            next_level += (level == module_level) * np.where(scores.mean(axis=1) > 0.5, 1, -1) / (stage + 1)
            modules.append(np.where((level == module_level)[:, None], scores, np.nan))
        level = next_level
    return create_responses(pd.DataFrame(np.hstack(modules)).add_prefix("q"))
