"""Reading Parquet files in batches of columns."""

from collections.abc import Collection, Iterator
from itertools import batched
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from bayesirt.data.io.streams import wrap_read_errors
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels

# Limits how many columns are in memory before their conversion to categoricals.
_BATCH_COLUMN_COUNT = 32


def read_parquet_names(path: Path) -> list[str]:
    """Return the file's columns, with the named levels of a pandas index."""
    with wrap_read_errors(path, pa.ArrowException), parquet.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        check_unique_labels(pd.Index(names), "Column names", "Give each column a unique name.")
        return [
            *(name for name in _read_index(file).names if isinstance(name, str) and name not in names),
            *names,
        ]


def read_parquet_chunks(
    path: Path, names: Collection[str], code_columns: Collection[str]
) -> Iterator[pd.DataFrame]:
    """Yield `names` in their stored dtypes and `code_columns` as categoricals.

    An unnamed pandas index becomes the row labels.
    """
    with wrap_read_errors(path, pa.ArrowException), parquet.ParquetFile(path) as file:
        index, stored_columns = _read_index(file), set(file.schema_arrow.names)
        # pandas stores a range index as its start and stop, not as a column.
        columns = {name: index.array for name in [*names, *code_columns] if name not in stored_columns}
        for batch in batched(
            [name for name in [*names, *code_columns] if name in stored_columns],
            _BATCH_COLUMN_COUNT,
            strict=False,
        ):
            table = file.read(list(batch))
            if nested_columns := [field.name for field in table.schema if pa.types.is_nested(field.type)]:
                raise DataError(
                    f"Column {format_labels(nested_columns[:1])} contains lists or records. Exclude it with "
                    "`keep=`."
                )
            for name, column in table.to_pandas(ignore_metadata=True, split_blocks=True).items():
                columns[name] = (column.astype("category") if name in code_columns else column).array
    if index.names == [None] and len(index):
        columns[""] = index.array
    yield pd.DataFrame(columns, copy=False)


def _read_index(file: parquet.ParquetFile) -> pd.Index:
    return file.read([], use_pandas_metadata=True).to_pandas().index
