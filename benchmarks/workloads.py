"""Simulated response files of the sizes that users bring."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit

type Rng = np.random.Generator


def draw_booklet_mask(
    rng: Rng, shape: tuple[int, int], clusters: int, clusters_per_booklet: int
) -> np.ndarray:
    """Return a mask of administered items, in adjacent clusters. A fifth of the persons omit the last few."""
    n_persons, n_items = shape
    offset = np.arange(n_items) * clusters // n_items - rng.integers(clusters, size=(n_persons, 1))
    is_administered = offset % clusters < clusters_per_booklet
    missed = rng.integers(1, 6, (n_persons, 1)) * (rng.random((n_persons, 1)) < 0.2)
    return is_administered & (
        is_administered.cumsum(axis=1) <= is_administered.sum(axis=1, keepdims=True) - missed
    )


def draw_responses(
    rng: Rng, probability: np.ndarray, is_administered: np.ndarray | bool = True
) -> pd.DataFrame:
    """Items are named i1, i2, ..."""
    scores = np.where(is_administered, rng.random(probability.shape) < probability, np.nan)
    return pd.DataFrame(scores, columns=[f"i{k}" for k in range(1, scores.shape[1] + 1)])


def simulate_logistic(
    rng: Rng, shape: tuple[int, int], booklets: bool = False, guessing: bool = False
) -> pd.DataFrame:
    slope, difficulty = rng.lognormal(0.1, 0.3, shape[1]), rng.normal(size=shape[1])
    asymptote = rng.beta(4, 16, shape[1]) * guessing
    probability = asymptote + (1 - asymptote) * expit(slope * (rng.normal(size=(shape[0], 1)) - difficulty))
    return draw_responses(rng, probability, draw_booklet_mask(rng, shape, 7, 2) if booklets else True)


def simulate_schools(rng: Rng, n_pupils: int, n_schools: int, n_items: int = 309) -> pd.DataFrame:
    school = rng.integers(n_schools, size=n_pupils)
    ability = rng.normal(rng.normal(0, 0.7, n_schools)[school], 0.9)
    probability = expit(ability[:, None] + rng.normal(0.3, 1.3, n_items))
    return draw_responses(rng, probability, draw_booklet_mask(rng, probability.shape, 17, 3)).assign(
        school=school
    )


def simulate_four_classes(rng: Rng) -> pd.DataFrame:
    location = rng.choice([-1.9, -0.6, 0.6, 1.9], 13_897, p=[0.1, 0.35, 0.38, 0.17])
    probability = expit(location[:, None] + rng.normal(1, 1, 31))
    return draw_responses(rng, probability, draw_booklet_mask(rng, probability.shape, 1, 1))


def simulate_adaptive_test(rng: Rng, n_persons: int, n_items: int, test_length: int) -> pd.DataFrame:
    """Each item is drawn from those whose difficulty is near the person's current estimate."""
    slope, difficulty = rng.lognormal(0.1, 0.3, n_items), np.sort(rng.normal(size=n_items))
    ability, estimate, precision = rng.normal(size=n_persons), np.zeros(n_persons), np.ones(n_persons)
    scores, persons = np.full((n_persons, n_items), np.nan, np.float32), np.arange(n_persons)
    for _ in range(test_length):
        item, is_repeat = np.zeros(n_persons, int), np.ones(n_persons, bool)
        while is_repeat.any():
            target = rng.normal(estimate[is_repeat], 0.5)
            rank = np.searchsorted(difficulty, target) + rng.integers(-20, 20, len(target))
            item[is_repeat] = n_items - 1 - np.abs(n_items - 1 - np.abs(rank))
            is_repeat = ~np.isnan(scores[persons, item])
        scores[persons, item] = rng.random(n_persons) < expit(slope[item] * (ability - difficulty[item]))
        expected = expit(slope[item] * (estimate - difficulty[item]))
        precision += slope[item] ** 2 * expected * (1 - expected)
        estimate += slope[item] * (scores[persons, item] - expected) / precision
    return pd.DataFrame(scores, columns=[f"i{k}" for k in range(1, n_items + 1)])


def simulate_sliders(rng: Rng, shape: tuple[int, int], category_count: int) -> pd.DataFrame:
    """Graded responses, with every category observed."""
    latent = rng.lognormal(0.4, 0.2, shape[1]) * rng.normal(size=(shape[0], 1)) + rng.logistic(size=shape)
    shares = 0.3 / category_count + 0.7 * rng.dirichlet(np.full(category_count, 5), shape[1])
    quantiles = (latent.argsort(axis=0).argsort(axis=0) + 0.5) / shape[0]
    scores = (quantiles[..., None] > shares.cumsum(axis=1)).sum(axis=2)
    return pd.DataFrame(scores, columns=[f"i{k}" for k in range(1, shape[1] + 1)])


WORKLOADS: dict[str, Callable[[Rng], pd.DataFrame]] = {
    "classroom": lambda rng: simulate_logistic(rng, (2_000, 30)),
    "calibration": lambda rng: simulate_logistic(rng, (13_000, 101), booklets=True),
    "guessing": lambda rng: simulate_logistic(rng, (13_000, 101), booklets=True, guessing=True),
    "census": lambda rng: simulate_logistic(rng, (100_000, 40)),
    "country": lambda rng: simulate_schools(rng, 6_800, 290),
    "largest_country": lambda rng: simulate_schools(rng, 35_900, 1_089),
    "classes": simulate_four_classes,
    "wide": lambda rng: simulate_logistic(rng, (50, 1_400)),
    "wide_rasch": lambda rng: simulate_logistic(rng, (50, 1_400)),
    "leaderboard": lambda rng: simulate_logistic(rng, (100, 50_000)),
    "adaptive": lambda rng: simulate_adaptive_test(rng, 20_000, 3_000, 20),
    "slider": lambda rng: simulate_sliders(rng, (2_000, 10), 101),
}


def create_workload(name: str, seed: int) -> pd.DataFrame:
    return WORKLOADS[name](np.random.default_rng(seed))
