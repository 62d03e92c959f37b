"""The cells of the responses by item, and in dense chunks of persons with similar administered items."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayesirt._backend import compile_kernel
from bayesirt.diagnostics.pair_sums import Pairs

_PERSONS_PER_CHUNK, ITEMS_PER_PANEL = 512, 64
# The costs of a matrix product's terms, operands and results, relative to one pair of cells in a loop.
_TERM_COST, _OPERAND_COST, _RESULT_COST = 0.015, 1, 0.5


@dataclass(frozen=True, eq=False)
class Chunk:
    """A subset of `persons`, the union of their `items`, their `cells`, and each cell's `flat_index`."""

    persons: np.ndarray
    items: np.ndarray
    cells: np.ndarray
    flat_index: np.ndarray

    def to_dense(self, cell_values: np.ndarray) -> np.ndarray:
        """Return `cell_values` as persons × items, with 0 where the item was not administered."""
        table = np.zeros(len(self.persons) * len(self.items), cell_values.dtype)
        table[self.flat_index] = cell_values[self.cells]
        return table.reshape(len(self.persons), -1)

    @cached_property
    def is_administered(self) -> np.ndarray:
        table = np.zeros(len(self.persons) * len(self.items), bool)
        table[self.flat_index] = True
        return table.reshape(len(self.persons), -1)


@dataclass(frozen=True, eq=False)
class Booklets:
    """The items administered to each person, as in `Cells`. The data and their replicates share one."""

    start: np.ndarray
    item: np.ndarray
    n_items: int

    @cached_property
    def chunks(self) -> list[Chunk]:
        respondents = np.flatnonzero(np.diff(self.start))
        first_cells = self.start[respondents]
        order = respondents[
            np.lexsort([np.add.reduceat(self.item, first_cells, dtype=np.int64), self.item[first_cells]])
        ]
        return [
            self._build_chunk(order[k : k + _PERSONS_PER_CHUNK])
            for k in range(0, len(order), _PERSONS_PER_CHUNK)
        ]

    @cached_property
    def item_cells(self) -> tuple[np.ndarray, ...]:
        """Each item's offset, the cells sorted by item and their persons; then `start` and `item`."""
        cells = np.argsort(self.item, kind="stable")
        item_start = np.cumulative_sum(np.bincount(self.item, minlength=self.n_items), include_initial=True)
        persons = np.arange(len(self.start) - 1).repeat(np.diff(self.start))[cells]
        return item_start, cells, persons, self.start.astype(np.int64), self.item.astype(np.int32)

    def is_dense(self, layer_count: int) -> bool:
        """Whether `sum_cross_products` is faster than a loop over each person's pairs of cells."""
        cell_pair_count, linear_cost, quadratic_cost = self._costs
        return linear_cost * layer_count + quadratic_cost * layer_count**2 < cell_pair_count

    def sum_cross_products(
        self,
        weight: np.ndarray,
        layer_count: int,
        compute_layers: Callable[[Chunk], Iterable[np.ndarray]],
        pairs: Pairs | None = None,
    ) -> np.ndarray:
        """Return Σ_p weight[p]·layer_a[p, i]·layer_b[p, j] at [pair i < j, a, b], for `pairs` or else all."""
        total = np.zeros((self.n_items * (self.n_items - 1) // 2, layer_count, layer_count))
        # The pair (i, j) has the index offset[i] + j.
        offset = (indices := np.arange(self.n_items)) * (2 * self.n_items - indices - 3) // 2 - 1
        for chunk in self.chunks:
            sqrt_weight, items = np.sqrt(weight[chunk.persons])[:, None], chunk.items
            scaled = np.empty((len(sqrt_weight), len(items), layer_count))
            for k, layer in enumerate(compute_layers(chunk)):
                np.multiply(layer, sqrt_weight, out=scaled[..., k])
            for top in range(0, len(items), ITEMS_PER_PANEL):
                rows = scaled.reshape(len(scaled), -1)[:, top * layer_count :]
                products = rows[:, : ITEMS_PER_PANEL * layer_count].T @ rows
                _add_products(total, offset, items[top:], products)
        if pairs is None or len(pairs.first) == len(total):
            return total
        return total.take(offset[pairs.first] + pairs.second, axis=0)

    @cached_property
    def _costs(self) -> tuple[float, float, float]:
        """The number of pairs of cells, and the cost of `chunks` per layer and per pair of layers."""
        lengths = np.diff(self.start).astype(float)
        persons, items = np.reshape([(len(x.persons), len(x.items)) for x in self.chunks], (-1, 2)).T
        quadratic_cost = (_TERM_COST * persons + _RESULT_COST) @ items**2 / 2
        return lengths @ (lengths - 1) / 2, _OPERAND_COST * persons @ items, quadratic_cost

    def _build_chunk(self, persons: np.ndarray) -> Chunk:
        cell_counts = self.start[persons + 1] - self.start[persons]
        cells = np.repeat(
            self.start[persons] - (cell_counts.cumsum() - cell_counts), cell_counts
        ) + np.arange(cell_counts.sum())
        item = self.item[cells].astype(np.intp)
        is_administered = np.bincount(item, minlength=self.n_items) > 0
        flat_index = (
            np.repeat(np.arange(len(persons)) * is_administered.sum(), cell_counts)
            + (is_administered.cumsum() - 1)[item]
        )
        return Chunk(persons, np.flatnonzero(is_administered), cells, flat_index)


@compile_kernel()
def _add_products(total: np.ndarray, offset: np.ndarray, items: np.ndarray, products: np.ndarray) -> None:
    """`products` is (item, layer) × (item, layer), and has rows for the leading `items` only."""
    layer_count = total.shape[1]
    for row in range(len(products)):
        i, a = divmod(row, layer_count)
        pair_offset = offset[items[i]]
        for b in range(layer_count):
            for j in range(i + 1, len(items)):
                total[np.uintp(pair_offset + items[j]), a, b] += products[row, np.uintp(j * layer_count + b)]


def get_upper_triangle(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangle of an items × items array, in the order of `build_pair_index`."""
    return matrix[np.triu_indices(len(matrix), 1)]


def build_pair_index(items: pd.Index) -> pd.MultiIndex:
    first, second = np.triu_indices(len(items), 1)
    codes, levels = pd.factorize(items, sort=True)
    return pd.MultiIndex(
        [levels, levels], [codes[first], codes[second]], names=["item1", "item2"]
    ).remove_unused_levels()
