"""The posterior of each person's ability or class, which is the person-level input of every analysis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, Self

import numpy as np

from bayesirt.core.model import LatentVariableModel
from bayesirt.data import Responses
from bayesirt.latent import ContinuousDistribution, ModelData
from bayesirt.likelihood import Plan
from bayesirt.likelihood.inversion import Rows, compute_quantiles, invert_discrete_cdf, invert_patterns
from bayesirt.parallel import limit_blas_threads
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid, NodeTable, Quadrature
from bayesirt.quadrature.grid import build_default_grid, choose_ability_grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid


class FittedModel(Protocol):
    """The part of a `Fit` that a posterior depends on."""

    @property
    def model(self) -> LatentVariableModel: ...

    @property
    def point(self) -> Values: ...

    @property
    def quadrature(self) -> Quadrature: ...

    def get_model_data(self, data: Responses | None) -> ModelData: ...


@dataclass(frozen=True, eq=False)
class LatentPosterior:
    """A posterior on discrete nodes, averaged over `draws` of the parameters. It is evaluated lazily.

    Arrays have a row for each response pattern, unless a method says otherwise. `model_data.plan.pattern`
    maps persons to these. The nodes of each class are consecutive, and may differ between draws.
    """

    model: LatentVariableModel
    model_data: ModelData
    quadrature: Quadrature
    draws: Sequence[Values]

    def with_draw(self, draw: Values) -> Self:
        return replace(self, draws=[draw])

    @cached_property
    def tables(self) -> NodeTable:
        """The kernel's arguments. `draws` must have exactly one element."""
        (draw,) = self.draws
        return self.model.compute_node_table(draw, self.model_data, self.quadrature)

    @cached_property
    def _kernel_arguments(self) -> tuple[Plan, NodeTable]:
        """A plan and its tables, which need not have a row for each score and item."""
        if isinstance(self.quadrature, InterpolatedGrid):
            (draw,) = self.draws
            return self.quadrature.compute_pattern_table(self.model.build_integrand(draw, self.model_data))
        return self.model_data.plan, self.tables

    @property
    def nodes(self) -> np.ndarray:
        """The ability at each node, averaged over the draws."""
        return sum(
            (posterior.tables.nodes / len(self.draws) for posterior in self._split_draws()), np.zeros(1)
        )

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Patterns × nodes."""
        total = None
        for posterior in self._split_draws():
            total = compute_node_posterior(*posterior._kernel_arguments, add_to=total)[0]
        assert total is not None
        if len(self.draws) > 1:
            total /= len(self.draws)
        return total

    def compute_class_probabilities(self) -> np.ndarray:
        """Return patterns × classes."""
        return self._split_classes(self.probabilities).sum(axis=2)

    def compute_class_priors(self) -> np.ndarray:
        """Return the probabilities before any response, as covariate patterns × classes."""
        return self._split_classes(np.exp(self.tables.log_weights)).sum(axis=2)

    def compute_loglik(self) -> np.ndarray:
        """Return the marginal log-likelihoods, for one or several abilities.

        `draws` must have one element.
        """
        (draw,) = self.draws
        return self.model.compute_pattern_loglik(draw, self.quadrature, self.model_data)

    def compute_expected_counts(self) -> np.ndarray:
        """Return the weighted expected counts as scores × items × nodes. `draws` must have one element."""
        counts = self.model_data.plan.compute_expected_counts(*self.tables[1:])
        return counts.reshape(-1, self.model_data.data.n_items, counts.shape[-1])

    def compute_expected_sizes(self) -> np.ndarray:
        """Return the weighted sums of the posteriors as covariate patterns × nodes, for a single draw."""
        plan, tables = self._kernel_arguments
        return plan.compute_loglik_and_counts(*tables[1:])[2]

    def summarise_abilities(self, quantile_levels: Sequence[float]) -> np.ndarray:
        """Return a row of means, a row of SDs, and a row of quantiles for each of `quantile_levels`."""
        sums: list = [0.0] * 4
        for posterior in self._split_draws():
            nodes, probabilities = posterior.tables.nodes, posterior.probabilities
            for k, term in enumerate((nodes, probabilities, probabilities @ nodes, probabilities @ nodes**2)):
                sums[k] += term / len(self.draws)
        nodes, probabilities, mean, mean_square = sums
        order = np.argsort(nodes)
        quantiles = (
            nodes[order][invert_discrete_cdf(probabilities[:, order], level)] for level in quantile_levels
        )
        return np.vstack([mean, np.sqrt(np.maximum(mean_square - mean**2, 0)), *quantiles])

    def draw_abilities(self, rng: np.random.Generator) -> np.ndarray:
        """Draw an ability for each person. `draws` must have one element."""
        pattern = self.model_data.plan.pattern
        return self.tables.nodes[invert_discrete_cdf(self.probabilities[pattern], rng.random(len(pattern)))]

    def draw_within_classes(self, class_index: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As `draw_abilities`, given each person's `class_index`."""
        probabilities = self._split_classes(self.probabilities)[self.model_data.plan.pattern, class_index]
        node_index = invert_discrete_cdf(probabilities, rng.random(len(class_index)))
        return self._split_classes(self.tables.nodes)[class_index, node_index]

    def _split_draws(self) -> Iterable[Self]:
        return [self] if len(self.draws) == 1 else map(self.with_draw, self.draws)

    def _split_classes(self, by_node: np.ndarray) -> np.ndarray:
        class_count = max(len(self.model.distribution.class_labels), 1)
        return by_node.reshape(*by_node.shape[:-1], class_count, by_node.shape[-1] // class_count)


@dataclass(frozen=True, eq=False)
class GridPosterior(LatentPosterior):
    """The posterior of a continuous ability, whose quantiles and draws are interpolated between nodes."""

    quadrature: Grid

    @property
    def nodes(self) -> np.ndarray:
        return self.quadrature.nodes

    def summarise_abilities(self, quantile_levels: Sequence[float]) -> np.ndarray:
        nodes, plan = self.nodes, self.model_data.plan
        # With a single draw, posteriors are computed by chunk of patterns, which limits memory use.
        read_rows = self._build_row_reader() if len(self.draws) == 1 else self.probabilities.__getitem__

        def summarise_chunk(chunk: slice) -> np.ndarray:
            probabilities = read_rows(chunk)
            mean = probabilities @ nodes
            sd = np.sqrt(np.maximum(probabilities @ nodes**2 - mean**2, 0))
            return np.vstack([mean, sd, compute_quantiles(probabilities, nodes, quantile_levels)])

        with limit_blas_threads():
            return np.hstack(plan.map_chunks(summarise_chunk, len(nodes)))

    def draw_abilities(self, rng: np.random.Generator) -> np.ndarray:
        plan = self.model_data.plan
        return invert_patterns(plan, self._build_row_reader(), self.nodes, rng.random(len(plan.pattern)))

    def _build_row_reader(self) -> Rows:
        plan, tables = self._kernel_arguments
        return partial(plan.compute_posteriors, *tables[1:])


def compute_latent_posterior(
    fit: FittedModel,
    data: Responses | ModelData | None = None,
    draws: Sequence[Values] | None = None,
    *,
    quadrature: Quadrature | None = None,
) -> LatentPosterior:
    """Return the posterior of `data` under `draws`: by default, of the fitted persons at the estimates.

    The default `quadrature` is the fit's rule, refined until individual posteriors are accurate.
    """
    model, model_data = fit.model, data if isinstance(data, ModelData) else fit.get_model_data(data)
    if quadrature is None:
        integrand, is_new_data = (
            model.build_integrand(fit.point, model_data),
            model_data is not model.model_data,
        )
        quadrature = fit.quadrature
        # One continuous ability is scored on a grid, whichever rule it was fitted with.
        if isinstance(model.distribution, ContinuousDistribution) and not isinstance(quadrature, Grid):
            quadrature = choose_ability_grid(integrand, build_default_grid(model_data.data).spacing)
        quadrature = quadrature.refine_for_scoring(integrand, is_new_data)
    draws = [fit.point] if draws is None else draws
    if isinstance(quadrature, Grid):
        return GridPosterior(model, model_data, quadrature, draws)
    return LatentPosterior(model, model_data, quadrature, draws)


def choose_draw_count(fit: FittedModel) -> int:
    """Return the number of draws to average over, which decreases with the median respondents per item."""
    respondent_count = np.median(fit.model.model_data.data.category_counts.sum(axis=1))
    return int(np.clip(400_000 / max(respondent_count, 1), 16, 200))


def compute_node_posterior(
    plan: Plan, tables: NodeTable, add_to: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior as patterns × nodes, added to `add_to` in place, and the log-likelihoods."""
    posterior = np.zeros((len(plan.group), len(tables.nodes))) if add_to is None else add_to
    return posterior, plan.compute_loglik(tables.log_table, tables.log_weights, add_to=posterior)


def compute_likelihoods(
    model: LatentVariableModel, plan: Plan, draw: Values, nodes: np.ndarray
) -> np.ndarray:
    """Return each pattern's likelihood at `nodes`, normalised to sum to 1."""
    likelihoods = np.zeros((len(plan.group), len(nodes)))
    plan.compute_loglik(model.measurement.compute_log_table(draw, nodes), None, add_to=likelihoods)
    return likelihoods
