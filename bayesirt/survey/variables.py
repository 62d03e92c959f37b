"""The variables that `estimate` analyses, one for each dimension, and the requests for their statistics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.errors import DataError
from bayesirt.survey.conditioning_checks import check_joint_draw, has_conditioning_record
from bayesirt.survey.regressor_table import Regressors, resolve_regressors
from bayesirt.survey.requests import (
    Statistic,
    StatisticRequest,
    build_dimension_correlation_request,
    build_function_request,
    build_statistic_request,
)
from bayesirt.survey.values import build_value_table, split_dimensions


class Variable(NamedTuple):
    """One dimension of `values`: as passed, as a table, and with its regressors. `label` is None if alone."""

    label: Any
    source: Any
    table: pd.DataFrame
    regressors: Regressors


def resolve_variables(persons: pd.DataFrame, values: object, on: object) -> list[Variable]:
    """Return a variable for each dimension of `values`, aligned with `persons`."""
    variables = []
    for label, source in (split_dimensions(values) or {None: values}).items():
        table = build_value_table(persons, source)
        regressors = resolve_regressors(persons, () if on is None else on, source, table.columns)
        variables.append(Variable(label, source, table, regressors))
    return variables


def list_conditioned_arrays(
    values: object, variables: Sequence[Variable]
) -> list[tuple[xr.DataArray, list[Any]]]:
    """Return each array that has a conditioning record, with the person columns that it is related to."""
    regressors = variables[0].regressors
    # The dimensions of one array are checked together, which keeps the subset test's false-positive rate.
    sources = [variable.source for variable in variables] if isinstance(values, Mapping) else [values]
    outcome_columns = [
        name
        for variable in variables
        if not has_conditioning_record(variable.source)
        for name in variable.table
    ]
    return [(source, regressors.columns) for source in sources if has_conditioning_record(source)] + [
        (array, regressors.columns + outcome_columns) for array in regressors.conditioned_arrays
    ]


def generate_requests(
    variables: Sequence[Variable],
    statistics: Mapping[Any, Statistic],
    cuts: object,
    cluster: np.ndarray | None,
) -> Iterator[tuple[Variable, Any, StatisticRequest]]:
    """Yield each variable with each statistic's label and request. A pair of dimensions occurs once."""
    for index, variable in enumerate(variables):
        table, regressors = variable.table, variable.regressors
        for label, statistic in statistics.items():
            if callable(statistic):
                yield variable, label, build_function_request(statistic, label, table)
            elif statistic != "correlation" or regressors.tables:
                request = build_statistic_request(statistic, table, cuts, regressors.tables, cluster)
                if statistic == "correlation" and regressors.is_scalar and len(request.component_labels) == 1:  # type: ignore[arg-type]
                    request = request._replace(component_labels=None)
                yield variable, label, request
            elif len(variables) == 1:
                raise DataError(
                    "The statistic 'correlation' needs `on=`, or `values` with at least two dimensions, such "
                    "as `{'math': 'PV*MATH', 'reading': 'PV*READ'}`."
                )
            elif others := {other.label: other.table for other in variables[index + 1 :]}:
                check_joint_draw([other.source for other in variables])
                yield variable, label, build_dimension_correlation_request(table, others)
