"""Reading responses from a file."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

import pandas as pd

from bayesirt.aliases import ColumnSelector, Label
from bayesirt.data.codes import DECLARE_CODES_HINT, normalize_code, parse_declared_codes
from bayesirt.data.frames import (
    get_frequency_column,
    get_survey_columns,
    resolve_long_columns,
    resolve_wide_columns,
)
from bayesirt.data.io.files import DataFile, FileLike, convert_to_data_file, open_table, validate_local_path
from bayesirt.data.io.joining import join_person_columns, read_person_columns
from bayesirt.data.io.table import Table
from bayesirt.data.responses import Responses
from bayesirt.data.scoring import resolve_by_item
from bayesirt.errors import DataError, collect_warnings, format_labels, warn
from bayesirt.labels import convert_to_list, match_names
from bayesirt.survey import Survey

PER_ITEM_OPTIONS = ("key", "lowest", "max_score")


def read_responses(
    path: FileLike,
    items: ColumnSelector | None = None,
    person: ColumnSelector | None = None,
    *,
    item: ColumnSelector | None = None,
    score: Label | None = None,
    keep: ColumnSelector | None = None,
    survey: Survey | None = None,
    frequency: Label | None = None,
    response_columns: ColumnSelector | None = None,
    person_file: FileLike | None = None,
    syntax: str | os.PathLike[str] | None = None,
    sheet: str | None = None,
    sep: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    header_rows: int | None = None,
    column_names: Sequence[str] | None = None,
    **options: Any,
) -> Responses:
    r"""Read responses from a CSV, TSV, fixed-width, SPSS, Stata, SAS, Parquet or Excel file.

    Parameters
    ----------
    path : str, path or DataFile
        A local file, whose suffix gives the format. Text may be compressed.
    items, person, keep, survey, frequency
        As in `Responses.from_wide`. Without `person`, ids are the row numbers from 0, or the first
        column if it has no name. Given `keep`, no other person columns are read.
    item, score : name, optional
        The columns of item labels and of scores. If they are given, the file is read as a long table, as in
        `Responses.from_long`.
    response_columns : name, list of names or glob, optional
        As in `Responses.from_long`. Given `keep`, only those named here are read.
    person_file : str, path or DataFile, optional
        A file with a row for each person, joined on `person`. `keep` and `survey` may name its columns.
    syntax, sheet, sep, decimal, encoding, header_rows, column_names
        As in `DataFile`. `decimal` and `encoding` also apply to a `person_file` given as a path with the
        same suffix.
    **options
        `missing`, `wrong`, `key`, `lowest`, `max_score`, `reverse` and `item_table`, as in
        `Responses.from_wide`. Codes that the file marks as missing must be declared too. Lettered
        ones are written ".a".

    Returns
    -------
    Responses
        The scores, with the other columns in `Responses.persons`.

    Raises
    ------
    DataError
        If the file cannot be read, or could be read in more than one way.

    See Also
    --------
    Responses.from_wide : Read a DataFrame with a column for each item.
    Responses.from_long : Read a DataFrame with a row for each response.
    DataFile : Options for reading a file.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("scores.csv").write_text("id,q1,q2\nann,1,1\nbob,0,9\ncy,0,0\n")
    >>> birt.read_responses("scores.csv", items="q*", person="id", missing=9).to_wide()
    item     q1   q2
    person
    ann     1.0  1.0
    bob     0.0  NaN
    cy      0.0  0.0
    """
    file_options: dict[str, Any] = {
        "syntax": syntax,
        "sheet": sheet,
        "sep": sep,
        "decimal": decimal,
        "encoding": encoding,
        "header_rows": header_rows,
        "column_names": column_names,
    }
    file = copy.replace(
        convert_to_data_file(path),
        **{name: value for name, value in file_options.items() if value is not None},
    )
    is_wide = item is None and score is None
    person = "person" if person is None and not is_wide else person
    if is_wide and response_columns is not None:
        raise DataError("`response_columns=` is for long files. Pass `item=` and `score=` too.")
    if frequency is not None and person_file is not None:
        raise DataError("`person_file=` has a row for each person, so it cannot be used with `frequency=`.")
    table = open_table(file, _flatten_names(person, item, score, frequency))
    person_table = None if person_file is None else _open_person_table(person_file, file, person)
    file_columns = list(table.codebook)
    frequency_columns = [] if frequency is None else [get_frequency_column(frequency, file_columns)]
    options["frequency"] = frequency
    reserved_names = {*file_columns, *(name.casefold() for name in _flatten_names(person))}
    person_file_columns = (
        [name for name in person_table.codebook if reserved_names.isdisjoint([name, name.casefold()])]
        if person_table
        else []
    )

    # Warnings are deferred: a non-person row would cause misleading ones before its error is raised.
    with collect_warnings() as messages:
        if is_wide:
            ids, item_columns, person_names = resolve_wide_columns(
                file_columns + person_file_columns,
                items,
                person,
                keep,
                survey,
                frequency,
                person_file_columns,
            )
            file_person_columns = [name for name in person_names if name in table.codebook]
            frame = _read_columns(table, ids, file_person_columns + frequency_columns, item_columns, options)
            # Drop entries for unread columns, which `from_wide` would reject as unknown names.
            unread_columns = set(file_columns) - set(frame.columns)
            for option, setting in options.items():
                if option in PER_ITEM_OPTIONS and isinstance(setting, Mapping | pd.Series) and unread_columns:
                    options[option] = {
                        name: value
                        for name, value in setting.items()
                        if not _matches_only_unread_columns(str(name), unread_columns, frame.columns)
                    }
            data = Responses.from_wide(
                frame,
                None if items is None else item_columns,
                ids or None,
                keep=file_person_columns,
                **options,
            )
        else:
            ids, item_ids, score = resolve_long_columns(file_columns, person, item, score)
            reserved = [*ids, *item_ids, score, *frequency_columns]
            if response_columns is not None:
                options["response_columns"] = match_names(
                    response_columns, file_columns, "column", reserved=reserved
                )
            auxiliary_columns = [*frequency_columns, *options.get("response_columns", ())]
            reserved += auxiliary_columns
            design_columns = get_survey_columns(survey, file_columns + person_file_columns)
            person_names = (
                file_columns + person_file_columns
                if keep is None
                else match_names(keep, file_columns + person_file_columns, "column", reserved=reserved)
                + design_columns
            )
            other_columns = [
                name
                for name in file_columns
                if name not in reserved and (name in person_names or name == "max_score")
            ]
            frame = _read_columns(
                table,
                ids + item_ids,
                other_columns + auxiliary_columns,  # type: ignore[operator]
                [score],
                options,
                is_long=True,
            )
            file_person_columns = [name for name in dict.fromkeys(person_names) if name in table.codebook]
            options |= {"items": items, "keep": None if keep is None else file_person_columns}
            # `survey` is passed if the file has its columns, so that the error names a weight that varies
            # within a person.
            options["survey"] = survey if set(design_columns) <= set(file_columns) else None
            data = Responses.from_long(frame, ids, item_ids, score, **options)
    for message in messages:
        warn(message)
    if person_table:
        data = join_person_columns(
            data,
            read_person_columns(
                [person_table], ids, [name for name in person_file_columns if name in person_names]
            ),
        )
    return data if survey is data.survey else data.with_survey(survey)


def _flatten_names(*specs: Any) -> list[str]:
    return [str(name) for spec in specs if spec is not None for name in convert_to_list(spec)]


def _matches_only_unread_columns(
    glob: str, unread_columns: Collection[str], read_columns: Collection[str]
) -> bool:
    """Return whether `glob` matches some `unread_columns` and no `read_columns`."""
    if glob in unread_columns or glob in read_columns:
        return glob in unread_columns
    return any(fnmatchcase(name, glob) for name in unread_columns) and not any(
        fnmatchcase(name, glob) for name in read_columns
    )


def _open_person_table(source: FileLike, responses: DataFile, person: ColumnSelector) -> Table:
    if person is None:
        raise DataError("`person_file=` is joined by id. Name the id column of both files with `person=`.")
    if (
        not isinstance(source, DataFile)
        and validate_local_path(source).suffix == validate_local_path(responses.path).suffix
    ):
        source = DataFile(source, decimal=responses.decimal, encoding=responses.encoding)
    return open_table(source, _flatten_names(person))


def _read_columns(
    table: Table,
    id_columns: Sequence[str],
    other_columns: Sequence[str],
    code_columns: Sequence[str],
    options: Mapping[str, Any],
    is_long: bool = False,
) -> pd.DataFrame:
    """Read the columns; raise if `options` do not declare a code that the file marks as missing."""
    if not code_columns:
        raise DataError("There are no items. Name them with `items=`.")
    frame = table.read_columns(id_columns, other_columns, code_columns)
    declared = parse_declared_codes(options.get("missing"), options.get("wrong"))
    key = options.get("key")
    keys = dict(key.items()) if isinstance(key, Mapping | pd.Series) else {}
    if not is_long:
        keys = resolve_by_item(keys, "key", list(code_columns), list(table.codebook))
    errors, dtypes = {}, frame.dtypes.to_dict()
    for name in code_columns:
        variable = table.codebook[name]
        missing_codes = [
            code for code in map(normalize_code, dtypes[name].categories) if variable.is_missing(code)
        ]
        # In a long file, `keys` is indexed by item and not by column, so all keys apply.
        item_keys = keys.values() if is_long else [keys.get(name)]
        keyed_codes = {
            normalize_code(code)
            for scores in item_keys
            if isinstance(scores, Mapping | pd.Series)
            for code, _ in scores.items()
        }
        if undeclared := [
            code for code in missing_codes if code not in declared and code not in keyed_codes and code != ""
        ]:
            errors[name] = variable.format_codes(undeclared)
    if errors:
        first_column, *remaining_columns = errors
        raise DataError(
            f"Column {first_column!r}: the file marks {errors[first_column]} as missing, which may mean "
            f"not administered or wrong. {DECLARE_CODES_HINT}"
            f"{f' Also affected: {format_labels(remaining_columns)}.' if remaining_columns else ''}"
        )
    return frame
