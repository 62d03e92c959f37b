"""Read and write the JSON files in recorded/, and reduce results to their schemas."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import pandas as pd
import xarray as xr

RECORD_DIRECTORY = Path(__file__).with_name("recorded")


@cache
def read_record(name):
    return json.loads((RECORD_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def write_record(name, record):
    """Write indented JSON with each list of scalars on one line."""
    text = json.dumps(record, indent=1, allow_nan=False)
    text = re.sub(r"\[\n +([^{}]*?)\n +\]", lambda match: "[" + re.sub(r"\n +", " ", match[1]) + "]", text)
    (RECORD_DIRECTORY / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def describe_schema(result):
    """Return the index names, columns and dims of `result`, or the name of its type if it has none."""
    match result:
        case pd.DataFrame():
            return {"index": list(result.index.names), "columns": list(map(str, result.columns))}
        case pd.Series() if result.index.names == [None]:
            return {"keys": list(map(str, result.index))}
        case pd.Series():
            return {"index": list(result.index.names), "name": result.name}
        case xr.DataArray():
            return {"dims": list(result.dims)}
        case xr.Dataset():
            return {"variables": sorted(f"{name}({', '.join(result[name].dims)})" for name in result)}
        case xr.DataTree():
            return {name: describe_schema(result[name].to_dataset())["variables"] for name in sorted(result)}
        case Mapping():
            return {str(key): describe_schema(value) for key, value in result.items()}
    return type(result).__name__


def group_by_schema(schema_by_model):
    """Store each distinct schema once, under the space-separated names of the models that have it."""
    groups = {}
    for model_name, schema in schema_by_model.items():
        groups.setdefault(json.dumps(schema), []).append(model_name)
    return {" ".join(model_names): json.loads(schema) for schema, model_names in groups.items()}


def find_schema(groups, model_name):
    return {name: schema for names, schema in groups.items() for name in names.split()}[model_name]
