"""Writing a fit to one netCDF file. docs/file-format.md describes the format."""

import hashlib
import json
import os
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.core import SpecifiedModel
from bayesirt.data import Responses
from bayesirt.labels import normalize_labels
from bayesirt.storage.schema import encode_value

FORMAT, GROUP = 2, "bayesirt"
#: The file ends with this marker and the SHA-256 digest of the netCDF content. HDF5 ignores trailing bytes.
CHECKSUM_MARKER = b"bayesirt-sha256:"
#: HDF5 is not thread-safe.
FILE_LOCK = threading.Lock()
_REPLACE_RETRY_DELAYS = 0.05, 0.1, 0.2, 0.4, 0.8


def write_fit(
    model: SpecifiedModel,
    idata: xr.DataTree,
    is_weighted: bool,
    extra_columns: list[Any],
    path: str | os.PathLike[str],
) -> None:
    """Write `model` and `idata`, with the person columns that the model uses and `extra_columns`."""
    data, person_columns = model.data, list(dict.fromkeys([*model.person_columns, *extra_columns]))
    groups = {node.path: _prepare_group(node.to_dataset(inherit=False)) for node in idata.subtree}
    groups["/"].attrs |= {
        "weighted": int(is_weighted),
        "format": FORMAT,
        "bayesirt_version": version("bayesirt"),
    }
    groups[GROUP] = _encode_model(model, data, person_columns)
    compressed_names = filter(groups[GROUP].__contains__, ("start", "item", "score", "option"))
    encoding = {f"/{GROUP}": {name: {"zlib": True, "complevel": 1} for name in compressed_names}}
    with FILE_LOCK:
        content = xr.DataTree.from_dict(groups).to_netcdf(engine="netcdf4", encoding=encoding)
    write_file_atomically(Path(path).expanduser(), content, CHECKSUM_MARKER, hashlib.sha256(content).digest())


def write_file_atomically(path: Path, *chunks: bytes | memoryview) -> None:
    """Replace the file only once the new one is complete and flushed to disk."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {str(path.parent)!r} to save {path.name!r} in.")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        _replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace_file(source: Path, target: Path) -> None:
    """Replace `target`, with retries: Windows raises while a process such as a virus scanner has it open."""
    for delay in _REPLACE_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    try:
        source.replace(target)
    except PermissionError as error:
        raise PermissionError(
            f"{str(target)!r} cannot be replaced, and is unchanged. Close any program or xarray object that "
            "has it open, or save under another name."
        ) from error


def _encode_model(model: object, data: Responses, person_columns: list[Any]) -> xr.Dataset:
    """Return the netCDF group that stores the model and its data."""
    tables = {
        "persons": data.persons[person_columns].reset_index(allow_duplicates=True),
        "items": data.items.reset_index(allow_duplicates=True),
        "response_columns": data.response_columns,
    }
    cell_arrays = data.cells._asdict()
    if data.chosen_options is not None:
        # The options of excluded persons are not saved, as a free-text response could identify one.
        options = data.chosen_options.remove_unused_options()
        tables["options"], cell_arrays["option"] = options.table, options.indices
    documents, schemas = {}, {}
    for name, table in tables.items():
        if len(table.columns):
            documents[name], schemas[name] = _encode_table(table)
    settings = {
        "model": encode_value(model),
        "survey": encode_value(data.survey),
        "credit": data.credit,
        "tables": schemas,
    }
    documents["settings"] = json.dumps(settings).encode()
    arrays = {name: np.frombuffer(document, np.uint8) for name, document in documents.items()}
    arrays |= cell_arrays
    return xr.Dataset({name: (f"{name}_index", values) for name, values in arrays.items()})


def _encode_table(table: pd.DataFrame) -> tuple[bytes, dict[str, Any]]:
    """Return `table` as Parquet bytes, and a schema with its column names and categories.

    The Parquet columns are named by position. Columns of mixed types are converted to strings.
    """
    columns, categories = {}, {}
    for position, (_, column) in enumerate(table.items()):
        key = str(position)
        if isinstance(column.dtype, pd.CategoricalDtype):
            # Parquet keeps the order of text categories only.
            categories[key] = [normalize_labels(column.cat.categories).tolist(), bool(column.cat.ordered)]
            column = column.cat.codes
        columns[key] = (
            column.astype("str") if pd.api.types.infer_dtype(column).startswith("mixed") else column
        )
    schema = {"columns": encode_value(table.columns.tolist()), "categories": categories}
    return pd.DataFrame(columns).to_parquet(index=False), schema


def _prepare_group(group: xr.Dataset) -> xr.Dataset:
    """Return a copy of `group` with labels as NumPy arrays, and only the attributes that netCDF supports."""
    stacked_dims = [dim for dim in group.dims if isinstance(group.indexes.get(dim), pd.MultiIndex)]
    group = group.reset_index(stacked_dims).drop_encoding()
    group = group.assign_coords({name: (c.dims, c.to_numpy()) for name, c in group.coords.items()}).copy()
    group.attrs = _filter_attributes(group.attrs)
    for variable in group.variables.values():
        variable.attrs = _filter_attributes(variable.attrs)
    return group


def _filter_attributes(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    def is_supported(value: object) -> bool:
        elements = value if isinstance(value, list | tuple | np.ndarray) else [value]
        return any(
            all(isinstance(element, kind) and not isinstance(element, bool) for element in elements)
            for kind in (str, int | float | np.number)
        )

    return {name: value for name, value in attrs.items() if is_supported(value)}
