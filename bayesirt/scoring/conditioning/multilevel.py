"""A regression of person-level terms under sampling weights, and cluster effects under cluster weights."""

import numpy as np

from bayesirt.scoring.conditioning.pools import Pool
from bayesirt.scoring.conditioning.regression import Regression

#: The score and the information that other regressions have on `effects`, each with its shape.
type GaussianSite = tuple[np.ndarray, np.ndarray]
NO_SITE: GaussianSite = np.zeros((2, 1)), np.zeros((2, 1))


class MultilevelRegression:
    """The mean terms of a pool. `fitted` covers the persons who have responses.

    Unequal weights within a small cluster would bias its effect towards its heavily weighted persons, and
    skew the residuals. The cluster effects therefore weight a cluster's persons equally. The shift that this
    causes in all of them is absorbed by a separate intercept, which the fitted values exclude.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool, person_count = pool, len(pool.members)
        self._persons = Regression(pool.terms.mean, pool.weight, person_count)
        self._clusters = Regression(pool.terms.clusters, pool.cluster_weight, person_count)
        #: A parameter expansion of the cluster effects, which the caller may draw.
        self.cluster_multiplier = 1.0

    @property
    def cluster_effects(self) -> np.ndarray:
        return self.cluster_multiplier * (self._clusters.fitted - self._clusters.intercept)

    @property
    def effects(self) -> np.ndarray:
        """The sums of the person-level terms and of the cluster terms, as 2 × persons."""
        return np.stack([self._persons.fitted, self.cluster_effects])

    @property
    def fitted(self) -> np.ndarray:
        return self._persons.fitted + self.cluster_effects

    def run_sweep(
        self, residual: np.ndarray, precision: np.ndarray | float, site: GaussianSite = NO_SITE
    ) -> None:
        """Run one sweep. `residual` is the response minus `fitted`; `precision` excludes the weights."""
        pool, clusters, score, total = self._pool, self._clusters, site[0], precision + site[1]
        if pool.terms.clusters:
            response, multiplier = residual + self.cluster_effects, self.cluster_multiplier
            combined = (precision * residual + score[1]) / (multiplier * total[1]) - clusters.intercept
            clusters.run_sweep(combined, multiplier**2 * pool.cluster_weight * total[1], pool.rng)
            residual = response - self.cluster_effects
        self._persons.run_sweep(
            (precision * residual + score[0]) / total[0], pool.weight * total[0], pool.rng
        )

    def predict_values(self) -> np.ndarray:
        """Return the fitted values of all persons, with or without responses."""
        return self.predict_effects().sum(axis=0)

    def predict_effects(self) -> np.ndarray:
        """Return `effects` for all persons."""
        unscaled = self._clusters.predict_values() - self._clusters.intercept
        return np.stack([self._persons.predict_values(), self.cluster_multiplier * unscaled])
