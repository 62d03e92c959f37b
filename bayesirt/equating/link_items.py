"""Validation of link items and of the link error method."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bayesirt.data import Responses
from bayesirt.data.classical import compute_item_rest_correlations
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.labels import match_names

type LinkErrorSpec = str | float

RANDOM_ERROR_METHODS = ("random", "jackknife")
_MIN_CORRELATION, _MIN_Z_SCORE = 0.1, 3.0


def check_link_error(error: Any) -> None:
    is_valid_number = isinstance(error, Real) and not isinstance(error, bool) and 0 <= float(error) < np.inf
    if not is_valid_number and not (isinstance(error, str) and error in (*RANDOM_ERROR_METHODS, "fixed")):
        raise ModelError(
            f"Unknown `error` {error!r}. {suggest_name(error, (*RANDOM_ERROR_METHODS, 'fixed'))} Or pass a "
            "number of logits."
        )


def get_testlet_codes(testlets: Any, items: pd.DataFrame) -> pd.Series:
    """Return an integer testlet code for each item. An item without a testlet gets a unique code."""
    if testlets is None:
        labels = pd.Series(np.nan, items.index)
    elif isinstance(testlets, Mapping | pd.Series):
        labels = pd.Series(testlets).reindex(items.index)
        if labels.isna().all():
            raise DataError(
                f"`testlets` must map items, such as {format_labels(items.index, 3)}, to their testlets."
            )
    else:
        labels = items[match_names([testlets], items.columns, "item column")[0]]
    codes = pd.factorize(labels)[0]
    return pd.Series(np.where(codes < 0, len(codes) + np.arange(len(codes)), codes), items.index)


def check_testlet_count(testlet_codes: pd.Series, error: LinkErrorSpec, link_description: str) -> None:
    """Raise if a random link `error` has fewer than two testlets. `testlet_codes` is indexed by link item."""
    if error in RANDOM_ERROR_METHODS and testlet_codes.nunique() < 2:
        unit_name = "item" if len(testlet_codes) == 1 else "testlet"
        raise DataError(
            f"Only one {unit_name} ({format_labels(testlet_codes.index)}) links {link_description}, and the "
            'random-link error needs at least two. Add link items, or pass error="fixed" or a number of '
            "logits."
        )


def build_scoring_error(items: Sequence[Any], first: str, second: str, reason: str) -> DataError:
    return DataError(
        f"The link items {format_labels(items)} are scored differently in {first} and {second}: {reason}. "
        "Score them identically, or exclude them from the link."
    )


def check_max_scores_match(first: pd.Series, second: pd.Series, names: Sequence[str]) -> None:
    """Raise if `first` and `second`, the maximum scores by item, differ on a common item."""
    common_items = first.index.intersection(second.index)
    if len(mismatched := common_items[first[common_items].to_numpy() != second[common_items].to_numpy()]):
        reason = (
            f"{format_labels(mismatched[:1])} has max_score {first[mismatched[0]]} and "
            f"{second[mismatched[0]]}"
        )
        raise build_scoring_error(mismatched, names[0], names[1], reason)


def check_reversed_keys(datasets: Mapping[str, Responses], items: pd.Index) -> None:
    """Raise if an item-rest correlation is significantly positive in one data set and negative in another."""
    signs = {}
    for name, data in datasets.items():
        if data.n_responses:
            correlation, response_counts = (
                compute_item_rest_correlations(data),
                data.category_counts.sum(axis=1),
            )
            is_significant = np.abs(correlation) > np.maximum(
                _MIN_CORRELATION, _MIN_Z_SCORE / np.sqrt(np.maximum(response_counts, 1))
            )
            signs[name] = pd.Series(np.sign(correlation) * is_significant, data.item_ids).reindex(items)
    table = pd.DataFrame(signs, items)
    if len(reversed_items := table[(table.max(axis=1) > 0) & (table.min(axis=1) < 0)]):
        positive_name, negative_name = reversed_items.iloc[0].idxmax(), reversed_items.iloc[0].idxmin()
        raise build_scoring_error(
            reversed_items.index, positive_name, negative_name, f"the key seems reversed in {negative_name}"
        )


def compute_satterthwaite_df(total: Any, *components: tuple[Any, Any]) -> Any:
    """Return the degrees of freedom of the variance `total`, from its (variance, df) `components`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return total**2 / sum(np.where(variance > 0, variance**2 / df, 0) for variance, df in components)


def build_membership(testlet_codes: np.ndarray, distinct_codes: ArrayLike) -> sparse.csr_array:
    """Return testlets × items, with 1 for each item of a testlet."""
    rows, item_count = (testlets := pd.Index(distinct_codes)).get_indexer(testlet_codes), len(testlet_codes)
    return sparse.csr_array((np.ones(item_count), (rows, np.arange(item_count))), (len(testlets), item_count))
