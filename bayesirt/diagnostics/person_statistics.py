"""Person fit statistics."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pandas as pd

from bayesirt._backend import compile_kernel
from bayesirt.aliases import Seed
from bayesirt.core.data_items import get_item_indices
from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.data import Cells, Responses
from bayesirt.diagnostics.accumulators import RunningMoments, TailCounts
from bayesirt.diagnostics.chunks import Booklets
from bayesirt.diagnostics.groups import Groups, is_long_test
from bayesirt.diagnostics.joint_replication import RESIDUAL_ROW, JointGroups
from bayesirt.diagnostics.mean_squares import (
    compute_mean_squares,
    compute_null_sds,
    compute_t_value,
    compute_terms,
    compute_wle,
    is_at_wle,
    sum_terms,
)
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    draw_nodes,
    draw_scores_at_nodes,
    get_posterior_draws,
    map_draws,
    validate_draw_count,
)
from bayesirt.intervals import Columns, Interval, build_columns
from bayesirt.labels import find_first_rows
from bayesirt.models.multidimensional.marginals import has_simple_structure
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import analyse_dimensions, is_multidimensional

_MAX_TABLE_SIZE, _MIN_NODE_MASS = 1 << 20, 1e-30


def person_fit(
    fit: Fit,
    *,
    at: str = "posterior",
    data: Responses | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Check each person's response pattern with the infit and outfit mean squares.

    Their expected value is 1. Large values indicate aberrant responses: easy items failed and hard items
    solved.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    at, data, draws, seed, ci_prob, progressbar
        As in `item_fit`.

    Returns
    -------
    DataFrame
        By person: the number of responses ``n``, ``infit``, ``outfit``, and their standardised forms
        ``infit_t`` and ``outfit_t``; NaN without responses. Items on which everyone has the same score are
        excluded. Draws add the uncertainty due to the person's ability and the item parameters; ``infit_p``
        and ``outfit_p``, the probability that a person of the same ability fits at least as badly; and
        ``flag``, which is true where ``outfit_p`` is below 0.05.

        With several abilities and one for each item, the rows are by (``person``, ``dimension``). With
        cross-loadings or a general factor, each row covers all items.

    See Also
    --------
    plot_person_fit : Plot the result.
    screen : Drop misfitting persons.
    item_fit : The same for items.

    References
    ----------
    Wright, B. D., & Masters, G. N. (1982). *Rating scale analysis*. MESA Press.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> birt.person_fit(fit, draws=0)[["infit", "outfit"]].head(3).round(2)
            infit  outfit
    person
    1        0.98    2.34
    2        1.09    1.15
    3        1.48    1.58
    """
    check_ordered_scores(validate_fit(fit).model, "`person_fit`")
    at_wle, draws, interval = (
        is_at_wle(at),
        validate_draw_count(draws),
        Interval(Interval.from_probability(ci_prob).prob, "eti"),
    )
    if has_simple_structure(fit.model):
        options = {"draws": draws, "seed": seed, "ci_prob": ci_prob, "progressbar": progressbar}
        return analyse_dimensions(person_fit, fit, at=at, data=data, **options)
    rng = np.random.default_rng(seed)
    groups: Groups
    if is_multidimensional(fit):
        groups = JointGroups.from_arguments(fit, at, data=data)
        joint = _JointTerms(groups)
        response_count, sums = joint.response_count, joint.sum_posterior_terms()
        comparisons = joint.iterate_comparisons(draws, rng, progressbar)
    else:
        groups = _drop_constant_items(Groups.from_fit(fit, data=data, may_coarsen=True))
        posterior = _NodePosterior(groups)
        response_count = np.diff(groups.group_data[0].cells.start)
        sums = (
            sum_terms(groups, groups.group_data[0], compute_wle(groups), by_person=True)
            if at_wle
            else _sum_posterior_terms(posterior)
        )
        comparisons = _iterate_comparisons(posterior, draws, rng, progressbar)
    null_sd = compute_null_sds(sums, response_count)
    has_draws = draws > 0 and not at_wle
    moments, tails = _accumulate_statistics(comparisons if has_draws else ())
    columns: Columns = {"n": response_count}
    for name, estimate in compute_mean_squares(sums, response_count).items():
        columns[name] = estimate
        if has_draws:
            # Mean squares are skewed, and their logarithms much less so.
            log_name = f"log_{name}"
            *_, lower, upper = interval.summarise_normal(
                log_name, moments.get_mean(log_name), np.sqrt(moments.get_variance(log_name))
            ).values()
            columns |= build_columns(
                name, estimate, np.sqrt(moments.get_variance(name)), np.exp(lower), np.exp(upper)
            )
        columns[f"{name}_t"] = compute_t_value(estimate, null_sd[name])
        if has_draws:
            columns[f"{name}_p"] = tails.get_p_value(name, is_two_sided=False)
    if has_draws:
        columns["flag"] = columns["outfit_p"] < SIGNIFICANCE_LEVEL
    return groups.build_table(columns, groups.model_data.data.person_ids, interval, at=at.lower())


