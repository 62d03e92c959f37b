"""Independent samples within one table, such as countries that share replicate columns."""

import re
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector
from bayesirt.errors import DataError
from bayesirt.labels import check_no_missing_values, match_names
from bayesirt.survey.design import Design
from bayesirt.survey.schemes import ZONE_METHODS
from bayesirt.survey.specification import SurveySpec

COUNTRY_COLUMN = re.compile(r"(?i)(id[ _]?)?(cnt|cntry|country|economy)([ _]?(id|code|name))?")
# Clusters are sampling units if they span fewer units than this on average. In PISA a few schools span many.
MAX_UNITS_PER_CLUSTER = 1.5


def find_sample_columns(
    persons: pd.DataFrame, survey: SurveySpec, independent: ColumnSelector | None
) -> list[Any]:
    """Return the columns whose levels were sampled independently.

    The weights cannot identify them: two countries have the same replicate patterns, as two sexes do.
    """
    if independent is True:
        raise DataError("`independent=` takes the columns that identify the samples, or False, not True.")
    if independent is False:
        return []
    if independent is not None:
        columns = match_names(independent, persons.columns, "column for `independent=`")
        check_no_missing_values(persons[columns], "persons")
        return columns
    if _has_declared_units(survey):
        return []
    return [name for name in persons.columns if COUNTRY_COLUMN.fullmatch(str(name))]


def _has_declared_units(survey: SurveySpec) -> bool:
    """Return whether the replicates are generated from clusters, which state the dependence exactly."""
    if survey.parts:
        return all(_has_declared_units(part) for _, part in survey.parts)
    return survey.cluster is not None and survey.replicates is None and survey.method not in ZONE_METHODS


def combine_codes(row_count: int, *columns: pd.Series | np.ndarray) -> np.ndarray:
    """Return a code for each distinct row of `columns`. A missing value is a level."""
    codes = np.zeros(row_count, np.int64)
    for column in columns:
        column_codes, levels = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(levels) + column_codes)[0]
    return codes


def count_pairs(first: pd.Series | np.ndarray, second: pd.Series | np.ndarray) -> int:
    """Return the number of distinct pairs of values."""
    return int(combine_codes(len(first), first, second).max()) + 1


def is_function_of(column: pd.Series | np.ndarray, codes: np.ndarray) -> bool:
    """Return whether `column` is constant among the rows with equal `codes`."""
    return count_pairs(column, codes) == len(pd.unique(codes))


def encode_clusters(
    persons: pd.DataFrame, columns: list[Any], survey: SurveySpec, design: Design, sample: np.ndarray
) -> np.ndarray:
    """Return cluster codes. Labels of sampling units are unique only within a `sample` and stratum."""
    check_no_missing_values(persons[columns], "persons")
    codes = combine_codes(len(persons), *(persons[name] for name in columns))
    roles = [part.get_role_columns(persons.columns) for part in survey.list_nested_surveys()]
    strata = [persons[name] for role in roles if role.cluster == columns for name in role.stratum]
    scoped_codes = combine_codes(len(persons), codes, sample, *strata)
    is_sampling_unit = count_pairs(scoped_codes, design.unit) < MAX_UNITS_PER_CLUSTER * (
        scoped_codes.max() + 1
    )
    return scoped_codes if is_sampling_unit else codes
