"""The responses and the prior in the format of the expectation propagation kernel.

A block is a set of items that depend on the same weighted sum of the factors, and a segment is one
pattern's responses to one block.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bayesirt._backend import compile_helper
from bayesirt.likelihood.plan import Plan

#: The number of patterns that the kernel processes at once, one in each SIMD lane.
LANE_COUNT = 16


class FactorPrior(NamedTuple):
    """factor = mean + sd·z, where z is normal with `correlation`. A block's ability is weights @ factor.

    The Op takes the concatenated elements of these arrays, as one row.
    """

    #: Covariate patterns × factors.
    mean: np.ndarray
    sd: np.ndarray
    #: Groups × factors × factors.
    correlation: np.ndarray
    #: Blocks × factors.
    weights: np.ndarray

    def flatten_arrays(self) -> np.ndarray:
        return np.concatenate([array.ravel() for array in self])[None]


@compile_helper()
def locate_prior_arrays(sizes: np.ndarray) -> tuple[int, int, int]:
    """Return the offsets of `sd`, `correlation` and `weights` in a flat `FactorPrior`."""
    factor_count, covariate_count, group_count = sizes[0], sizes[1], sizes[2]
    sd_offset = covariate_count * factor_count
    return sd_offset, 2 * sd_offset, 2 * sd_offset + group_count * factor_count**2


@dataclass(frozen=True, eq=False)
class BlockPlan:
    """Patterns fill the slots of batches of `LANE_COUNT`. The slots after the last pattern have no weight.

    `pairs`, `start` and `factors` are as in `Plan`, for the segments in the order (batch, block, lane).
    """

    pairs: np.ndarray
    start: np.ndarray
    factors: np.ndarray
    #: By slot, the covariate pattern, its group and the weight.
    covariate: np.ndarray
    group: np.ndarray
    weight: np.ndarray
    #: Block b has a weight on the factors ``loaded_factors[loading_start[b]:loading_start[b + 1]]``.
    loading_start: np.ndarray
    loaded_factors: np.ndarray
    #: The numbers of factors, covariate patterns and groups.
    sizes: np.ndarray
    #: The slot of each pattern.
    slots: np.ndarray

    @classmethod
    def from_patterns(
        cls,
        plan: Plan,
        responses: tuple[np.ndarray, np.ndarray, np.ndarray],
        item_blocks: np.ndarray,
        block_mask: np.ndarray,
        covariate_groups: np.ndarray,
        shape: tuple[int, int],
    ) -> Self:
        """`responses` has the pattern, item and score of each response of the patterns in `plan`.

        `block_mask` is blocks × factors, and `shape` has the numbers of scores and of groups.
        """
        (pattern, item, score), (block_count, factor_count) = responses, block_mask.shape
        # Patterns with the same blocks are adjacent, so that a batch can skip the others.
        has_block = np.zeros((len(plan.group), block_count), bool)
        has_block[pattern, item_blocks[item]] = True
        order = np.lexsort(np.packbits(has_block, axis=1).T[::-1])
        slots, padding = np.argsort(order), -len(order) % LANE_COUNT
        batch, lane = np.divmod(slots[pattern], LANE_COUNT)
        keys = (batch * block_count + item_blocks[item]) * LANE_COUNT + lane
        segments, distinct = find_segments(keys, item, score, (shape[0], len(item_blocks)))
        lengths = np.zeros((len(order) + padding) * block_count, np.int64)
        lengths[segments] = segment_lengths = np.diff(distinct.start)[distinct.pattern]
        start = np.cumulative_sum(lengths, include_initial=True)
        offsets = np.repeat(distinct.start[distinct.pattern] - start[segments], segment_lengths)
        covariate = np.pad(plan.group[order], (0, padding)).astype(np.int64)
        return cls(
            distinct.pairs,
            start,
            distinct.factors[offsets + np.arange(start[-1])],
            covariate,
            covariate_groups[covariate].astype(np.int64),
            np.pad(plan.weight[order], (0, padding)),
            np.cumulative_sum(block_mask.sum(axis=1), dtype=np.int64, include_initial=True),
            np.nonzero(block_mask)[1].astype(np.int64),
            np.array([factor_count, len(covariate_groups), shape[1]], np.int64),
            slots,
        )

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The kernels' argument `plan`, in order."""
        return {name: array for name, array in vars(self).items() if name != "slots"}

    @property
    def batch_count(self) -> int:
        return len(self.weight) // LANE_COUNT

    def select_batches(self, batches: slice) -> Self:
        slots = slice(batches.start * LANE_COUNT, batches.stop * LANE_COUNT)
        block_count = len(self.loading_start) - 1
        return replace(
            self,
            start=self.start[slots.start * block_count : slots.stop * block_count + 1],
            covariate=self.covariate[slots],
            group=self.group[slots],
            weight=self.weight[slots],
        )


def find_segments(
    keys: np.ndarray, item: np.ndarray, score: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, Plan]:
    """Return the sorted distinct `keys` of the responses, and a plan with a person for each of them."""
    order = np.argsort(keys, kind="stable")
    segments, start = np.unique(keys[order], return_index=True)
    group = np.zeros(len(segments), int)
    return segments, Plan.from_responses(np.append(start, len(keys)), item[order], score[order], group, shape)
