"""Dispatch from a statistic's name and options to the function that computes it."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels, suggest_name
from bayesirt.labels import check_no_missing_values, convert_to_list, factorize_groups
from bayesirt.survey.correlation import compute_weighted_correlation
from bayesirt.survey.design import Design
from bayesirt.survey.numeric import validate_finite_numbers
from bayesirt.survey.regression import build_design_matrix, fit_weighted_regression
from bayesirt.survey.statistics import (
    Replicated,
    weighted_mean,
    weighted_percentile,
    weighted_sd,
    weighted_shares,
)
from bayesirt.survey.user_function import StatisticFunction, replicate_function
from bayesirt.survey.value_sets import sort_value_columns
from bayesirt.survey.variance_share import compute_variance_share

STATISTICS = ("mean", "sd", "p10", "shares", "regression", "correlation", "variance_share", "icc")
MOMENT_FUNCTIONS = {"mean": weighted_mean, "sd": weighted_sd}
#: The statistics that use each option of `estimate`.
STATISTICS_BY_OPTION = {
    "cuts": ("shares",),
    "on": ("regression", "correlation"),
    "cluster": ("variance_share", "icc"),
}
#: The range of each statistic that has no unit.
BOUNDS = {"shares": (0, 1), "correlation": (-1, 1), "variance_share": (0, 1), "icc": (-np.inf, 1)}
# The number of persons or clusters that cost as much, in one replicate, as a mean does.
PERSONS_PER_COST_UNIT, CLUSTERS_PER_COST_UNIT = 25, 10

type Statistic = str | StatisticFunction
type StatisticSelector = Statistic | Iterable[Statistic] | Mapping[Any, Statistic]


class StatisticRequest(NamedTuple):
    """`compute` takes a group's design and rows. `component_labels` labels a vector-valued result.

    `replicate_cost` is the work for one replicate that does not depend on the groups, relative to a mean.
    """

    compute: Callable[[Design, np.ndarray], Replicated]
    component_labels: pd.Index | None = None
    replicate_cost: int = 0


def label_statistics(selector: StatisticSelector) -> dict[Any, Statistic]:
    """Validate the statistics, and return them by label. A function is labelled by its name."""
    statistics = list(selector.values()) if isinstance(selector, Mapping) else convert_to_list(selector)
    if not statistics:
        raise DataError("`statistic` is empty. Pass a name such as 'mean', a function, or a list of these.")
    for statistic in statistics:
        if callable(statistic):
            _check_signature(statistic)
        else:
            parse_quantile_level(statistic)
    if isinstance(selector, Mapping):
        return dict(selector)
    names = [item if isinstance(item, str) else _get_function_name(item) for item in statistics]
    return {
        f"{name}_{number}" if callable(statistic) and names.count(name) > 1 else name: statistic
        for number, (name, statistic) in enumerate(zip(names, statistics, strict=True), 1)
    }


def check_options(statistics: Iterable[Statistic], **is_given: bool) -> None:
    """Raise if an option is given that no statistic uses, or a statistic lacks a required option."""
    names = [statistic for statistic in statistics if isinstance(statistic, str)]
    if ("regression" in names and not is_given["on"]) or (
        is_given["on"] and not set(names) & set(STATISTICS_BY_OPTION["on"])
    ):
        raise DataError(
            "The statistic 'regression' and `on=`, the regressors, require each other. 'correlation' also "
            "takes `on=`."
        )
    for option, users in STATISTICS_BY_OPTION.items():
        if is_given[option] and not set(names) & set(users):
            raise DataError(f"`{option}=` requires the statistic {' or '.join(map(repr, users))}.")
    if not is_given["cluster"] and (users := tuple(set(names) & set(STATISTICS_BY_OPTION["cluster"]))):
        raise DataError(f"The statistic {users[0]!r} needs `cluster=`, such as the column of school ids.")


def build_statistic_request(
    statistic: str,
    values: pd.DataFrame,
    cuts: object,
    on: Sequence[pd.DataFrame],
    cluster: np.ndarray | None = None,
) -> StatisticRequest:
    """Bind a named statistic to the values. `on` is as in `Regressors.tables`; `cluster` contains codes."""
    quantile_level = parse_quantile_level(statistic)
    if statistic == "shares":
        codes, labels = (
            _encode_classes(values) if cuts is None else _encode_bands(_validate_values(values), cuts)
        )
        return StatisticRequest(
            lambda design, rows: weighted_shares(design, codes[rows], len(labels)), labels
        )
    if statistic == "regression":
        return _build_regression_request(values, on)
    if statistic == "correlation":
        tables = _build_design_matrices(on)
        terms = {
            name: np.column_stack([table.iloc[:, index] for table in tables])
            for index, name in enumerate(tables[0].columns)
            if index
        }
        return _build_correlation_request(values, terms, "term")
    numbers = _validate_values(values)
    if cluster is not None and statistic in STATISTICS_BY_OPTION["cluster"]:
        return StatisticRequest(
            lambda design, rows: compute_variance_share(
                design, numbers[rows], cluster[rows], is_corrected=statistic == "icc"
            ),
            replicate_cost=int(cluster.max()) // CLUSTERS_PER_COST_UNIT,
        )
    if quantile_level is not None:
        return StatisticRequest(
            lambda design, rows: weighted_percentile(design, numbers[rows], quantile_level)
        )
    return StatisticRequest(lambda design, rows: MOMENT_FUNCTIONS[statistic](design, numbers[rows]))


def build_function_request(
    function: StatisticFunction, label: object, values: pd.DataFrame
) -> StatisticRequest:
    """Bind a user's function to the values."""
    numbers = _validate_values(values)
    return StatisticRequest(
        lambda design, rows: replicate_function(design, numbers[rows], function, label),
        replicate_cost=len(numbers) // PERSONS_PER_COST_UNIT,
    )


