"""What a model learns from its formulas and its data, as plain records that a saved fit stores."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from bayesirt.data import Responses
from bayesirt.design_matrix import check_columns
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.formulas.coding import TermCoding
from bayesirt.formulas.parsing import Formula, Term
from bayesirt.labels import factorize_groups
from bayesirt.measurement.item_split import ItemSplit

ITEM, PERSON = "item", "person"
PERSON_PARAMETERS = ("ability", "sd")
#: For an item parameter, the person parameter that shifts all its values alike.
COUNTERPARTS = {"difficulty": "ability", "intercept": "ability", "slope": "sd"}
#: A numeric person column in an item formula is categorical if it has at most this many whole numbers.
MAX_NUMERIC_LEVELS = 20
#: For one factor in one formula, the intercept included.
MAX_RANDOM_SLOPES = 20


@dataclass(frozen=True)
class FixedTerm:
    parameter: str
    coding: TermCoding


@dataclass(frozen=True)
class RandomTerm:
    """One coefficient of `parameter`, whose `coding` has one column, varies over the levels of `factor`."""

    parameter: str
    coding: TermCoding
    factor: Sequence[Any]
    levels: Sequence[Any]


class _Source(NamedTuple):
    """The rows that a formula is evaluated on."""

    table: pd.DataFrame
    row_name: str
    #: From a name in the formula to its column.
    columns: dict[str, Any]
    categorical: Collection[Any]
    #: The columns that vary within an item.
    split_columns: Collection[Any] = ()


@dataclass(frozen=True, eq=False)
class FormulaDesign:
    """The terms of all formulas, and the virtual items that they and `free_by_group` need."""

    formulas: Sequence[str]
    #: The left sides.
    parameters: Sequence[str]
    #: The left sides whose formulas have the term `item`, and so keep one value for each item.
    item_parameters: Sequence[str]
    fixed_terms: Sequence[FixedTerm]
    random_terms: Sequence[RandomTerm]
    split: ItemSplit | None

    @classmethod
    def from_formulas(
        cls, formulas: Sequence[Formula], data: Responses, group_columns: Sequence[Any], split_by_group: bool
    ) -> Self:
        item_formulas = [formula for formula in formulas if formula.parameter not in PERSON_PARAMETERS]
        person_columns, response_columns = _find_split_columns(item_formulas, data)
        person_columns = list(dict.fromkeys([*(group_columns if split_by_group else ()), *person_columns]))
        split = None
        if person_columns or response_columns:
            split = ItemSplit.from_responses(data, person_columns, response_columns)
        fixed_terms: list[FixedTerm] = []
        random_terms: list[RandomTerm] = []
        for formula in formulas:
            source = (
                _get_person_source(formula, data)
                if formula not in item_formulas
                else _get_item_source(data, split)
            )
            fixed_terms += _code_fixed_terms(
                formula, source, _list_implied_terms(formula, formulas, group_columns)
            )
            random_terms += _code_random_terms(formula, source)
        return cls(
            [formula.text for formula in formulas],
            [formula.parameter for formula in formulas],
            [formula.parameter for formula in item_formulas if (ITEM,) in formula.fixed_terms],
            fixed_terms,
            random_terms,
            split,
        )

    @property
    def has_item_formula(self) -> bool:
        return any(name not in PERSON_PARAMETERS for name in self.parameters)


def build_item_table(data: Responses, split: ItemSplit | None) -> pd.DataFrame:
    """Return by virtual item all the columns that an item formula can name."""
    indices = np.arange(data.n_items) if split is None else split.item_indices
    items = pd.Categorical.from_codes(indices, data.item_ids)
    table = (data.items if split is None else split.build_item_table(data)).assign(**{ITEM: items})
    for name, column in () if split is None else split.table.items():
        table[name] = column.array
    return table


def _find_split_columns(formulas: Sequence[Formula], data: Responses) -> tuple[list[Any], list[Any]]:
    """Return the person columns and the response columns of item `formulas`."""
    tables = {"item": data.items, "person": data.persons, "response": data.response_columns}
    columns = {kind: {str(name): name for name in table} for kind, table in tables.items()}
    found: dict[str, dict[Any, None]] = {kind: {} for kind in tables}
    for formula in formulas:
        factor_names = {name for factor in formula.random_terms for name in factor}
        for name in formula.columns:
            if name == ITEM:
                continue
            kinds = [kind for kind in tables if name in columns[kind]]
            if not kinds:
                valid_names = [ITEM, *(name for names in columns.values() for name in names)]
                raise ModelError(
                    f"The formula {formula.text!r} names {name!r}, which is no item, person or response "
                    f"column. {suggest_name(name, valid_names)}"
                )
            if len(kinds) > 1:
                raise ModelError(
                    f"In the formula {formula.text!r}, {name!r} is both a {kinds[1]} column and a column of "
                    f"the {kinds[0]}s. Rename one."
                )
            if kinds == ["person"] and name not in factor_names:
                _check_categorical(formula, data.persons[columns["person"][name]])
            found[kinds[0]][columns[kinds[0]][name]] = None
    return list(found["person"]), list(found["response"])


def _check_categorical(formula: Formula, column: pd.Series) -> None:
    if not is_numeric_dtype(column):
        return
    values = column.dropna().unique().astype(float)
    if len(values) > MAX_NUMERIC_LEVELS or (len(values) > 2 and (values % 1 != 0).any()):
        raise ModelError(
            f"The formula {formula.text!r} names the continuous person column {format_labels([column.name])} "
            f"({len(values):,} different values), but an item formula takes only categorical person columns. "
            "Put it in the formula of `ability`, cut it into groups, or give it a categorical dtype."
        )


def _get_person_source(formula: Formula, data: Responses) -> _Source:
    table = data.persons
    columns = {str(name): name for name in table}
    for name in formula.columns:
        if name in columns or (name == PERSON and formula.random_terms.get((PERSON,)) == ((),)):
            continue
        if name in (ITEM, *map(str, data.items), *map(str, data.response_columns)):
            advice = "It varies within persons, so it belongs in the formula of an item parameter."
        elif name == PERSON:
            advice = "For several abilities of each person, use birt.Multidimensional."
        else:
            advice = suggest_name(name, columns)
        raise ModelError(f"The formula {formula.text!r} names {name!r}, which is no person column. {advice}")
    return _Source(table, "persons", columns, [name for name in table if not is_numeric_dtype(table[name])])


def _get_item_source(data: Responses, split: ItemSplit | None) -> _Source:
    table = build_item_table(data, split)
    categorical = [name for name in table if not is_numeric_dtype(table[name])]
    for name, levels in zip(split.columns, split.levels, strict=True) if split else ():
        # An indicator has one coefficient under its own name, as in the formula of ability.
        if set(levels) == {0, 1}:
            categorical.remove(name)
    return _Source(
        table, "items", {str(name): name for name in table}, categorical, split.columns if split else ()
    )


def _list_implied_terms(
    formula: Formula, formulas: Sequence[Formula], group_columns: Sequence[Any]
) -> list[Term]:
    """Return the terms whose effects other parameters of the model absorb."""
    groups: list[Term] = [tuple(map(str, group_columns)), *((str(name),) for name in group_columns)]
    if formula.parameter in PERSON_PARAMETERS:
        return groups if () in formula.fixed_terms else groups[1:]
    counterpart = COUNTERPARTS.get(formula.parameter)
    terms = [term for other in formulas if other.parameter == counterpart for term in other.fixed_terms]
    return [term for term in [*terms, *groups] if term and counterpart]


def _code_fixed_terms(
    formula: Formula, source: _Source, implied_terms: Sequence[Term]
) -> Iterator[FixedTerm]:
    terms = formula.fixed_terms
    if (ITEM,) in terms and formula.parameter not in PERSON_PARAMETERS:
        terms = tuple(term for term in terms if term not in ((), (ITEM,)))
        # The items' own values absorb any term of item columns.
        item_terms = [
            tuple(name for name in term if source.columns[name] not in source.split_columns) for term in terms
        ]
        implied_terms = [(), (ITEM,), *item_terms, *implied_terms]
    elif formula.parameter in PERSON_PARAMETERS and () in terms:
        # The group's own mean or SD is the intercept.
        terms, implied_terms = terms[1:], [(), *implied_terms]
    for coding in _code_terms(terms, source, implied_terms):
        if not len(coding.cells):
            raise ModelError(
                f"In the formula {formula.text!r}, the term {coding.name!r} is collinear with the others, as "
                f"the {source.row_name} have no contrast for it. Leave it out."
            )
        yield FixedTerm(formula.parameter, coding)


def _code_random_terms(formula: Formula, source: _Source) -> Iterator[RandomTerm]:
    for factor, terms in formula.random_terms.items():
        # Ability is itself the persons' random effect.
        if factor == (PERSON,) and PERSON not in source.columns:
            continue
        columns = [source.columns[name] for name in factor]
        check_columns(source.table, columns, source.row_name)
        levels, name = factorize_groups(source.table[columns], sort=True)[1], ":".join(factor)
        if len(levels) < 2:
            raise DataError(
                f"In the formula {formula.text!r}, {name!r} has only one level. Leave that term out."
            )
        if source.row_name == "persons" and len(levels) == len(source.table) and () in terms:
            raise DataError(
                f"In the formula {formula.text!r}, each person has their own level of {name!r}, so its "
                "variance cannot be told from that of ability. Leave that term out."
            )
        codings = [column for coding in _code_terms(terms, source, []) for column in coding.split_columns()]
        if len(codings) > MAX_RANDOM_SLOPES:
            raise ModelError(
                f"In the formula {formula.text!r}, {len(codings):,} correlated effects vary over {name!r} "
                f"(maximum {MAX_RANDOM_SLOPES}). For one effect in each combination of levels, write (1 | "
                f"column:{name})."
            )
        yield from (RandomTerm(formula.parameter, coding, columns, levels.tolist()) for coding in codings)


def _code_terms(
    terms: Sequence[Term], source: _Source, implied_terms: Sequence[Term]
) -> Iterator[TermCoding]:
    """As in R, a categorical column gets contrasts if the model has the term without that column."""
    present = {frozenset(term) for term in implied_terms}
    for term in terms:
        columns = [source.columns[name] for name in term]
        contrasted = [source.columns[name] for name in term if frozenset(term) - {name} in present]
        yield TermCoding.from_table(source.table[columns], source.categorical, contrasted, source.row_name)
        present.add(frozenset(term))
        if len(term) == 1 and columns[0] in source.categorical:
            present.add(frozenset())
