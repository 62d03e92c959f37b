"""Logic shared by the PISA and TIMSS readers: scoring from value labels, and nonresponse types."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.data.codes import (
    MAX_SCORE,
    MISSING_TOKENS,
    NOT_ADMINISTERED,
    Code,
    ScoringRule,
    normalize_code,
    parse_declared_codes,
)
from bayesirt.data.io.codebook import Codebook, Variable
from bayesirt.data.io.joining import find_person_rows, join_person_columns, read_person_columns
from bayesirt.data.io.table import Table
from bayesirt.data.options import NO_OPTION, ChosenOptions, ColumnOptions, Option
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels, suggest_name
from bayesirt.labels import convert_to_list, match_names

NONRESPONSE_LABELS = {
    "not_asked": r"n/a|(not|n\.) ?adm(\.|in.*)|(logically |log\. ?)?not appl(\.|icable)?|valid skip",
    "not_reached": r"(not|n\.) ?rea(\.|ch.*)|unreached",
    "omitted": r"mis|miss|missing( \(.*)?|omitted.*|no response",
    "invalid": r"invalid( response)?|m/r|.*(un|not )interpretable.*",
    "technical_issue": r"technical issue",
}
NONRESPONSE_PATTERN = re.compile(
    "|".join(f"(?P<{kind}>{labels})" for kind, labels in NONRESPONSE_LABELS.items()), re.I
)

#: The outcome that represents each (code, score) of a multiple-choice item.
OPTION_OUTCOMES = {(code, score): f"option {code}: {score}" for code in range(1, 9) for score in (0, 1)}


class StudyConfig(NamedTuple):
    """A study's naming and coding conventions.

    `find_scored_columns` maps each scored column to its item: itself, or the total of which it is a part.
    `get_domain` returns a column's domain from its name. `score_codes` takes a column's label, value labels
    and observed codes, and returns each code's score, or an empty dict if they do not determine it.
    `lettered_missing_types` maps SAS's lettered missing values to nonresponse types, and "" to the type of
    a blank in a file that has them.
    """

    find_scored_columns: Callable[[Codebook], dict[str, str]]
    get_domain: Callable[[str], str | None]
    score_codes: Callable[[str, Mapping[Code, str], Sequence[Code]], dict[Code, int]]
    lettered_missing_types: Mapping[Code, str]
    default_columns: Sequence[str]
    missing_labels_hint: str


@dataclass(frozen=True)
class ReadOptions:
    """The caller's options for reading a study's files, whose columns are in `codebook`."""

    study: StudyConfig
    codebook: Codebook
    domain: Any
    items: Any
    keep: Any
    key: Any
    not_reached: str
    omitted: str
    missing: Any
    wrong: Any

    def __post_init__(self) -> None:
        for option in ("not_reached", "omitted"):
            if (choice := getattr(self, option)) not in ("missing", "wrong"):
                raise DataError(f"`{option}=` must be 'missing' or 'wrong', not {choice!r}.")
        if not isinstance(self.key, Mapping | pd.Series | None):
            raise DataError("`key=` must be a mapping from item to correct option, or to {code: score}.")

    @cached_property
    def item_by_column(self) -> dict[str, str]:
        """The item of each scored column."""
        return self.study.find_scored_columns(self.codebook)

    @cached_property
    def declared_types(self) -> dict[Code, str]:
        """A separate nonresponse type for each code in `missing` and `wrong`, for `describe` to count."""
        return {code: f"code_{code}" for code in parse_declared_codes(self.missing, self.wrong)}

    @cached_property
    def nonresponse_policy(self) -> dict[str, str]:
        """Whether each nonresponse type is treated as "missing" or "wrong"."""
        declared = parse_declared_codes(self.missing, self.wrong)
        return {
            "not_reached": self.not_reached,
            "omitted": self.omitted,
            "invalid": "wrong",
            "technical_issue": "missing",
        } | {kind: declared[code] for code, kind in self.declared_types.items()}

    @cached_property
    def outcome_dtype(self) -> pd.CategoricalDtype:
        """The nonresponse types, scores and options. A response that was not administered is NaN."""
        return pd.CategoricalDtype(
            [*self.nonresponse_policy, *range(MAX_SCORE + 1), *OPTION_OUTCOMES.values()]
        )

    def select_items(self) -> dict[str, Any]:
        """Return the items to read, each with the user's key if it has one."""
        names = list(self.codebook)
        domains = {
            name: self.study.get_domain(name) for name, item in self.item_by_column.items() if name == item
        }
        if not domains and self.items is None:
            raise DataError(
                "No column is named like an item, or labelled as scored: the file has "
                f"{format_labels(names)}. Give the file with the responses first, or name the items with "
                "`items=`."
            )
        key = self._expand_key([name for name in names if name not in domains] if domains else [])
        items = [name for name, domain in domains.items() if self._is_in_domain(domain)]
        if self.domain is not None:
            known_domains = [domain for domain in dict.fromkeys(domains.values()) if domain]
            if unknown_domains := [
                domain for domain in convert_to_list(self.domain) if domain not in known_domains
            ]:
                raise DataError(
                    f"No item has the domain {format_labels(unknown_domains)}. "
                    f"{suggest_name(unknown_domains[0], known_domains)}"
                )
            unassigned_items = [
                name for name in domains if not domains[name] and key.get(name, True) is not None
            ]
            if unassigned_items and self.items is None:
                raise DataError(
                    f"The names of the scored columns {format_labels(unassigned_items)} have no known "
                    "domain. Select the items with `items=`, or exclude these: "
                    f"`key={{{unassigned_items[0]!r}: None}}`."
                )
        if self.items is not None:
            reserved = set(names) - set(items) if items else ()
            items = match_names(_normalize_names(self.items), names, "item", reserved)
        selected = {name: key.get(name) for name in items if key.get(name, True) is not None}
        if not selected:
            raise DataError("`items=` and `key=` leave no item to read.")
        return selected

    def select_person_columns(
        self, names: Sequence[str], required_columns: Sequence[str], items: Sequence[str]
    ) -> list[str]:
        """Return the person columns to read: the study's defaults, `keep` and `required_columns`."""
        requested_columns = match_names(_normalize_names(self.keep), names, "column", reserved=items)
        return list(
            dict.fromkeys(
                [
                    *(name for name in self.study.default_columns if name in names),
                    *requested_columns,
                    *required_columns,
                ]
            )
        )

    def _is_in_domain(self, domain: str | None) -> bool:
        return self.domain is None or domain in convert_to_list(self.domain)

    def _expand_key(self, reserved: Sequence[str]) -> dict[str, Any]:
        """Return `key` by column name. An exact name overrides a glob."""
        entries = {} if self.key is None else {str(name).upper(): entry for name, entry in self.key.items()}
        return {
            name: entries.get(name, entry)
            for pattern, entry in entries.items()
            for name in match_names(pattern, self.codebook, "item for `key=`", reserved)
        }