class _JointTerms:
    """The sums by person under several abilities, without constant items."""

    def __init__(self, groups: JointGroups) -> None:
        self._groups, self._cells, fit = groups, groups.group_data[0].cells, groups.fit
        is_constant = _find_constant_items(fit, groups.sampler.draw_sample(fit.point).log_p)
        self._is_kept = ~is_constant[self._cells.item]
        self.response_count = self._sum_rows(np.ones((1, len(self._is_kept))))[0].astype(int)

    def sum_posterior_terms(self) -> np.ndarray:
        return self._sum_rows(self._groups.compute_tables()[0].terms[:RESIDUAL_ROW])

    def iterate_comparisons(
        self, draws: int, rng: np.random.Generator, progressbar: bool
    ) -> Iterator[list[Columns]]:
        for draw in track_progress(get_posterior_draws(self._groups.fit, draws), "Replicating", progressbar):
            (terms,) = self._groups.compute_tables(draw)
            yield [
                compute_mean_squares(self._sum_rows(terms.get_terms(score, slice(3))), self.response_count)
                for score in (self._cells.score, terms.sample.draw_scores(rng))
            ]

    def _sum_rows(self, rows: np.ndarray) -> np.ndarray:
        person, person_count = self._cells.person, len(self._cells.start) - 1
        return np.array([np.bincount(person, row * self._is_kept, person_count) for row in rows])


def _find_constant_items(fit: Fit, log_p: np.ndarray) -> np.ndarray:
    """Return a mask of the curves. `log_p` is scores × curves × nodes."""
    is_constant = (np.count_nonzero(fit.data.category_counts, axis=1) == 1)[get_item_indices(fit.model)]
    is_constant &= fit.model.measurement.has_free_parameter
    # A fit saved without persons has no counts, but ML gives a constant item's only score a probability of 1.
    return is_constant | (log_p.min(axis=2) > -1e-6).any(axis=0)


def _drop_constant_items(groups: Groups) -> Groups:
    """Drop constant items: their zero residuals would lower every outfit, and a new score would dominate."""
    (group,), (tables,) = groups.group_data, groups.compute_tables()
    is_constant = _find_constant_items(groups.fit, group.reshape_by_item(tables.log_table))
    if not is_constant.any():
        return groups
    cells, is_kept = group.cells, ~is_constant[group.cells.item]
    start = np.cumulative_sum(is_kept, include_initial=True)[cells.start]
    cells = Cells(start, cells.item[is_kept], cells.score[is_kept])
    reduced = replace(group, cells=cells, booklets=Booklets(start, cells.item, len(is_constant)))
    return replace(groups, group_data=[reduced.with_scores(cells.score)])


