"""Reading a panel's bookmarks."""

from difflib import get_close_matches
from itertools import combinations

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels, suggest_name, warn
from bayesirt.labels import check_no_missing_values

_KEYS = ("round", "level", "panelist")


def read_placements(placements: object, booklet: pd.Index) -> pd.DataFrame:
    """Return a row for each bookmark, sorted by round.

    The columns are ``round``, ``page`` and, if present, ``level`` and ``panelist``.
    """
    if not isinstance(placements, pd.DataFrame) or placements.empty:
        raise DataError(
            "`placements` must be a DataFrame with a row for each bookmark: its 'item' or 'page', and its "
            "'panelist' and 'round'."
        )
    index_names = [name for name in placements.index.names if name is not None and name not in placements]
    table = placements.reset_index(index_names) if index_names else placements
    placement_columns = [name for name in ("item", "page") if name in table]
    if not placement_columns:
        raise DataError(
            "The placements need a column 'item', with the boundary item's label, or 'page', with its "
            f"position in the booklet. They have {format_labels(table.columns)}."
        )
    _check_column_spelling(table.columns)
    keys = [name for name in _KEYS if name in table]
    has_scores = booklet.nlevels > 1 and "item" in table and "score" in table
    table = table[keys + placement_columns + ["score"] * has_scores].reset_index(drop=True)
    check_no_missing_values(table, "placements in the rows")
    if "panelist" in keys and (is_duplicate := table.duplicated(keys)).any():
        raise DataError(
            f"The panelists {format_labels(table['panelist'][is_duplicate].unique())} have two bookmarks in "
            "one round. Identify multiple rounds in a column 'round', and multiple cuts in a column 'level'."
        )
    table = table[keys].assign(page=_find_pages(table, booklet), round=table.get("round", 1))
    if {"level", "panelist"} <= set(keys):
        _check_level_order(table)
    return table.sort_values("round", key=_get_round_sort_key, kind="stable")


def _find_pages(table: pd.DataFrame, booklet: pd.Index) -> np.ndarray:
    """Return the page of each row, from its ``page``, or its ``item`` and ``score``, or both."""
    if "item" not in table:
        return _validate_pages(table["page"], booklet)
    page_items = booklet.get_level_values(0)
    if len(unknown := table["item"][page_items.unique().get_indexer(table["item"]) < 0].unique()):
        raise DataError(
            f"The booklet has no items {format_labels(unknown)}. "
            f"{suggest_name(unknown[0], page_items.unique())}"
        )
    is_matching = page_items.to_numpy(object) == table[["item"]].to_numpy(object)
    if "score" in table:
        scores = pd.to_numeric(table["score"], errors="coerce").to_numpy(float)
        is_matching &= booklet.get_level_values("score").to_numpy() == scores[:, None]
        if (is_unknown := ~is_matching.any(axis=1)).any():
            pairs = pd.MultiIndex.from_frame(table.loc[is_unknown, ["item", "score"]]).unique()
            raise DataError(
                f"The booklet has no pages for the items and scores {format_labels(pairs)}. A 'score' is "
                "from 1 to its item's maximum."
            )
    if "page" in table:
        is_matching &= np.arange(len(booklet)) + 1 == _validate_pages(table["page"], booklet)[:, None]
        if (is_conflicting := ~is_matching.any(axis=1)).any():
            raise DataError(
                f"The items {format_labels(table['item'][is_conflicting].unique())} are not on the pages "
                "given for them in this booklet. Correct or drop the column 'page'."
            )
    if (is_ambiguous := is_matching.sum(axis=1) > 1).any():
        raise DataError(
            f"The items {format_labels(table['item'][is_ambiguous].unique())} have a page for each score. "
            "Add a column 'score' or 'page' to the placements."
        )
    return is_matching.argmax(axis=1) + 1


def _check_level_order(table: pd.DataFrame) -> None:
    """Warn if the order of two levels differs between panelists or rounds."""
    pages = table.set_index(list(_KEYS))["page"].unstack("level")
    for first, second in combinations(pages.columns, 2):
        below, above = pages.index[pages[first] < pages[second]], pages.index[pages[first] > pages[second]]
        if len(below) and len(above):
            warn(
                f"The levels {format_labels([first, second])} are out of order in the rounds and panelists "
                f"{format_labels(min(below, above, key=len))}, relative to the others. Check their pages."
            )


def _check_column_spelling(columns: pd.Index) -> None:
    """Raise for a misspelt key column: ignoring a column "Round" would pool the rounds."""
    missing_keys = [name for name in _KEYS if name not in columns]
    for column in columns:
        if close_matches := get_close_matches(str(column).strip().casefold(), missing_keys, 1, 0.85):
            raise DataError(
                f"Rename the placements' column {format_labels([column])} to {format_labels(close_matches)}, "
                "or drop it."
            )


def _get_round_sort_key(rounds: pd.Series) -> pd.Series:
    """Sort named rounds by first appearance, because alphabetically "final" precedes "first"."""
    if isinstance(rounds.dtype, pd.CategoricalDtype) and rounds.dtype.ordered:
        return rounds
    numbers = pd.to_numeric(rounds, errors="coerce")
    return numbers if numbers.notna().all() else pd.Series(pd.factorize(rounds)[0], rounds.index)


def _validate_pages(pages: pd.Series, booklet: pd.Index) -> np.ndarray:
    numbers = pd.to_numeric(pages, errors="coerce").to_numpy(float)
    if not (is_valid := np.isin(numbers, np.arange(len(booklet)) + 1)).all():
        raise DataError(
            f"The pages {format_labels(pages[~is_valid].unique())} are outside the booklet, which has the "
            f"pages 1 to {len(booklet)}."
        )
    return numbers.astype(int)