class OutcomeTables(NamedTuple):
    """`frame` has person columns and outcomes (`ReadOptions.outcome_dtype`); `items` has item metadata."""

    frame: pd.DataFrame
    items: pd.DataFrame


def mark_labelled_missing_codes(table: Table) -> Table:
    """Upper-case the column names, and mark codes with a nonresponse label as missing (not all files do)."""
    for variable in table.codebook.values():
        variable.missing |= set(_get_nonresponse_types(variable))
    return table.with_uppercase_names()


def compute_outcomes(
    frame: pd.DataFrame, table: Table, keys: Mapping[str, Any], options: ReadOptions
) -> OutcomeTables:
    """Replace the codes of the items in `keys` by scores or nonresponse types. Drop unadministered items."""
    study = options.study
    items = [name for name in keys if name in frame]
    categoricals = {name: frame[name].array.remove_unused_categories() for name in items}
    codes = {name: [*map(normalize_code, column.categories), ""] for name, column in categoricals.items()}
    has_lettered_values = any(
        code and code in study.lettered_missing_types for item_codes in codes.values() for code in item_codes
    )
    index_by_outcome = {outcome: index for index, outcome in enumerate(options.outcome_dtype.categories)}
    index_by_outcome["not_asked"] = -1
    columns, item_metadata, errors = {}, {}, {}
    for name in items:
        variable = table.codebook[name]
        nonresponse_types = dict.fromkeys(MISSING_TOKENS, "not_asked") | _get_nonresponse_types(variable)
        nonresponse_types |= study.lettered_missing_types if has_lettered_values else {}
        if all(nonresponse_types.get(code) == "not_asked" for code in codes[name] if code != ""):
            continue
        try:
            outcome_by_code, max_score = _score_item(
                name, variable, codes[name], nonresponse_types, keys[name], options
            )
        except DataError as error:
            errors[name] = error
            continue
        outcome_by_code |= _find_option_outcomes(variable, outcome_by_code, max_score)
        indices = np.array([index_by_outcome[outcome_by_code[code]] for code in codes[name]], np.int16)
        columns[name] = pd.Categorical.from_codes(
            indices[categoricals.pop(name).codes], dtype=options.outcome_dtype
        )
        item_metadata[name] = {
            "label": variable.label,
            "max_score": max_score,
            "domain": study.get_domain(name),
            "parts": " ".join(part for part, item in options.item_by_column.items() if item == name != part),
            "omits": "omitted" in nonresponse_types.values(),
        }
    if errors:
        first_item, *other_items = errors
        raise DataError(
            f"Item {first_item!r}: {errors[first_item]}"
            f"{f' Also affected: {format_labels(other_items)}.' if other_items else ''}"
        )
    if not columns:
        raise DataError(f"None of the items {format_labels(keys)} was administered in {table.name}.")
    item_table = pd.DataFrame.from_dict(item_metadata, orient="index")
    if options.omitted == "missing" and not item_table["omits"].any():
        raise DataError(
            f"{table.name} has no code for omitted responses, which it scores 0 already. For "
            "`omitted='missing'`, read the unscored responses."
        )
    item_table = item_table.drop(columns="omits").astype({"domain": "str"})
    return OutcomeTables(
        pd.concat([frame.drop(columns=items), pd.DataFrame(columns, frame.index)], axis=1), item_table
    )


