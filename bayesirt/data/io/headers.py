"""Finding the header among the first rows of delimited text."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from bayesirt.data.codes import MAX_SCORE_GAP, MISSING_TOKENS, NUMBER, normalize_code
from bayesirt.errors import DataError, format_labels, warn

NO_HEADER_HINT = "If the file has no header, pass `column_names=` or `header_rows=0`."
# From this many columns on, a first row of 1, 2, 3, ... is far more often a header than a response pattern.
MIN_NUMBERED_COLUMN_COUNT = 4


def find_header_line(
    rows: dict[int, list[str]], expected_names: Collection[str], *, is_declared: bool
) -> int:
    """Return the line of the table's first row. Title lines above it fill at most half the fields."""
    field_counts = {line: sum(map(bool, row)) for line, row in rows.items()}
    wide_lines = [line for line in rows if 2 * field_counts[line] > max(field_counts.values())]
    if matching_lines := [
        line for line in wide_lines if expected_names and set(expected_names) <= set(rows[line])
    ]:
        return matching_lines[0]
    line = wide_lines[0]
    is_numeric = 2 * sum(bool(re.fullmatch(NUMBER, name)) for name in rows[line]) > field_counts[line]
    if line > min(rows) and is_numeric and not is_declared:
        raise DataError(
            f"Line {line} could be the header, or data below a header with too few names. "
            f"Name every column, and remove the lines above the header. {NO_HEADER_HINT}"
        )
    return line


def check_header(
    names: Sequence[str], rows: Sequence[Sequence[str]], line: int, expected_names: Collection[str]
) -> None:
    """Raise if the header's `names` look like the values in the `rows` below them."""
    if set(expected_names) & set(names):
        return
    codes, match_count, all_values = [], 0, set()
    for index, name in enumerate(map(normalize_code, names)):
        values = {normalize_code(row[index]) for row in rows if index < len(row) and row != names}
        values -= MISSING_TOKENS
        if name in MISSING_TOKENS or not values:
            continue
        numbers = [value for value in values if not isinstance(value, str)]
        if not isinstance(name, str):
            match_count += any(abs(name - number) <= MAX_SCORE_GAP for number in numbers)
        elif len(numbers) == len(values):
            return
        else:
            match_count += name in values or all(len(str(value)) == 1 for value in {name, *values})
        codes.append(name)
        all_values |= values
    # Columns are often named 0, 1, 2, ... or A, B, C, ..., a sequence that soon exceeds the response range.
    short_codes = [code for code in codes if not isinstance(code, str) or len(code) == 1]
    ordinals = [ord(code) if isinstance(code, str) else code for code in short_codes]
    is_numbered = len(short_codes) > 1 and all(second - first == 1 for first, second in pairwise(ordinals))
    if not match_count or 2 * match_count < len(codes) or (is_numbered and set(short_codes) - all_values):
        return
    if (
        is_numbered
        and len(short_codes) == len(codes) >= MIN_NUMBERED_COLUMN_COUNT
        and short_codes[0] in (0, 1, "a")
    ):
        warn(
            f"The first row (line {line}) is read as column names, but could be data: "
            f"{format_labels(names)}. {NO_HEADER_HINT} If these are names, pass `header_rows=1`."
        )
    else:
        raise DataError(
            f"The first row (line {line}) looks like data, not names: {format_labels(names)}. "
            f"The file needs a header. {NO_HEADER_HINT} If these are names, pass `header_rows=1`."
        )


def has_row_names(names: Sequence[str], rows: Sequence[Sequence[str]], body: bytes) -> bool:
    """Return whether the field that the header lacks is the first, as R's `write.table` writes row names."""
    if len({row[0] for row in rows}) < len(rows) or not any(row[-1] for row in rows):
        return False
    if body.lstrip().startswith(b'"'):
        return True
    # Unquoted, the first name could be that of the ids, with the last name missing.
    stems = {re.sub(r"[0-9]+", "", name) for name in names[:2]}
    return len(rows) > 2 and (len(stems) == 1 or len({row[1] for row in rows if row[1:]}) == len(rows) > 5)
