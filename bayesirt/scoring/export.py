"""The export of plausible values, with the ids, weights and replicates that their analysis needs."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.data.io.files import validate_local_path
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels, match_names
from bayesirt.scoring.export_formats import RULES_BY_SUFFIX, assign_names, serialize_table
from bayesirt.storage.saving import write_file_atomically
from bayesirt.survey import Design, Survey
from bayesirt.survey.conditioning_checks import check_conditioning, has_conditioning_record
from bayesirt.survey.estimation import resolve_design
from bayesirt.survey.numeric import validate_finite_numbers
from bayesirt.survey.replicates import GeneratedReplicates
from bayesirt.survey.samples import find_sample_columns
from bayesirt.survey.values import build_value_table, split_dimensions
from bayesirt.validation import check_memory_limit

MAX_GENERATED_REPLICATES = 1000
ROLE_LABELS = {"weight": "Sampling weight", "cluster": "Sampling cluster", "stratum": "Sampling stratum"}


class ExportColumn(NamedTuple):
    """One column of the file. `source` is the person column or the dimension that it comes from."""

    requested_name: Any
    role: str
    source: Any
    label: str
    values: Any


def export_plausible_values(
    values: xr.DataArray,
    data: Responses | pd.DataFrame,
    path: str | os.PathLike[str],
    *,
    keep: ColumnSelector | None = None,
    survey: Survey | None = None,
) -> pd.DataFrame:
    """Write plausible values with the persons' ids, weights and replicates, one row for each person.

    Parameters
    ----------
    values : DataArray
        With the dims ``person``, ``pv`` and optionally ``dimension``. The columns are named ``PV1``, ``PV2``
        and so on, or ``PV1_<dimension>``.
    data : Responses or DataFrame
        Exactly the persons of `values`, in any order. The file has the order of `data`.
    path : str or path
        Its suffix gives the format: .sav or .zsav (SPSS), .dta (Stata), .parquet or .csv. An existing file is
        replaced only once the new one is complete.
    keep : name, list of names or glob, optional
        The person columns to write besides those of the survey. By default, those that the values were
        conditioned on.
    survey : Survey, optional
        By default that of the `Responses`.

    Returns
    -------
    DataFrame
        The codebook, by the name in the file: ``role``, ``source`` (the person column or the dimension) and
        ``label``. ``attrs["survey"]`` is the `Survey` under the file's names.

    Raises
    ------
    DataError
        If the ids of `values` and `data` differ, or a value is not finite.
    ModelError
        If the values were drawn without the survey, or `data` is a subset that they were not conditioned on.

    See Also
    --------
    plausible_values : Draw the values.
    estimate : Analyse them in Python.

    Examples
    --------
    >>> data = birt.datasets.load("pisa_math")
    >>> fit = birt.IRT(data, "Rasch").fit("ml", seed=1)
    >>> values = birt.plausible_values(fit, 2, condition_on="female", seed=1)
    >>> birt.export_plausible_values(values, data, "values.csv")["role"].head(4).to_dict()
    {'person': 'id', 'PV1': 'value', 'PV2': 'value', 'female': 'covariate'}
    """
    file_path = validate_local_path(path)
    if (suffix := file_path.suffix.lower()) not in RULES_BY_SUFFIX:
        raise DataError(
            f"The suffix of `path` must be one of {format_labels(RULES_BY_SUFFIX)}, but {file_path.name!r} "
            "has none of them."
        )
    persons, survey, design = resolve_design(data, survey, "export_plausible_values")
    _check_ids_match(values, persons.index)
    conditioned_names = []
    if has_conditioning_record(values):
        # The file has no residuals, so `estimate` cannot repeat these checks.
        check_conditioning(values, persons, design, [], [np.arange(len(persons))])
        conditioned_names = [*map(str, json.loads(values.attrs["conditioned_on"]))]
    kept_names = (
        [name for name in persons.columns if str(name) in conditioned_names]
        if keep is None
        else match_names(keep, persons.columns, "column")
    )
    # `estimate` needs the country to treat the samples in the file as independent.
    countries = [name for name in find_sample_columns(persons, survey, None) if keep is None]
    value_columns = _build_value_columns(values, persons)
    other_columns = [
        *(
            ExportColumn(name, "covariate", name, str(name), persons[name].array)
            for name in dict.fromkeys([*countries, *kept_names])
            if name not in design.columns
        ),
        *_build_design_columns(persons, survey, design),
    ]
    id_column = ExportColumn(
        "person", "id", persons.index.name, "Person id", persons.index.to_flat_index().array
    )
    columns = [id_column, *value_columns, *other_columns]
    names = assign_names([column.requested_name for column in columns], suffix)
    codebook = pd.DataFrame(
        [(column.role, column.source, column.label) for column in columns],
        pd.Index(names, name="name"),
        ["role", "source", "label"],
        dtype=object,
    )
    other_names = zip(other_columns, names[1 + len(value_columns) :], strict=True)
    file_survey = _rename_survey_columns(
        survey, persons.columns, {column.source: name for column, name in other_names}
    )
    notes = [
        "Analyse each plausible value separately, and pool the results by Rubin's rules.",
        "Sampling variance: the sum over replicates of coefficient * (replicate estimate - estimate)^2.",
        *([f"The values were conditioned on: {', '.join(conditioned_names)}"] if conditioned_names else []),
    ]
    content = serialize_table(
        pd.DataFrame({name: column.values for name, column in zip(names, columns, strict=True)}),
        codebook["label"].to_dict(),
        notes,
        {"survey": file_survey.to_dict(), "conditioned_on": conditioned_names},
        suffix,
    )
    write_file_atomically(file_path, content)
    codebook.attrs["survey"] = file_survey
    return codebook


def _check_ids_match(values: object, ids: pd.Index) -> None:
    if not (isinstance(values, xr.DataArray) and "person" in values.indexes):
        raise DataError(
            "`values` must be a DataArray whose dim 'person' is labelled by id, like the result of "
            f"`plausible_values`. This {type(values).__name__} has no such dim."
        )
    value_ids = values.indexes["person"]
    for index, argument in ((value_ids, "values"), (ids, "data")):
        check_unique_labels(index, f"In `{argument}`, person ids", "Give each person one row.")
    differences = [
        f"{len(unmatched):,} are only in `{argument}` ({format_labels(unmatched, 3)})"
        for argument, unmatched in (
            ("values", value_ids[~value_ids.isin(ids)]),
            ("data", ids[~ids.isin(value_ids)]),
        )
        if len(unmatched)
    ]
    if differences:
        raise DataError(
            f"The person ids of `values` and `data` do not match: {', and '.join(differences)}. Pass the "
            "data that the values were drawn for. For a subset, pass `values.sel(person=subset.person_ids)`."
        )


def _build_value_columns(values: xr.DataArray, persons: pd.DataFrame) -> list[ExportColumn]:
    columns = []
    by_dimension = split_dimensions(values)
    for dimension, array in (by_dimension or {values.name or "ability": values}).items():
        table = build_value_table(persons, array).sort_index(axis=1)
        numbers = validate_finite_numbers(
            table.set_axis(range(1, table.shape[1] + 1), axis=1), "The plausible value", "Exclude them."
        )
        suffix = "" if by_dimension is None else f"_{dimension}"
        columns += [
            ExportColumn(
                f"PV{number}{suffix}", "value", dimension, f"Plausible value {number}: {dimension}", column
            )
            for number, column in enumerate(numbers.T, 1)
        ]
    return columns


def _build_design_columns(persons: pd.DataFrame, survey: Survey, design: Design) -> list[ExportColumn]:
    """Return the survey's columns, and the replicate weights that it generates from clusters."""
    descriptions = {}
    for part in survey.list_nested_surveys():
        descriptions[part.occasion] = "occasion", "Independent sample"
        for role, names in part.get_role_columns(persons.columns)._asdict().items():
            for index, name in enumerate(names):
                if role != "replicates":
                    descriptions[name] = role, f"{ROLE_LABELS[role]}: {name}"
                else:
                    # Stacked samples can use one column with different coefficients.
                    coefficient = None if survey.parts else design.coefficients[index]
                    descriptions[name] = "replicate", _format_replicate_label(index, len(names), coefficient)
    columns = [
        # Categoricals would be written as codes, but a survey refers to the labels of its units.
        ExportColumn(name, descriptions[name][0], name, descriptions[name][1], np.asarray(persons[name]))
        for name in design.columns
    ]
    is_generated = all(
        isinstance(replicates, GeneratedReplicates) and replicates.ungrouped is None
        for _, replicates in design.blocks
    )
    if is_generated and design.clustered and (count := design.n_replicates) <= MAX_GENERATED_REPLICATES:
        check_memory_limit(
            f"The {count:,} replicate weights of {len(persons):,} persons",
            4 * count * len(persons),
            "Export each country or occasion to a separate file.",
        )
        columns += [
            ExportColumn(
                f"REPWT{index + 1}",
                "replicate",
                None,
                _format_replicate_label(index, count, design.coefficients[index]),
                weight,
            )
            for index, weight in enumerate(design.replicate_weights().T)
        ]
    return columns


def _format_replicate_label(index: int, count: int, coefficient: float | None) -> str:
    label = f"Replicate weight {index + 1} of {count}"
    return label if coefficient is None else f"{label}; variance coefficient {coefficient:.15g}"


def _rename_survey_columns(survey: Survey, columns: pd.Index, new_names: Mapping[Any, str]) -> Survey:
    changes: dict[str, Any] = {
        role: [new_names[name] for name in names] if role != "weight" else new_names[names[0]]
        for role, names in survey.get_role_columns(columns)._asdict().items()
        if names
    }
    parts = tuple((label, _rename_survey_columns(part, columns, new_names)) for label, part in survey.parts)
    return copy.replace(
        survey, **changes, parts=parts, occasion=new_names[survey.occasion] if parts else None
    )
