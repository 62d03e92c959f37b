"""Population statistics with design-based errors."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd

from bayesirt.aliases import BooleanMask, ColumnSelector, Label, Numbers, ValueSelector
from bayesirt.errors import DataError, suggest_name
from bayesirt.labels import check_no_missing_values, factorize_groups, find_mask_indices, match_names
from bayesirt.survey.conditioning_checks import check_conditioning
from bayesirt.survey.declaration import Survey
from bayesirt.survey.design import Design
from bayesirt.survey.group_results import GroupedDesign
from bayesirt.survey.link_error import LinkError
from bayesirt.survey.requests import (
    BOUNDS,
    STATISTICS_BY_OPTION,
    StatisticSelector,
    check_options,
    label_statistics,
)
from bayesirt.survey.result_table import ResultRows, build_result_table
from bayesirt.survey.samples import combine_codes, encode_clusters, find_sample_columns, is_function_of
from bayesirt.survey.variables import generate_requests, list_conditioned_arrays, resolve_variables
from bayesirt.validation import validate_probability


class ResponsesLike(Protocol):
    """The members of `Responses` that `estimate` reads. Importing the class would violate the layer order."""

    @property
    def persons(self) -> pd.DataFrame: ...
    @property
    def survey(self) -> Survey | None: ...
    @property
    def design(self) -> Design | None: ...


def estimate(
    data_or_frame: ResponsesLike | pd.DataFrame,
    values: ValueSelector | Mapping[Any, ValueSelector],
    statistic: StatisticSelector = "mean",
    by: ColumnSelector | None = None,
    survey: Survey | None = None,
    *,
    cuts: Numbers | None = None,
    on: ValueSelector | Iterable[ValueSelector] | None = None,
    against: Label | None = None,
    where: BooleanMask | None = None,
    ci_prob: float | None = None,
    cluster: ColumnSelector | None = None,
    link_error: LinkError | None = None,
    independent: ColumnSelector | None = None,
) -> pd.DataFrame:
    """Estimate population statistics from plausible values or observed variables, with standard errors.

    The statistic is computed for each plausible value, and the results are pooled by Rubin's rules. The
    sampling variance comes from the survey's replicate weights.

    Parameters
    ----------
    data_or_frame : Responses or DataFrame
        A row for each person.
    values : DataArray, column names, glob or mapping
        Plausible values with the dims ``person``, ``pv`` and optionally ``dimension``, or columns that are
        each one value of the same variable. A Series or DataFrame indexed by person is also accepted, and so
        is a mapping from dimension labels to any of these.
    statistic : str, function, or a list or mapping of these
        "mean", "sd", a percentile such as "p10", "shares", "regression", "correlation", "variance_share" or
        "icc". A function takes two arrays, (values, weights), and returns one number. The keys of a mapping
        label the rows.
    by : name, list of names or glob, optional
        The groups. Several columns form one label, joined by "/".
    survey : Survey, optional
        By default that of the `Responses`. Without one, the persons are a simple random sample.
    cuts : number or list of numbers, optional
        For "shares": the boundaries of the bands, such as proficiency levels, on the scale of `values`. A
        value on a cut is in the band above. Without cuts, the values are class labels.
    on : name, glob, DataArray or list of these, optional
        For "regression" and "correlation". Columns of text and categoricals are contrasted with their first
        level. A set of plausible values, such as ``"PV*READ"``, is one term, paired with `values` by index.
        Without `on`, "correlation" is that of each pair of dimensions.
    against : label, optional
        The reference group. The other groups are reported as differences from it.
    where : boolean mask, optional
        The persons to include, as a domain of the whole sample's design.
    ci_prob : float, optional
        The interval's probability. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    cluster : name or list of names, optional
        For "variance_share" and "icc": the clusters, such as schools.
    link_error : float or mapping, optional
        A standard error in the units of the statistic, whose square is added to that of ``se``. A mapping
        gives one for each statistic, each dimension or each group.
    independent : name, list of names or False, optional
        The columns whose levels were sampled independently, although they share replicates. By default, a
        column named like "country", "CNT" or "IDCNTRY". False selects none.

    Returns
    -------
    DataFrame
        By group, dimension, statistic, and band, class or term, where each applies: ``estimate``, ``se``,
        ``estimate_lower``, ``estimate_upper``, ``se_sampling``, ``se_imputation``, ``se_link`` (with
        `link_error`), ``df`` (Rubin's, or the design's for one value), ``interval_df`` (both combined),
        ``deff``, ``n`` and ``effective_n``. Its ``attrs`` state the interval, and whether it is ``weighted``.

        Estimates are on the scale of `values`. ``deff`` is the design effect: the variance relative to that
        of a simple random sample of the same size.

    Raises
    ------
    DataError
        If the survey, values or regressors cannot be used, several columns are not one set of values, or a
        function does not return a number.
    ModelError
        If the plausible values were not conditioned on a column in `by`, `on` or `cluster`, or on what
        selects a subset, or if two sets that are paired were drawn separately.

    See Also
    --------
    plausible_values : Draw the values.
    Survey : Declare the design.
    reporting_scale : Put the values on a reporting scale.

    References
    ----------
    Rubin, D. B. (1987). *Multiple imputation for nonresponse in surveys*. Wiley.

    Wolter, K. M. (2007). *Introduction to variance estimation* (2nd ed.). Springer.

    Examples
    --------
    A weighted mean of an observed variable, with errors from PISA's replicate weights:

    >>> data = birt.datasets.load("pisa")
    >>> correct = data.to_wide().mean(axis=1)
    >>> birt.estimate(data, correct, "mean", by="country")[["estimate", "se"]].head(3).round(3)
             estimate     se
    country
    AUT         0.539  0.020
    DEU         0.527  0.024
    FIN         0.673  0.008
    """
    from arviz_base import rcParams

    ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
    ci_prob = validate_probability("ci_prob", ci_prob, DataError)
    persons, survey, design = resolve_design(data_or_frame, survey, "estimate")
    by_columns, cluster_columns = (
        [] if spec is None else match_names(spec, persons.columns, "column") for spec in (by, cluster)
    )
    selected_rows = _select_rows(persons, design, where)
    if len(selected_rows) < len(persons):
        persons, design = persons.iloc[selected_rows], design.take(selected_rows)
    variables, statistics = resolve_variables(persons, values, on), label_statistics(statistic)
    regressors = variables[0].regressors
    check_options(
        statistics.values(), cuts=cuts is not None, on=bool(regressors.tables), cluster=bool(cluster_columns)
    )
    conditioned_arrays = list_conditioned_arrays(values, variables)
    group_rows, labels = _split_groups(
        _label_missing_values(persons[by_columns]) if conditioned_arrays else persons[by_columns]
    )
    for array, columns in conditioned_arrays:
        check_conditioning(array, persons, design, by_columns + columns, group_rows, cluster_columns)

    countries = [persons[name] for name in find_sample_columns(persons, survey, independent)]
    sample = combine_codes(len(persons), design.block_indices, *countries)
    grouped = grouped_for_terms = GroupedDesign(
        design,
        group_rows,
        labels if by_columns else None,
        None if against is None else _find_reference_index(against, labels, by_columns),
        # The occasions of drawn values share item draws, whose error cancels only in a paired difference.
        combine_codes(len(persons), *countries) if conditioned_arrays else sample,
    )
    if countries and any(is_function_of(persons[name], sample) for name in regressors.columns):
        grouped_for_terms = copy.replace(grouped, design=design.split_samples(sample))
    cluster_codes = (
        encode_clusters(persons, cluster_columns, survey, design, sample) if cluster_columns else None
    )

    parts = []
    for variable, label, request in generate_requests(variables, statistics, cuts, cluster_codes):
        name = statistics[label] if isinstance(statistics[label], str) else ""
        has_terms = name in STATISTICS_BY_OPTION["on"]
        results = (grouped_for_terms if has_terms else grouped).compute_results(
            request, label, variable.table.shape[1], has_terms=has_terms
        )
        parts += [
            ResultRows(group, variable.label, label, request.component_labels, BOUNDS.get(str(name)), result)
            for group, result in results.items()
        ]
    is_single = isinstance(statistic, str) or callable(statistic)
    frame = build_result_table(
        parts,
        grouped.labels,
        link_error,
        ci_prob,
        has_statistic_level=not is_single,
        is_difference=against is not None,
    )
    frame.attrs = {
        "statistic": next(iter(statistics)) if is_single else list(statistics),
        "weighted": design.weighted,
        "n_values": max(part.result.value_count for part in parts),
        "against": against,
        "ci_prob": ci_prob,
        "ci_kind": rcParams["stats.ci_kind"],  # A t interval is both "eti" and "hdi".
    }
    return frame


def resolve_design(
    data: ResponsesLike | pd.DataFrame, survey: Survey | None, caller: str
) -> tuple[pd.DataFrame, Survey, Design]:
    """Return the person table, its survey and its design. `caller` names the public function."""
    if not isinstance(survey, Survey | None):
        raise DataError(f"`survey=` takes a Survey, such as `Survey(weight='weight')`, not {survey!r}.")
    if isinstance(data, pd.DataFrame):
        persons = data
    # Duck typing, because importing Responses would violate the layer order.
    elif not isinstance(persons := getattr(data, "persons", None), pd.DataFrame) or not hasattr(
        data, "design"
    ):
        raise DataError(f"`{caller}` takes Responses or a DataFrame as its data, not {type(data).__name__}.")
    elif data.survey is not None and survey in (None, data.survey):
        return persons, data.survey, data.design  # type: ignore[return-value]
    survey = survey or Survey()
    return persons, survey, survey.design(persons)


def _select_rows(persons: pd.DataFrame, design: Design, where: BooleanMask) -> np.ndarray:
    """Return the indices of the rows that `where` selects and whose weight is positive."""
    rows = np.arange(len(persons))
    if where is not None:
        if pd.api.types.infer_dtype(where if np.ndim(where) == 1 else []) != "boolean":
            raise DataError("`where=` takes True or False for each person, such as `frame['age'] > 15`.")
        rows = find_mask_indices(where, persons.index, "person")
    rows = rows[design.weight[rows] > 0]
    if not len(rows):
        raise DataError("`where=` selects no person with a weight above 0.")
    return rows


def _label_missing_values(table: pd.DataFrame) -> pd.DataFrame:
    """Label missing values "missing": the conditioning model has a level for them, so they form a group."""
    table = table.copy()
    for name in table.columns[table.isna().any()]:
        column = table[name].astype("category")
        column = column.cat.add_categories([] if "missing" in column.cat.categories else ["missing"])
        table[name] = column.fillna("missing")
    return table


def _split_groups(table: pd.DataFrame) -> tuple[list[np.ndarray], pd.Index]:
    """Return each group's row indices, and the group labels."""
    if not table.shape[1]:
        return [np.arange(len(table))], pd.Index(["all"], name="group")
    check_no_missing_values(table, "persons")
    codes, labels = factorize_groups(table, sort=True)
    group_rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return group_rows, labels.rename(
        table.columns[0] if table.shape[1] == 1 else "/".join(map(str, table.columns))
    )


def _find_reference_index(against: Label, labels: pd.Index, by_columns: list[Any]) -> int:
    if not by_columns or len(labels) < 2:
        raise DataError("`against=` needs `by=` to make at least two groups.")
    if not pd.api.types.is_scalar(against) or against not in labels.tolist():
        raise DataError(f"There is no group {against!r} for `against=`. {suggest_name(against, labels)}")
    return labels.tolist().index(against)
