"""Gibbs sampling of latent classes and of their conditional shares, with the items fixed."""

import numpy as np
from scipy.special import ndtr, ndtri

from bayesirt.likelihood.inversion import invert_discrete_cdf
from bayesirt.scoring.conditioning.abilities import Draw
from bayesirt.scoring.conditioning.multilevel import MultilevelRegression
from bayesirt.scoring.conditioning.pools import Pool

_THINNING, _BURN_IN = 24, 96
_MIN_PROBABILITY = 1e-12


class ClassSampler:
    """A sequential probit regression: a person is in the first class whose latent response is below 0."""

    def __init__(self, pool: Pool, class_count: int) -> None:
        self._pool, self._sweep_count = pool, _BURN_IN
        self._regressions = [MultilevelRegression(pool) for _ in range(class_count - 1)]

    def draw_values(self, likelihood: np.ndarray, base_shares: np.ndarray) -> Draw:
        """Return class indices. Arguments are persons × classes, and priors centre on `base_shares`."""
        weight, rng, tested = self._pool.weight, self._pool.rng, slice(self._pool.tested_count)
        likelihood, base_shares = likelihood[self._pool.members], base_shares[self._pool.members]
        remaining = np.cumsum(base_shares[:, ::-1] + _MIN_PROBABILITY, axis=1)[:, ::-1]
        offset = ndtri(np.clip(remaining[:, 1:] / remaining[:, :-1], 1e-4, 1 - 1e-4))
        stage = np.arange(len(self._regressions))
        for _ in range(self._sweep_count if len(weight) else 0):
            pass_probability = ndtr(
                offset[tested] + np.column_stack([model.fitted for model in self._regressions])
            )
            class_index = invert_discrete_cdf(
                likelihood[tested] * _compute_shares(pass_probability), rng.random(len(weight))
            )
            # The residual is standard normal, truncated at each stage up to the person's `class_index`.
            lower = np.where(stage < class_index[:, None], 1 - pass_probability, 0)
            upper = np.where(stage == class_index[:, None], 1 - pass_probability, 1)
            residual = ndtri(rng.uniform(lower, upper).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
            for model, column in zip(self._regressions, residual.T, strict=True):
                model.run_sweep(column, 1.0)
        self._sweep_count = _THINNING
        shares = _compute_shares(
            ndtr(offset + np.column_stack([model.predict_values() for model in self._regressions]))
        )
        return draw_classes(likelihood * shares, shares, rng)


def draw_classes(posterior: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> Draw:
    """Return a class for each row of `posterior`, and its standardised residual under the prior `shares`."""
    class_index, index = (
        invert_discrete_cdf(posterior, rng.random(len(posterior))),
        np.arange(shares.shape[1]),
    )
    mean = shares @ index
    return Draw(class_index, (class_index - mean) / np.sqrt(np.maximum(shares @ index**2 - mean**2, 0.01)))


def _compute_shares(pass_probability: np.ndarray) -> np.ndarray:
    """Convert the probabilities of passing each stage to class probabilities."""
    survival_probability = np.cumulative_prod(pass_probability, axis=1, include_initial=True)
    return np.maximum(-np.diff(survival_probability, axis=1, append=0), _MIN_PROBABILITY)
