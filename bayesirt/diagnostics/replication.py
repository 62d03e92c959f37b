"""Posterior predictive checks: a statistic of the observed responses, compared with simulated responses.

Only running sums are kept, so memory does not grow with the number of draws.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt._backend.ufuncs import compute_exp
from bayesirt.diagnostics.accumulators import RunningMoments, TailCounts
from bayesirt.diagnostics.groups import GroupData, Groups, stack_columns
from bayesirt.errors import ModelError
from bayesirt.families.curves import UNREACHABLE_INTERCEPT
from bayesirt.intervals import Columns
from bayesirt.parallel import limit_blas_threads, map_parallel_lazily
from bayesirt.progress import track_progress
from bayesirt.quadrature import NodeTable
from bayesirt.results import Fit
from bayesirt.validation import validate_request_size

type StatisticFunction = Callable[[GroupData, NodeTable], Columns]
#: "marginal" replicates require randomly assigned booklets. "conditional" and "completed" are valid under any
#: routing or stopping rule.
type Replication = Literal["marginal", "conditional", "completed"]

DEFAULT_DRAW_COUNT = 200
#: A statistic is flagged if its p-value is below this level.
SIGNIFICANCE_LEVEL = 0.05
# With fewer draws, no two-sided p-value can be below `SIGNIFICANCE_LEVEL`.
_MIN_DRAW_COUNT = 40
# The scale of a weight perturbation, within which a statistic is approximately linear in the weights.
_FINITE_DIFFERENCE_STEP = 1e-4
# A smaller variance is the rounding error of a statistic that does not depend on the weights.
_MIN_SAMPLING_VARIANCE = 1e-20
# With fewer responses, GIL contention outweighs the speedup from threads.
_MIN_PARALLEL_RESPONSES = 100_000
_DRAW_BUFFER_SIZE = 4
_CHUNK_CELL_COUNT = 1 << 15
# With this variance, in units of the highest item score, a sum of scores is drawn from its normal
# approximation. Its mean is then more than 5 SDs from either end of its range.
_MIN_NORMAL_VARIANCE = 30


def validate_draw_count(draws: int, optional: bool = True) -> int:
    if not isinstance(draws, Integral) or not (draws >= _MIN_DRAW_COUNT or (optional and draws == 0)):
        zero_hint = ", or 0 for point estimates only" * optional
        raise ModelError(
            f"`draws` must be a whole number of at least {_MIN_DRAW_COUNT}{zero_hint}, not {draws!r}."
        )
    return validate_request_size("draws", draws, 1, minimum=0)


def get_posterior_draws(fit: Fit, draw_count: int) -> list[Columns]:
    """Return exactly `draw_count` posterior draws, repeating them cyclically if `fit` has fewer."""
    draws = fit.select_draws(draw_count)
    return [draws[k % len(draws)] for k in range(draw_count)]


def map_draws[T, R](groups: Groups, function: Callable[[T], R], inputs: Iterable[T]) -> Iterator[R]:
    """Map in parallel for large data. Draw random numbers in `inputs`, which is consumed in order."""
    if groups.model_data.data.n_responses < _MIN_PARALLEL_RESPONSES:
        return map(function, inputs)
    return map_parallel_lazily(function, inputs, _DRAW_BUFFER_SIZE)


@compile_kernel()
def draw_nodes(mass: np.ndarray, row: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return for each person p a node index drawn from ``mass[row[p]]``, by inversion at `uniform`."""
    node = np.empty(len(row), np.int64)
    for person in range(len(row)):
        node_index, remainder = 0, uniform[person] - mass[row[person], 0]
        while remainder > 0 and node_index < mass.shape[1] - 1:
            node_index += 1
            remainder -= mass[row[person], node_index]
        node[person] = node_index
    return node


