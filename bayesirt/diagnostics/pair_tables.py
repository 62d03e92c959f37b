"""The observed and expected contingency tables of pairs of items, as pairs × categories × categories."""

import numpy as np
from scipy import sparse

from bayesirt._backend import compile_kernel
from bayesirt._backend.prefetch import prefetch_element
from bayesirt.diagnostics.chunks import Booklets, Chunk
from bayesirt.diagnostics.forms import Forms
from bayesirt.diagnostics.groups import GroupData
from bayesirt.diagnostics.item_pairs import CellPairs, SelectedPairs, get_upcoming_cell
from bayesirt.diagnostics.pair_sums import Pairs
from bayesirt.quadrature import NodeTable


def count_pairs(
    group: GroupData, selected: SelectedPairs, tables: NodeTable, category: np.ndarray
) -> np.ndarray:
    """Return weighted counts. `category` is scores × items.

    Routing may select one item of a pair by the score on the other, which changes the table's margins. A
    replicate at given abilities therefore keeps the data's table, and replaces only its residual products.
    """
    category_count, item = int(category.max()) + 1, group.cells.item
    cell_category = category[group.cells.score, item]
    if group.source_score is None:
        return _count_categories(group, selected, cell_category, category_count)
    is_member = category == np.arange(category_count)[:, None, None]
    probability = np.einsum("ksi,siq->kiq", is_member, group.compute_probabilities(tables))
    source = category[group.source_score, item], group.average_curves(tables, probability)
    counts = _count_categories(group, selected, cell_category, category_count, source)
    return np.maximum(counts, 0, out=counts)


def compute_expected_pair_counts(
    group: GroupData, selected: SelectedPairs, tables: NodeTable, is_routed: bool
) -> np.ndarray:
    """If `is_routed`, this is the observed table minus the posterior mean of its residual products."""
    probability, pairs = group.compute_probabilities(tables), selected.pairs
    if not is_routed:
        return _integrate_pairs(group, pairs, probability, np.exp(tables.log_weights), group.prior_index)
    # With all responses in a further category, the other cells get the products of indicators and means.
    score_count, score = len(probability), group.cells.score
    source = score, np.pad(group.average_curves(tables, probability), [(0, 0), (0, 1)])
    counts = _count_categories(group, selected, np.full_like(score, score_count), score_count + 1, source)
    integral = _integrate_pairs(
        group, pairs, probability, group.compute_posterior(tables), group.plan.pattern
    )
    return np.maximum(counts[:, :-1, :-1] - integral, 0)


def _count_categories(
    group: GroupData,
    selected: SelectedPairs,
    category: np.ndarray,
    category_count: int,
    source: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Count the pairs of the cells' `category`.

    `source` has another category of each cell, and the probabilities as cells × categories. The result is
    then the table of that category, with its residual products replaced by those of `category`.
    """
    if cell_pairs := selected.cell_pairs.get(group.booklets):
        source_category, probability = source or (category, np.empty((0, 0)))
        categories = np.stack([category, source_category], axis=1).astype(np.uint8)
        counts = np.zeros((len(selected.pairs.first), category_count, category_count))
        _add_counts(cell_pairs, group.repeat_by_cell(group.weight), categories, probability, counts)
        return counts

    def sum_products(cell_category: np.ndarray, mean: np.ndarray | None) -> np.ndarray:
        def compute_layers(chunk: Chunk) -> list[np.ndarray]:
            dense = chunk.to_dense(cell_category)
            layers = [chunk.is_administered & (dense == k) for k in range(category_count)]
            return layers if mean is None else [x - chunk.to_dense(mean[:, k]) for k, x in enumerate(layers)]

        return group.booklets.sum_cross_products(group.weight, category_count, compute_layers, selected.pairs)

    if source is None:
        return sum_products(category, None)
    counts = sum_products(source[0], None)
    counts += sum_products(category, source[1])
    counts -= sum_products(*source)
    return counts


@compile_kernel()
def _add_counts(
    cell_pairs: CellPairs,
    weight: np.ndarray,
    categories: np.ndarray,
    probability: np.ndarray,
    counts: np.ndarray,
) -> None:
    """`categories` has the category of each cell, and its category in the source."""
    start, cells = cell_pairs
    for pair in range(len(counts)):
        for row in range(np.uintp(start[pair]), np.uintp(start[pair + 1])):
            upcoming = get_upcoming_cell(cells, row)
            prefetch_element(categories, upcoming * 2)
            prefetch_element(probability, upcoming * probability.shape[1])
            a, b = cells[row, 0], cells[row, 1]
            w, x, y = weight[a], categories[a, 0], categories[b, 0]
            source_x, source_y = categories[a, 1], categories[b, 1]
            counts[pair, x, y] += w
            for k in range(probability.shape[1]):
                first_term, second_term = w * probability[a, k], w * probability[b, k]
                counts[pair, source_x, k] += second_term
                counts[pair, x, k] -= second_term
                counts[pair, k, source_y] += first_term
                counts[pair, k, y] -= first_term


def _integrate_pairs(
    group: GroupData, pairs: Pairs, probability: np.ndarray, density: np.ndarray, row: np.ndarray
) -> np.ndarray:
    """Return each pair's expected table, where person p has the distribution ``density[row[p]]``."""
    forms = Forms.from_cells(*group.cells[:2], group.booklets.n_items)
    shape = len(forms.start) - 1, len(density)
    form_weights = sparse.csr_array((group.weight, (forms.person_form, row)), shape) @ density
    item_cells = Booklets(forms.start, forms.item, group.booklets.n_items).item_cells
    return _sum_expected_tables(item_cells, pairs, form_weights, probability.swapaxes(0, 1).copy())


@compile_kernel(fastmath=True)
def _sum_expected_tables(
    item_cells: tuple, pairs: Pairs, form_weights: np.ndarray, probability: np.ndarray
) -> np.ndarray:
    """`form_weights` is forms × nodes, and `probability` is items × scores × nodes."""
    (start, cells, forms, form_start, item), (item_count, score_count, node_count) = (
        item_cells,
        probability.shape,
    )
    counts, mass = np.empty((len(pairs.first), score_count, score_count)), np.zeros((item_count, node_count))
    for i in range(item_count):
        mass[i:] = 0.0
        for entry in range(start[i], start[i + 1]):
            form = forms[entry]
            for cell in range(cells[entry] + 1, form_start[form + 1]):
                j = item[cell]
                for q in range(node_count):
                    mass[j, q] += form_weights[form, q]
        for pair in range(pairs.start[i], pairs.start[i + 1]):
            j = pairs.second[pair]
            for a in range(score_count):
                for b in range(score_count):
                    total = 0.0
                    for q in range(node_count):
                        total += mass[j, q] * probability[i, a, q] * probability[j, b, q]
                    counts[pair, a, b] = total
    return counts
