"""Measurement invariance across a model's groups."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import Seed
from bayesirt.core.data_items import get_item_indices
from bayesirt.core.model import LatentVariableModel
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.comparison import compare
from bayesirt.diagnostics.noninvariant_items import select_items_to_free
from bayesirt.errors import ModelError, format_labels
from bayesirt.formulas.design import PERSON_PARAMETERS
from bayesirt.measurement.columns import get_parameter_name, is_gap
from bayesirt.models import IRT, Multidimensional
from bayesirt.models.item_model import ItemModel
from bayesirt.models.multidimensional.marginals import has_simple_structure
from bayesirt.results import Fit
from bayesirt.scoring.by_dimension import analyse_dimensions, is_multidimensional

#: The free items by parameter and group, in the format in which `IRT` stores `free_by_group`.
type FreeItems = dict[str, dict[Any, list[Any]]]


def compare_invariance_levels(
    model: IRT | Multidimensional,
    *,
    method: str = "nuts",
    seed: Seed = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> pd.DataFrame:
    """Test measurement invariance across groups, and find the items that violate it.

    This fits the configural, metric and scalar models, and ranks them with `compare`. The scalar model is
    `model`, in which the groups share all item parameters. The metric model frees the items' locations by
    group, with equal means of ability. The configural model frees all item parameters, with equal means and
    SDs. Where no item has its own slope, as under "Rasch", the last two coincide and only "configural" is
    listed.

    Parameters
    ----------
    model : IRT or Multidimensional
        A model with `groups`. Parameters in its `free_by_group` are free at every level.
    method : {"nuts", "advi", "map", "ml"}
        The estimation method, as in `IRT.fit`.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    progressbar : bool
        Whether to show a progress bar.
    **sampler_options
        As in `IRT.fit`.

    Returns
    -------
    DataFrame
        As `compare` returns it, with the rows "configural", "metric" and "scalar", best first.
        ``attrs["items_to_free"]`` is a table by (``parameter``, ``group``, ``item``) of the slopes and
        difficulties with DIF, and ``attrs["free_by_group"]`` is the argument that frees them. With several
        abilities, each dimension is searched separately, and that table has the column ``dimension``.

    Raises
    ------
    ModelError
        If `model` has no groups, or has anchors, fixed item locations, an item formula, nominal items,
        cross-loadings or a general factor.

    See Also
    --------
    dif : The size of each item's difference.
    compare : The columns of the table.

    References
    ----------
    Meredith, W. (1993). Measurement invariance, factor analysis and factorial invariance. *Psychometrika*,
    58, 525-543.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("fims"), "Rasch", groups="country")
    >>> birt.compare_invariance_levels(model, method="ml", seed=1)[["n_parameters", "aic"]].round(1)
                n_parameters      aic
    model
    configural          30.0  91845.2
    scalar              17.0  93306.9
    """
    _check_model(model)
    rng = np.random.default_rng(seed)
    fits = {
        name: variant.fit(method, seed=rng, progressbar=progressbar, **sampler_options)
        for name, variant in _build_variants(model).items()
    }
    table = compare(fits, progressbar=progressbar)

    def select_items(fit: Fit) -> pd.DataFrame:
        return select_items_to_free(fit, _find_item_specific_slopes(fit.model), rng, progressbar)

    scalar = fits["scalar"]
    if is_multidimensional(scalar):
        items = analyse_dimensions(select_items, scalar).reset_index("dimension")
    else:
        items = select_items(scalar)
    additions: FreeItems = {}
    for parameter, group, item in items.index:
        # If the slopes differ, equal intercepts only make the curves cross at the arbitrary origin θ = 0.
        for name in dict.fromkeys([parameter, "difficulty"]):
            additions.setdefault(name, {}).setdefault(group, []).append(item)
    table.attrs |= {"items_to_free": items, "free_by_group": _merge_free_items(model, additions)}
    return table


def _check_model(model: ItemModel) -> None:
    if "free_by_group" not in getattr(model, "settings", ()):
        raise ModelError(
            '`compare_invariance_levels` takes a model such as birt.IRT(data, "2PL", groups="country"), not '
            f"{type(model).__name__}."
        )
    if len(model.layout.groups) < 2:
        raise ModelError("`compare_invariance_levels` needs a model with `groups`, and at least two of them.")
    check_ordered_scores(model, "`compare_invariance_levels`")
    if model.formula is not None and model.formula.has_item_formula:
        names = [name for name in model.formula.parameters if name not in PERSON_PARAMETERS]
        raise ModelError(
            f"The invariance levels free each item's own values, but {format_labels(names)} has a formula. "
            "Omit it, or `compare` fits with and without an interaction with the groups."
        )
    curves = model.measurement.virtual_items
    if not model.measurement.loadings.is_unidimensional and not has_simple_structure(model):
        raise ModelError(
            "The search for noninvariant items needs one ability for each item, without cross-loadings or a "
            "general factor. Use birt.compare on fits with and without `free_by_group`."
        )
    if not all({"slope", "intercept"} <= set(family.parameters) for family in set(curves.families)):
        raise ModelError("The invariance levels need families with a `slope` and an `intercept`.")
    if model.anchors is not None or not curves.is_free["intercept"].all():
        raise ModelError(
            "The configural model gives each group its own scale, so `anchors` or `fixed` cannot fix item "
            "locations. Omit them, or check the anchors with birt.dif(fit, by)."
        )


def _build_variants(model: ItemModel) -> dict[str, ItemModel]:
    curves, has_own_slope = model.measurement.virtual_items, _find_item_specific_slopes(model)
    is_free: dict[str, np.ndarray] = {}
    for column, mask in curves.is_free.items():
        name = get_parameter_name(column, curves.families)
        is_free[name] = is_free.get(name, False) | mask
    # A common slope for each group is equivalent to its free SD.
    is_free["slope"] = has_own_slope
    locations = [name for name in is_free if name == "intercept" or is_gap(name)]

    def build_variant(names: Collection[str], has_equal_sd: np.ndarray) -> ItemModel:
        additions = {
            name: dict.fromkeys(model.layout.groups, _list_items(model, is_free[name])) for name in names
        }
        fixed = {"mean": _fill_free_values(model, "mean", np.True_)}
        fixed |= {"sd": _fill_free_values(model, "sd", has_equal_sd)} if has_equal_sd.any() else {}
        return model.replace(free_by_group=_merge_free_items(model, additions), fixed=model.fixed | fixed)

    # Any slope that is fixed or common identifies the groups' SDs.
    has_unit = ~has_own_slope @ model.measurement.loadings.get_main_mask(len(has_own_slope))
    variants = {"configural": build_variant(is_free, ~has_unit)}
    if has_own_slope.any():
        variants["metric"] = build_variant(locations, np.zeros(1, bool))
    return variants | {"scalar": model}


def _find_item_specific_slopes(model: LatentVariableModel) -> np.ndarray:
    """Return a mask of the virtual items whose slope is neither fixed nor common."""
    curves = model.measurement.virtual_items
    return curves.is_free["slope"] & np.array(["slope" not in family.common for family in curves.families])


def _list_items(model: ItemModel, mask: np.ndarray) -> list[Any]:
    """Return the items of the data that have a virtual item in `mask`."""
    return model.data.item_ids[np.unique(get_item_indices(model)[mask])].tolist()


def _fill_free_values(model: ItemModel, name: str, ability_mask: np.ndarray | np.bool_) -> list[float]:
    """Return the fixed "mean" or "sd". Free values of `ability_mask` get the reference group's value."""
    values = model.distribution.parameters[name].fixed_values.reshape(len(model.layout.groups), -1)
    reference = pd.DataFrame(values).bfill().iloc[0].fillna(float(name == "sd")).to_numpy()
    return np.where(np.isnan(values) & ability_mask, reference, values).ravel().tolist()


def _merge_free_items(model: ItemModel, additions: FreeItems) -> FreeItems:
    merged: FreeItems = {}
    for source in (model.free_by_group or {}, additions):
        for name, by_group in source.items():
            for group, items in by_group.items():
                if items:
                    known_items = merged.setdefault(name, {}).get(group, [])
                    merged[name][group] = list(dict.fromkeys([*known_items, *items]))
    return merged