@compile_kernel()
def _draw_cell_scores(
    start: np.ndarray, item: np.ndarray, node: np.ndarray, upper_tails: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    """Count the upper tails above each `uniform`, by bisection."""
    score, step_count, first_stride = np.zeros(len(item), np.int8), upper_tails.shape[1], 1
    while 2 * first_stride <= step_count:
        first_stride *= 2
    for person in range(len(node)):
        stride, node_index = first_stride, node[person]
        while stride:
            for cell in range(np.uintp(start[person]), np.uintp(start[person + 1])):
                candidate = min(score[cell] + stride, step_count)
                tail = upper_tails[node_index, np.uintp(candidate - 1), np.uintp(item[cell])]
                score[cell] += (uniform[cell] < tail) * (candidate - score[cell])
            stride //= 2
    return score


@compile_kernel()
def _draw_missing_totals(
    start: np.ndarray, item: np.ndarray, node: np.ndarray, upper_tails: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw each person's sum score on the items that were not administered."""
    node_count, step_count, item_count = upper_tails.shape
    mean, variance = np.zeros((node_count, item_count + 1)), np.zeros((node_count, item_count + 1))
    for q in range(node_count):
        for i in range(item_count):
            for k in range(step_count):
                mean[q, i] += upper_tails[q, k, i]
                variance[q, i] += (2 * k + 1) * upper_tails[q, k, i]
            variance[q, i] -= mean[q, i] ** 2
            # The last column has the sums over the items.
            mean[q, -1] += mean[q, i]
            variance[q, -1] += variance[q, i]
    total = np.zeros(len(node), np.int64)
    for person in range(len(node)):
        total_mean, total_variance = mean[node[person], -1], variance[node[person], -1]
        for cell in range(start[person], start[person + 1]):
            total_mean -= mean[node[person], item[cell]]
            total_variance -= variance[node[person], item[cell]]
        if total_variance > _MIN_NORMAL_VARIANCE * step_count**2:
            total[person] = round(
                total_mean + np.sqrt(total_variance) * min(max(rng.standard_normal(), -5), 5)
            )
            continue
        cell = start[person]
        for i in range(item_count):
            if cell < start[person + 1] and item[cell] == i:
                cell += 1
                continue
            uniform = rng.random()
            for k in range(upper_tails.shape[1]):
                total[person] += uniform < upper_tails[node[person], k, i]
    return total


def _compute_upper_tails(group: GroupData, log_table: np.ndarray) -> np.ndarray:
    """Return P(score ≥ k) for each k ≥ 1, as nodes × scores × items."""
    tails = compute_exp(group.reshape_by_item(log_table)[1:])
    # `cumsum` is many times slower along a short leading axis.
    for k in range(len(tails) - 1, 0, -1):
        tails[k - 1] += tails[k]
    return tails.transpose(2, 0, 1).copy()


def draw_scores_at_nodes(
    group: GroupData, log_table: np.ndarray, node: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    """Draw scores at each person's `node`. A table lookup is far faster than evaluating each cell."""
    if len(node) < log_table.shape[1]:
        log_table, node = log_table.take(node, axis=1), np.arange(len(node))
    return _draw_cell_scores(*group.cells[:2], node, _compute_upper_tails(group, log_table), uniform)


def draw_replicate(group: GroupData, tables: NodeTable, rng: np.random.Generator) -> GroupData:
    """Simulate persons from the distributions in `tables`, with the booklets and weights of `group`."""
    node = draw_nodes(np.exp(tables.log_weights), group.prior_index, rng.random(len(group.rows)))
    return group.with_scores(
        draw_scores_at_nodes(group, tables.log_table, node, rng.random(len(group.cells.item)))
    )


def _draw_posterior_nodes(group: GroupData, tables: NodeTable, rng: np.random.Generator) -> np.ndarray:
    return draw_nodes(group.compute_posterior(tables), group.plan.pattern, rng.random(len(group.rows)))


def _impute_totals(group: GroupData, tables: NodeTable, rng: np.random.Generator) -> GroupData:
    node, upper_tails = (
        _draw_posterior_nodes(group, tables, rng),
        _compute_upper_tails(group, tables.log_table),
    )
    return replace(group, imputed_total=_draw_missing_totals(*group.cells[:2], node, upper_tails, rng))


def draw_complete_scores(group: GroupData, tables: NodeTable, rng: np.random.Generator) -> np.ndarray:
    """Return the scores as persons × items, with those not administered drawn from their posterior."""
    node, upper_tails = (
        _draw_posterior_nodes(group, tables, rng),
        _compute_upper_tails(group, tables.log_table),
    )
    scores = np.zeros((len(node), group.booklets.n_items), np.int8)
    chunk_size = _CHUNK_CELL_COUNT // scores.shape[1] + 1
    for start in range(0, len(node), chunk_size):
        chunk_scores, chunk_nodes = scores[start : start + chunk_size], node[start : start + chunk_size]
        uniform = rng.random(chunk_scores.shape)
        for tails in upper_tails.swapaxes(0, 1):
            chunk_scores += uniform < tails[chunk_nodes]
    scores[group.cells.person, group.cells.item] = group.cells.score
    return scores


class Comparison(NamedTuple):
    """The node `tables` of each group, with the `data` and the `replicates` to evaluate under them."""

    tables: Sequence[NodeTable]
    data: Sequence[GroupData]
    replicates: Sequence[Sequence[GroupData]]


def draw_comparison(
    replication: Replication,
    group_data: Sequence[GroupData],
    tables: Sequence[NodeTable],
    rng: np.random.Generator,
    replicate_count: int = 1,
) -> Comparison:
    """Draw replicates, and transform the data so that both have the same distribution under the model.

    "conditional" draws each ability from its posterior and treats it as known. Routing uses only earlier
    responses, so a residual, or a product of two, then has mean zero under any item selection. "completed"
    imputes the items that were not administered, which removes the effect of routing.
    """
    if replication == "conditional":
        nodes = [_draw_posterior_nodes(*arguments, rng) for arguments in zip(group_data, tables, strict=True)]
        group_data = [
            replace(group, prior_index=node, source_score=group.cells.score).with_scores(group.cells.score)
            for group, node in zip(group_data, nodes, strict=True)
        ]
        # Row q of `point_masses` is the log prior of a point mass at node q.
        point_masses = UNREACHABLE_INTERCEPT * (1 - np.eye(len(tables[0].nodes)))
        tables = [group_tables._replace(log_weights=point_masses) for group_tables in tables]
    samples = [group_data] + [
        [draw_replicate(*arguments, rng) for arguments in zip(group_data, tables, strict=True)]
        for _ in range(replicate_count)
    ]
    if replication == "completed":
        samples = [
            [_impute_totals(*arguments, rng) for arguments in zip(sample, tables, strict=True)]
            for sample in samples
        ]
    return Comparison(tables, samples[0], samples[1:])


@dataclass(frozen=True, eq=False)
class PredictiveCheck:
    """The results of `compute_statistics` for each group. Each component is computed lazily.

    `one_sided_names` lists the distances from the model, for which only large values indicate misfit.
    `is_parameter_free` indicates that the statistics do not depend on the parameters.
    """

    groups: Groups
    compute_statistics: StatisticFunction
    draws: int
    rng: np.random.Generator
    progressbar: bool
    one_sided_names: Collection[str] = ()
    is_parameter_free: bool = False
    replication: Replication = "marginal"
    #: The statistics that are compared with their replicates, by default all.
    tested_names: Collection[str] | None = None

    @cached_property
    def observed(self) -> Columns:
        """The statistics at the point estimates."""
        return self._evaluate_statistics(self.groups.group_data, self._tables)

    def get_sd(self, name: str) -> np.ndarray:
        """Return the SD of statistic `name` due to the parameters' posterior and the sampling of persons."""
        return np.sqrt(self._accumulators[0].get_variance(name) + self._sampling_errors.get_variance(name))

    def get_realised_mean(self, name: str) -> np.ndarray:
        """Return the observed value of statistic `name`, averaged over the posterior draws."""
        return self._accumulators[0].get_mean(name)

    def get_predictive_moments(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and SD of statistic `name` over the replicates."""
        replicated = self._accumulators[1]
        return replicated.get_mean(name), np.sqrt(replicated.get_variance(name))

    def get_p_value(self, name: str) -> np.ndarray:
        return self._accumulators[2].get_p_value(name, is_two_sided=name not in self.one_sided_names)

    def get_design_factor(self, name: str) -> np.ndarray | float:
        """Return a statistic's SD under the survey's clusters, divided by its SD for independent persons."""
        return self._design_corrections[name][1] if self.groups.model_data.has_survey else 1.0

    @cached_property
    def _tables(self) -> list[NodeTable]:
        return self.groups.compute_tables()

    def _evaluate_statistics(self, group_data: Sequence[GroupData], tables: Sequence[NodeTable]) -> Columns:
        with limit_blas_threads():
            return stack_columns(
                [self.compute_statistics(*arguments) for arguments in zip(group_data, tables, strict=True)]
            )

    def _draw_comparison(self, tables: Sequence[NodeTable], replicate_count: int = 1) -> Comparison:
        return draw_comparison(self.replication, self.groups.group_data, tables, self.rng, replicate_count)

    def _compute_sampling_error(
        self,
        group_data: Sequence[GroupData],
        tables: Sequence[NodeTable],
        values: Columns,
        perturbation: np.ndarray,
    ) -> Columns:
        """Return one draw of the sampling error of `values`."""
        factor = 1 + _FINITE_DIFFERENCE_STEP * perturbation
        perturbed = self._evaluate_statistics(
            [group.with_weights(group.weight * factor[group.rows]) for group in group_data], tables
        )
        return {name: (perturbed[name] - values[name]) / _FINITE_DIFFERENCE_STEP for name in values}

    @cached_property
    def _sampling_errors(self) -> RunningMoments:
        errors, iterations = (
            RunningMoments(),
            track_progress(range(self.draws // 2), "Sampling error", self.progressbar),
        )
        compute_error = partial(
            self._compute_sampling_error, self.groups.group_data, self._tables, self.observed
        )
        for error in map_draws(
            self.groups, compute_error, (self.groups.draw_weight_perturbation(self.rng) for _ in iterations)
        ):
            errors.add_values(error)
        return errors

    @cached_property
    def _design_corrections(self) -> dict[str, tuple[np.ndarray | float, np.ndarray]]:
        """By statistic, the replicates' centre, and the square root of the design effect (at least 1).

        Replicates have the weights but no clusters, so the design isolates the cluster effect.
        Conditional replicates share the data's abilities, whose clustering cancels from differences.
        """
        is_marginal = self.replication == "marginal"

        def evaluate_errors(inputs: tuple[Comparison, np.ndarray]) -> tuple[Columns, list[Columns]]:
            (tables, data, replicates), perturbation = inputs
            samples = replicates if is_marginal else [*replicates, data]
            results = [self._evaluate_statistics(sample, tables) for sample in samples]
            return results[0], [
                self._compute_sampling_error(sample, tables, result, perturbation)
                for sample, result in zip(samples, results, strict=True)
            ]

        values, replicate_errors, data_errors = RunningMoments(), RunningMoments(), RunningMoments()
        iterations = track_progress(range(self.draws // 2), "Design effects", self.progressbar)
        inputs = (
            (
                self._draw_comparison(self._tables, 1 if is_marginal else 2),
                self.groups.draw_weight_perturbation(self.rng),
            )
            for _ in iterations
        )
        for result, (first, *others) in map_draws(self.groups, evaluate_errors, inputs):
            values.add_values(result)
            if is_marginal:
                replicate_errors.add_values(first)
                continue
            for accumulator, other in zip((replicate_errors, data_errors), others, strict=True):
                accumulator.add_values({name: other[name] - first[name] for name in first})

        def compute_design_effect(name: str) -> np.ndarray:
            variance = replicate_errors.get_variance(name)
            variance = np.where(variance > _MIN_SAMPLING_VARIANCE, variance, np.nan)
            if is_marginal:
                return self._sampling_errors.get_variance(name) / variance
            # Each difference also includes the variance of one replicate.
            return 2 * data_errors.get_variance(name) / variance - 1

        return {
            name: (
                0.0 if name in self.one_sided_names else values.get_mean(name),
                np.sqrt(np.fmax(compute_design_effect(name), 1)),
            )
            for name in self.observed
        }

    @cached_property
    def _accumulators(self) -> tuple[RunningMoments, RunningMoments, TailCounts]:
        design = self._design_corrections if self.groups.model_data.has_survey else {}
        realised, replicated, tails = RunningMoments(), RunningMoments(), TailCounts()

        def evaluate_draw(inputs: tuple[list[NodeTable], Comparison]) -> tuple[Columns, Columns, Columns]:
            draw_tables, (tables, data, (replicates,)) = inputs
            reported = observed = (
                self.observed if self.is_parameter_free else self._evaluate_statistics(data, tables)
            )
            if self.replication == "conditional" and not self.is_parameter_free:
                reported = self._evaluate_statistics(self.groups.group_data, draw_tables)
            return reported, observed, self._evaluate_statistics(replicates, tables)

        draws = track_progress(
            get_posterior_draws(self.groups.fit, self.draws), "Replicating", self.progressbar
        )
        inputs = (
            (tables, self._draw_comparison(tables)) for tables in map(self.groups.compute_tables, draws)
        )
        for reported, observed, simulated in map_draws(self.groups, evaluate_draw, inputs):
            for name, (centre, design_factor) in design.items():
                simulated[name] = centre + design_factor * (simulated[name] - centre)
            if not self.is_parameter_free:
                realised.add_values(reported)
            tested = {name: simulated[name] for name in self.tested_names or simulated}
            replicated.add_values(tested)
            tails.add_comparison(tested, observed)
        return realised, replicated, tails
