"""Conversion of a numeric table of 0, 1 and NaN to cells, by blocks of columns."""

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.data.cells import Cells

_BLOCK_CELL_COUNT = 1 << 20


def read_binary_cells(frame: pd.DataFrame) -> Cells | None:
    """Return the cells of `frame`, or None unless it has columns and all of its values are 0, 1 or NaN."""
    person_count, item_count = frame.shape
    dtypes = frame.dtypes.tolist()
    if not dtypes or not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return None
    block_width, dtype = _BLOCK_CELL_COUNT // person_count + 1, np.result_type(*set(dtypes))
    scores, flat_indices = [], []
    for first_item in range(0, item_count, block_width):
        values = frame.iloc[:, first_item : first_item + block_width].to_numpy(dtype).T.ravel()
        offset, is_observed = first_item * person_count, values == values
        if is_observed.all():
            flat_indices.append(np.s_[offset : offset + len(values)])
        else:
            values = values[indices := np.flatnonzero(is_observed)]
            flat_indices.append(indices + offset)
        scores.append(values == 1)
        if np.count_nonzero(values != 0) != np.count_nonzero(scores[-1]):
            return None
    score = np.concatenate(scores).view(np.int8)
    if len(score) == frame.size:
        start, item = np.arange(person_count + 1) * item_count, np.arange(item_count, dtype=np.int32)
        return Cells(
            start, np.tile(item, person_count), score.reshape(item_count, -1).T.ravel()
        ).as_read_only()
    flat_index = np.r_[*flat_indices]
    item_offsets = np.arange(item_count + 1) * person_count
    start = np.searchsorted(flat_index, item_offsets)
    flat_index -= item_offsets[:-1].repeat(np.diff(start))
    return Cells.from_sparse(sparse.csc_array((score, flat_index, start), shape=frame.shape))
