"""The pairs of items that a check evaluates. Its result has NaN for the others."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from bayesirt._backend import compile_inline, compile_kernel
from bayesirt.diagnostics.chunks import Booklets, get_upper_triangle
from bayesirt.diagnostics.groups import Groups, count_weighted_respondents
from bayesirt.diagnostics.pair_sums import Pairs
from bayesirt.validation import check_memory_limit

# Loops over `CellPairs.cells` are bound by memory latency, unless they prefetch this many rows ahead.
_PREFETCH_DISTANCE = 16
# The copies of a statistic in the running sums, the threads and the summaries, keyed by `draws > 0`.
_STATISTIC_COPY_COUNTS = {False: 8, True: 20}
# The number of values per pair in the indices and the respondent counts.
_INDEX_VALUE_COUNT = 14
# Matrix products replace longer lists, as their memory does not grow with the number of persons.
_MAX_CELL_PAIR_COUNT = 200_000_000


class PairCheckSize(NamedTuple):
    """For each pair, the number of statistics that a check computes and of values that it returns."""

    statistic_count: int
    value_count: int
    #: As in `Booklets.sum_cross_products`.
    layer_count: int


class CellPairs(NamedTuple):
    """The two cells of each respondent to pair k are the rows ``start[k]:start[k + 1]`` of `cells`."""

    start: np.ndarray
    cells: np.ndarray


class SelectedPairs(NamedTuple):
    """`is_selected` and each group's row of the counts are in the order of `build_pair_index`."""

    pairs: Pairs
    is_selected: np.ndarray
    respondent_count: np.ndarray
    effective_count: np.ndarray
    #: By the booklets of each group for which a loop over these is faster than matrix products.
    cell_pairs: dict[Booklets, CellPairs]

    @classmethod
    def from_groups(
        cls, name: str, groups: Groups, draws: int, size: PairCheckSize, min_count: int = 1
    ) -> Self:
        """Select the pairs with `min_count` respondents in any group, if the check `name` fits in memory."""
        item_count, group_data = groups.model_data.data.n_items, groups.group_data
        pair_count = item_count * (item_count - 1) // 2

        def check_memory(selected_count: int, work_count: int) -> None:
            copy_count = selected_count * size.statistic_count * _STATISTIC_COPY_COUNTS[draws > 0]
            check_memory_limit(
                f"`{name}` on {item_count:,} items",
                len(group_data) * (pair_count * (size.value_count + _INDEX_VALUE_COUNT) + copy_count)
                + work_count,
                "Check a fit of fewer items, such as birt.IRT(data.select(items=...), anchors=fit).",
            )

        check_memory(0, 0)
        counts = [count_weighted_respondents(x.weight, partial(_sum_by_pair, x.booklets)) for x in group_data]
        respondent_count, effective_count = map(np.array, zip(*counts, strict=True))
        is_selected = (respondent_count >= min_count).any(axis=0)
        sparse_counts = {
            group: count[is_selected]
            for group, count in zip(group_data, respondent_count, strict=True)
            if not group.booklets.is_dense(size.layer_count)
        }
        if (cell_pair_count := sum(map(np.sum, sparse_counts.values()))) > _MAX_CELL_PAIR_COUNT:
            sparse_counts, cell_pair_count = {}, 0
        dense_count = 2 * pair_count * size.layer_count**2 * (len(sparse_counts) < len(group_data))
        check_memory(int(is_selected.sum()), dense_count + cell_pair_count)
        first, second = (items[is_selected] for items in np.triu_indices(item_count, 1))
        pairs, cell_pairs = Pairs.from_sorted_items(first, second, item_count), {}
        for group, count in sparse_counts.items():
            start = np.cumulative_sum(count, include_initial=True)
            cells = _list_cell_pairs(group.booklets.item_cells, pairs, group.weight > 0, start.copy())
            cell_pairs[group.booklets] = CellPairs(start, cells)
        return cls(pairs, is_selected, respondent_count, effective_count, cell_pairs)


@compile_inline()
def get_upcoming_cell(cells: np.ndarray, row: int) -> int:
    """Return the second cell of a later row of `CellPairs.cells`, whose values should be prefetched."""
    return cells[min(int(np.intp(row)) + _PREFETCH_DISTANCE, len(cells) - 1), 1]


def _sum_by_pair(booklets: Booklets, weight: np.ndarray) -> np.ndarray:
    """Return for each pair of items the total `weight` of the persons who responded to both."""
    if booklets.is_dense(1):
        return booklets.sum_cross_products(weight, 1, lambda chunk: [chunk.is_administered]).ravel()
    entries = np.ones(len(booklets.item)), booklets.item, booklets.start
    matrix = sparse.csr_array(entries, (len(weight), booklets.n_items))
    return get_upper_triangle((matrix.T * weight @ matrix).toarray())


@compile_kernel()
def _list_cell_pairs(
    item_cells: tuple, pairs: Pairs, has_weight: np.ndarray, cursor: np.ndarray
) -> np.ndarray:
    """Return `CellPairs.cells`. `cursor` is a copy of `CellPairs.start`, and is modified."""
    start, cells, persons, person_start, item = item_cells
    result, pair_index = np.empty((cursor[-1], 2), np.uint32), np.full(len(start) - 1, -1)
    for i in range(len(pair_index)):
        for pair in range(pairs.start[i], pairs.start[i + 1]):
            pair_index[pairs.second[pair]] = pair
        for entry in range(start[i], start[i + 1]):
            for cell in range(cells[entry] + 1, person_start[persons[entry] + 1]):
                pair = pair_index[item[cell]]
                # A smaller index is left over from an earlier item.
                if pair >= pairs.start[i] and has_weight[persons[entry]]:
                    result[cursor[pair], 0], result[cursor[pair], 1] = cells[entry], cell
                    cursor[pair] += 1
    return result
