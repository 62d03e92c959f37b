"""The probabilities of the scores in cells, each of which has its own ability."""

import numpy as np

from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import Values

# With fewer scores, sorting the cells costs more than it saves.
_MIN_SCORE_COUNT = 4
# An item's cells fill about this many rows, which limits the share of padding.
_ROWS_PER_ITEM = 4


def compute_cell_log_probabilities(
    curves: ItemCurves, values: Values, theta: np.ndarray, item: np.ndarray
) -> np.ndarray:
    """Return scores × cells. `theta` is a column with a row for each cell.

    Cells of one item share a row of abilities, for which the terms without θ are computed once.
    """
    width = 1
    if curves.score_count >= _MIN_SCORE_COUNT:
        counts = np.bincount(item)
        width = len(item) // max(_ROWS_PER_ITEM * int(np.count_nonzero(counts)), 1)
    if width <= 1:
        return curves.compute_log_probabilities(values, theta, item=item)[0][..., 0]
    row_counts, position = -(-counts // width), np.empty(len(item), int)
    padding = row_counts * width - counts
    position[item.argsort()] = np.arange(len(item)) + (padding.cumsum() - padding).repeat(counts)
    rows = np.zeros((row_counts.sum(), width))
    rows.put(position, theta)
    table = curves.compute_log_probabilities(values, rows, item=np.arange(len(counts)).repeat(row_counts))[0]
    return table.reshape(len(table), -1).take(position, axis=1)
