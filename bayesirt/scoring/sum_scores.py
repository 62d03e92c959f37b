"""The joint distribution of ability and the sum score on a form, in the population of a fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage, sparse, special

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.aliases import ItemSelector, Label
from bayesirt.core.data_items import check_one_curve_per_item, find_curve_indices
from bayesirt.core.posterior import choose_draw_count
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.intervals import Columns, Interval, build_columns
from bayesirt.latent import ContinuousDistribution, CovariatePatterns, ModelData
from bayesirt.likelihood.inversion import compute_quantiles, invert_discrete_cdf
from bayesirt.likelihood.sum_scores import compute_sum_distribution
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.grid import MAX_NODES
from bayesirt.results import Fit, validate_fit
from bayesirt.validation import check_memory_limit

#: The number of draws from which the uncertainty of a statistic of sum scores is computed.
DRAW_COUNT = 400
_MAX_PATTERN_COUNT = 1000
# With more sum scores, `MAX_NODES` nodes would be farther apart than a posterior SD.
_MAX_SUM_SCORE = 15_000
# The tolerance of a distribution given ability, relative to the share of the rarest sum score.
_RELATIVE_TOLERANCE = 1e-13
_HALF_WIDTH_IN_SD, _MIN_NODE_COUNT, _MIN_NODES_PER_SD = 7.0, 96, 3


def check_sum_scores(fit: Fit, analysis: str) -> None:
    """Raise unless `fit` has ordered scores on one ability. `analysis` is the error message's subject."""
    validate_fit(fit).model.measurement.check_unidimensional()
    check_ordered_scores(fit.model, analysis)


def find_form(fit: Fit, items: ItemSelector | None, name: str) -> np.ndarray:
    """Return the curve index of each item that `items`, the argument `name`, selects."""
    form = find_curve_indices(fit.model, items)
    if not len(form):
        raise ModelError(f"`{name}` selects no items. Give item labels, a glob or a mask.")
    check_one_curve_per_item(fit.model, form, f"`{name}`")
    return form


def get_max_scores(fit: Fit) -> np.ndarray:
    return fit.model.model_data.data.max_score.astype(int)


