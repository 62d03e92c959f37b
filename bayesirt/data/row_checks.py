"""Detection of non-person rows: additional header rows, answer keys, notes and summaries."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from statistics import median_high, median_low, multimode
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.data.codes import (
    MAX_SCORE_GAP,
    MISSING_TOKENS,
    Code,
    Column,
    ScoringRule,
    normalize_code,
    take_categories,
)
from bayesirt.errors import DataError, format_labels

# Only the first and last `EDGE_ROW_COUNT` rows are tested, against a sample of `SAMPLE_ROW_COUNT` rows.
EDGE_ROW_COUNT, SAMPLE_ROW_COUNT = 5, 30
MIN_SUMMARISED_CELL_COUNT = 8
MAX_OPTION_LENGTH = 7
# If ids are names, a row of maxima differs from a perfect score only by a label that matches this pattern.
STATISTIC_LABEL = re.compile(
    r"maximum|(max\S* )?(points|marks|score)( possible)?|(answer )?key|median|mode", re.IGNORECASE
)


@dataclass
class RowChecks:
    """Collects the codes of the first and last rows, a column at a time. `labels` has one label per row."""

    labels: pd.Index
    frequencies: np.ndarray | None
    # Both are keyed by item name. `samples` has the sampled row indices and their values.
    rules: dict[str, ScoringRule] = field(default_factory=dict)
    samples: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    header_cell_counts: Counter[int] = field(default_factory=Counter)
    # The columns of wide data share one array of rows, so its sampled indices are found once.
    _previous: tuple[np.ndarray, np.ndarray] | None = None

    def add_column(self, name: str, rule: ScoringRule, rows: np.ndarray, values: Column) -> None:
        """Record the `values` that item `name` has in the `rows`."""
        if len(rows) < 2:  # In long data, a header or summary row is the only row of its item.
            return
        if self._previous is None or self._previous[0] is not rows:
            is_sampled = (rows < SAMPLE_ROW_COUNT) | (rows >= len(self.labels) - SAMPLE_ROW_COUNT)
            self._previous = rows, np.flatnonzero(is_sampled)
        indices = self._previous[1]
        self.rules[name] = rule
        if isinstance(values, pd.Categorical):
            sampled = take_categories(values, values.codes[indices])
        else:
            sampled = np.asarray(values[indices], None if isinstance(values, np.ndarray) else object)
        self.samples[name] = rows[indices], sampled
        may_be_header = values.dtype.kind not in "biuf" and len(name) > 1
        if rule.correct_options and may_be_header and isinstance(normalize_code(name), str):
            self.header_cell_counts.update(rows[pd.Series(values).isin([name]).to_numpy()].tolist())

    def check_rows(self, item_errors: Mapping[str, str]) -> None:
        """Raise for rows that are not persons. `item_errors` has each unscorable item's error message."""
        reasons: dict[int, str] = {}
        for row, reason in (
            *(
                (row, "it repeats the header")
                for row, count in self.header_cell_counts.items()
                if 2 * count > len(self.rules)
            ),
            *self._find_sums(),
            *self._find_frequency_total(),
            *self._find_outliers(item_errors),
            *self._find_labelled_rows(),
        ):
            reasons.setdefault(row, reason)
        if reasons:
            first_row, *other_rows = sorted(reasons)
            other_rows_message = (
                f" Also affected: the rows {format_labels(self.labels[other_rows])}." if other_rows else ""
            )
            item_message = "".join(
                f" If it is a person, see item {name!r}: {item_errors[name]}"
                for name in list(item_errors)[:1]
            )
            raise DataError(
                f"Row {format_labels(self.labels[[first_row]])} ({first_row + 1} of {len(self.labels)}) is "
                f"not a person: {reasons[first_row]}. Remove it, or skip a file's further header rows with "
                "`header_rows=`."
                f"{other_rows_message}{item_message}"
            )

    @cached_property
    def codes(self) -> dict[str, dict[int, Code]]:
        """By item name, the codes by row index, without blanks and declared text."""
        codes = {}
        for name, (rows, values) in self.samples.items():
            declared = self.rules[name].declared
            codes[name] = {
                row: code
                for row, code in zip(rows.tolist(), self._convert_to_codes(values), strict=True)
                if not isinstance(code, str) or not (code in MISSING_TOKENS or code in declared)
            }
        return codes

    @cached_property
    def _parse_value(self) -> Callable[[Any], Code]:
        return cache(normalize_code)

    def _convert_to_codes(self, values: np.ndarray) -> Iterator[Code]:
        return map(self._parse_value, values.tolist())

    @cached_property
    def _sampled_rows(self) -> list[int]:
        last_rows = range(max(len(self.labels) - SAMPLE_ROW_COUNT, SAMPLE_ROW_COUNT), len(self.labels))
        return [*range(min(SAMPLE_ROW_COUNT, len(self.labels))), *last_rows]

    @cached_property
    def _edge_rows(self) -> list[int]:
        return list(dict.fromkeys(self._sampled_rows[:EDGE_ROW_COUNT] + self._sampled_rows[-EDGE_ROW_COUNT:]))

    @cached_property
    def _numeric_values(self) -> np.ndarray:
        """Sampled rows × items with a number in any of them; NaN for blanks and text."""
        numbers = np.full((len(self._sampled_rows), len(self.samples)), np.nan)
        sampled_rows = np.array(self._sampled_rows)
        for column, (rows, values) in enumerate(self.samples.values()):
            numbers[sampled_rows.searchsorted(rows), column] = (
                values
                if values.dtype.kind in "biuf"
                else [np.nan if isinstance(code, str) else code for code in self._convert_to_codes(values)]
            )
        return numbers[:, np.isfinite(numbers).any(axis=0)]

    def _find_sums(self) -> Iterator[tuple[int, str]]:
        """Yield (row, message) for rows of column sums or counts of adjacent rows that exceed all scores."""
        is_observed = np.isfinite(self._numeric_values)
        numbers = np.where(is_observed, self._numeric_values, 0)
        matches = {}
        high_counts = (numbers > np.maximum(np.sort(numbers, axis=0)[(len(numbers) - 1) // 2], 1)).sum(axis=1)
        is_high = 2 * high_counts > np.maximum(is_observed.sum(axis=1), 2)
        if not is_high.any():
            return
        for statistic, terms in (("sums", numbers), ("counts", is_observed)):
            for index in np.flatnonzero(is_high & screen_for_sums(numbers, is_observed, terms)):
                columns = is_observed[index]
                table = terms[:, columns]
                for adjacent in (table[:index][::-1], table[index + 1 :]):
                    run_lengths = (
                        np.flatnonzero((adjacent.cumsum(axis=0) == numbers[index, columns]).all(axis=1)) + 1
                    )
                    # Counts need a larger `min_length`, as any constant row equals the counts of a few
                    # adjacent rows.
                    min_length = 3 if statistic == "sums" else max(len(numbers) - EDGE_ROW_COUNT, 4)
                    if (run_lengths >= max(min_length, MIN_SUMMARISED_CELL_COUNT / columns.sum())).any():
                        matches[index] = statistic
        highest = np.delete(numbers, list(matches), axis=0).max(axis=0, initial=1)
        for index, statistic in matches.items():
            if 2 * (numbers[index] > highest).sum() > is_observed[index].sum():
                yield self._sampled_rows[index], f"it contains the {statistic} of other rows"

    def _find_frequency_total(self) -> Iterator[tuple[int, str]]:
        """Yield (row, message) for first and last rows with no responses and the total of `frequencies`."""
        if self.frequencies is not None:
            for row in self._edge_rows:
                is_total = 2 * self.frequencies[row] == self.frequencies.sum()
                if is_total and not any(row in codes for codes in self.codes.values()):
                    yield row, "it contains the sum of the frequencies"

    def _find_outliers(self, item_errors: Collection[str]) -> Iterator[tuple[int, str]]:
        """Yield (row, message) for first and last rows in which most values are outliers in their column."""
        if not item_errors and not any(rule.correct_options for rule in self.rules.values()):
            return
        row_counts = Counter(
            code for _, code in {pair for codes in self.codes.values() for pair in codes.items()}
        )
        outliers: dict[int, list[Code]] = {row: [] for row in self._edge_rows}
        for name, codes in self.codes.items():
            rule = self.rules[name]
            if len(codes) > 2 and (name in item_errors or rule.correct_options):
                for row in outliers.keys() & codes.keys():
                    others = [code for other, code in codes.items() if other != row]
                    if is_outlier(codes[row], others, rule, name in item_errors, row_counts):
                        outliers[row].append(codes[row])
        # With one item, a header is detected from one cell: a code longer than `MAX_OPTION_LENGTH`, where
        # every option is one character.
        if (
            len(self.rules) == 1
            and not item_errors
            and any(len(str(code)) > MAX_OPTION_LENGTH for code in outliers[0])
        ):
            (rule,) = self.rules.values()
            if all(len(str(option)) == 1 for option in rule.correct_options):
                yield 0, f"its value {format_labels(outliers[0])} is unlike the other rows' options"
        for row, row_codes in outliers.items():
            if len(row_codes) > max(sum(row in codes for codes in self.codes.values()) / 2, 1):
                yield row, f"its values {format_labels(row_codes, 3)} are unlike the other rows' responses"

    @cached_property
    def text_label_rows(self) -> list[int]:
        """The first and last rows that have a text label among numeric ids, or the name of a statistic."""
        if self.labels.dtype.kind in "iu":
            return []
        labels = {
            row: str(label)
            for row, label in zip(self._sampled_rows, self.labels[self._sampled_rows], strict=True)
        }
        rows = [row for row, label in labels.items() if isinstance(normalize_code(label), str)]
        if 4 * len(rows) > len(labels):
            rows = [row for row in rows if not any(map(str.isdigit, labels[row]))]
        if 4 * len(rows) > len(labels) or not set(rows) <= set(self._edge_rows):
            return [row for row in self._edge_rows if STATISTIC_LABEL.fullmatch(labels[row])]
        return rows

    def _find_labelled_rows(self) -> Iterator[tuple[int, str]]:
        """Yield (row, message) for the `text_label_rows` that are empty, or equal the key or a statistic."""
        if not (text_label_rows := self.text_label_rows):
            return
        statistics = {
            name: compute_statistics(
                self.rules[name], [code for row, code in codes.items() if row not in text_label_rows]
            )
            for name, codes in self.codes.items()
        }
        for row in text_label_rows:
            matches = [
                {statistic for statistic, values in statistics[name].items() if codes[row] in values}
                for name, codes in self.codes.items()
                if row in codes
            ]
            if not matches or (len(matches) > 1 and (shared := set.intersection(*matches))):
                content = f"each item's {min(shared)}" if matches else "no responses"
                yield row, f"it contains {content}, and its id is unlike the others"


def screen_for_sums(numbers: np.ndarray, is_observed: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `numbers` that may equal a sum of adjacent rows of `terms`.

    Only one linear combination of the columns is compared.
    """
    weights = is_observed * np.sqrt(np.arange(2, 2 + numbers.shape[1]))
    cumulative = np.cumulative_sum(terms @ weights.T, axis=0, include_initial=True)
    target = (numbers * weights).sum(axis=1)
    above, below = cumulative.diagonal() - cumulative, cumulative - cumulative.diagonal(-1)
    return (np.minimum(abs(above - target), abs(below - target)) <= 1e-9 * abs(target)).any(axis=0)


def compute_statistics(rule: ScoringRule, codes: Sequence[Code]) -> dict[str, Collection[Code]]:
    """Return the values that a row of each summary statistic can have for a column of `codes`."""
    statistics: dict[str, Collection[Code]] = {"mode": multimode(codes), "key": rule.correct_options}
    if numbers := [code for code in codes if not isinstance(code, str) and code not in rule.declared]:
        highest_code = (rule.lowest or 0) + rule.max_score if rule.max_score else max(numbers) + 1
        statistics |= {
            "maximum": [max(numbers), highest_code],
            "minimum": [min(numbers)],
            "median": [median_low(numbers), median_high(numbers)],
            "rounded mean": [int(np.floor(np.mean(numbers) + 0.5))],
        }
    return statistics


def is_outlier(
    code: Code, others: Sequence[Code], rule: ScoringRule, has_error: bool, row_counts: Counter[Code]
) -> bool:
    """Return whether `code` is invalid as a response, given the `others` in its column."""
    if code in others or code in rule.declared or code in rule.correct_options:
        return False
    options = rule.correct_options
    numbers = [other for other in others if not isinstance(other, str)]
    is_numeric_column = 2 * len(numbers) >= len(others)
    if isinstance(code, str):
        if is_numeric_column or has_error or all(len(str(option)) == 1 for option in options):
            return row_counts[code] == 1 and (is_numeric_column or len(code) > 1)
        is_closed = 5 * sum(row_counts[other] == 1 for other in others) <= len(others)
        is_long = all(len(code) > 2 * len(str(option)) for option in options)
        has_repeats = 2 * sum(row_counts[other] > 1 for other in others) > len(others)
        return row_counts[code] == 1 and ((is_closed and len(others) >= 10) or (is_long and has_repeats))
    if not is_numeric_column:
        return True
    if isinstance(code, float):
        return 2 * sum(isinstance(number, int) for number in numbers) > len(numbers)
    return has_error and code > 2 * abs(median_high(numbers)) + MAX_SCORE_GAP
