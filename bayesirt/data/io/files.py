"""File specifications, and dispatch to the reader for each format."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from bayesirt.data.io.codebook import Codebook, Variable
from bayesirt.data.io.column_types import DecimalMarks
from bayesirt.data.io.delimited import DelimitedText
from bayesirt.data.io.fixed_width import read_fixed_width_chunks
from bayesirt.data.io.labelled import FORMATS, read_labelled_chunks, read_labelled_codebook
from bayesirt.data.io.parquet import read_parquet_chunks, read_parquet_names
from bayesirt.data.io.sas_syntax import read_sas_syntax
from bayesirt.data.io.spss_syntax import read_spss_syntax
from bayesirt.data.io.streams import open_decompressed, read_text
from bayesirt.data.io.syntax import CodebookBuilder
from bayesirt.data.io.table import Table
from bayesirt.data.io.workbooks import WORKBOOK_SUFFIXES, read_sheet_as_csv
from bayesirt.errors import DataError
from bayesirt.labels import convert_to_list
from bayesirt.validation import validate_integer

type FileLike = str | os.PathLike[str] | DataFile


@dataclass(frozen=True)
class DataFile:
    r"""A local data file, with the options that are needed to read it.

    Every reader accepts a `DataFile` in place of a path.

    Parameters
    ----------
    path : str or path
        Its suffix gives the format. Text may be compressed: .gz, .bz2, .xz, .zst or .zip.
    syntax : str or path, optional
        An SPSS or SAS syntax file: the layout of fixed-width text, or the labels of a data file.
    sheet : str, optional
        The sheet of a workbook, if several contain data.
    sep : str, optional
        The separator. By default, whichever of comma, semicolon, tab and bar fits the file.
    decimal : {".", ","}, optional
        The decimal mark of person columns. Needed only where a value such as 1,234 is ambiguous.
    encoding : str, optional
        By default UTF-8, or the one that an SPSS, Stata or SAS file declares.
    header_rows : int, optional
        The number of header rows in delimited text or a workbook. The first names the columns, and the
        others are skipped. With 0, the columns are named V1, V2 and so on.
    column_names : list of str, optional
        The names of all columns. The file then has no header, unless `header_rows` says so.

    See Also
    --------
    read_responses : Read any table of responses.
    read_pisa : Read PISA's files.
    read_timss : Read TIMSS's files.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("scores.txt").write_text("ann;1;1\nbob;0;0\ncy;1;0\n")
    >>> file = birt.DataFile("scores.txt", sep=";", column_names=["id", "q1", "q2"])
    >>> birt.read_responses(file, "q*", "id")
    <Responses: 3 persons, 2 items, 6 responses scored 0-1>
    """

    path: str | os.PathLike[str]
    syntax: str | os.PathLike[str] | None = None
    _: KW_ONLY
    sheet: str | None = None
    sep: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header_rows: int | None = None
    column_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        validate_local_path(self.path)
        if self.decimal not in (None, ".", ","):
            raise DataError(f"`decimal=` must be '.' or ',', not {self.decimal!r}.")
        if self.header_rows is not None:
            validate_integer("header_rows", self.header_rows, 0, DataError)
        if self.column_names is not None:
            object.__setattr__(self, "column_names", tuple(map(str, convert_to_list(self.column_names))))


def convert_to_data_file(file: FileLike) -> DataFile:
    """Wrap a path in a `DataFile` with default options."""
    return file if isinstance(file, DataFile) else DataFile(file)


def validate_local_path(path: object) -> Path:
    """Return `path` as a `Path`; raise if it is a URL or not a path."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(
            f"Expected a file's path, not {type(path).__name__}. For a frame, use `Responses.from_wide`, "
            "or `with_persons` if it describes persons."
        )
    if "://" in str(path):
        raise DataError(f"Only local files are read. Download {path} first.")
    return Path(path).expanduser()


def open_table(source: FileLike, expected_names: Collection[str] = ()) -> Table:
    """Read the column metadata of `source`. In text, a row with all `expected_names` is the header."""
    file = convert_to_data_file(source)
    path = validate_local_path(file.path)
    suffix = path.suffix.lower()
    if file.sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise DataError(f"`sheet=` is for workbooks, which {path.name} is not.")
    has_header_options = file.header_rows is not None or file.column_names is not None
    if has_header_options and suffix in (*FORMATS, ".parquet", ".pq"):
        raise DataError(
            f"`header_rows=` and `column_names=` are for delimited text and workbooks, not {path.name}."
        )
    if suffix in FORMATS:
        table = Table(
            path.name,
            read_labelled_codebook(path, file.encoding),
            partial(read_labelled_chunks, path, file.encoding),
        )
    elif suffix in (".parquet", ".pq"):
        table = Table(
            path.name, _create_default_codebook(read_parquet_names(path)), partial(read_parquet_chunks, path)
        )
    elif suffix in WORKBOOK_SUFFIXES:
        table = _open_delimited(file, read_sheet_as_csv(path, file.sheet), ",", expected_names)
    elif layout := _apply_syntax_file({}, file):
        spans = {name: variable.span for name, variable in layout.items() if variable.span}
        return Table(
            path.name, layout, partial(read_fixed_width_chunks, path, file.encoding or "utf-8", spans)
        )
    else:
        table = _open_delimited(file, read_text(path, file.encoding), file.sep, expected_names)
    codebook = _apply_syntax_file(dict(table.codebook), file)
    return Table(
        table.name, {name: codebook[name] for name in table.codebook}, table.read_chunks, table.decimal_marks
    )


def _create_default_codebook(names: Collection[str]) -> Codebook:
    return {name: Variable() for name in names if name}


def _open_delimited(file: DataFile, content: str, sep: str | None, expected_names: Collection[str]) -> Table:
    text = DelimitedText.from_text(content, sep, expected_names, file.header_rows, file.column_names)
    decimal_marks = DecimalMarks(file.decimal, "," if text.sep == ";" else ".")
    return Table(
        validate_local_path(file.path).name,
        _create_default_codebook(text.names),
        text.read_chunks,
        decimal_marks,
    )


def _apply_syntax_file(codebook: Codebook, file: DataFile) -> Codebook:
    """Add the declarations of `file.syntax` to `codebook`, and return it."""
    if file.syntax is None:
        return codebook
    with open_decompressed(path := validate_local_path(file.syntax)) as stream:
        # Only labels contain non-ASCII characters, and the OECD's syntax files use several encodings.
        text = re.sub(r"\r\n?", "\n", stream.read().decode("utf-8-sig", "replace"))
    builder = CodebookBuilder(codebook)
    if not (read_spss_syntax(text, builder) or read_sas_syntax(text, builder)):
        raise DataError(f"{path.name} declares no layout and no labels, in the syntax of SPSS or SAS.")
    return codebook
