"""The empirical curve of each option of a keyed item."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesirt.aliases import ItemSelector
from bayesirt.data import Responses, analyse_distractors
from bayesirt.data.distractors import collect_choices
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import find_indices
from bayesirt.plots.layout import create_item_panels, format_title, shorten_labels
from bayesirt.validation import validate_integer

_MAX_OPTION_COUNT = 9
_MAX_OPTION_LENGTH = 12
_COLOURS = "C0", "C1", "C2", "C4", "C5", "C6", "C8", "C9", "C7"


def plot_distractors(
    data: Responses, items: ItemSelector | None = None, *, bins: int = 5, ax: Axes | None = None
) -> Figure:
    """Plot the proportion who chose each option against the rest score, with a panel for each keyed item.

    The key is black, and should rise. An option that `analyse_distractors` flags is red. A panel shows up to
    9 options: keys, flagged options, and then the most frequent ones.

    Parameters
    ----------
    data : Responses
        Responses that were read with a key.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    bins : int
        The number of quantile groups of the rest score.
    ax : matplotlib.axes.Axes, optional
        The axes to draw in, if there is only one panel. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The figure that contains the panels.

    See Also
    --------
    analyse_distractors : The statistics.

    Examples
    --------
    >>> import pandas as pd
    >>> options = {"q1": "AAAABCAB", "q2": "BBBACCBA", "q3": "CCACABCB"}
    >>> frame = pd.DataFrame({item: list(choices) for item, choices in options.items()})
    >>> data = birt.Responses.from_wide(frame, key={"q1": "A", "q2": "B", "q3": "C"})
    >>> figure = birt.plot_distractors(data, "q1", bins=2)
    """
    bins = validate_integer("bins", bins, 2, DataError)
    table, (options, option_index, rest_score) = analyse_distractors(data), collect_choices(data)
    option_item = options["item"].to_numpy()
    keyed_items = np.unique(option_item)
    selected = keyed_items if items is None else find_indices(items, data.item_ids, "item")
    if not (is_keyed := np.isin(selected, keyed_items)).any():
        raise DataError(
            f"`items=` selects no keyed item. Those are {format_labels(data.item_ids[keyed_items])}."
        )
    figure, axes = create_item_panels(int(is_keyed.sum()), ax)
    response_item = np.where(np.isfinite(rest_score), option_item[option_index], -1)
    for item, panel in zip(selected[is_keyed], axes, strict=True):
        rows, responses = np.flatnonzero(option_item == item), response_item == item
        percentile, shares = _compute_shares(
            option_index[responses] - rows[0], rest_score[responses], len(rows), bins
        )
        item_table = table.iloc[rows]
        is_key, is_flagged = item_table["is_key"].to_numpy(), item_table["flag"].to_numpy()
        shown = np.sort(np.lexsort([-item_table["n"].to_numpy(), ~is_flagged, ~is_key])[:_MAX_OPTION_COUNT])
        labels = shorten_labels(options["option"].iloc[rows[shown]], _MAX_OPTION_LENGTH)
        for index, label, colour in zip(shown, labels, _COLOURS, strict=False):
            panel.plot(
                percentile,
                shares[index],
                color="black" if is_key[index] else "C3" if is_flagged[index] else colour,
                linewidth=2.2 if is_key[index] or is_flagged[index] else 1,
                marker=".",
                label=f"{label} (key)" if is_key[index] else label,
            )
        title = format_title(data.item_ids[item])
        if (item_table["reason"] == "likely key").any():
            (label,) = shorten_labels([table.attrs["likely_keys"][data.item_ids[item]]], _MAX_OPTION_LENGTH)
            title += f"\nlikely key: {label}"
        panel.set_title(title, fontsize="medium")
        # The range above 1 is for the legend.
        panel.set(xlim=(0, 100), ylim=(0, 1.3), yticks=[0, 0.5, 1])
        panel.legend(
            loc="upper center", ncols=3, fontsize="x-small", frameon=False, handlelength=1, columnspacing=0.8
        )
    if ax is None:
        figure.supxlabel("Percentile of the rest score", fontsize="medium")
        figure.supylabel("Share", fontsize="medium")
    else:
        ax.set(xlabel="Percentile of the rest score", ylabel="Share")
    return figure


def _compute_shares(
    option: np.ndarray, rest_score: np.ndarray, option_count: int, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins' mean percentile ranks, and the shares as options × bins. Ties share a bin."""
    _, score_index, counts = np.unique(rest_score.round(9), return_inverse=True, return_counts=True)
    rank = ((counts.cumsum() - counts / 2) / max(len(option), 1))[score_index]
    bin_labels, bin_index = np.unique(np.floor(rank * bin_count), return_inverse=True)
    table = np.zeros((option_count, len(bin_labels)))
    np.add.at(table, (option, bin_index), 1)
    sizes = table.sum(axis=0)
    return 100 * np.bincount(bin_index, rank) / sizes, table / sizes
