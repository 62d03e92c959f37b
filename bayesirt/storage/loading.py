"""Reading a saved fit."""

import hashlib
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.core import SpecifiedModel
from bayesirt.data import Cells, Responses
from bayesirt.data.options import NO_OPTION, ChosenOptions
from bayesirt.design_matrix import PredictorCoding
from bayesirt.errors import DataError, ModelError
from bayesirt.families import Family
from bayesirt.formulas.coding import TermCoding
from bayesirt.formulas.design import FixedTerm, FormulaDesign, RandomTerm
from bayesirt.latent import PersonDesign
from bayesirt.measurement import Anchors
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.quadrature import Grid
from bayesirt.storage import format_1
from bayesirt.storage.chains import merge_independent_chains
from bayesirt.storage.saving import CHECKSUM_MARKER, FILE_LOCK, FORMAT, GROUP
from bayesirt.storage.schema import decode_value, restore_label
from bayesirt.survey import Survey

_TRAILER_SIZE = len(CHECKSUM_MARKER) + hashlib.sha256().digest_size


def read_fit(
    path: Path, model_classes: Iterable[type], families: Mapping[str, Family]
) -> tuple[SpecifiedModel, xr.DataTree]:
    """Return a saved fit's model and groups. `families` has the user-defined families by name."""
    tree = _read_tree(path)
    try:
        arrays = {str(name): values.to_numpy() for name, values in tree[GROUP].data_vars.items()}
        settings = json.loads(arrays["settings"].tobytes())
        if tree.attrs.pop("format") == 1:
            tree.attrs = format_1.convert_attributes(settings, tree.attrs)
            settings = format_1.convert_settings(settings)
        model = _decode_model(settings, arrays, get_record_classes(model_classes), families)
    except ModelError:
        raise
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise DataError(f"{str(path)!r} is damaged: its model cannot be read ({error!r}).") from error
    del tree[GROUP]
    return model, merge_independent_chains(tree)


def get_record_classes(model_classes: Iterable[type]) -> dict[str, type]:
    """Return the classes that `schema.RECORD_TYPES` names."""
    classes = (
        *model_classes,
        FormulaDesign,
        FixedTerm,
        RandomTerm,
        TermCoding,
        ItemSplit,
        Anchors,
        Grid,
        PersonDesign,
        PredictorCoding,
        Survey,
    )
    return {cls.__name__: cls for cls in classes}


def _read_tree(path: Path) -> xr.DataTree:
    """The file's groups. The checksum is verified first, because HDF5 can crash on damaged input."""
    content, name = path.expanduser().read_bytes(), repr(str(path))
    checksum_error = DataError(
        f"{name} is damaged, or was changed after it was saved: its checksum is wrong or missing. Restore a "
        "backup, or fit the model again."
    )
    has_checksum = content[-_TRAILER_SIZE:].startswith(CHECKSUM_MARKER)
    if has_checksum and not content.endswith(hashlib.sha256(memoryview(content)[:-_TRAILER_SIZE]).digest()):
        raise checksum_error
    try:
        with FILE_LOCK:
            tree = xr.load_datatree(content, engine="netcdf4")
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} is cut short, damaged, or no saved fit: it cannot be read as netCDF."
        ) from error
    if "format" not in tree.attrs or GROUP not in tree:
        raise DataError(f"{name} is a netCDF file, but not one that Fit.save wrote.")
    if (file_format := tree.attrs["format"]) not in range(1, FORMAT + 1):
        raise DataError(
            f"{name} has format {file_format}, and this version reads formats 1 to {FORMAT}. "
            "Upgrade bayesirt."
        )
    if file_format > 1 and not has_checksum:
        raise checksum_error
    return tree


def _decode_model(
    settings: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    classes: Mapping[str, type],
    families: Mapping[str, Family],
) -> SpecifiedModel:
    tables = {name: _decode_table(arrays[name], schema) for name, schema in settings["tables"].items()}
    persons, items = (t.iloc[:, 1:].set_axis(t.iloc[:, 0]) for t in (tables["persons"], tables["items"]))
    cells = Cells(arrays["start"], arrays["item"], arrays["score"])
    # The kernel checks no bounds.
    scores = cells.to_sparse(len(items))
    scores.check_format()
    in_range = np.all((cells.score >= 0) & (cells.score <= items["max_score"].to_numpy()[cells.item]))
    if scores.shape[0] != len(persons) or not scores.has_canonical_format or not in_range:
        raise ValueError("the responses do not match their persons and items")
    options = ChosenOptions(tables["options"], arrays["option"]) if "options" in tables else None
    if options and not (
        len(options.indices) == len(cells.score)
        and np.all((options.indices >= NO_OPTION) & (options.indices < len(options.table)))
    ):
        raise ValueError("the chosen options do not match the responses")
    data = Responses(
        cells,
        persons,
        items,
        settings["credit"],
        survey=decode_value(settings["survey"], classes, families),
        response_columns=tables.get("response_columns"),
        chosen_options=options,
    )
    return decode_value(settings["model"], classes, families, data=data)


def _decode_table(parquet: np.ndarray, schema: Mapping[str, Any]) -> pd.DataFrame:
    table = pd.read_parquet(io.BytesIO(parquet.tobytes()))
    for key, (categories, is_ordered) in schema["categories"].items():
        table[key] = pd.Categorical.from_codes(table[key], categories, is_ordered)
    return table.set_axis(pd.Index([*map(restore_label, schema["columns"])], tupleize_cols=False), axis=1)
