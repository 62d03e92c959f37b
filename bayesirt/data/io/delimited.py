"""Parsing of delimited text into a header and columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, Self

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bayesirt.data.io.headers import check_header, find_header_line, has_row_names
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels

SEPARATORS = ",;\t|"
# The default of R's `write.table`: quoted names separated by spaces.
R_HEADER = r'"[^"\n]*"( "[^"\n]*")+\n'
SAMPLE_ROW_COUNT = 60
MAX_ROW_LENGTH = 2**20
SUMMARY_LABEL = re.compile(r"(grand )?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
BLOCK_BYTES = 2**25
CODE_TYPE = pa.dictionary(pa.int32(), pa.string())


@dataclass(frozen=True)
class DelimitedText:
    """Delimited text as header `names` and a `body`. An unnamed column has the name ""."""

    names: list[str]
    sep: str
    body: bytes
    header_line: int
    line_offset: int

    @classmethod
    def from_text(
        cls,
        text: str,
        sep: str | None,
        expected_names: Collection[str],
        header_rows: int | None = None,
        column_names: Sequence[str] | None = None,
    ) -> Self:
        """Detect the separator and the header row, preferring a row that contains all `expected_names`."""
        if sep is not None and not (isinstance(sep, str) and len(sep.encode()) == 1 and sep not in '"\n\r\0'):
            raise DataError(f"`sep=` must be one character, such as ';', not {sep!r}.")
        if sep is None and re.match(R_HEADER, text):
            sep = " "
        samples = {candidate: _sample_rows(text, candidate) for candidate in sep or SEPARATORS}
        sep = sep or _detect_separator(samples)
        rows = samples[sep]
        if column_names is not None and header_rows is None:
            header_rows = 0
        header_row_count = 1 if header_rows is None else header_rows
        line = min(rows, default=0)
        if header_row_count and len(rows) > header_row_count:
            line = find_header_line(rows, expected_names, is_declared=header_rows is not None)
        line_numbers = [number for number in rows if number >= line]
        if len(line_numbers) <= header_row_count:
            raise DataError("The file has no rows of data below a header.")
        data_rows = [rows[number] for number in line_numbers[header_row_count:]]
        width, _ = _find_modal_width(data_rows)
        names = list(rows[line])
        if header_rows is None:
            check_header(names, data_rows, line, expected_names)
        last_skipped_line = max(number for number in [0, *rows] if number < line_numbers[header_row_count])
        text = "\n" + text
        body = text[next(islice(re.finditer("\n", text), last_skipped_line, None)).start() :].encode()
        if column_names is not None or not header_row_count:
            used_width = max(index for row in data_rows for index, field in enumerate(row, 1) if field)
            names = (
                [f"V{n}" for n in range(1, used_width + 1)] if column_names is None else list(column_names)
            )
            if not used_width <= len(names) <= width:
                raise DataError(
                    f"`column_names=` has {len(names)} names, but the file has {used_width} columns."
                )
        elif len(names) == width - 1 and has_row_names(names, data_rows, body):
            names.insert(0, "")
        while not names[-1]:
            names.pop()
        names += [""] * (width - len(names))
        check_unique_labels(
            pd.Index([name for name in names if name]),
            f"In the header (line {line}), column names",
            "The file needs a header that gives each column a unique name. If it has none, pass "
            "`header_rows=0`.",
        )
        _check_no_summary_row(text, sep)
        _check_balanced_quotes(body, sep, last_skipped_line)
        return cls(names, sep, _normalize_body(body, sep), line, last_skipped_line)

    def read_chunks(
        self, text_columns: Collection[str], code_columns: Collection[str]
    ) -> Iterator[pd.DataFrame]:
        """Yield row blocks with `text_columns` as strings and `code_columns` as categoricals.

        Only empty fields are missing. An unnamed first column, which is how pandas and R write their index,
        is read as strings.
        """
        type_by_name = dict.fromkeys([*text_columns, ""], pa.string()) | dict.fromkeys(
            code_columns, CODE_TYPE
        )
        type_by_index = {
            str(i): type_by_name[name] for i, name in enumerate(self.names) if name in type_by_name
        }
        unnamed_columns = [str(i) for i, name in enumerate(self.names) if not name and i]
        get_dtype = cache(lambda codes: pd.CategoricalDtype(pd.Index(codes, dtype=object)))
        for batch in self._read_batches(type_by_index):
            for column in unnamed_columns:
                if any(value and value.strip() for value in batch[column].unique().to_pylist()):
                    raise DataError(
                        f"Column {int(column) + 1} has values but no name on line {self.header_line}. "
                        "Name every column, row labels too, and quote values that contain the separator. "
                        "For a header of several rows, pass `header_rows=` and `column_names=`."
                    )
            yield pd.DataFrame(
                {
                    name: _convert_column(column, get_dtype)
                    for index, column in zip(batch.column_names, batch.columns, strict=True)
                    if (name := self.names[int(index)]) or index == "0"
                },
                copy=False,
            )

    def _read_batches(self, types: dict[str, pa.DataType]) -> Iterator[pa.RecordBatch]:
        # Arrow, because pandas silently pads rows with too few fields.
        invalid_rows: list[Any] = []

        def record_invalid_row(row: object) -> str:
            invalid_rows.append(row)
            return "error"

        try:
            with arrow_csv.open_csv(
                pa.py_buffer(self.body),
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(len(self.names)))),
                    use_threads=False,
                    block_size=BLOCK_BYTES,
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.sep,
                    newlines_in_values=b'"' in self.body,
                    invalid_row_handler=record_invalid_row,
                ),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as reader:
                yield from reader
        except pa.ArrowInvalid as error:
            if not invalid_rows:
                raise DataError(f"The file cannot be read as a table: {error}") from error
            row = invalid_rows[0]
            line = (
                self.line_offset + 1 + self.body.count(b"\n", 0, self.body.find(f"\n{row.text}\n".encode()))
            )
            raise DataError(
                f"Line {line} has {row.actual_columns} fields, but the table has {row.expected_columns}: "
                f"{format_labels([row.text[:60]])}. Give every row one field per column, quote values that "
                f"contain {self.sep!r}, and remove notes below the table."
            ) from None


def _convert_column(
    column: pa.Array, get_dtype: Callable[[tuple[str, ...]], pd.CategoricalDtype]
) -> pd.api.extensions.ExtensionArray:
    """Columns with equal codes share a dtype, which costs more to create than a short column."""
    if not isinstance(column, pa.DictionaryArray):
        return pd.array(column, dtype="str")
    indices = column.indices.fill_null(-1) if column.null_count else column.indices
    dtype = get_dtype(tuple(column.dictionary.to_pylist()))
    return pd.Categorical.from_codes(indices.to_numpy(), dtype=dtype, validate=False)


def _normalize_body(body: bytes, sep: str) -> bytes:
    """Remove the content of all-blank rows, and spaces around quotes. `body` starts with a newline."""
    escaped = re.escape(sep)
    blank = rf"[ \t{escaped}]*+"
    body = re.sub(rf'\n(?!\n){blank}(?:""{blank})*(?=\n)'.encode(), b"\n", body)
    if sep != " " and b' "' in body:
        body = re.sub(rf'(?<=[{escaped}\n]) *("(?:[^"]|"")*+") *(?=[{escaped}\n])'.encode(), rb"\1", body)
    return body


def _check_balanced_quotes(body: bytes, sep: str, line_offset: int) -> None:
    """Raise for an unclosed quote, which would merge all following rows into one field."""
    if b'"' in body and body.count(b'"') % 2:
        reader = csv.reader(io.StringIO(body.decode()), delimiter=sep, strict=True)
        last_valid_line = 0
        try:
            for _ in reader:
                last_valid_line = reader.line_num
        except csv.Error:
            raise DataError(f"Line {line_offset + last_valid_line} has an unmatched quote.") from None


def _sample_rows(text: str, sep: str) -> dict[int, list[str]]:
    """Parse the first `SAMPLE_ROW_COUNT` non-empty rows, keyed by the number of their last line."""
    lines = (line[0] for line in re.finditer(r".*\n", text))
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=sep != " ")
    rows: dict[int, list[str]] = {}
    try:
        for row in islice((row for row in reader if "".join(row).strip()), SAMPLE_ROW_COUNT):
            rows[reader.line_num] = [field.strip() for field in row]
    except csv.Error:  # Field size limit exceeded: a wrong `sep`, or an unclosed quote (reported later).
        pass
    return rows


def _find_modal_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Return the most frequent field count above 1, and the number of `rows` that have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _detect_separator(samples: dict[str, dict[int, list[str]]]) -> str:
    """Return the separator that gives the most rows an equal field count; ties go to the larger count."""
    rank_by_separator = {sep: _find_modal_width(rows.values())[::-1] for sep, rows in samples.items()}
    best_separators = [
        sep for sep in rank_by_separator if rank_by_separator[sep] == max(rank_by_separator.values())
    ]
    if len(best_separators) > 1 and any(samples.values()):
        cause = (
            f"could be any of {format_labels(best_separators)}"
            if rank_by_separator[best_separators[0]][0]
            else f"is none of {format_labels(best_separators)}"
        )
        raise DataError(
            f"The file's separator {cause}. Name it with `sep=`, or give fixed-width text its `syntax=` file."
        )
    return best_separators[0]


def _check_no_summary_row(text: str, sep: str) -> None:
    """Raise if the last row has a summary label: on a short test, its totals are valid scores."""
    padding = f' \t\n"{sep}'
    last_row = text[-MAX_ROW_LENGTH:].rstrip(padding).rpartition("\n")[2]
    label = last_row.lstrip(padding).partition(sep)[0].strip(padding)
    if SUMMARY_LABEL.fullmatch(label):
        raise DataError(
            f"The last row, {label!r}, looks like a summary. Remove it, or move it up if it is a person."
        )
