"""Stacking of occasions, and selection of the subpopulation that all of them sampled."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Label
from bayesirt.data import Responses
from bayesirt.equating.link_items import check_max_scores_match
from bayesirt.errors import DataError, format_labels, suggest_name
from bayesirt.labels import check_unique_labels, factorize_groups, normalize_labels
from bayesirt.latent.model_data import validate_responses

type Renaming = Mapping[Any, Any] | Callable[[Any], Any]


def stack_occasions(
    parts: Mapping[Any, Responses],
    name: str,
    *,
    rename: Mapping[Any, Renaming] | None = None,
    crosswalk: pd.DataFrame | None = None,
) -> Responses:
    """Stack the responses of several occasions whose link items have different names.

    Parameters
    ----------
    parts : mapping
        From each occasion's label to its `Responses`, earliest first.
    name : str
        The new person column that contains the label.
    rename : mapping, optional
        By occasion, a mapping or a function from its item names to the common ones. Items that then have the
        same name are the same item.
    crosswalk : DataFrame, optional
        Instead of `rename`: a row for each link item, indexed by its common name, and a column for each
        occasion with its name there, or a blank. No other items are the same, whatever their names: they
        become "occasion/name".

    Returns
    -------
    Responses
        As from `Responses.concat`, with the common item names.

    Raises
    ------
    DataError
        If a name is unknown, or a common item has different score ranges on two occasions.

    See Also
    --------
    Responses.concat : Stack occasions whose item names agree.
    trend : Compare the occasions.

    Examples
    --------
    >>> old = birt.simulate_responses("Rasch", {"difficulty": {"a1": 0, "a2": 1}}, 100, seed=1)
    >>> new = birt.simulate_responses("Rasch", {"difficulty": {"b1": 1, "b2": 0}}, 100, seed=2)
    >>> data = birt.stack_occasions({2015: old, 2018: new}, "year", rename={2018: {"b1": "a2"}})
    >>> data.item_ids.tolist()
    ['a1', 'a2', 'b2']
    """
    if not (isinstance(parts, Mapping) and parts):
        raise DataError("`parts` must map occasions to Responses, such as {2015: old, 2018: new}.")
    if rename is not None and crosswalk is not None:
        raise DataError("Pass `rename` or `crosswalk`, not both.")
    renamings = rename if crosswalk is None else crosswalk
    if not isinstance(rename, Mapping | None) or not isinstance(crosswalk, pd.DataFrame | None):
        raise DataError(
            "`rename` takes a mapping by occasion, and `crosswalk` a DataFrame with a column for each."
        )
    # Labels are compared as strings, because a file's header has strings even if the occasions are years.
    renamings_by_label = {
        str(label): renaming for label, renaming in (() if renamings is None else renamings.items())
    }
    if unknown := [label for label in renamings_by_label if label not in map(str, parts)]:
        raise DataError(f"There is no occasion {format_labels(unknown)}. {suggest_name(unknown[0], parts)}")
    renamed = {}
    for label, part in parts.items():
        old_names, renaming = validate_responses(part).item_ids, renamings_by_label.get(str(label), {})
        if crosswalk is None:
            new_names = _rename_items(old_names, renaming, label)
        else:
            mapped_names = pd.Series(renaming, dtype=object).dropna().loc[lambda names: names != ""]
            check_unique_labels(
                pd.Index(mapped_names), f"In the crosswalk, items of {label}", "List each once."
            )
            new_names = _rename_items(
                old_names,
                {item: f"{label}/{item}" for item in old_names}
                | {local_name: common_name for common_name, local_name in mapped_names.items()},
                label,
            )
        check_unique_labels(new_names, f"The new item names of {label}", "Give each item a unique name.")
        renamed[label] = Responses(
            part.cells,
            part.persons,
            part.items.set_axis(new_names),
            part.credit,
            survey=part.survey,
            response_columns=part.response_columns,
            chosen_options=part.chosen_options,
        )
    for first, second in combinations(renamed, 2):
        first_max_scores, second_max_scores = (renamed[label].items["max_score"] for label in (first, second))
        check_max_scores_match(first_max_scores, second_max_scores, [str(first), str(second)])
    return Responses.concat(renamed, name)


def comparable_persons(data: Responses, occasion: ColumnSelector, on: ColumnSelector) -> pd.Series:
    """Flag the persons in the subpopulations that every occasion sampled.

    Parameters
    ----------
    data : Responses
        The responses of all occasions.
    occasion, on : name, list of names or glob
        Person columns. `occasion` gives the occasions, and `on` defines the subpopulations, such as
        ``["state", "sector"]``.

    Returns
    -------
    Series
        True or false by person, for ``trend(where=)`` or ``data.select(persons=)``. Persons without a value
        are false.

    See Also
    --------
    population_table : The composition of each sample.
    trend : Restrict a comparison with `where`.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Examples
    --------
    Only girls were sampled in the first year:

    >>> everyone = birt.datasets.load("pisa_math")
    >>> girls = everyone.select(persons=everyone.persons["female"] == 1)
    >>> data = birt.Responses.concat({2015: girls, 2018: everyone}, "year")
    >>> birt.comparable_persons(data, "year", on="female").groupby(data.persons["female"]).all().to_dict()
    {0: False, 1: True}
    """
    occasion_codes, labels = validate_responses(data).grouping(occasion)
    table = data.persons[data.columns(on)]
    is_complete = table.notna().all(axis=1).to_numpy()
    cell_codes = factorize_groups(table[is_complete], sort=False)[0]
    is_sampled = np.zeros((cell_codes.max(initial=0) + 1, len(labels)), bool)
    is_sampled[cell_codes, occasion_codes[is_complete]] = True
    is_comparable = np.zeros(data.n_persons, bool)
    is_comparable[is_complete] = is_sampled.all(axis=1)[cell_codes]
    if not is_comparable.any():
        raise DataError(
            f"No value of {format_labels(table.columns)} occurs on all of the occasions "
            f"{format_labels(labels)}. Code them identically."
        )
    return pd.Series(is_comparable, data.person_ids, name="comparable")


def population_table(data: Responses, occasion: ColumnSelector, by: ColumnSelector) -> pd.DataFrame:
    """Tabulate the composition of each occasion's sample.

    Parameters
    ----------
    data : Responses
        The responses of all occasions.
    occasion, by : name, list of names or glob
        The person columns that give the occasions, and the subpopulations.

    Returns
    -------
    DataFrame
        A row for each group of `by`. For each occasion, its number of persons under ``n`` and its weighted
        proportion of that occasion's population under ``share``.

    See Also
    --------
    comparable_persons : Select the subpopulations that every occasion sampled.

    Examples
    --------
    >>> everyone = birt.datasets.load("pisa_math")
    >>> girls = everyone.select(persons=everyone.persons["female"] == 1)
    >>> data = birt.Responses.concat({2015: girls, 2018: everyone}, "year")
    >>> birt.population_table(data, "year", by="female")["n"]
    occasion  2015  2018
    female
    0            0   274
    1          291   291
    """
    occasion_codes, labels = validate_responses(data).grouping(occasion)
    groups = [column.to_numpy() for _, column in data.persons[data.columns(by)].items()]
    weight = np.ones(data.n_persons) if data.design is None else data.design.weight
    counts = pd.DataFrame({"n": 1, "share": weight / np.bincount(occasion_codes, weight)[occasion_codes]})
    table = counts.groupby([*groups, occasion_codes], dropna=False).sum().unstack(fill_value=0)
    return table.rename(columns=dict(enumerate(labels)), level=1).rename_axis(
        index=data.columns(by), columns=[None, "occasion"]
    )


def _rename_items(items: pd.Index, renaming: Renaming, occasion: Label) -> pd.Index:
    if callable(renaming):
        return normalize_labels(map(renaming, items))
    if unknown := [item for item in renaming.keys() if item not in items]:  # noqa: SIM118
        raise DataError(f"{occasion} has no item {format_labels(unknown)}. {suggest_name(unknown[0], items)}")
    return normalize_labels(renaming.get(item, item) for item in items)
