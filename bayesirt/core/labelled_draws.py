"""Finding a model's variables in a DataTree, by name and label. Users may add others, or reorder them."""

from collections.abc import Iterable

import xarray as xr

from bayesirt.core.model import LatentVariableModel
from bayesirt.errors import ModelError, format_labels

PARAMETER_GROUPS = ("posterior", "posterior_raw", "constant_data", "optimum", "standard_error")


def check_variables(model: LatentVariableModel, idata: xr.DataTree) -> None:
    """Raise unless `idata` has each of the model's variables, with its labels."""
    present = {**idata["constant_data"].data_vars, **idata["posterior"].data_vars}
    names = model.posterior_variables if model.has_user_graph else model.variables
    stored_names = {name: model.get_stored_variable(name)[0] for name in names}
    if missing := [name for name in stored_names.values() if name not in present]:
        raise ModelError(
            f"These draws are another model's, or incomplete: they lack {format_labels(missing)}."
        )
    for name, stored_name in stored_names.items():
        align_labels(model, name, present[stored_name])


def select_variables(
    model: LatentVariableModel, idata: xr.DataTree, group: str, names: Iterable[str] | None = None
) -> dict[str, xr.DataArray]:
    """Return the model's variables, or only `names`, in one `group`, aligned by `align_labels`."""
    arrays = idata[group].data_vars
    return {
        name: align_labels(model, name, arrays[stored_name])
        for name in names or model.variables
        if (stored_name := model.get_stored_variable(name)[0]) in arrays
    }


def select_hyperparameters(
    model: LatentVariableModel, idata: xr.DataTree, group: str
) -> dict[str, xr.DataArray]:
    """As `select_variables`, for the hyperparameters and the variables of a user's graph."""
    names = [name for name in model.posterior_variables if name not in model.variables]
    return select_variables(model, idata, group, names) if names else {}


def align_labels(model: LatentVariableModel, name: str, variable: xr.DataArray) -> xr.DataArray:
    """Return `variable` by chain, draw and label, with the labels in the model's order and in one axis."""
    stored_name, coords = model.get_stored_variable(name)
    for dim, labels in coords.items():
        index = variable.indexes.get(dim)
        if index is not None and not index.equals(labels) and index.is_unique and len(index) == len(labels):
            variable = variable.isel({dim: index.get_indexer(labels)})
            index = variable.indexes[dim]
        if index is None or not index.equals(labels):
            raise ModelError(
                f"These draws are another model's: {stored_name!r} must have the {dim} labels "
                f"{format_labels(labels, 4)}, in any order."
            )
    sample_dims = [dim for dim in ("chain", "draw") if dim in variable.dims]
    if other_dims := [dim for dim in variable.dims if dim not in (*sample_dims, *coords)]:
        raise ModelError(
            f"These draws are another model's: {stored_name!r} has the dims {format_labels(other_dims)}."
        )
    if variable.dims != (*sample_dims, *coords) or len(variable.coords) > variable.ndim:
        variable = variable.transpose(*sample_dims, *coords).reset_coords(drop=True)
    if len(coords) == 1:
        return variable
    values = variable.to_numpy().reshape(*variable.shape[: len(sample_dims)], -1)
    return xr.DataArray(values, dims=[*sample_dims, model.get_labels(name).name])
