"""Proportions with a symmetric Dirichlet prior, parameterised by their log odds."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.parameters.graph import GraphContext, Tensor, Values
from bayesirt.parameters.independent import Independent


class DirichletLogOdds(Independent):
    """Log odds against the first label, all free or all fixed. The `prior` Beta(α, α) means Dirichlet(α)."""

    @property
    def concentration(self) -> float:
        return dict(self.prior.settings)["alpha"]

    def compute_initial_values(self, values: np.ndarray | None, with_priors: bool) -> np.ndarray:
        # Log odds are unconstrained already.
        return super().compute_initial_values(values, with_priors=False)

    def add_variable(self, context: GraphContext, add_prior: bool = True) -> Tensor:
        log_odds = super().add_variable(context, add_prior=False)
        if context.with_priors and add_prior:
            log_product = pt.special.log_softmax(log_odds, axis=0).sum()
            pm.Potential(f"{self.name}_prior", (self.get_prior_inputs(context)["alpha"] - 1) * log_product)
            pm.Potential(f"log_jacobian_{self.name}", log_product)
        return log_odds

    def build_reported_values(self, values: Tensor) -> Tensor:
        return pt.special.softmax(values, axis=0)

    def read_reported_values(self, reported: Tensor) -> Tensor:
        log_proportions = pt.log(pt.maximum(reported, 1e-300))
        return log_proportions - log_proportions[0]

    def compute_log_prior(self, values: np.ndarray, draws: Values | None = None) -> np.ndarray:
        """Return each proportion's term in the unnormalised Dirichlet log density."""
        return (self.concentration - 1) * (values - np.logaddexp.reduce(values, axis=-1, keepdims=True))

    def draw_free_values(
        self, shape: tuple[int, ...], rng: np.random.Generator, draws: Values | None = None
    ) -> np.ndarray:
        if not self.free_count:
            return np.empty((*shape, 0))
        log_proportions = np.log(rng.dirichlet(np.full(len(self.labels), self.concentration), shape))
        return log_proportions[..., 1:] - log_proportions[..., :1]
