"""The saved fits from which `fit_many` resumes."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.batch.keys import compute_digest
from bayesirt.batch.tasks import TaskResult
from bayesirt.core.data_items import get_item_split
from bayesirt.errors import DataError, ModelError
from bayesirt.families import Family, is_built_in
from bayesirt.inference import Density
from bayesirt.models import load
from bayesirt.models.base import Model
from bayesirt.parameters import StartingPoint
from bayesirt.results import Fit

type OutputDirectory = str | os.PathLike[str] | None


def prepare_output_directory(output_directory: OutputDirectory) -> Path | None:
    if output_directory is None:
        return None
    path = Path(output_directory).expanduser()
    if path.exists() and not path.is_dir():
        raise ModelError(f"`folder` must be a directory, but {str(path)!r} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    return path


def compute_fingerprint(model: Model) -> str:
    """Return a digest of every input that the fit of `model` depends on."""
    data = model.data
    tables = [data.persons[model.person_columns], data.items]
    if split := get_item_split(model):
        tables.append(data.response_columns[list(split.response_columns)])
    arrays = [
        *data.cells,
        *(_hash_rows(table.reset_index(drop=True).assign(_=table.index)) for table in tables),
    ]
    return compute_digest(
        [
            model,
            data.survey,
            [list(map(str, table.columns)) for table in tables],
            [hashlib.sha256(np.ascontiguousarray(array)).hexdigest() for array in arrays],
            [_compute_family_signature(family) for family in _get_custom_families(model)],
            *([_compute_graph_signature(model)] if model.has_user_graph else []),
        ]
    )


def _hash_rows(table: pd.DataFrame) -> pd.Series:
    # Values in object columns, such as lists of tags, are hashed as strings.
    object_columns = [name for name, dtype in table.dtypes.items() if dtype == np.dtype(object)]
    return pd.util.hash_pandas_object(table.astype(dict.fromkeys(object_columns, str)))


def _get_custom_families(model: Model) -> list[Family]:
    families = model.measurement.virtual_items.declared_families
    return [family for family in dict.fromkeys(families) if not is_built_in(family)]


def _compute_family_signature(family: Family) -> list[Any]:
    """Identify a custom family by its output at arbitrary inputs, as its code cannot be compared."""
    values = family.build_probe_values(2 if family.is_polytomous else 1, 1, 0.0137)
    curve = family.compute_log_probabilities(np.linspace(-3.1, 2.9, 7)[None], values)[0]
    return [
        curve.round(10),
        dict(family.priors),
        list(family.common),
        *family.by_category,
        *["nominal"] * family.nominal,
    ]


def _compute_graph_signature(model: Model) -> str:
    """Identify a user's graph by its variables and its log density at arbitrary points."""
    graph = model.build_graph(None, StartingPoint(), with_priors=True)
    density = Density(graph, "numpy")
    points = density.start + np.random.default_rng(0).normal(0, 0.5, (3, len(density.start)))
    arrays = [*density.evaluate_batch(points), *graph.evaluate_outputs(points).values()]
    return hashlib.sha256(np.concatenate([array.ravel() for array in arrays]).round(9)).hexdigest()


def attach_model_data(model: Model, fit: Fit) -> Fit:
    """Attach `model.data`, with all its columns, to a `fit` from a file or another process."""
    if model.has_user_graph:
        fit.model = model
    elif fit.data is not model.data:
        fit.model = fit.model.replace(data=model.data)
    return fit


def save_result(result: TaskResult, path: Path) -> TaskResult:
    fit = result.value
    fit.idata.attrs["warnings"] = json.dumps(result.warnings)
    try:
        fit.save(path)
    except Exception as error:
        return result._replace(warnings=(*result.warnings, f"The fit could not be saved: {error}"))
    finally:
        del fit.idata.attrs["warnings"]
    return result


def load_result(path: Path, model: Model) -> TaskResult | None:
    try:
        fit = load(path, _get_custom_families(model))
    except FileNotFoundError, DataError:
        return None
    return TaskResult(
        attach_model_data(model, fit), None, tuple(json.loads(fit.idata.attrs.pop("warnings", "[]")))
    )
