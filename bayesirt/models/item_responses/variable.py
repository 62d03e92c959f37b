"""The public constructor of `ItemResponses`."""

from collections.abc import Mapping, Sequence
from string import digits

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorLike

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.families import Family
from bayesirt.labels import normalize_labels
from bayesirt.latent import PersonDesign
from bayesirt.latent.model_data import validate_responses
from bayesirt.measurement.assignment import assign_families, check_families
from bayesirt.measurement.columns import get_parameter_columns, is_gap, is_step, list_step_columns
from bayesirt.measurement.fixed_values import get_fixable_columns
from bayesirt.measurement.locations import build_location_columns
from bayesirt.models.item_responses.arguments import (
    Axes,
    convert_arguments,
    describe_label_mismatch,
    match_axes,
)
from bayesirt.models.item_responses.law import ItemResponsesLaw, Level
from bayesirt.parameters import Tensor
from bayesirt.quadrature.grid import Grid


def ItemResponses(
    name: str,
    data: Responses,
    family: str | Family | Mapping[str, str | Family],
    *,
    mean: TensorLike = 0.0,
    sd: TensorLike = 1.0,
    groups: ColumnSelector | None = None,
    grid: Grid | None = None,
    dims: tuple[str, str] = ("person", "item"),
    **item_parameters: TensorLike,
) -> Tensor:
    """Add `data` to the `pm.Model` in context as an observed variable, with normal abilities integrated out.

    Parameters
    ----------
    name : str
        The name of the variable in the PyMC model.
    data : Responses
        Sampling weights that it declares multiply the persons' log-probabilities.
    family : str, Family or mapping
        The item response function, as in `IRT`. Its linear predictor is slope·θ + intercept.
    mean, sd : tensor
        The mean and SD of ability: each a scalar, or a vector by group or by person.
    groups : name, list of names or glob, optional
        Person columns. The groups are in the order of ``data.grouping(groups)[1]``.
    grid : Grid, optional
        Fixed quadrature nodes. By default, the nodes follow `mean`, `sd` and the slopes in each draw.
    dims : pair of str
        The dimensions of the persons and the items, which are added to the model if it lacks them.
    **item_parameters : tensor
        Named as in `Fit.items`. Each is a scalar, a vector by item, or a matrix by group and item.
        `difficulty` can replace `intercept`. Polytomous items take ``step1``, ``step2``, ..., or `steps` with
        the step as a further, last axis. Other numbered parameters can be stacked likewise.

    Returns
    -------
    TensorVariable
        The scores by person and item, with -1 for a missing response. It has one log-probability per person.

    See Also
    --------
    CustomModel : Fit and analyse such a model.
    marginal_likelihood : Supply any curves and any distribution of ability.

    Examples
    --------
    >>> import pymc as pm
    >>> data = birt.datasets.load("lsat")
    >>> with pm.Model(coords={"item": data.item_ids}) as pymc_model:
    ...     slope = pm.LogNormal("slope", 0, pm.HalfNormal("slope_sd", 0.5), dims="item")
    ...     intercept = pm.Normal("intercept", 0, 2, dims="item")
    ...     responses = birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    >>> pymc_model.observed_RVs
    [responses]
    """
    if not isinstance(name, str):
        raise ModelError(f"The first argument of ItemResponses must be a name, not {type(name).__name__}.")
    subject, pymc_model = f"ItemResponses {name!r}", pm.Model.get_context(error_if_none=False)
    if pymc_model is None:
        raise ModelError(f"{subject} must be created inside `with pm.Model():`.")
    if not (grid is None or isinstance(grid, Grid)):
        raise ModelError(f"{subject}: `grid` must be like birt.Grid(-6, 6, 61), not {grid!r}.")
    families = assign_families(family, validate_responses(data).item_ids, None)
    check_families(families, data)
    design = PersonDesign.from_responses(data, groups, None)
    item, person, group = ("item", data.item_ids), ("person", data.person_ids), ("group", design.labels)
    by_group: list[Axes] = [] if groups is None else [[group]]
    tensors = convert_arguments(subject, item_parameters, [data.item_ids, design.labels])
    moments = convert_arguments(subject, {"mean": mean, "sd": sd}, [design.labels, data.person_ids])
    levels: list[Level] = []
    for key, tensor in moments.items():
        axes = match_axes(subject, key, tensor, [[], *by_group, [person]])
        levels.append(
            "scalar" if tensor.type.shape in ((), (1,)) else "group" if axes[0] is group else "person"
        )
    tensors = _unstack_categories(subject, tensors, families, data.max_score)
    options: list[Axes] = [[], [item], *([*axes, item] for axes in by_group)]
    is_by_group = 2 in [len(match_axes(subject, key, tensor, options)) for key, tensor in tensors.items()]
    for dim, (axis, labels) in zip(dims, (person, item), strict=True):
        _check_dimension(subject, pymc_model, dim, axis, labels)
    law = ItemResponsesLaw(name, data, families, design, (levels[0], levels[1]), is_by_group, grid)
    columns = _build_columns(subject, tensors, families, data.max_score)
    shape = (law.copy_count, data.n_items) if is_by_group else (data.n_items,)
    vectors = [pt.broadcast_to(columns[key], shape).ravel() for key in law.column_names]
    return law.add_variable([*vectors, *map(pt.atleast_1d, moments.values())], dims)


