"""Responses from a table of item parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesirt.aliases import Seed
from bayesirt.core.simulation import simulate_data
from bayesirt.data import Cells, Responses
from bayesirt.errors import ModelError, format_labels
from bayesirt.families import Family
from bayesirt.latent import LatentDraw
from bayesirt.measurement.columns import FIRST_STEP_COLUMN, infer_max_score
from bayesirt.models import IRT
from bayesirt.validation import check_memory_limit, validate_integer

# The columns that change a curve unless they are 0, so that a family without them must not ignore them.
_SHAPE_COLUMNS = ["guessing", "slipping", "heterogeneity", "quadratic", "alpha1", "alpha2"]


def simulate_responses(
    family: str | Family | Mapping[Any, str | Family],
    items: pd.DataFrame | Mapping[str, Any],
    n_persons: int,
    *,
    mean: ArrayLike = 0,
    sd: ArrayLike = 1,
    seed: Seed = None,
) -> Responses:
    """Simulate the responses of new persons to all items of a table.

    Parameters
    ----------
    family : str, Family or mapping
        The item response function, as in `IRT`.
    items : DataFrame or mapping of columns
        A table like `Fit.items`, with every parameter of the family. The location is ``intercept``,
        ``difficulty``, or ``step1``, ``step2``, ..., whose number gives an item's highest score.
    n_persons : int
        The number of persons.
    mean, sd : float, or array with a value for each person
        The normal distribution of ability. With ``sd=0``, `mean` gives the abilities.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.

    Returns
    -------
    Responses
        With the item columns ``true_slope``, ..., and the person column ``true_ability``.

    See Also
    --------
    IRT.simulate : Simulate with the design of existing data.
    run_recovery_study : Simulate and fit repeatedly.

    Examples
    --------
    >>> items = {"slope": [0.8, 1.0, 1.5], "difficulty": [-1, 0, 1]}
    >>> birt.simulate_responses("2PL", items, 500, seed=1)
    <Responses: 500 persons, 3 items, 1,500 responses scored 0-1; person columns 'true_ability'>
    """
    table, rng = _validate_items(items), np.random.default_rng(seed)
    person_count = validate_integer("n_persons", n_persons)
    check_memory_limit(
        f"{person_count:,} persons × {len(table):,} items", person_count * len(table), "Lower `n_persons`."
    )
    mean, sd = _validate_moment("mean", mean, person_count), _validate_moment("sd", sd, person_count)
    if (sd < 0).any():
        raise ModelError(f"`sd` must not be negative, but has the value {sd.min():g}.")
    numbers = table.select_dtypes("number").astype(float)
    model = IRT(_build_empty_responses(numbers, person_count), family, monotone=False)
    model = model.fix_parameters(_fill_binary_difficulties(numbers, model.data.max_score))
    _check_parameters(model, numbers)
    abilities = mean + sd * rng.standard_normal(person_count)
    persons = LatentDraw(abilities, true_values={"true_ability": abilities})
    data = simulate_data(model, model.draw_prior((), rng), rng, persons)
    return data.with_items(table.drop(columns=numbers.columns))


def _validate_items(items: object) -> pd.DataFrame:
    if not isinstance(items, pd.DataFrame | Mapping):
        raise ModelError(f"`items` must be a table like fit.items(), not {type(items).__name__}.")
    try:
        table = pd.DataFrame(items).infer_objects().rename(columns=str)
    except ValueError as error:
        raise ModelError(f"`items` must have a value for each item in each column: {error}.") from error
    table = table.set_index("item") if "item" in table else table
    if table.empty or table.index.nlevels > 1 or not (table.index.is_unique and table.columns.is_unique):
        raise ModelError(
            "`items` must have one row for each item, and one column for each parameter. From a table by "
            "group and item, select one group's rows."
        )
    return table


def _validate_moment(name: str, value: ArrayLike, person_count: int) -> np.ndarray:
    message = f"`{name}` must be a finite number, or one for each of the {person_count:,} persons."
    try:
        values = np.broadcast_to(np.asarray(value, float), person_count)
    except (TypeError, ValueError) as error:
        raise ModelError(message) from error
    if not np.isfinite(values).all():
        raise ModelError(message)
    return values


def _build_empty_responses(table: pd.DataFrame, person_count: int) -> Responses:
    """Return scores of 0 on all items, with the highest scores that `table` implies."""
    known = table.get("max_score", pd.Series(np.nan, table.index))
    items, item_count = infer_max_score(table, known).to_frame("max_score"), len(table)
    cells = Cells(
        np.arange(person_count + 1) * item_count,
        np.tile(np.arange(item_count), person_count),
        np.zeros(person_count * item_count, np.int8),
    )
    return Responses(cells, pd.DataFrame(index=pd.RangeIndex(person_count)), items)


def _fill_binary_difficulties(table: pd.DataFrame, max_score: np.ndarray) -> pd.DataFrame:
    """Use the only step of an item with two scores as its difficulty, if it has no other location."""
    locations = table.reindex(columns=["intercept", "difficulty", FIRST_STEP_COLUMN])
    uses_step = (max_score == 1) & locations[["intercept", "difficulty"]].isna().all(axis=1)
    if FIRST_STEP_COLUMN not in table:
        return table
    return table.assign(difficulty=locations["difficulty"].mask(uses_step, locations[FIRST_STEP_COLUMN]))


def _check_parameters(model: IRT, table: pd.DataFrame) -> None:
    """Raise if `table` lacks a parameter of an item's family, or has one that the family would ignore."""
    for name, is_free in model.curves.is_free.items():
        if is_free.any():
            alternatives = " (or 'difficulty', or the steps)" * (name == "intercept")
            raise ModelError(
                f"`items` has no number in the column {name!r}{alternatives} for the items "
                f"{format_labels(table.index[is_free])}."
            )
    for name in table.columns.intersection(_SHAPE_COLUMNS):
        has_parameter = np.array([name in family.parameters for family in model.curves.families])
        if (is_ignored := (table[name].fillna(0) != 0) & ~has_parameter).any():
            raise ModelError(
                f"The family of the items {format_labels(table.index[is_ignored])} has no {name!r}. Choose "
                "another `family`, or drop that column."
            )