def link_items(outcome_tables: OutcomeTables, trend_names: Mapping[str, str]) -> OutcomeTables:
    """Rename the items, and merge the forms that share a name into one column."""
    columns: dict[str, pd.Categorical] = {}
    for name, trend_name in trend_names.items():
        column = outcome_tables.frame[name].array
        if trend_name in columns:
            codes = columns[trend_name].codes
            if ((codes >= 0) & (column.codes >= 0)).any():
                forms = [form for form in trend_names if trend_names[form] == trend_name]
                raise DataError(
                    f"Some students answered several of the forms {format_labels(forms)}. Exclude one: "
                    f"`key={{{name!r}: None}}`."
                )
            column = pd.Categorical.from_codes(np.maximum(codes, column.codes), dtype=column.dtype)
        columns[trend_name] = column
    by_name = outcome_tables.items.groupby(trend_names, sort=False)
    if (has_different_maxima := by_name["max_score"].transform("nunique") > 1).any():
        raise DataError(
            f"The forms {format_labels(outcome_tables.items.index[has_different_maxima])} differ in their "
            "highest score, so they cannot share a name. Give them the same scores with `key=`, or exclude "
            "one."
        )
    persons = outcome_tables.frame.drop(columns=list(trend_names))
    return OutcomeTables(pd.concat([persons, pd.DataFrame(columns, persons.index)], axis=1), by_name.first())


def build_responses(
    outcome_tables: OutcomeTables,
    id_columns: list[str],
    person_names: list[str],
    student_tables: Sequence[Table],
    options: ReadOptions,
) -> Responses:
    """Score the outcomes, and join the columns that only the student files have."""
    frame, respondents, column_options = outcome_tables.frame.copy(deep=False), [], []
    for name in outcome_tables.items.index:
        frame[name], item_respondents, item_options = _separate_options(frame[name].array, options)
        respondents.append(item_respondents)
        column_options.append(item_options)
    data = Responses.from_wide(
        frame,
        list(outcome_tables.items.index),
        id_columns,
        keep=[name for name in person_names if name in outcome_tables.frame],
        missing=[kind for kind, choice in options.nonresponse_policy.items() if choice == "missing"],
        wrong=[kind for kind, choice in options.nonresponse_policy.items() if choice == "wrong"],
        item_table=outcome_tables.items,
    ).with_options(ChosenOptions.from_items(respondents, column_options, len(frame)))
    if not student_tables:
        return data
    columns = read_person_columns(
        student_tables, id_columns, [name for name in person_names if name not in outcome_tables.frame]
    )
    is_unmatched = find_person_rows(data, columns) < 0
    if is_unmatched.any():
        # PISA 2000 has a student file for each domain, with only the students tested in it.
        has_no_responses = (
            outcome_tables.frame.loc[is_unmatched, outcome_tables.items.index].isna().all(axis=1).to_numpy()
        )
        data = data.drop(persons=data.person_ids[is_unmatched][has_no_responses])
    return join_person_columns(data, columns)


def _find_option_outcomes(
    variable: Variable, outcome_by_code: Mapping[Code, Any], max_score: int
) -> dict[Code, str]:
    """Return the `OPTION_OUTCOMES` of a multiple-choice item by code, and nothing for other items."""
    scores: dict[Any, int] = {
        code: score for code, score in outcome_by_code.items() if isinstance(score, int)
    }
    has_score_labels = any(re.search(r"(?i)correct|credit", text) for text in variable.value_labels.values())
    if has_score_labels or max_score > 1 or not OPTION_OUTCOMES.keys() >= scores.items():
        return {}
    return {code: OPTION_OUTCOMES[code, score] for code, score in scores.items()}