class _NodePosterior:
    """The persons' posteriors and the curves. A long test has too many nodes to tabulate them all at once."""

    def __init__(self, groups: Groups) -> None:
        self.groups, (self.group,), fit = groups, groups.group_data, groups.fit
        quadrature = fit.quadrature if groups.model_data is fit.model.model_data else None
        self._long_test_posterior = (
            compute_latent_posterior(fit, groups.model_data, quadrature=quadrature)
            if is_long_test(fit)
            else None
        )

    def evaluate_draw(self, draw: Values) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the posterior as patterns × nodes, and a function from node indices to their log table."""
        if self._long_test_posterior is None:
            (tables,) = self.groups.compute_tables(draw)
            return self.group.compute_posterior(tables), partial(tables.log_table.take, axis=1)
        posterior, measurement = self._long_test_posterior.with_draw(draw), self.groups.fit.model.measurement
        patterns = self.groups.model_data.plan.pattern[find_first_rows(self.group.plan.pattern)]
        return (
            posterior.probabilities[patterns],
            lambda indices: measurement.compute_log_table(draw, posterior.nodes[indices]),
        )


def _sum_posterior_terms(node_posterior: _NodePosterior) -> np.ndarray:
    """The sums of `compute_terms` over each person's items and posterior."""
    group, fit = node_posterior.group, node_posterior.groups.fit
    posterior, compute_log_table = node_posterior.evaluate_draw(fit.point)

    def sum_nodes(indices: np.ndarray) -> np.ndarray:
        table, mass = compute_terms(group.reshape_by_item(compute_log_table(indices))), posterior[:, indices]
        rows = np.moveaxis(table, 0, 2).reshape(-1, len(table) * len(indices))
        chunk_sums = group.plan.map_row_sums(
            rows, lambda chunk, sums: sums.reshape(len(sums), len(table), -1) @ mass[chunk, :, None]
        )
        return np.concatenate(chunk_sums)

    nodes = np.flatnonzero(posterior.max(axis=0) > _MIN_NODE_MASS)
    table_size = len(nodes) * group.booklets.n_items * fit.model.measurement.score_count
    parts = np.array_split(nodes, min(table_size // _MAX_TABLE_SIZE + 1, len(nodes)))
    return reduce(np.add, map(sum_nodes, parts))[group.plan.pattern, :, 0].T


def _iterate_comparisons(
    node_posterior: _NodePosterior, draws: int, rng: np.random.Generator, progressbar: bool
) -> Iterator[list[Columns]]:
    """For each draw, sample abilities from the posteriors and evaluate observed and replicated responses."""
    groups, group = node_posterior.groups, node_posterior.group
    response_count = np.diff(group.cells.start)

    def evaluate_draw(draw_inputs: tuple[Values, np.ndarray]) -> list[Columns]:
        draw, uniform = draw_inputs
        posterior, compute_log_table = node_posterior.evaluate_draw(draw)
        node, used_nodes = pd.factorize(
            draw_nodes(posterior, group.plan.pattern, uniform[: len(response_count)])
        )
        log_table = compute_log_table(used_nodes)
        table = compute_terms(group.reshape_by_item(log_table), with_variances=False).T.copy()
        return [
            compute_mean_squares(_sum_terms_at_nodes(*group.cells[:2], score, node, table).T, response_count)
            for score in (
                group.cells.score.copy(),
                draw_scores_at_nodes(group, log_table, node, uniform[len(response_count) :]),
            )
        ]

    parameter_draws = track_progress(get_posterior_draws(groups.fit, draws), "Replicating", progressbar)
    inputs = ((draw, rng.random(len(response_count) + response_count.sum())) for draw in parameter_draws)
    yield from map_draws(groups, evaluate_draw, inputs)


def _accumulate_statistics(comparisons: Iterable[list[Columns]]) -> tuple[RunningMoments, TailCounts]:
    moments, tails = RunningMoments(), TailCounts()
    for observed, replicated in comparisons:
        logs = {f"log_{name}": np.log(np.maximum(values, 1e-12)) for name, values in observed.items()}
        moments.add_values(observed | logs)
        tails.add_comparison(replicated, observed)
    return moments, tails


@compile_kernel()
def _sum_terms_at_nodes(
    start: np.ndarray, item: np.ndarray, score: np.ndarray, node: np.ndarray, table: np.ndarray
) -> np.ndarray:
    """`table` is nodes × items × scores × terms."""
    sums = np.empty((len(node), 3))
    for person in range(len(node)):
        node_index, squares, variance, ratios = node[person], 0.0, 0.0, 0.0
        for cell in range(np.uintp(start[person]), np.uintp(start[person + 1])):
            i, k = np.uintp(item[cell]), np.uintp(score[cell])
            squares += table[node_index, i, k, 0]
            variance += table[node_index, i, k, 1]
            ratios += table[node_index, i, k, 2]
        sums[person, 0], sums[person, 1], sums[person, 2] = squares, variance, ratios
    return sums
