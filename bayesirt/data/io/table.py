"""A file of any format, from which columns can be read."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from bayesirt.data.codes import MISSING_TOKENS, normalize_code
from bayesirt.data.io.codebook import Codebook
from bayesirt.data.io.column_types import (
    DecimalMarks,
    infer_column_type,
    normalize_column,
    warn_on_mixed_case,
)
from bayesirt.errors import DataError
from bayesirt.labels import check_unique_labels

type ChunkReader = Callable[[Collection[str], Collection[str]], Iterable[pd.DataFrame]]


@dataclass(frozen=True)
class Table:
    """A data file with a codebook.

    `read_chunks(names, code_columns)` yields blocks of rows, with `code_columns` as categoricals. A chunk's
    column named "" contains the row labels. `decimal_marks` is set only for untyped text.
    """

    name: str
    codebook: Codebook
    read_chunks: ChunkReader
    decimal_marks: DecimalMarks | None = None

    def read_columns(
        self, id_columns: Sequence[str], other_columns: Sequence[str], code_columns: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Read the columns. Only `code_columns` retain the codes that the file marks as missing."""
        names = list(dict.fromkeys([*id_columns, *other_columns]))
        columns = self._collect_columns(self.read_chunks(names, code_columns))
        index = columns.pop("", None)
        if index is not None and self.decimal_marks:
            index = infer_column_type(index, self.decimal_marks, is_id=True)
        if (
            id_columns
            and not self.decimal_marks
            and (is_empty := _find_empty_rows(columns, id_columns[0])).any()
        ):
            columns = {name: column[~is_empty] for name, column in columns.items()}
            index = None if index is None else index[~is_empty]
        for name in names:
            column = (
                infer_column_type(columns[name], self.decimal_marks, is_id=name in id_columns)
                if self.decimal_marks
                else columns[name]
            )
            columns[name] = normalize_column(
                column, self.codebook[name], is_id=name in id_columns, is_trimmed=bool(self.decimal_marks)
            )
            warn_on_mixed_case(columns[name], name)
        frame = pd.DataFrame({name: columns[name].array for name in self.codebook if name in columns})
        return frame if index is None or index.isna().all() else frame.set_index(pd.Index(index).rename(None))

    def with_uppercase_names(self) -> Table:
        """Return a copy with upper-case column names."""
        upper_names = pd.Index([name.upper() for name in self.codebook])
        check_unique_labels(upper_names, f"In {self.name}, ignoring case, column names", "Rename one.")
        stored_names = dict(zip(upper_names, self.codebook, strict=True))

        def read_chunks(names: Collection[str], code_columns: Collection[str]) -> Iterator[pd.DataFrame]:
            for chunk in self.read_chunks(
                [stored_names[name] for name in names], [stored_names[name] for name in code_columns]
            ):
                yield chunk.rename(columns=str.upper)

        return copy.replace(
            self,
            codebook={name: self.codebook[stored_names[name]] for name in stored_names},
            read_chunks=read_chunks,
        )

    def _collect_columns(self, chunks: Iterable[pd.DataFrame]) -> dict[str, pd.Series]:
        column_chunks: dict[str, list[pd.Series]] = {}
        for chunk in filter(len, chunks):
            for name, column_chunk in chunk.items():
                column_chunks.setdefault(name, []).append(column_chunk)
        if not column_chunks:
            raise DataError(f"{self.name} has no rows of data.")
        return {name: _concat_chunks(column_chunks.pop(name)) for name in list(column_chunks)}


def _concat_chunks(column_chunks: list[pd.Series]) -> pd.Series:
    if len(column_chunks) == 1:
        return column_chunks[0]
    if isinstance(column_chunks[0].dtype, pd.CategoricalDtype):
        return pd.Series(union_categoricals(column_chunks), name=column_chunks[0].name)
    return pd.concat(column_chunks, ignore_index=True)


def _find_empty_rows(columns: Mapping[str, pd.Series], id_column: str) -> np.ndarray:
    """Return a mask of the rows with no id and no value. Without an id column, they may be nonrespondents."""
    ids = columns[id_column]
    is_empty = np.array(
        ids.isna() if ids.dtype.kind != "O" else ids.astype("str").fillna("").str.strip() == ""
    )
    for column in columns.values() if is_empty.any() else ():
        is_empty[is_empty] = [normalize_code(value) in MISSING_TOKENS for value in column[is_empty]]
    return is_empty