class ScoreTables(NamedTuple):
    """The items and the populations at the quadrature nodes, under one draw."""

    nodes: np.ndarray
    #: Maps curve indices and a selection of the nodes to probabilities, as scores × items × nodes.
    compute_probabilities: Callable[[np.ndarray, np.ndarray | slice], np.ndarray]
    #: Populations × nodes. Each row sums to 1.
    weights: np.ndarray
    max_score: np.ndarray

    def iterate_joint_distributions(self, forms: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield P(sum score, node) for each form, in the only population or in one for each form."""
        items = np.unique(np.concatenate(forms))
        table = self.compute_probabilities(items, slice(None))
        for form, weights in zip(
            forms, np.broadcast_to(self.weights, (len(forms), len(self.nodes))), strict=True
        ):
            probabilities, max_score = table.take(np.searchsorted(items, form), axis=1), self.max_score[form]
            extremes = probabilities[0], probabilities[max_score, np.arange(len(form))]
            tolerance = _RELATIVE_TOLERANCE * min(factors.prod(axis=0) @ weights for factors in extremes)
            joint = compute_sum_distribution(probabilities, max_score, tolerance)
            yield np.multiply(joint, weights, out=joint)


@dataclass(frozen=True, eq=False)
class Populations:
    """One or more distributions of ability, each a mixture over the covariate patterns of a fit."""

    fit: Fit
    covariates: CovariatePatterns
    #: Populations × covariate patterns.
    pattern_weights: sparse.csr_array
    quadrature: Quadrature
    #: Unequally spaced abilities, which replace the nodes of a grid.
    thinned_nodes: np.ndarray | None = None

    @classmethod
    def from_fit(
        cls,
        fit: Fit,
        forms: Sequence[np.ndarray],
        group: Label | None = None,
        person_codes: np.ndarray | None = None,
    ) -> Self:
        """Return the population of `group`, or else one for each of `person_codes`, or else of all persons.

        The nodes are dense enough for the sum score on each of `forms`.
        """
        covariates, weights = _weight_patterns(fit, group, person_codes)
        quadrature = fit.quadrature
        if isinstance(fit.model.distribution, ContinuousDistribution):
            quadrature = _choose_grid(fit, covariates, forms)
        node_count = quadrature.node_count
        score_count = sum(int(get_max_scores(fit)[form].sum()) + 1 for form in forms)
        check_memory_limit(
            f"The distribution of {score_count:,} sum scores at {node_count:,} abilities",
            8 * score_count * node_count,
            "Select fewer items or booklets.",
        )
        longest = max((get_max_scores(fit)[form].sum() for form in forms), default=0)
        if longest > _MAX_SUM_SCORE:
            raise ModelError(
                f"A form has the highest sum score {longest:,}, and the limit is {_MAX_SUM_SCORE:,}. Select "
                "fewer items, or score each person with birt.abilities."
            )
        return cls(fit, covariates, sparse.diags_array(1 / weights.sum(axis=1)) @ weights, quadrature)

    def halve_spacing(self) -> Self:
        return replace(self, quadrature=self.quadrature.halve_spacing())

    def thin_nodes(self, forms: Sequence[np.ndarray]) -> Self:
        """Return the populations on nodes that are one posterior SD apart, if `forms` needed a large grid.

        These suffice for the distribution of the sum score.
        """
        if not isinstance(self.quadrature, Grid) or self.quadrature.size <= _MIN_NODE_COUNT:
            return self
        grid, fit = replace(self.quadrature, size=_MIN_NODE_COUNT), self.fit
        min_density = (
            _MIN_NODES_PER_SD / fit.model.distribution.compute_moments(fit.point, self.covariates)[1].min()
        )
        # The trapezoid rule is accurate only if the spacing changes smoothly.
        information = ndimage.gaussian_filter1d(_compute_information(fit, forms, grid), 2)
        position = np.cumulative_sum(
            np.sqrt(information + min_density**2) * grid.spacing, include_initial=True
        )
        if (node_count := math.ceil(position[-1])) >= self.quadrature.size:
            return self
        return replace(
            self, thinned_nodes=np.interp(np.linspace(0, position[-1], node_count), position, grid.nodes)
        )

    def compute_tables(self, draw: Values) -> ScoreTables:
        model, max_score = self.fit.model, get_max_scores(self.fit)
        if not isinstance(model.distribution, ContinuousDistribution):
            table = model.compute_node_table(draw, self._model_data, self.quadrature)
            probabilities = np.exp(table.log_table).reshape(-1, len(max_score), len(table.nodes))
            weights = self.pattern_weights @ np.exp(table.log_weights)
            return ScoreTables(
                table.nodes,
                lambda items, selection: probabilities[:, items][..., selection],
                weights,
                max_score,
            )
        assert isinstance(self.quadrature, Grid)
        nodes = self.quadrature.nodes
        weights = self.pattern_weights @ np.exp(
            model.distribution.compute_log_weights(draw, self.covariates, nodes)
        )
        if self.thinned_nodes is not None:
            log_density = [np.interp(self.thinned_nodes, nodes, np.log(row + 1e-300)) for row in weights]
            nodes = self.thinned_nodes
            weights = special.softmax(log_density + np.log(np.gradient(nodes)), axis=1)

        def compute_probabilities(items: np.ndarray, selection: np.ndarray | slice) -> np.ndarray:
            return compute_exp(model.curves.compute_log_probabilities(draw, nodes[selection], item=items)[0])

        return ScoreTables(nodes, compute_probabilities, weights, max_score)

    def compute_point_tables(self) -> ScoreTables:
        """Return the tables at the estimates."""
        tables = self.compute_tables(self.fit.point)
        if not self.fit.model.distribution.cluster_columns:
            return tables
        # The estimates of random effects are shrunk, and would understate the variance of ability.
        weights = [draw_tables.weights for draw_tables in self.iterate_tables(DRAW_COUNT)]
        return tables._replace(weights=np.mean(weights, axis=0))

    def iterate_tables(self, draw_count: int) -> Iterator[ScoreTables]:
        return map(self.compute_tables, self.fit.select_draws(draw_count))

    @cached_property
    def _model_data(self) -> ModelData:
        return ModelData(self.fit.model.model_data.data, self.covariates)


def summarise_abilities(populations: Populations, forms: Sequence[np.ndarray], interval: Interval) -> Columns:
    """Return the posterior of ability given each sum score of each form, and that score's `share`.

    `populations` has one population, or one for each form.
    """
    # Quantiles need denser nodes than moments.
    fit, populations = populations.fit, populations.halve_spacing()
    draw_count = 1 if fit.is_optimum else min(choose_draw_count(fit), fit.n_draws)
    draws = [populations.compute_point_tables()] if fit.is_optimum else populations.iterate_tables(draw_count)
    sums: list = [0.0] * 5
    for tables in draws:
        joint = np.vstack([*tables.iterate_joint_distributions(forms)])
        share, nodes = joint.sum(axis=1), tables.nodes
        posterior = joint / np.maximum(share, np.finfo(float).tiny)[:, None]
        for k, term in enumerate((nodes, share, posterior, posterior @ nodes, posterior @ nodes**2)):
            sums[k] += term / draw_count
    nodes, share, posterior, mean, mean_square = sums
    # A probability that underflows at every node leaves no posterior.
    mass = np.where(share > 0, posterior.sum(axis=1), np.nan)
    posterior, mean = np.nan_to_num(posterior / mass[:, None], nan=1 / len(nodes)), mean / mass
    if isinstance(populations.quadrature, Grid):
        bounds = compute_quantiles(posterior, nodes, interval.tails)
    else:
        order = np.argsort(nodes)
        bounds = nodes[order][[invert_discrete_cdf(posterior[:, order], tail) for tail in interval.tails]]
    sd = np.sqrt(np.maximum(mean_square / mass - mean**2, 0))
    return build_columns("ability", mean, sd, *np.where(share > 0, bounds, np.nan)) | {"share": share}


def _weight_patterns(
    fit: Fit, group: Label | None, person_codes: np.ndarray | None
) -> tuple[CovariatePatterns, sparse.csr_array]:
    """Return covariate patterns, and their unnormalised weights as populations × patterns."""
    model_data, distribution = fit.model.model_data, fit.model.distribution
    covariates, labels = model_data.covariates, distribution.design.labels
    if group is not None and group not in labels.tolist():
        raise ModelError(f"`group` {group!r} is not a group of the fit. {suggest_name(group, labels)}")
    is_selected = (
        np.ones(len(covariates.group), bool) if group is None else covariates.group == labels.get_loc(group)
    )
    if not fit.data.n_persons:
        if columns := [*distribution.predictor_columns, *distribution.cluster_columns]:
            raise ModelError(
                f"The distribution of ability depends on the persons' {format_labels(columns)}, but this fit "
                "was saved with persons=False. Use the fit that has its persons."
            )
        if is_selected.sum() > 1:
            raise ModelError(
                "This fit was saved with persons=False, so it has no group sizes. Set `group` to one of "
                f"{format_labels(labels)}."
            )
        return covariates, sparse.csr_array(is_selected[None] * 1.0)
    persons = np.flatnonzero(is_selected[covariates.codes])
    if not len(persons):
        return covariates, sparse.csr_array(is_selected[None] * 1.0)
    design, pattern = model_data.data.design, covariates.codes[persons]
    weight = (model_data.response_counts > 0) * (design.weight if design and fit.weighted else 1.0)
    # A population whose weights are all 0 is unweighted.
    weight = np.maximum(weight[persons], 1e-100)
    row = np.zeros(len(persons), int) if person_codes is None or group is not None else person_codes[persons]
    if len(covariates.group) > _MAX_PATTERN_COUNT:
        mean = distribution.compute_moments(fit.point, covariates)[0][pattern]
        sample, weight = _sample_systematically(row, mean, weight)
        data = fit.data.with_survey(None).select(persons=np.isin(range(fit.data.n_persons), persons[sample]))
        covariates = distribution.find_patterns(data)
        row, pattern = row[sample], covariates.codes
    return covariates, sparse.csr_array((weight, (row, pattern)), (row.max() + 1, len(covariates.group)))


def _sample_systematically(
    row: np.ndarray, mean: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices at equally spaced weighted quantiles of `mean` in each `row`, and their counts."""
    order = np.lexsort([mean, row])
    cumulative_share = np.cumsum((weight / np.bincount(row, weight)[row])[order])
    levels = (np.arange((row.max() + 1) * _MAX_PATTERN_COUNT) + 0.5) / _MAX_PATTERN_COUNT
    indices, counts = np.unique(order[np.searchsorted(cumulative_share, levels)], return_counts=True)
    return indices, counts.astype(float)


def _choose_grid(fit: Fit, covariates: CovariatePatterns, forms: Sequence[np.ndarray]) -> Grid:
    """Return a grid whose spacing is at most half of any posterior SD.

    The fit's grid is too coarse for a form that is longer than any person's set of items.
    """
    mean, sd = fit.model.distribution.compute_moments(fit.point, covariates)
    lower, upper = np.min(mean - _HALF_WIDTH_IN_SD * sd), np.max(mean + _HALF_WIDTH_IN_SD * sd)
    grid = Grid(float(lower), float(upper), _MIN_NODE_COUNT)
    precision = _compute_information(fit, forms, grid).max() + 1 / sd.min() ** 2
    node_count = np.clip(2 * (upper - lower) * math.sqrt(precision), _MIN_NODE_COUNT, MAX_NODES)
    return replace(grid, size=math.ceil(node_count))


def _compute_information(fit: Fit, forms: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    """Return the highest Fisher information of any form, 4·Σ(d√P/dθ)², between adjacent nodes."""
    root = np.exp(fit.model.curves.compute_log_probabilities(fit.point, grid.nodes)[0] / 2)
    information = 4 * np.sum(np.diff(root) ** 2, axis=0) / grid.spacing**2
    return np.max([information[form].sum(axis=0) for form in forms], axis=0)


def summarise_statistics(
    interval: Interval, name: str, draws: np.ndarray, optimum: np.ndarray | None
) -> Columns:
    """Return the columns of a statistic. Its estimate is `optimum`, or else the mean of `draws`."""
    return interval.summarise_draws(name, draws) | ({} if optimum is None else {name: optimum})
