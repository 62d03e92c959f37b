"""The data files of SPSS, Stata and SAS, through pyreadstat."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from bayesirt.data.codes import normalize_code
from bayesirt.data.io.codebook import Codebook, Variable
from bayesirt.data.io.streams import wrap_read_errors
from bayesirt.errors import DataError

FORMATS = {
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
# A cell takes up to 32 bytes until compacted. Smaller chunks are slower: each decodes all prior rows.
CHUNK_CELL_COUNT = 30_000_000


def read_labelled_codebook(path: Path, encoding: str | None) -> Codebook:
    """Read the variable metadata of `path` without reading its data."""
    with wrap_read_errors(path):
        path.stat()  # Raises the operating system's error for a missing file.
    _, metadata = _read_with_pyreadstat(path, encoding, metadataonly=True)
    codebook = {}
    for name, label in metadata.column_names_to_labels.items():
        labels = metadata.variable_value_labels.get(name, {})
        missing_ranges = [(bounds["lo"], bounds["hi"]) for bounds in metadata.missing_ranges.get(name, ())]
        padding_match = re.match(r"(?:N|Z|%0)(\d+)", metadata.original_variable_types[name] or "")
        codebook[name] = Variable(
            label or "",
            {
                normalize_code(_normalize_missing_value(value, name, metadata)): text
                for value, text in labels.items()
            },
            {normalize_code(low) for low, high in missing_ranges if low == high},
            [(low, high) for low, high in missing_ranges if low != high and isinstance(low, float)],
            int(padding_match[1]) if padding_match else 0,
        )
    return codebook


def read_labelled_chunks(
    path: Path, encoding: str | None, names: Collection[str], code_columns: Collection[str]
) -> Iterator[pd.DataFrame]:
    """Yield `names` in their stored dtypes and `code_columns` as categoricals with missing codes."""
    selected_columns = [*names, *code_columns]
    chunk_row_count = max(CHUNK_CELL_COUNT // len(selected_columns), 1)
    for offset in count(0, chunk_row_count):
        frame, metadata = _read_with_pyreadstat(
            path, encoding, usecols=selected_columns, row_offset=offset, row_limit=chunk_row_count
        )
        columns = {}
        for name in names:
            column = frame[name]
            if column.dtype == object and metadata.readstat_variable_types[name] != "string":
                column = column.mask(column.isin(metadata.missing_user_values.get(name, ()))).infer_objects()
            columns[name] = column
        for name in code_columns:
            indices, distinct = pd.factorize(frame[name])
            categories = pd.Index(
                [_normalize_missing_value(value, name, metadata) for value in distinct], object
            )
            columns[name] = pd.Categorical.from_codes(indices, categories, validate=False)
        row_count = len(frame)
        del frame
        if row_count:
            yield pd.DataFrame(columns)
        if row_count < chunk_row_count:
            return


def _normalize_missing_value(value: Any, name: str, metadata: Any) -> Any:
    """Prefix "." to a lettered missing value of a numeric column, which pyreadstat returns without it."""
    return (
        f".{value}"
        if isinstance(value, str) and metadata.readstat_variable_types[name] != "string"
        else value
    )


@contextmanager
def _wrap_encoding_errors(path: Path, encoding: str | None, error_type: type[Exception]) -> Iterator[None]:
    """Convert encoding errors to `DataError`. ReadStat has one `error_type`, so its message is matched."""
    try:
        yield
    except (error_type, UnicodeError) as error:
        if isinstance(error, error_type) and not re.search("encoding|character set", str(error)):
            raise
        raise DataError(
            f"Cannot read {path.name} as {encoding or 'the encoding that it declares'}: {error}. Name its "
            "encoding with `encoding=` or `DataFile(path, encoding=)`, by iconv's name for it, such as "
            "'cp1252' or 'latin1'."
        ) from error


def _read_with_pyreadstat(path: Path, encoding: str | None, **options: Any) -> tuple[pd.DataFrame, Any]:
    import pyreadstat  # Imported lazily, because the import is slow.

    file_format = FORMATS[path.suffix.lower()]
    options |= {"encoding": encoding, "user_missing": True}
    with (
        wrap_read_errors(path, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError),
        _wrap_encoding_errors(path, encoding, pyreadstat.ReadstatError),
    ):
        if file_format in (
            "por",
            "xport",
        ):
            # pyreadstat's `read_por` and `read_xport` have no `user_missing` argument, and discard
            # user-missing codes.
            return pyreadstat.pyreadstat.parser_entry_point(path, file_format, **options)
        if file_format == "dta":
            # In pyreadstat's DataFrame output, an integer column has arbitrary numbers for the blanks that
            # follow a lettered missing value.
            columns, metadata = pyreadstat.read_dta(path, output_format="dict", **options)
            return pd.DataFrame(columns), metadata
        return getattr(pyreadstat, f"read_{file_format}")(path, **options)
