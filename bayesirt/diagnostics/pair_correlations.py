"""The correlation of each pair of items, over the persons who responded to both."""

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt._backend.prefetch import prefetch_element
from bayesirt.diagnostics.chunks import ITEMS_PER_PANEL, Chunk
from bayesirt.diagnostics.groups import GroupData
from bayesirt.diagnostics.item_pairs import CellPairs, SelectedPairs, get_upcoming_cell

#: The powers 0, 1 and 2 of the values.
LAYER_COUNT = 3
_MIN_VARIANCE = 1e-12


def correlate_pairs(group: GroupData, selected: SelectedPairs, values: np.ndarray) -> np.ndarray:
    """Return the weighted correlations of the cells' `values`, with NaN where either item's are constant."""
    booklets, weight = group.booklets, group.weight
    if len(values) == len(weight) * booklets.n_items:
        table, share = values.reshape(len(weight), -1), weight / weight.sum()
        table = (table - share @ table) * np.sqrt(share)[:, None]
        variance = np.einsum("pi,pi->i", table, table)
        table /= np.sqrt(np.where(variance > _MIN_VARIANCE, variance, np.nan))
        # With complete data, every pair is selected, or none.
        rows = [
            row
            for top in range(0, len(variance), ITEMS_PER_PANEL)
            for row in _list_upper_rows(table[:, top:])
        ]
        return np.concatenate(rows)[: len(selected.pairs.first)]
    if cell_pairs := selected.cell_pairs.get(booklets):
        return _correlate_cells(cell_pairs, group.repeat_by_cell(weight), values)

    def compute_layers(chunk: Chunk) -> list[np.ndarray]:
        return [chunk.is_administered, dense := chunk.to_dense(values), dense * dense]

    return _correlate_layers(booklets.sum_cross_products(weight, LAYER_COUNT, compute_layers, selected.pairs))


def _list_upper_rows(table: np.ndarray) -> list[np.ndarray]:
    """Return the products of each of the leading columns of `table` with the later columns."""
    return [row[index + 1 :] for index, row in enumerate(table[:, :ITEMS_PER_PANEL].T @ table)]


@compile_kernel(error_model="numpy")
def _correlate_sums(weight: float, x: float, y: float, xx: float, yy: float, xy: float) -> float:
    x_scatter, y_scatter = xx * weight - x * x, yy * weight - y * y
    if min(x_scatter, y_scatter) <= _MIN_VARIANCE * weight**2:
        return np.nan
    return (xy * weight - x * y) / np.sqrt(x_scatter * y_scatter)


@compile_kernel(error_model="numpy")
def _correlate_layers(sums: np.ndarray) -> np.ndarray:
    """``sums[pair, a, b]`` is Σ w·x^a·y^b."""
    correlation = np.empty(len(sums))
    for k in range(len(sums)):
        correlation[k] = _correlate_sums(
            sums[k, 0, 0], sums[k, 1, 0], sums[k, 0, 1], sums[k, 2, 0], sums[k, 0, 2], sums[k, 1, 1]
        )
    return correlation


@compile_kernel(error_model="numpy")
def _correlate_cells(cell_pairs: CellPairs, weight: np.ndarray, values: np.ndarray) -> np.ndarray:
    start, cells = cell_pairs
    correlation = np.empty(len(start) - 1)
    for pair in range(len(correlation)):
        total = x = y = xx = yy = xy = 0.0
        for row in range(np.uintp(start[pair]), np.uintp(start[pair + 1])):
            prefetch_element(values, get_upcoming_cell(cells, row))
            w, first, second = weight[cells[row, 0]], values[cells[row, 0]], values[cells[row, 1]]
            total, x, y = total + w, x + w * first, y + w * second
            xx, yy, xy = xx + w * first * first, yy + w * second * second, xy + w * first * second
        correlation[pair] = _correlate_sums(total, x, y, xx, yy, xy)
    return correlation
