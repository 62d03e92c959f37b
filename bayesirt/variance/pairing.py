"""Pairing of draws across fits, so that fits with common items have correlated item sampling errors."""

from collections.abc import Hashable

import numpy as np

from bayesirt.results import Fit
from bayesirt.variance.components import VarianceTerms


class ItemMultipliers:
    """A multiplier bootstrap over items: one standard normal for each draw and (domain, item)."""

    def __init__(self, draw_count: int, rng: np.random.Generator) -> None:
        self._draw_count, self._rng = draw_count, rng
        self._multipliers: dict[Hashable, np.ndarray] = {}

    def reorder_draws(self, draws: VarianceTerms, fit: Fit, domain: Hashable) -> VarianceTerms:
        """Permute the intercept and item variance in `draws` to match the ranks of the items' influence."""
        effect = fit.point["item_effect"]
        multipliers = np.column_stack([self._get_multiplier((domain, item)) for item in fit.data.item_ids])

        def reorder_by_influence(values: np.ndarray, influence: np.ndarray, item_share: float) -> np.ndarray:
            influence = influence - influence.mean()
            shared_score = multipliers @ influence / (np.linalg.norm(influence) or 1)
            noise = self._rng.standard_normal(self._draw_count)
            score = np.sqrt(item_share) * shared_score + np.sqrt(1 - item_share) * noise
            return np.sort(values)[score.argsort().argsort()] if influence.any() else values

        # The remaining error variance of the intercept is due to this fit's schools and pupils.
        share = min(draws.item.mean() / len(effect) / (draws.intercept.var() or np.inf), 1)
        return draws._replace(
            intercept=reorder_by_influence(draws.intercept, effect, share),
            item=reorder_by_influence(draws.item, effect**2, 1),
        )

    def _get_multiplier(self, key: Hashable) -> np.ndarray:
        if key not in self._multipliers:
            self._multipliers[key] = self._rng.standard_normal(self._draw_count)
        return self._multipliers[key]
