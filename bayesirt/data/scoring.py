"""Conversion of item columns to validated cells, under the user's scoring options."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.data.cells import Cells
from bayesirt.data.codes import (
    MAX_SCORE,
    NOT_ADMINISTERED,
    Column,
    ScoringRule,
    format_count_column,
    parse_declared_codes,
    parse_score_option,
)
from bayesirt.data.frequencies import FrequencyExpansion
from bayesirt.data.item_checks import find_non_items
from bayesirt.data.missing_codes import find_missing_codes
from bayesirt.data.options import ChosenOptions
from bayesirt.data.range_checks import find_range_errors
from bayesirt.data.recoding import IS_REFLECTED, LOWEST_CODE
from bayesirt.data.row_checks import RowChecks
from bayesirt.data.score_codes import IS_MAPPED
from bayesirt.data.score_sample import ScoreSample
from bayesirt.errors import DataError, format_labels, suggest_name, warn
from bayesirt.labels import check_unique_labels, convert_to_list, match_names, normalize_labels


class ResponseParts(NamedTuple):
    """The constructor arguments of a `Responses`."""

    cells: Cells
    persons: pd.DataFrame
    items: pd.DataFrame
    code_counts: pd.DataFrame | None
    response_columns: pd.DataFrame | None = None
    chosen_options: ChosenOptions | None = None


@dataclass(frozen=True)
class ScoringOptions:
    """The options that wide and long data share, before validation."""

    missing: Any
    wrong: Any
    key: Any
    lowest: Any
    max_score: Any
    reverse: Any
    item_table: pd.DataFrame | None

    @property
    def is_default(self) -> bool:
        options = self.key, self.lowest, self.max_score, self.reverse, self.item_table
        return all(option is None for option in options) and not parse_declared_codes(
            self.missing, self.wrong
        )

    def build_parts(
        self,
        columns: Iterable[tuple[np.ndarray, Column]],
        persons: pd.DataFrame,
        items: pd.DataFrame,
        valid_names: Iterable[Any],
        expansion: FrequencyExpansion | None,
        hint: str = "",
        row_labels: pd.Index | None = None,
    ) -> ResponseParts:
        """Score each item's (person indices, values). `valid_names` are the names that options may use."""
        if not len(items):
            raise DataError("There are no items. Name them with `items=`.")
        items = self._join_item_table(items)
        declared = parse_declared_codes(self.missing, self.wrong)
        names = [str(item) for item in items.index]
        rules = self._build_rules(declared, items, names, [str(name) for name in valid_names])
        frequencies = None if expansion is None else expansion.frequencies
        row_checks = RowChecks(persons.index if row_labels is None else row_labels, frequencies)
        respondents, scored, errors = [], {}, {}
        for index, (rule, (rows, values)) in enumerate(zip(rules, columns, strict=True)):
            row_checks.add_column(names[index], rule, rows, values)
            if expansion is not None:
                rows, values = expansion.expand_column(rows, values)
            try:
                column = rule.score_column(values)
            except DataError as error:
                errors[index] = str(error)
                continue
            observed = column.scores != NOT_ADMINISTERED
            observed = slice(None) if observed.all() else np.flatnonzero(observed)
            respondents.append(rows[observed])
            options = column.options and column.options._replace(indices=column.options.indices[observed])
            scored[index] = column._replace(scores=column.scores[observed], options=options)
        if expansion is not None:
            persons = expansion.expand_persons(persons)
        # One person's values do not determine a score range. They are validated against the fit on scoring.
        if len(persons) > 1:
            errors |= find_range_errors(rules, scored)
        row_checks.check_rows({names[index]: error for index, error in sorted(errors.items())})
        if errors:
            raise DataError(format_item_messages(errors, items.index, hint))

        cells = Cells.from_items(respondents, [column.scores for column in scored.values()], len(persons))
        max_score = np.array([column.max_score for column in scored.values()])
        check_contents(cells, items.index, rules, max_score)

        items = items.drop(columns=[LOWEST_CODE, IS_REFLECTED, IS_MAPPED], errors="ignore").assign(
            max_score=max_score
        )
        if not np.isnan(lowest_codes := np.array([rule.lowest_code for rule in rules], float)).all():
            items[LOWEST_CODE] = lowest_codes
            if any(is_mapped := [rule.key is not None and rule.lowest_code is not None for rule in rules]):
                items[IS_MAPPED] = is_mapped
        if self.reverse is not None:
            items[IS_REFLECTED] = [rule.reverse for rule in rules]
        count_names = [format_count_column(code, kind) for code, kind in declared.items()]
        code_counts = {name: [column.code_counts[name] for column in scored.values()] for name in count_names}
        return ResponseParts(
            cells,
            persons,
            items,
            pd.DataFrame(code_counts, items.index, dtype=np.int64) if code_counts else None,
            chosen_options=ChosenOptions.from_items(
                respondents, [column.options for column in scored.values()], len(persons)
            ),
        )

    def _join_item_table(self, items: pd.DataFrame) -> pd.DataFrame:
        table = self.item_table
        if table is None:
            return items
        check_frame(table, "`item_table`")
        table = table.set_index("item") if "item" in table else table
        # Labels compare as strings, because a file's header has no types.
        table = table.set_axis(normalize_labels(table.index).astype("str"))
        check_unique_labels(table.index, "Rows of `item_table`", "Give each item one row.")
        rows = table.index.get_indexer(items.index.astype("str"))
        if (rows < 0).any():
            raise DataError(
                f"`item_table` has no row for the items {format_labels(items.index[rows < 0])}. "
                "It must be indexed by item, or have a column 'item'."
            )
        return items.drop(columns=table.columns, errors="ignore").join(table.iloc[rows].set_axis(items.index))

    def _build_rules(
        self, declared: Mapping[Any, str], items: pd.DataFrame, names: list[str], valid_names: list[str]
    ) -> list[ScoringRule]:
        if not isinstance(self.key, Mapping | pd.Series | None):
            raise DataError(
                "`key=` must be a mapping or a Series from item to correct option, or to {code: score}. "
                "From a table: `table.set_index('item')['key']`."
            )
        key = resolve_by_item(self.key, "key", names, valid_names)
        lowest = resolve_by_item(self.lowest, "lowest", names, valid_names)
        maxima = dict(zip(names, items["max_score"], strict=True)) if "max_score" in items else {}
        maxima |= resolve_by_item(self.max_score, "max_score", names, valid_names)
        if isinstance(self.reverse, Mapping | bool):
            raise DataError("`reverse=` takes an item's name, a list of names or a glob.")
        reverse = [] if self.reverse is None else [str(name) for name in convert_to_list(self.reverse)]
        reflected = set(match_names(reverse, names, "item for `reverse=`"))
        return [
            ScoringRule(
                declared,
                key.get(name),
                parse_score_option(lowest.get(name), f"`lowest` of item {name!r}", -MAX_SCORE),
                parse_score_option(maxima.get(name), f"`max_score` of item {name!r}", 1),
                name in reflected,
            )
            for name in names
        ]