def _separate_options(
    outcomes: pd.Categorical, read_options: ReadOptions
) -> tuple[pd.Categorical, np.ndarray, ColumnOptions | None]:
    """Return an item's `outcomes` with scores for options, its respondents, and their options if any."""
    policy, category_count = read_options.nonresponse_policy, len(outcomes.categories)
    # The last element of each lookup table is for the code -1, which means not administered.
    is_scored = np.ones(category_count + 1, bool)
    is_scored[[-1, *(index for index, choice in enumerate(policy.values()) if choice == "missing")]] = False
    respondents = np.flatnonzero(is_scored[outcomes.codes]).astype(np.int32)
    codes, first_option_code = outcomes.codes[respondents], category_count - len(OPTION_OUTCOMES)
    if codes.max(initial=0) < first_option_code:
        return outcomes, respondents, None
    options = [Option(kind.removeprefix("code_"), 0, False, True) for kind in policy]
    options += [Option(str(code), score, bool(score), False) for code, score in OPTION_OUTCOMES]
    option_codes = np.r_[: len(policy), first_option_code:category_count]
    is_used = np.bincount(codes, minlength=category_count)[option_codes] > 0
    option_indices = np.full(category_count, NO_OPTION, np.int32)
    option_indices[option_codes[is_used]] = np.arange(is_used.sum())
    score_codes = np.r_[:first_option_code, [len(policy) + score for _, score in OPTION_OUTCOMES], -1]
    return (
        pd.Categorical.from_codes(score_codes[outcomes.codes], dtype=outcomes.dtype),
        respondents,
        ColumnOptions(list(compress(options, is_used)), option_indices[codes]),
    )


def _normalize_names(spec: Any) -> list[str]:
    return [] if spec is None else [str(name).upper() for name in convert_to_list(spec)]


def _get_nonresponse_types(variable: Variable) -> dict[Code, str]:
    """Map codes to nonresponse types by their labels. Blanks are excluded, even if labelled "Missing"."""
    matches = {
        code: NONRESPONSE_PATTERN.fullmatch(label.strip()) for code, label in variable.value_labels.items()
    }
    return {
        code: str(match.lastgroup) for code, match in matches.items() if match and code not in MISSING_TOKENS
    }


def _score_item(
    name: str,
    variable: Variable,
    codes: Sequence[Code],
    nonresponse_types: Mapping[Code, str],
    key: Any,
    options: ReadOptions,
) -> tuple[dict[Code, int | str], int]:
    """Return the score or nonresponse type of each code, and the item's `max_score`."""
    study = options.study
    labels = {code: label for code, label in variable.value_labels.items() if not variable.is_missing(code)}
    # The variable labels of item parts are ignored, because some in TIMSS 2019 state an incorrect key.
    label = variable.label if options.item_by_column.get(name, name) == name else ""
    is_score_mapping = isinstance(key, Mapping | pd.Series)
    key_codes = [normalize_code(code) for code in (key.keys() if is_score_mapping else convert_to_list(key))]
    # A code declared in `missing` or `wrong` can be a valid option of this item, and then keeps its score.
    scored_codes = {*key_codes, *study.score_codes(label, labels, list(labels))}
    declared = {code: kind for code, kind in options.declared_types.items() if code not in scored_codes}
    outcome_by_code: dict[Code, int | str] = {**nonresponse_types, **declared}
    response_codes = [
        code for code in codes if code not in outcome_by_code or (is_score_mapping and code in key_codes)
    ]
    if key is not None:
        scored = ScoringRule({}, key).score_column(np.array(response_codes, dtype=object))
        keyed_outcomes = [
            "not_asked" if score == NOT_ADMINISTERED else score for score in scored.scores.tolist()
        ]
        return outcome_by_code | dict(zip(response_codes, keyed_outcomes, strict=True)), scored.max_score
    scores = study.score_codes(label, labels, response_codes)
    hint = "Give it a `key=`: the correct option, {code: score}, or None to exclude it."
    if response_codes and not scores:
        raise DataError(f"no label says which of its codes earn credit. {study.missing_labels_hint} {hint}")
    if unscored_codes := [code for code in response_codes if code not in scores]:
        raise DataError(
            f"the labels give no score for {variable.format_codes(unscored_codes)}. Check that any syntax "
            "file belongs to the data. List codes for not administered in `missing=` and codes that score 0 "
            "in `wrong=`, or give the item a `key=`."
        )
    return outcome_by_code | {code: scores[code] for code in response_codes}, max([1, *scores.values()])