def _check_dimension(subject: str, pymc_model: pm.Model, dim: str, axis: str, labels: pd.Index) -> None:
    if dim not in pymc_model.coords:
        return
    if (coords := pymc_model.coords[dim]) is None:
        actual = pd.RangeIndex(int(pymc_model.dim_lengths[dim].eval(mode="FAST_COMPILE")))
        is_equal = len(actual) == len(labels)
    else:
        actual = normalize_labels(list(coords))
        is_equal = actual.tolist() == labels.tolist()
    if not is_equal:
        raise ModelError(
            f"{subject} {describe_label_mismatch(dim, actual, axis, labels)} If that dimension has another "
            "meaning, pass other names in `dims`."
        )


def _unstack_categories(
    subject: str, tensors: Mapping[str, Tensor], families: Sequence[Family], max_score: np.ndarray
) -> dict[str, Tensor]:
    """Split `steps` and similar arguments into numbered columns, and check that every name is known."""
    known = list(get_fixable_columns(families, max_score))
    columns: dict[str, Tensor] = {}
    stems = {name for family in set(families) for name in family.category_axes}
    stacked = {stem: [key for key in known if key.rstrip(digits) == stem] for stem in stems}
    stacked |= {"steps": steps} if (steps := list(filter(is_step, known))) else {}
    for name, tensor in tensors.items():
        if name in stacked and name not in known:
            if tensor.type.shape[-1:] != (len(stacked[name]),):
                raise ModelError(
                    f"{subject}: `{name}` has the shape {tensor.type.shape}. Its last axis must have the "
                    f"length {len(stacked[name])}, for {format_labels(stacked[name])}."
                )
            parts = {key: tensor[..., k] for k, key in enumerate(stacked[name])}
        elif name in known:
            parts = {name: tensor}
        else:
            raise ModelError(
                f"{subject}: the family has no parameter `{name}`. {suggest_name(name, [*known, *stacked])}"
            )
        if repeated := [key for key in parts if key in columns]:
            raise ModelError(f"{subject}: {format_labels(repeated)} is given twice.")
        columns |= parts
    return columns


def _build_columns(
    subject: str, tensors: Mapping[str, Tensor], families: Sequence[Family], max_score: np.ndarray
) -> dict[str, Tensor]:
    """Return the families' parameter columns, converting difficulties and steps to intercepts and gaps."""
    columns, masks = dict(tensors), get_parameter_columns(families, max_score)
    if all(family.unit_slope for family in families):
        columns.setdefault("slope", pt.constant(1.0, dtype="float64"))
    steps = [name for name in tensors if is_step(name)]
    locations = [*filter(tensors.__contains__, ("intercept", "difficulty")), *steps[:1]]
    if len(locations) > 1 or (steps and any(map(is_gap, tensors))):
        names = [*locations, *filter(is_gap, tensors)]
        raise ModelError(f"{subject}: {format_labels(names)} determine the same locations. Give only one.")
    required = [name for name in masks if not (locations and name == "intercept") and not is_gap(name)]
    step_names = list_step_columns(max_score[masks["intercept"]].max()) if "intercept" in masks else []
    if steps:
        required += step_names
    elif missing_gaps := [name for name in masks if is_gap(name) and name not in columns]:
        raise ModelError(
            f"{subject} has polytomous items, so it needs `steps`, or {format_labels(missing_gaps)} with "
            "`difficulty` or `intercept`."
        )
    if missing := [name for name in required if name not in columns]:
        raise ModelError(f"{subject} needs the parameters {format_labels(missing)}.")
    if steps:
        columns |= build_location_columns(columns["slope"], [columns[name] for name in step_names], max_score)
    elif "difficulty" in columns:
        columns["intercept"] = -columns["slope"] * columns["difficulty"]
    return columns
