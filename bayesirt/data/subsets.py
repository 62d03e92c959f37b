"""Connected components of the graph of items linked by common respondents."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesirt.data.cells import ScoreTable


def find_connected_subsets(
    data: ScoreTable, codes: np.ndarray | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find the sets of items that are linked through the persons, or groups, who answered them.

    Parameters
    ----------
    data : Responses
    codes : ndarray of int, optional
        Each person's group, as from `Responses.grouping`. Items are then linked through groups.

    Returns
    -------
    list of (ndarray, ndarray)
        The item indices and the person or group indices of each subset, in the order of their
        first items. Persons, groups and items without responses are in none.
    """
    item, start, item_count = data.cells.item, data.cells.start, data.n_items
    if codes is not None and data.n_persons:
        membership = sparse.csr_array((np.ones(data.n_persons), (codes, np.arange(data.n_persons))))
        group_item_counts = membership @ sparse.csr_array(
            (np.ones(len(item)), item, start), shape=(data.n_persons, item_count)
        )
        item, start = group_item_counts.indices, group_item_counts.indptr
    # An edge from each item to the first item of its row preserves connectivity; most edges are duplicates.
    row_lengths, first_item = np.diff(start), np.append(item, 0)[start[:-1]].astype(np.int64)
    links = np.divmod(pd.unique((first_item * item_count).repeat(row_lengths) + item), item_count)
    graph = sparse.coo_array((np.ones(len(links[0])), links), shape=(item_count, item_count))
    item_component = connected_components(graph, directed=False)[1]
    row_component = np.where(row_lengths > 0, item_component[first_item], -1)
    observed_components = dict.fromkeys(item_component[data.category_counts.any(axis=1)])
    return [
        (np.flatnonzero(item_component == label), np.flatnonzero(row_component == label))
        for label in observed_components
    ]
