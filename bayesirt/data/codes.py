"""Conversion of the codes in one item's column to scores."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.data.options import NO_OPTION, ColumnOptions, Option
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import convert_to_list

type Code = int | float | str
type Column = np.ndarray | pd.api.extensions.ExtensionArray

MAX_SCORE = 100
NOT_ADMINISTERED = -1
MISSING_TOKENS = frozenset({"", "na", "n/a", "#n/a", "<na>", ".", "nan", "null"})
NUMBER = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
SPREADSHEET_ERROR = r"#[A-Za-z/0]+[!?]"
# Translation table from full-width characters and the Unicode minus sign to ASCII.
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}
# The lowest conventional missing code in surveys, which use 7, 8, 9, 97 and 99.
FIRST_MISSING_CODE = 7
MAX_SCORE_GAP = 3
DECLARE_CODES_HINT = "List codes for not administered in `missing=`, and codes that score 0 in `wrong=`."


def normalize_code(value: object) -> Code:
    """Return the canonical form of `value`: a number, or stripped lower-case text ("" for a blank)."""
    if type(value) is int:
        return value
    if type(value) is float:
        return "" if value != value else int(value) if value.is_integer() else value
    if isinstance(value, str):
        text = value if value.isascii() else unicodedata.normalize("NFC", value).translate(TO_ASCII)
        text = text.strip().casefold()
        if not re.fullmatch(NUMBER, text):
            return {"true": 1, "false": 0}.get(text, text)
        value = text.replace(",", ".")
    elif pd.isna(value) is True:
        return ""
    elif not isinstance(value, Real | Decimal | np.bool_):
        return str(value).casefold()
    number = float(value)
    return int(number) if number.is_integer() else number


def get_array(column: pd.Series) -> Column:
    """Return the NumPy or extension array that contains `column`."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def take_categories(column: pd.Categorical, codes: np.ndarray) -> np.ndarray:
    """Return the categories of `column` at the indices `codes`, as objects. Index -1 gives ""."""
    return np.fromiter([*column.categories.tolist(), ""], object)[codes]


