"""Construction of a `Design` from a `Survey` and a table of persons."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels
from bayesirt.survey import schemes
from bayesirt.survey.design import Design, ReplicateBlock
from bayesirt.survey.numeric import validate_finite_numbers
from bayesirt.survey.replicates import GeneratedReplicates, SuppliedReplicates
from bayesirt.survey.sampling_units import (
    SamplingUnitIndex,
    SamplingUnits,
    assign_units,
    build_unit_index,
    factorize_as_text,
)
from bayesirt.survey.specification import RoleColumns, SurveySpec
from bayesirt.survey.supplied_replicates import compute_supplied_coefficients, infer_units

DEFAULT_BOOTSTRAP_REPLICATES = 500
JACKKNIFE_GROUP_COUNT = 100


def build_design(survey: SurveySpec, persons: pd.DataFrame) -> Design:
    """Implement `Survey.design`."""
    if not isinstance(persons, pd.DataFrame) or not len(persons):
        raise DataError("A survey needs a DataFrame with at least one person.")
    check_unique_labels(persons.columns, "Column names", "Give each column a unique name.")
    used_columns = survey.find_columns(persons.columns)
    if survey.parts:
        return _build_stacked_design(survey, persons, used_columns)
    columns = survey.get_role_columns(persons.columns)
    weight = (
        _validate_weights(persons, columns.weight, "weight")[:, 0]
        if columns.weight
        else np.ones(len(persons))
    )
    if not weight.any():
        raise DataError(
            f"The weights in {format_labels(columns.weight)} are all 0. Set `weight` to another column."
        )
    replicates, unit = (_read_supplied_replicates if columns.replicates else _generate_replicates)(
        survey, persons, columns, weight
    )
    block = ReplicateBlock(np.arange(len(persons)), replicates)
    return Design(weight, bool(columns.weight), used_columns, unit, survey.weight_scaling, (block,))


def iterate_occasions[S: SurveySpec](survey: S, persons: pd.DataFrame) -> Iterator[tuple[str, S, np.ndarray]]:
    """Yield the label, survey and row indices of each stacked occasion that occurs in `persons`."""
    codes, labels = factorize_as_text(persons, [survey.occasion])
    parts_by_key = {_normalize_occasion_label(label): (label, part) for label, part in survey.parts}
    if unknown := [label for label in labels if _normalize_occasion_label(label) not in parts_by_key]:
        raise DataError(
            f"Column {survey.occasion!r} names the occasions {format_labels(unknown)}, but the survey was "
            f"stacked from {format_labels(label for label, _ in survey.parts)}. Store new labels in a "
            "separate column."
        )
    code_by_key = {_normalize_occasion_label(label): code for code, label in enumerate(labels)}
    for key, (label, part) in parts_by_key.items():
        if key in code_by_key:
            yield label, cast("S", part), np.flatnonzero(codes == code_by_key[key])


def _normalize_occasion_label(label: str) -> str:
    return label.removesuffix(".0")


def _build_stacked_design(survey: SurveySpec, persons: pd.DataFrame, used_columns: list[Any]) -> Design:
    weight, unit = np.empty(len(persons)), np.zeros(len(persons), np.int64)
    blocks, weighted, n_units = [], False, 0
    for label, part, rows in iterate_occasions(survey, persons):
        try:
            design = build_design(part, persons.iloc[rows])
        except DataError as error:
            raise DataError(f"On the occasion {label!r}: {error}") from None
        weight[rows], unit[rows] = design.weight, design.unit + n_units
        n_units += design.unit.max() + 1
        weighted |= design.weighted
        blocks += [ReplicateBlock(rows[block.rows], block.replicates) for block in design.blocks]
    return Design(weight, weighted, used_columns, unit, survey.weight_scaling, tuple(blocks))


def _validate_weights(persons: pd.DataFrame, names: list[Any], role: str) -> np.ndarray:
    weights = validate_finite_numbers(persons[names], f"The {role}", "Impute it, or exclude those persons.")
    if (is_negative := weights < 0).any():
        column = is_negative.any(axis=0).argmax()
        raise DataError(
            f"The {role} {format_labels([names[column]])} is negative for the persons "
            f"{format_labels(persons.index[is_negative[:, column]])}. If that is a missing code, exclude "
            "them."
        )
    return weights


def _read_supplied_replicates(
    survey: SurveySpec, persons: pd.DataFrame, columns: RoleColumns, weight: np.ndarray
) -> tuple[SuppliedReplicates, np.ndarray]:
    replicate_weights = _validate_weights(persons, columns.replicates, "replicate weight")
    if survey.roster is None and (is_all_zero := ~replicate_weights.any(axis=0)).any():
        raise DataError(
            f"The replicate weights {format_labels(np.array(columns.replicates, object)[is_all_zero])} are "
            "all 0. Remove them from `replicates`."
        )
    weight_deviation = np.subtract(replicate_weights, weight[:, None], order="C")
    coefficients = compute_supplied_coefficients(survey, weight, weight_deviation, persons.index)
    inferred_unit = infer_units(weight, weight_deviation)
    unit = factorize_as_text(persons, _get_unit_columns(columns))[0] if columns.cluster else inferred_unit
    return SuppliedReplicates(weight, inferred_unit, weight_deviation, coefficients), unit


def _get_unit_columns(columns: RoleColumns) -> list[Any]:
    return list(dict.fromkeys(columns.stratum + columns.cluster))


def _generate_replicates(
    survey: SurveySpec, persons: pd.DataFrame, columns: RoleColumns, weight: np.ndarray
) -> tuple[GeneratedReplicates, np.ndarray]:
    method = survey.resolved_method
    if method in schemes.ZONE_METHODS:
        sample = _assign_zone_units(persons, columns)
    else:
        unit_index = survey.roster or build_unit_index(persons, columns.stratum, columns.cluster)
        sample = assign_units(persons, columns.stratum, columns.cluster, unit_index)
        _check_stratum_sizes(sample, unit_index, columns, method)
    if method == "jackknife":
        units = sample if columns.cluster else sample.group_units_randomly(JACKKNIFE_GROUP_COUNT, survey.seed)
        ungrouped = None if columns.cluster else sample
        replicates = GeneratedReplicates(
            weight, units, schemes.build_jackknife(units), ungrouped, survey.seed, linear_percentiles=True
        )
    elif method == "zones":
        replicates = GeneratedReplicates(weight, sample, schemes.build_jackknife(sample))
    elif method == "zones-once":
        replicates = GeneratedReplicates(
            weight, sample, schemes.build_paired_jackknife(sample), first_value_only=True
        )
    elif method == "bootstrap":
        replicates = GeneratedReplicates(
            weight,
            sample,
            schemes.build_bootstrap(sample, survey.n_replicates or DEFAULT_BOOTSTRAP_REPLICATES, survey.seed),
        )
    else:
        replicates = GeneratedReplicates(weight, sample, schemes.build_half_samples(sample, survey.fay or 0))
    return replicates, pd.factorize(sample.unit)[0]


def _assign_zone_units(persons: pd.DataFrame, columns: RoleColumns) -> SamplingUnits:
    """Return two sampling units (0 and 1) per jackknife zone, including units without persons."""
    codes, halves = factorize_as_text(persons, columns.cluster)
    if invalid_labels := [half for half in halves if half not in ("0", "1")]:
        raise DataError(
            f"Column {format_labels(columns.cluster)} must give each person's half of the zone as 0 or 1, "
            f"but contains {format_labels(invalid_labels)}."
        )
    zone_codes, zones = factorize_as_text(persons, columns.stratum)
    zone = zones.argsort().argsort()[zone_codes]
    return SamplingUnits(2 * zone + (halves == "1")[codes], np.full(len(zones), 2))


def _check_stratum_sizes(
    sample: SamplingUnits, unit_index: SamplingUnitIndex, columns: RoleColumns, method: str
) -> None:
    labels = np.array([label for label, _ in unit_index], object)
    unit_name = "cluster" if columns.cluster else "person"
    if (is_singleton := sample.sizes == 1).any():
        if not columns.stratum:
            raise DataError(f"The sample has one {unit_name}, so its sampling variance cannot be estimated.")
        raise DataError(
            f"The strata {format_labels(labels[is_singleton])} of {format_labels(columns.stratum)} have one "
            f"{unit_name}, so their variance cannot be estimated. Merge each with a similar stratum. If "
            "these persons are part of a larger sample, declare the survey on all of it and take the subset "
            "afterwards."
        )
    if method in ("half-sample", "fay") and (is_unpaired := sample.sizes != 2).any():
        raise DataError(
            f"The method {method!r} needs two {unit_name}s in each stratum, "
            f"but {format_labels(labels[is_unpaired])} have more. "
            "Define strata of two units, or use the method 'jackknife' or 'bootstrap'."
        )