def check_frame(frame: object, description: str) -> None:
    """Raise unless `frame` is a DataFrame with rows and distinct column names."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"{description} must be a pandas DataFrame, not {type(frame).__name__}. Wrap an array in "
            "`pandas.DataFrame`; read a file of responses with `read_responses`."
        )
    check_unique_labels(frame.columns, "Column names", "Give each column a unique name.")
    if not len(frame):
        raise DataError(f"{description} must have at least one row.")


def resolve_by_item(setting: object, option: str, items: list[str], valid_names: list[str]) -> dict[str, Any]:
    """Return `setting`, a scalar or a mapping by name or glob, by item name. A name overrides a glob."""
    if not isinstance(setting, Mapping | pd.Series):
        return {} if setting is None else dict.fromkeys(items, setting)
    check_unique_labels(
        pd.Index([str(name) for name, _ in setting.items()]), f"Items in `{option}=`", "List each once."
    )
    values = {str(name): value for name, value in setting.items()}
    exact_names = values.keys() & set(valid_names)
    glob_by_item: dict[str, str] = {}
    unknown = []
    for glob in (name for name in values if name not in exact_names):
        if not (matches := [name for name in valid_names if fnmatchcase(name, glob)]):
            unknown.append(glob)
        for name in matches:
            if name not in exact_names and glob_by_item.setdefault(name, glob) != glob and name in items:
                raise DataError(
                    f"In `{option}=`, both {glob_by_item[name]!r} and {glob!r} match the item {name!r}. "
                    "Use globs that do not overlap, or give that item a separate entry."
                )
    if unknown:
        raise DataError(
            f"`{option}=` names {format_labels(unknown)}, not in the data. {suggest_name(unknown[0], items)}"
        )
    return {name: values[glob] for name, glob in glob_by_item.items()} | {
        name: values[name] for name in exact_names
    }


def check_contents(
    cells: Cells, labels: pd.Index, rules: Sequence[ScoringRule], max_score: np.ndarray
) -> None:
    """Raise for non-item columns, such as totals, and warn about possible missing codes."""
    is_range_inferred = np.array([rule.is_range_inferred for rule in rules])
    if len(rules) < 3 or not is_range_inferred.any():
        return
    if (is_reflected := np.array([rule.reverse for rule in rules])).any():
        unreflected_scores = np.where(
            is_reflected[cells.item], max_score[cells.item] - cells.score, cells.score
        )
        cells = cells._replace(score=unreflected_scores).as_read_only()
    sample = ScoreSample(cells, max_score, is_range_inferred)
    lowest = np.array([rule.lowest or 0 for rule in rules])
    errors, warnings = find_non_items(sample, labels)
    if errors:
        raise DataError(format_item_messages(errors, labels))
    for messages in filter(None, [warnings, find_missing_codes(sample, lowest)]):
        warn(format_item_messages(messages, labels))


def format_item_messages(messages: Mapping[int, str], labels: pd.Index, hint: str = "") -> str:
    """Return the first of `messages`, which are by item index, and the names of the other items."""
    first_index, *other_indices = sorted(messages)
    other_items_message = f" Also affected: {format_labels(labels[other_indices])}." if other_indices else ""
    return f"Item {format_labels(labels[[first_index]])}: {messages[first_index]}{hint}{other_items_message}"