def factorize_codes(column: Column) -> tuple[np.ndarray, list[Code]]:
    """Return each cell's index into the column's distinct codes, of which the first is the blank."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "i" and len(column):
        offset = int(column.min()) - 1
        if abs(offset) <= MAX_SCORE and column.max() <= MAX_SCORE:  # Counting is faster than hashing.
            index = np.subtract(column, offset, dtype=np.intp)
            counts = np.bincount(index).tolist()
            return index, [code if count else "" for code, count in enumerate(counts, offset)]
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and len(column):
        with np.errstate(invalid="ignore"):
            codes = column.astype(np.uint8)
        is_code = codes == column
        # This is the usual form of scores with blanks, which need no hashing either.
        if np.count_nonzero(is_code) + np.count_nonzero(np.isnan(column)) == len(column) and codes.max() < 4:
            index = (codes + 1) * is_code
            return index, ["", *(code if np.count_nonzero(index == code + 1) else "" for code in range(4))]
    if isinstance(column, pd.Categorical):
        index = np.add(column.codes, 1, dtype=np.intp)
        used = zip(column.categories.tolist(), np.bincount(index)[1:].tolist(), strict=False)
        return index, ["", *(normalize_code(code) if count else "" for code, count in used)]
    # Without `size_hint`, pandas allocates a hash table as long as the column.
    index, distinct = pd.factorize(column, size_hint=MAX_SCORE)
    index += 1
    return index, ["", *map(normalize_code, distinct.tolist())]


def parse_score_option(value: object, description: str, minimum: int) -> int | None:
    """Return `value` as an integer from `minimum` to `MAX_SCORE`, or None if it is blank."""
    code = normalize_code(value)
    if code in MISSING_TOKENS:
        return None
    if not isinstance(code, int) or not minimum <= code <= MAX_SCORE:
        raise DataError(
            f"{description} must be a whole number from {minimum} to {MAX_SCORE}, not "
            f"{format_labels([value])}."
        )
    return code


def parse_declared_codes(missing: object, wrong: object) -> dict[Code, str]:
    """Map each code in `missing` and `wrong` to "missing" or "wrong"."""
    kinds: dict[Code, str] = {}
    for kind, codes in {"missing": missing, "wrong": wrong}.items():
        if isinstance(codes, Mapping):
            raise DataError(f"`{kind}=` lists codes for all items. For item-specific codes, use `key=`.")
        for code in map(normalize_code, () if codes is None else convert_to_list(codes)):
            if kinds.setdefault(code, kind) != kind:
                raise DataError(
                    f"The code {format_labels([code])} is in both `missing=` and `wrong=`. Choose one."
                )
    return kinds


class ScoredColumn(NamedTuple):
    """A column's scores (`NOT_ADMINISTERED` where missing), its maximum, and the count of each declared code.

    `values` are its distinct response codes in ascending order, if its range was inferred from them.
    `options` is None unless it has a key.
    """

    scores: np.ndarray
    max_score: int
    code_counts: Counter[str]
    values: list[int]
    options: ColumnOptions | None = None


@dataclass(frozen=True)
class ScoringRule:
    """The scoring options of one item. Error messages omit the item's name, which the caller prepends."""

    declared: Mapping[Code, str]
    key: Any = None
    lowest: int | None = None
    max_score: int | None = None
    reverse: bool = False

    @property
    def is_range_inferred(self) -> bool:
        """Whether the score range is inferred from the data, as neither `key` nor `max_score` is set."""
        return self.key is None and self.max_score is None

    @cached_property
    def correct_options(self) -> list[Code]:
        """The key of an item that is keyed by option; otherwise empty."""
        is_option = self.key is not None and not isinstance(self.key, Mapping | pd.Series)
        return [normalize_code(option) for option in convert_to_list(self.key)] if is_option else []

    @property
    def lowest_code(self) -> Code | None:
        """The lowest numeric code that has a score, if `lowest` or a {code: score} key declares it."""
        if self.key is None:
            return self.lowest
        scored = (code for code, score in self._parse_score_mapping().items() if score != NOT_ADMINISTERED)
        return min((code for code in scored if not isinstance(code, str)), default=None)

    def score_column(self, column: Column) -> ScoredColumn:
        """Score a column, interpreting each distinct value once."""
        index, codes = factorize_codes(column)
        score_by_code = self._parse_score_mapping()
        declared = {code: kind for code, kind in self.declared.items() if code not in score_by_code}
        response_codes = dict.fromkeys(
            code
            for code in codes
            if code not in declared and (code in score_by_code or code not in MISSING_TOKENS)
        )
        if score_by_code:
            scores, max_score = self._score_by_mapping(response_codes, score_by_code)
        elif self.key is not None:
            scores, max_score = self._score_by_option(response_codes), 1
        else:
            scores, max_score = self._score_by_value(response_codes)
        if self.reverse:
            scores = {code: max_score - score for code, score in scores.items() if score != NOT_ADMINISTERED}
        scores |= {code: 0 for code, kind in declared.items() if kind == "wrong"}
        code_counts: Counter[str] = Counter()
        if declared:
            for code, count in zip(codes, np.bincount(index, minlength=len(codes)).tolist(), strict=True):
                if code in declared:
                    code_counts[format_count_column(code, declared[code])] += count
        if (
            self.reverse
            and self.is_range_inferred
            and any(code_counts[format_count_column(code, "wrong")] for code in declared)
        ):
            raise DataError("it is in `reverse=` and has codes in `wrong=`, so it needs a `max_score=`.")
        lookup = np.array([scores.get(code, NOT_ADMINISTERED) for code in codes], np.int8)
        values = sorted(map(int, response_codes)) if self.is_range_inferred else []
        options = None if self.key is None else self._collect_options(column, index, codes, scores, declared)
        return ScoredColumn(lookup.take(index), max_score, code_counts, values, options)

    def _collect_options(
        self,
        column: Column,
        index: np.ndarray,
        codes: list[Code],
        scores: Mapping[Code, int],
        declared: Mapping[Code, str],
    ) -> ColumnOptions:
        """Return the scored codes and the key, spelt as in `column`, or as in `key` if nobody chose them."""
        score_by_code = dict.fromkeys(self.correct_options, int(not self.reverse)) | {**scores}
        score_by_code = {code: score for code, score in score_by_code.items() if score != NOT_ADMINISTERED}
        key_values = convert_to_list(self.key if self.correct_options else list(self.key.keys()))
        labels = {normalize_code(value): value for value in key_values}
        if any(isinstance(code, str) and code for code in codes):
            last_rows = np.full(len(codes), -1)
            last_rows[index] = np.arange(len(index))
            labels |= {code: column[row] for code, row in zip(codes, last_rows, strict=True) if row >= 0}
        key_score = max([1, *score_by_code.values()])
        options = [
            Option(
                str(labels.get(code, code) if isinstance(code, str) else code).strip()
                if code != ""
                else "blank",
                score,
                score == key_score,
                code in declared,
            )
            for code, score in score_by_code.items()
        ]
        option_indices = {code: option_index for option_index, code in enumerate(score_by_code)}
        lookup = np.array([option_indices.get(code, NO_OPTION) for code in codes], np.int32)
        return ColumnOptions(options, lookup.take(index))

    def _parse_score_mapping(self) -> dict[Code, int]:
        """Return the item's {code: score} key, if it has one."""
        if not isinstance(self.key, Mapping | pd.Series):
            return {}
        score_by_code: dict[Code, int] = {}
        for code, raw_score in self.key.items():
            score = parse_score_option(raw_score, f"its score for {format_labels([code])} in `key=`", 0)
            score = NOT_ADMINISTERED if score is None else score
            if score_by_code.setdefault(normalize_code(code), score) != score:
                raise DataError(f"its key gives the code {format_labels([code])} two scores.")
        return score_by_code

    def _score_by_mapping(
        self, response_codes: Iterable[Code], score_by_code: dict[Code, int]
    ) -> tuple[dict[Code, int], int]:
        if unlisted := [code for code in response_codes if code not in score_by_code]:
            raise DataError(
                f"its `key=` has no score for {format_labels(unlisted)}. Add one. {DECLARE_CODES_HINT}"
            )
        highest = max(1, *score_by_code.values())
        if self.max_score and highest > self.max_score:
            raise DataError(
                f"its `key=` gives the score {highest}, above its `max_score` of {self.max_score}."
            )
        return score_by_code, self.max_score or highest

    def _score_by_option(self, response_codes: Iterable[Code]) -> dict[Code, int]:
        correct_options = self.correct_options
        if not correct_options or MISSING_TOKENS.intersection(correct_options):
            raise DataError("its `key=` is blank. Give its correct option, or remove it from the key.")
        if conflicts := [option for option in correct_options if option in self.declared]:
            raise DataError(
                f"its correct option {format_labels(conflicts)} is also in `{self.declared[conflicts[0]]}=`."
            )
        options = {*response_codes, *correct_options}
        suspected_codes = [
            code
            for code in response_codes
            if not isinstance(code, str)
            and code not in correct_options
            and (code < 0 or _is_after_unused_code(code, options, 1))
        ]
        if suspected_codes:
            raise DataError(
                f"{format_labels(suspected_codes)} looks like a missing code, not an option. "
                f"{DECLARE_CODES_HINT}"
            )
        incorrect_options = [
            code for code in response_codes if isinstance(code, str) and code not in correct_options
        ]
        if errors := [code for code in incorrect_options if re.fullmatch(SPREADSHEET_ERROR, code)]:
            raise DataError(
                f"{format_labels(errors)} is a spreadsheet error, not an option. {DECLARE_CODES_HINT}"
            )
        if punctuated := [
            code for code in incorrect_options if normalize_code(code.strip(".()")) in correct_options
        ]:
            raise DataError(
                f"{format_labels(punctuated)} differs from its key {format_labels(correct_options)} only in "
                "punctuation. List it in the item's `key=` or in `wrong=`."
            )
        if response_codes and {isinstance(code, str) for code in response_codes}.isdisjoint(
            isinstance(option, str) for option in correct_options
        ):
            raise DataError(
                f"its `key=` is {format_labels(correct_options)}, but its options are "
                f"{format_labels(response_codes)}."
            )
        return {code: int(code in correct_options) for code in response_codes}

    def _score_by_value(self, response_codes: Iterable[Code]) -> tuple[dict[Code, int], int]:
        lowest = self.lowest or 0
        highest = lowest + (self.max_score or MAX_SCORE)
        if invalid_codes := [
            code for code in response_codes if not isinstance(code, int) or not lowest <= code <= highest
        ]:
            integer_codes = sorted(code for code in response_codes if isinstance(code, int))
            is_scale = invalid_codes[0] in integer_codes and (
                (integer_codes[0] < lowest and np.diff([*integer_codes, lowest]).max() <= 2)
                or (integer_codes[0], integer_codes[-1]) == (lowest + 1, highest + 1)
            )
            hint = (
                f" If the scale starts at {integer_codes[0]}, pass `lowest={integer_codes[0]}`."
                if is_scale
                else ""
            )
            raise DataError(
                f"{format_labels(invalid_codes)} cannot be among its scores, which are whole numbers from "
                f"{lowest} to "
                f"{f'{highest}, by its `max_score`' if self.max_score else f'at most {highest}'}. "
                f"{DECLARE_CODES_HINT} Score options with `key=`.{hint}"
            )
        scores: dict[Code, int] = {value: int(value) - lowest for value in response_codes}
        return scores, self.max_score or max([1, *scores.values()])

    def check_range(self, values: list[int]) -> None:
        """Raise for `values` that are valid scores, but more likely missing codes or a 1-based scale."""
        is_one_based = self.lowest is None and values[0] >= 1 and self.declared.get(0) != "wrong"
        lowest_code = 1 if is_one_based else self.lowest or 0
        observed_codes: set[Code] = {
            *values,
            *(code for code, kind in self.declared.items() if code == 0 and kind == "wrong"),
        }
        suspected_codes = [
            value
            for previous, value in zip([lowest_code - 1, *values], values, strict=False)
            if value - previous > MAX_SCORE_GAP or _is_after_unused_code(value, observed_codes, lowest_code)
        ]
        if suspected_codes:
            raise DataError(
                f"{format_labels(suspected_codes)} looks like a missing code among its values "
                f"{format_labels(values)}. {DECLARE_CODES_HINT} Score options with `key=`. If these are all "
                "scores, declare the range with `max_score=`."
            )
        if is_one_based and values[-1] >= 2:
            raise DataError(
                f"its values run from {values[0]} to {values[-1]}, but scores start at 0. Pass `lowest=1` if "
                "the scale starts at 1, `max_score=` if nobody scored 0, or `key=` if these are options."
            )


def format_count_column(code: Code, kind: str) -> str:
    """Return the name of the column of `Responses.describe` that counts a declared code."""
    return f"{kind}_{'blank' if code == '' else code}"


def _is_after_unused_code(value: float, observed_codes: set[Code], lowest_code: int) -> bool:
    """Return whether `value` ≥ `FIRST_MISSING_CODE` and a lower code ≥ `lowest_code` is unobserved."""
    lower_codes = range(lowest_code, int(min(value, lowest_code + len(observed_codes) + 1)))
    return value >= FIRST_MISSING_CODE and not observed_codes.issuperset(lower_codes)
