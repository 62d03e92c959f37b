"""The dimension reduction of Gibbons and Hedeker (1992), as two passes of the kernel.

If blocks of items are independent given the general factor g,

    P(responses) = Σ_g weight[g] · Π_block Σ_s weight[s] · Π_item table[score, item, g, s],

so two axes of nodes suffice for any number of blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt.likelihood.block_plan import find_segments
from bayesirt.likelihood.kernel import sum_over_nodes
from bayesirt.likelihood.op import sum_weighted
from bayesirt.likelihood.plan import Plan


@dataclass(frozen=True, eq=False)
class TwoTierPlan:
    """A segment is one pattern's responses to one block of items.

    The patterns of `inner` are the distinct segments, and `outer` multiplies them into the data's patterns.
    """

    inner: Plan
    outer: Plan
    segment_pattern: np.ndarray
    segment_block: np.ndarray

    @classmethod
    def from_patterns(
        cls,
        plan: Plan,
        responses: tuple[np.ndarray, np.ndarray, np.ndarray],
        item_blocks: np.ndarray,
        score_count: int,
    ) -> Self:
        """`responses` has the pattern, item and score of each response of the patterns in `plan`."""
        (pattern, item, score), block_count = responses, int(item_blocks.max()) + 1
        keys = pattern.astype(np.int64) * block_count + item_blocks[item]
        segments, inner = find_segments(keys, item, score, (score_count, len(item_blocks)))
        segment_pattern, segment_block = np.divmod(segments, block_count)
        outer_start = np.searchsorted(segment_pattern, np.arange(len(plan.group) + 1))
        outer = replace(plan, pairs=plan.pairs[:0], start=outer_start, factors=inner.pattern.astype(np.int32))
        return cls(inner, outer, segment_pattern, segment_block)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arguments of `TwoTierLikelihood` after the table and the weights, in order."""
        return {
            f"{tier}.{name}": array
            for tier, plan in (("inner", self.inner), ("outer", self.outer))
            for name, array in plan.arrays.items()
        }

    def compute_loglik(
        self,
        log_tables: Sequence[np.ndarray],
        general_log_weights: np.ndarray,
        specific_log_weights: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        """As `Plan.compute_loglik` over the general nodes, for each of which `log_tables` has a table."""
        segment_loglik = [self.inner.compute_loglik(table, specific_log_weights) for table in log_tables]
        return self.outer.compute_loglik(np.column_stack(segment_loglik), general_log_weights, add_to)


def _compute_value_and_gradients(
    log_table: np.ndarray,
    general: np.ndarray,
    specific: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
    outer_pairs: np.ndarray,
    outer_start: np.ndarray,
    outer_factors: np.ndarray,
    outer_group: np.ndarray,
    outer_weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    general, specific, empty_posterior = general.copy(), specific.copy(), np.empty((0, 0))
    general_count, width = general.shape[1], specific.shape[1]
    # A literal True or False would make numba compile the kernel again.
    compute_counts = len(outer_weight) > 0
    segment_loglik, gradient = np.empty((len(group), general_count)), np.empty(log_table.shape)
    for index in range(general_count):
        table = log_table[:, index * width : (index + 1) * width].copy()
        segment_loglik[:, index] = sum_over_nodes(
            table, specific, pairs, start, factors, group, weight, empty_posterior, not compute_counts
        )[0]
    loglik, counts, general_counts = sum_over_nodes(
        segment_loglik,
        general,
        outer_pairs,
        outer_start,
        outer_factors,
        outer_group,
        outer_weight,
        empty_posterior,
        compute_counts,
    )
    for index in range(general_count):
        table, segment_weight = (
            log_table[:, index * width : (index + 1) * width].copy(),
            counts[:, index].copy(),
        )
        gradient[:, index * width : (index + 1) * width] = sum_over_nodes(
            table, specific, pairs, start, factors, group, segment_weight, empty_posterior, compute_counts
        )[1]
    return sum_weighted(loglik, outer_weight), gradient, general_counts


class TwoTierLikelihood(LikelihoodOp):
    """Maps ``(log_table, general, specific, *plan.arrays.values())`` to the log-likelihood and two gradients.

    In the table's columns, the specific axis varies fastest. `general` and `specific` are rows of log
    weights; `specific` has no gradient.
    """

    compute_outputs = _compute_value_and_gradients
