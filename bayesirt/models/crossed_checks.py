"""Checks that the variance of the responses can be decomposed into pupils, schools and items."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector
from bayesirt.core.administration import compute_targeting, may_be_adaptive
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.estimation import find_optimum
from bayesirt.models.irt import IRT

# Names of the country column in the PISA, TIMSS and PIRLS files and their common extracts.
_COUNTRY_COLUMNS = {"country", "countries", "cnt", "cntry", "cntryid", "idcntry", "countryid", "nation"}
# Random assignment of items gives a targeting near 0, and adaptive tests above 0.7.
_MAX_TARGETING, _MAX_RELATIVE_BIAS = 0.4, 0.05


def check_scores(data: Responses) -> None:
    if (has_partial_credit := data.max_score > 1).any():
        raise DataError(
            f"Items {format_labels(data.item_ids[has_partial_credit])} give partial credit, and the crossed "
            'model takes scores of 0 and 1. State the recoding: data.dichotomise("wrong") counts partial '
            'credit as 0, as Marcq and Braeken do, "right" counts it as 1, and "drop" leaves those items out.'
        )


def resolve_school_columns(data: Responses, school: ColumnSelector | None) -> list[Any]:
    try:
        return data.columns(school)
    except DataError as error:
        raise DataError(
            f"{error} A long table loses its school column if any pupil is in two schools, or has one in "
            f"only some rows. Read it with keep={school!r} to see who, and give each pupil one school."
        ) from None


def factorize_schools(data: Responses, columns: Sequence[Any]) -> tuple[np.ndarray, pd.Index]:
    """Return `Responses.grouping`, and raise if it would merge the schools of different countries."""
    codes, labels = data.grouping(columns)
    for name, column in data.persons.items():
        if name in columns or str(name).casefold().replace("_", "") not in _COUNTRY_COLUMNS:
            continue
        if (is_repeated := column.groupby(codes).nunique().to_numpy() > 1).any():
            raise DataError(
                f"The school labels {format_labels(labels[is_repeated], 4)} occur under several values "
                f"of {name!r}, so different schools would be merged. Pass school={[name, *columns]!r}, or "
                f"fit each part of data.split({name!r}). If schools do span that column, rename it."
            )
    return codes, labels


def validate_schools(data: Responses, columns: Sequence[Any]) -> pd.Index:
    """Return the schools' labels, and raise unless the data identify the variance between schools."""
    codes, labels = factorize_schools(data, columns)
    pupil_counts = np.bincount(codes, np.diff(data.cells.start) > 0, len(labels))
    if np.count_nonzero(pupil_counts) == 1:
        raise DataError(
            f"All pupils with responses are in one school, {format_labels(labels[pupil_counts > 0])}, so "
            "there is no variance between schools. Pass school=None to leave that level out."
        )
    if pupil_counts.max(initial=0) == 1:
        raise DataError(
            f"Every school in {format_labels(columns)} has a single pupil, so their variances cannot be told "
            "apart. Check that the column holds schools, or pass school=None to leave that level out."
        )
    return labels


def check_item_selection(data: Responses, estimate_person_sd: Callable[[], float]) -> None:
    """Raise if items were chosen by difficulty, and treating them as random effects shrinks the persons' SD.

    A Rasch model with fixed item effects is consistent under such selection, so it is the reference.
    """
    if not may_be_adaptive(data):
        return
    administered = data.with_survey(None).select(items=data.category_counts.any(axis=1))
    rasch = find_optimum(IRT(administered, "Rasch"), "ml")
    if compute_targeting(administered, np.clip(rasch.values["difficulty"], -6, 6)) < _MAX_TARGETING:
        return
    expected, actual = rasch.values["sd"][0], estimate_person_sd()
    # The SD is the last coordinate.
    if expected - actual > max(_MAX_RELATIVE_BIAS * expected, rasch.mode.normal.sd[-1]):
        raise ModelError(
            "The items were chosen by their difficulty, as in an adaptive test, so their effects are not "
            "independent of the pupils'. The crossed model would estimate the SD of ability at "
            f'{actual:.2f}, against {expected:.2f} with fixed item effects. Fit birt.IRT(data, "Rasch"), or '
            'give the calibrated values in fixed={"difficulty": ...}.'
        )


def check_responses(data: Responses) -> None:
    if not data.n_responses:
        raise DataError("There are no responses to fit. A fit saved with persons=False keeps none.")
    if np.diff(data.cells.start).max() < 2:
        raise DataError(
            "No pupil answered more than one item, so the pupils' variance cannot be told from the "
            "residual's. Add further items."
        )
    if not data.category_counts.sum(axis=0).all():
        raise DataError(
            f"Every response is {data.cells.score[0]}, so there is no variance to split. Check the scoring."
        )
