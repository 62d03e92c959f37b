"""The responses and weights that a diagnostic evaluates, split by group."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.core.data_items import get_item_indices, get_item_split
from bayesirt.core.posterior import compute_latent_posterior, compute_node_posterior
from bayesirt.data import Cells, Responses
from bayesirt.diagnostics.chunks import Booklets
from bayesirt.diagnostics.pair_sums import average_cell_curves
from bayesirt.errors import DataError, format_labels
from bayesirt.intervals import Columns, Interval
from bayesirt.latent.model_data import ModelData
from bayesirt.likelihood import Plan
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid, NodeTable, Quadrature
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.optimization import check_convergence

_GRADIENT_TOLERANCE = 1e-3
_NODES_PER_KNOT, _MIN_COARSE_NODE_COUNT = 2, 80


def divide_or_nan(numerator: Any, denominator: Any) -> np.ndarray:
    """Return `numerator` / `denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


@dataclass(frozen=True, eq=False)
class GroupData:
    """The persons at `rows` of a sample. Their weights sum to their effective number.

    `covariate_patterns` lists their covariate patterns, and each person's `prior_index` indexes it.
    `log_weight_offset` is added to the log weights of the nodes. A replicate at given abilities keeps the
    data's scores in `source_score`, and has each person's node in `prior_index`.
    `imputed_total` is each person's drawn score on the items that were not administered.
    """

    rows: np.ndarray
    cells: Cells
    weight: np.ndarray
    covariate_patterns: np.ndarray
    prior_index: np.ndarray
    plan: Plan
    booklets: Booklets
    log_weight_offset: np.ndarray | None = None
    source_score: np.ndarray | None = None
    imputed_total: np.ndarray | int = 0

    @classmethod
    def from_model_data(cls, model_data: ModelData, rows: np.ndarray | None = None) -> Self:
        data, codes = model_data.data, model_data.covariates.codes
        if rows is None:
            rows, cells, plan = np.arange(data.n_persons), data.cells, model_data.plan
            covariate_patterns, prior_index = np.arange(len(model_data.covariates.group)), codes
        else:
            cells = Cells.from_sparse(data.cells.to_sparse(data.n_items)[rows])
            covariate_patterns, prior_index = np.unique(codes[rows], return_inverse=True)
            plan = Plan.from_responses(*cells, prior_index, (int(data.max_score.max()) + 1, data.n_items))
        weight, booklets = model_data.weight[rows], Booklets(cells.start, cells.item, data.n_items)
        scale = weight.sum() / (weight @ weight) if weight.any() else 0.0
        return cls(rows, cells, weight, covariate_patterns, prior_index, plan, booklets).with_weights(
            weight * scale
        )

    def with_weights(self, weight: np.ndarray) -> Self:
        pattern_weights = np.bincount(self.plan.pattern, weight, len(self.plan.group)).astype(float)
        return replace(self, weight=weight, plan=replace(self.plan, weight=pattern_weights))

    def with_scores(self, score: np.ndarray) -> Self:
        """Replace the scores in the same cells. They are evaluated once, so the plan shares no products."""
        factors = score * np.int32(self.booklets.n_items) + self.cells.item
        person_arrays = self.prior_index.astype(np.int32), self.weight, np.arange(len(self.rows))
        plan = Plan(np.empty((0, 2), np.int32), self.cells.start.copy(), factors, *person_arrays)
        return replace(self, cells=self.cells._replace(score=score), plan=plan)

    def select_tables(self, tables: NodeTable) -> NodeTable:
        """The sample's tables, with this group's ability distributions."""
        log_weights = tables.log_weights[self.covariate_patterns]
        if self.log_weight_offset is not None:
            log_weights = log_softmax(log_weights + self.log_weight_offset, axis=1)
        return tables._replace(log_weights=log_weights)

    def compute_posterior(self, tables: NodeTable) -> np.ndarray:
        """The posterior of ability, as patterns × nodes."""
        return compute_node_posterior(self.plan, tables)[0]

    def average_curves(self, tables: NodeTable, curves: np.ndarray) -> np.ndarray:
        """Return the posterior means of `curves`, which is layers × items × nodes, as cells × layers."""
        if self.source_score is not None:
            indices = self.cells.item * np.int64(curves.shape[2]) + self.repeat_by_cell(self.prior_index)
            return curves.reshape(len(curves), -1).T.take(indices, axis=0)
        return average_cell_curves(*self.cells[:2], self.plan.pattern, self.compute_posterior(tables), curves)

    def reshape_by_item(self, values: np.ndarray) -> np.ndarray:
        """Reshape the kernel's rows to scores × items × nodes."""
        return values.reshape(-1, self.booklets.n_items, values.shape[-1])

    def compute_probabilities(self, tables: NodeTable) -> np.ndarray:
        """The probability of each score at each node: scores × items × nodes."""
        return compute_exp(self.reshape_by_item(tables.log_table))

    def compute_expected_counts(self, tables: NodeTable) -> np.ndarray:
        """The expected count of each score at each node: scores × items × nodes."""
        if self.source_score is None:
            return self.reshape_by_item(
                self.plan.compute_expected_counts(tables.log_table, tables.log_weights)
            )
        indices = self.plan.factors * np.int64(len(tables.nodes)) + self.repeat_by_cell(self.prior_index)
        counts = np.bincount(indices, self.repeat_by_cell(self.weight), tables.log_table.size)
        return self.reshape_by_item(counts.reshape(tables.log_table.shape))

    def sum_by_item(self, person_values: np.ndarray) -> np.ndarray:
        """For each item, the sum of `person_values` over its respondents."""
        return np.bincount(self.cells.item, self.repeat_by_cell(person_values), self.booklets.n_items)

    def count_respondents(self) -> tuple[np.ndarray, np.ndarray]:
        """`count_weighted_respondents` for each item."""
        return count_weighted_respondents(self.weight, self.sum_by_item)

    def fit_ability_distribution(self, tables: NodeTable, partition: np.ndarray) -> Self:
        """Estimate a mean and SD for each set of covariate patterns in `partition`, with the items fixed.

        A quadratic in ability is added to the log weights. It shifts and scales a normal distribution, and
        also applies to any other nodes.
        """
        nodes, log_table, log_weights = self.select_tables(tables)
        plan, total_weight, partition = (
            self.plan,
            self.weight.sum(),
            pd.factorize(partition[self.covariate_patterns])[0],
        )
        prior_weights = np.bincount(plan.group, plan.weight, len(log_weights))
        mean, sd = compute_moments(nodes, prior_weights @ np.exp(log_weights))
        if not sd > 0:
            return self
        powers = np.stack([(nodes - mean) / sd, ((nodes - mean) / sd) ** 2 / 2])

        def compute_offset(x: np.ndarray) -> np.ndarray:
            return (x.reshape(-1, 2) @ powers)[partition]

        def compute_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            log_prior = log_softmax(log_weights + compute_offset(x), axis=1)
            posterior, pattern_loglik = compute_node_posterior(plan, NodeTable(nodes, log_table, log_prior))
            loglik = plan.weight @ pattern_loglik
            moment_residuals = (
                posterior @ powers.T - (np.exp(log_prior) @ powers.T)[plan.group]
            ).T * plan.weight
            gradient = np.column_stack(
                [
                    np.bincount(partition[plan.group], residual, partition.max() + 1)
                    for residual in moment_residuals
                ]
            )
            # A standard normal prior shrinks small groups towards the fitted distribution.
            return (x @ x / 2 - loglik) / total_weight, (x - gradient.ravel()) / total_weight

        result = minimize(compute_loss, np.zeros(2 * partition.max() + 2), jac=True)
        check_convergence(result, result.jac, _GRADIENT_TOLERANCE, "a group's mean and SD")
        return replace(self, log_weight_offset=compute_offset(result.x))

    def repeat_by_cell(self, person_values: np.ndarray) -> np.ndarray:
        return np.repeat(person_values, np.diff(self.cells.start))


def count_weighted_respondents(
    weight: np.ndarray, sum_weights: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts of respondents with positive `weight`, and Kish's effective sizes."""
    count = sum_weights(1.0 * (weight > 0))
    is_unweighted = np.isin(weight, (0, 1)).all()
    size = count if is_unweighted else divide_or_nan(sum_weights(weight) ** 2, sum_weights(weight**2))
    return count.round().astype(int), size


def is_long_test(fit: Fit) -> bool:
    return isinstance(fit.quadrature, InterpolatedGrid)


def coarsen_quadrature(quadrature: Quadrature) -> Quadrature:
    """Return nodes that resolve the curves, but not the narrow posteriors of a long test.

    They suffice for statistics of single items or pairs.
    """
    if not isinstance(quadrature, InterpolatedGrid):
        return quadrature
    node_count = max(_NODES_PER_KNOT * quadrature.knot_count, _MIN_COARSE_NODE_COUNT)
    return Grid(quadrature.lower, quadrature.upper, min(quadrature.size, node_count))


def compute_moments(nodes: np.ndarray, mass: np.ndarray) -> tuple[float, float]:
    """The mean and SD of a distribution on the nodes."""
    mean = divide_or_nan(mass @ nodes, mass.sum())
    return float(mean), float(np.sqrt(divide_or_nan(mass @ (nodes - mean) ** 2, mass.sum())))


@dataclass(frozen=True, eq=False)
class Groups:
    """A fit's persons, split by group. Without a grouping there is one group, and `labels` is None."""

    fit: Fit
    model_data: ModelData
    quadrature: Quadrature
    labels: pd.Index | None
    group_data: list[GroupData]
    #: The person columns that define the groups.
    columns: tuple[Any, ...] = ()

    @classmethod
    def from_fit(
        cls,
        fit: Fit,
        by: Any = None,
        data: Responses | None = None,
        fit_distributions: bool = True,
        may_coarsen: bool = False,
    ) -> Self:
        """`fit_distributions` estimates the ability distributions of new persons and unmodelled groups.

        `may_coarsen` applies `coarsen_quadrature`.
        """
        model_data = validate_fit(fit).get_model_data(data)
        if not model_data.data.n_responses:
            raise DataError("There are no responses to check.")
        is_new_data = model_data is not fit.model.model_data
        posterior = compute_latent_posterior(
            fit, model_data, quadrature=None if is_new_data else fit.quadrature
        )
        if may_coarsen:
            posterior = replace(posterior, quadrature=coarsen_quadrature(posterior.quadrature))

        def adjust_distributions(group_data: list[GroupData], is_unmodelled: bool) -> list[GroupData]:
            if not fit_distributions or not (is_unmodelled or is_new_data):
                return group_data
            partition = model_data.covariates.group * is_new_data
            return [group.fit_ability_distribution(posterior.tables, partition) for group in group_data]

        if by is None:
            return cls(
                fit,
                model_data,
                posterior.quadrature,
                None,
                adjust_distributions([GroupData.from_model_data(model_data)], is_unmodelled=False),
            )
        columns, (codes, labels) = model_data.data.columns(by), model_data.data.grouping(by)
        if len(labels) < 2:
            raise DataError(
                f"{format_labels(columns)} has the single value {format_labels(labels)}, so there are no "
                "groups to compare. Choose another column."
            )
        if (is_empty := np.bincount(codes, model_data.weight) == 0).any():
            raise DataError(
                f"The groups {format_labels(labels[is_empty])} have no responses, or zero weight. Exclude "
                "them."
            )
        group_data = [
            GroupData.from_model_data(model_data, np.flatnonzero(codes == code))
            for code in range(len(labels))
        ]
        modelled_columns = {*fit.model.distribution.group_columns, *fit.model.distribution.cluster_columns}
        group_data = adjust_distributions(group_data, is_unmodelled=not set(columns) <= modelled_columns)
        return cls(fit, model_data, posterior.quadrature, labels.rename("group"), group_data, tuple(columns))

    def compute_tables(self, draw: Values | None = None) -> list[NodeTable]:
        """Each group's tables at `draw`, or by default at the point estimates."""
        tables = self.fit.model.compute_node_table(
            self.fit.point if draw is None else draw, self.model_data, self.quadrature
        )
        return [group.select_tables(tables) for group in self.group_data]

    def count_respondents(self) -> tuple[np.ndarray, np.ndarray]:
        """`GroupData.count_respondents`, with a row for each group."""
        respondent_count, effective_count = zip(
            *(group.count_respondents() for group in self.group_data), strict=True
        )
        return np.array(respondent_count), np.array(effective_count)

    def merge_curves(self, group: GroupData) -> GroupData:
        """Return `group` with its cells on the items of the data, for statistics that need no curves."""
        if self._membership is None:
            return group
        item = get_item_indices(self.fit.model).astype(group.cells.item.dtype)[group.cells.item]
        booklets = Booklets(group.cells.start, item, self.fit.data.n_items)
        return replace(group, cells=group.cells._replace(item=item), booklets=booklets)

    def sum_curves(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        """Sum `values` over the curves of each item of the data, which lie along `axis`."""
        if self._membership is None:
            return values
        rows = np.moveaxis(values, axis, 0)
        return np.moveaxis(
            (self._membership @ rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:]), 0, axis
        )

    @cached_property
    def _membership(self) -> sparse.csc_array | None:
        if (split := get_item_split(self.fit.model)) is None:
            return None
        return sparse.eye_array(self.fit.data.n_items, format="csc")[:, split.item_indices]

    def draw_weight_perturbation(self, rng: np.random.Generator) -> np.ndarray:
        return draw_weight_perturbation(self.model_data, rng)

    def build_table(
        self,
        columns: Mapping[str, np.ndarray],
        index: pd.Index,
        interval: Interval,
        is_evaluated: np.ndarray | None = None,
        **attrs: Any,
    ) -> pd.DataFrame:
        """A table by `index`, or by group and `index`, from columns with a row for each group.

        With the mask `is_evaluated`, a column may cover only those rows of `index`, and gets NaN or False.
        """
        if self.labels is not None:
            inner = index if isinstance(index, pd.MultiIndex) else pd.MultiIndex.from_arrays([index])
            outer = pd.MultiIndex.from_arrays([self.labels])
            index = pd.MultiIndex(
                [*outer.levels, *inner.levels],
                [outer.codes[0].repeat(len(inner)), *(np.tile(codes, len(outer)) for codes in inner.codes)],
                names=["group", *index.names],
            )
            attrs["by"] = list(self.columns)
        table = interval.build_table({}, index, weighted=self.model_data.is_weighted, **attrs)
        for name, values in columns.items():
            column = np.ravel(values)
            if is_evaluated is not None and len(column) < len(index):
                column = np.full(len(index), False if values.dtype == bool else np.nan)
                column[np.resize(is_evaluated, len(index))] = values.ravel()
            table[name] = column
        return table

    def label_values(self, values: np.ndarray) -> Any:
        """Format one value per group for `attrs`: a scalar without grouping, otherwise a dict by label."""
        return values.item() if self.labels is None else dict(zip(self.labels, values.tolist(), strict=True))


def draw_weight_perturbation(model_data: ModelData, rng: np.random.Generator) -> np.ndarray:
    """Draw relative weight perturbations, under which a total has its sampling variance."""
    design = model_data.data.design if model_data.has_survey else None
    if design is None:
        return rng.standard_normal(model_data.data.n_persons)
    return np.nan_to_num(divide_or_nan(design.draw_weight_perturbation(rng), design.weight))


def stack_columns(group_columns: list[Columns]) -> Columns:
    """Stack each statistic into an array with a row for each group."""
    if len(group_columns) == 1:
        return {name: np.asarray(values)[None] for name, values in group_columns[0].items()}
    return {name: np.array([columns[name] for columns in group_columns]) for name in group_columns[0]}