def build_dimension_correlation_request(
    values: pd.DataFrame, others: Mapping[Any, pd.DataFrame]
) -> StatisticRequest:
    """Bind the correlations of one dimension's `values` with those of `others`, paired by index."""
    if len(counts := {table.shape[1] for table in (values, *others.values())} - {1}) > 1:
        raise DataError(
            f"The dimensions have {format_labels(sorted(counts))} plausible values. They are paired by "
            "index: pass equally many of each."
        )
    terms = {label: _validate_values(sort_value_columns(table)) for label, table in others.items()}
    return _build_correlation_request(values, terms, "other_dimension")


def _build_correlation_request(
    values: pd.DataFrame, terms: Mapping[Any, np.ndarray], level_name: str
) -> StatisticRequest:
    numbers = _validate_values(sort_value_columns(values))
    value_count = max(array.shape[1] for array in (numbers, *terms.values()))
    numbers = np.broadcast_to(numbers, (len(numbers), value_count))

    def compute_correlations(design: Design, rows: np.ndarray) -> Replicated:
        results = [
            compute_weighted_correlation(
                design, numbers[rows], term[rows], f"The values of {format_labels([name])}"
            )
            for name, term in terms.items()
        ]
        return Replicated(*(np.stack(parts, axis=-1) for parts in zip(*results, strict=True)))

    return StatisticRequest(compute_correlations, pd.Index(list(terms), name=level_name, tupleize_cols=False))


def _build_design_matrices(on: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    tables = [build_design_matrix(table) for table in on]
    if any(not table.columns.equals(tables[0].columns) for table in tables):
        raise DataError("The plausible values in `on` must all have the same levels. Merge rare levels.")
    return tables


def _build_regression_request(values: pd.DataFrame, on: Sequence[pd.DataFrame]) -> StatisticRequest:
    outcomes, tables = [_validate_values(values)], _build_design_matrices(on)
    if len(tables) > 1:
        ordered = np.broadcast_to(_validate_values(sort_value_columns(values)), (len(values), len(tables)))
        outcomes = np.hsplit(ordered, len(tables))

    def compute_regression(design: Design, rows: np.ndarray) -> Replicated:
        pairs = zip(outcomes, tables, strict=True)
        results = [
            fit_weighted_regression(design, outcome[rows], table.iloc[rows]) for outcome, table in pairs
        ]
        return Replicated(*(np.concatenate(parts, axis=-2) for parts in zip(*results, strict=True)))

    return StatisticRequest(compute_regression, tables[0].columns.rename("term"))


def _get_function_name(function: object) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "function"


def _check_signature(function: StatisticFunction) -> None:
    try:
        inspect.signature(function).bind(None, None)
    except ValueError:  # Some built-in functions have no signature.
        return
    except TypeError:
        raise DataError(
            f"The function {_get_function_name(function)!r} must take two arguments: (values, weights)."
        ) from None
    if (getattr(function, "__module__", None) or "").split(".")[0] == "numpy":
        raise DataError(
            f"The second argument of NumPy's {_get_function_name(function)!r} is not the weights. Pass a "
            "function such as `lambda values, weights: np.average(values, weights=weights)`."
        )


def parse_quantile_level(statistic: object) -> float | None:
    match = re.fullmatch(r"p([0-9]+(?:\.[0-9]+)?)", statistic) if isinstance(statistic, str) else None
    if match and 0 < float(match[1]) < 100:
        return float(match[1]) / 100
    if not isinstance(statistic, str) or statistic not in STATISTICS:
        raise DataError(
            f"Unknown statistic {statistic!r}. {suggest_name(statistic, STATISTICS)} "
            "Any percentile above 0 and below 100 is valid: the median is 'p50'."
        )
    return None


def _validate_values(values: pd.DataFrame) -> np.ndarray:
    return validate_finite_numbers(values, "The value", "Exclude those persons with `where=`.")


def _encode_bands(numbers: np.ndarray, cuts: object) -> tuple[np.ndarray, pd.Index]:
    edges = pd.to_numeric(pd.Series(convert_to_list(cuts), dtype=object), errors="coerce").to_numpy(float)
    if not (len(edges) and np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise DataError(f"`cuts` must be finite numbers in increasing order, not {cuts!r}.")
    edge_labels = [f"{edge:.10g}" for edge in edges]
    labels = [
        f"below {edge_labels[0]}",
        *(f"{a} to {b}" for a, b in pairwise(edge_labels)),
        f"{edge_labels[-1]} and above",
    ]
    return np.searchsorted(edges, numbers, side="right"), pd.Index(labels, name="band")


def _encode_classes(values: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    check_no_missing_values(values, "persons")
    stacked = pd.concat([column for _, column in values.items()], ignore_index=True)
    if stacked.dtype.kind == "f" and (stacked % 1).any():
        raise DataError(
            "The values are not class labels, so 'shares' needs `cuts=`, such as `cuts=[400, 600]`."
        )
    codes, labels = factorize_groups(stacked.to_frame(), sort=True)
    return codes.reshape(values.shape[1], -1).T, labels.rename("class")
