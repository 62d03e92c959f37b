"""The marginal model of one dimension's items, which is unidimensional and has the same draws."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import Label
from bayesirt.core.data_items import get_item_indices
from bayesirt.core.labelled_draws import PARAMETER_GROUPS, select_variables
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.formulas import FormulaDesign
from bayesirt.labels import resolve_date_label
from bayesirt.latent.growth import OCCASION_COEFFICIENT
from bayesirt.models.irt import IRT
from bayesirt.models.longitudinal import Longitudinal
from bayesirt.models.multidimensional.model import Multidimensional
from bayesirt.models.restriction import restrict_arguments
from bayesirt.parameters import FixedEffect, RandomEffect
from bayesirt.quadrature.grid import Grid
from bayesirt.results import Fit, validate_fit

#: By variable of a marginal model, the name of the joint model's variable and the indices in its labels.
type VariableSources = dict[str, tuple[str, np.ndarray | slice]]

_JOINT_ANALYSES = "abilities, reliability, plausible_values, item_fit, person_fit and q3"


class MarginalIRT(IRT):
    """One dimension of a model whose item formulas may need the other dimensions to be identified."""

    def _check_specification(self) -> None:
        pass


def select_dimension(fit: Fit, dimension: Label) -> Fit:
    """Extract one dimension or occasion of a fit, as a unidimensional fit that every analysis accepts.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional` or `Longitudinal`.
    dimension : label
        The dimension or the occasion.

    Returns
    -------
    Fit
        A fit of `IRT`. It has the items that measure only `dimension`, and the draws of their parameters and
        of the dimension's means, SDs and effects. Nothing is estimated again. Its scores use only the
        responses to these items.

    Raises
    ------
    ModelError
        If the items also load on a general factor, or if all items of `dimension` have cross-loadings.

    See Also
    --------
    dimension_scores : Scores that use all dimensions.
    Multidimensional : The model.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> wanting = birt.select_dimension(fit, "want")
    >>> wanting.data.n_items, round(birt.reliability(wanting), 2)
    (12, 0.79)
    """
    joint = _validate_model(validate_fit(fit).model)
    dimensions = joint.distribution.dimensions
    if (dimension := resolve_date_label(dimension, dimensions.tolist())) not in dimensions.tolist():
        raise ModelError(f"The fit has no dimension {dimension!r}. {suggest_name(dimension, dimensions)}")
    index = dimensions.tolist().index(dimension)
    model = joint.get_cached_value((MarginalIRT, index), partial(_build_marginal_model, joint, index))
    sources, groups = _find_variable_sources(joint, model, index), {}
    # A model without groups or effects does not report its means of 0.
    defaults = {} if "mean" in joint.variables else {"mean": np.zeros(1)}
    for group in filter(fit.idata.__contains__, PARAMETER_GROUPS):
        arrays = select_variables(joint, fit.idata, group)
        values = {n: arrays[s].to_numpy()[..., rows] for n, (s, rows) in sources.items() if s in arrays}
        groups[group] = values | ({} if group.startswith("posterior") else defaults)
    varying = model.select_varying_variables(groups["posterior"])
    groups["constant_data"] |= {n: v[0, 0] for n, v in groups["posterior"].items() if n not in varying}
    datasets = {name: model.to_dataset(values) for name, values in (groups | {"posterior": varying}).items()}
    datasets["posterior"] = datasets["posterior"].assign_coords(
        {name: np.arange(fit.idata["posterior"].sizes.get(name, 1)) for name in ("chain", "draw")}
    )
    attrs = {"method": fit.method, "weighted": int(fit.weighted)}
    marginal = Fit(model, xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **datasets}))
    grid = model.quadrature
    assert isinstance(grid, Grid)
    if model.data.n_responses:
        grid = grid.refine_nodes(model.build_integrand(marginal.point))
    marginal.idata.attrs.update(grid.to_attributes())
    return marginal


def has_simple_structure(model: object) -> bool:
    """Return whether `model` has several dimensions, and each item loads on exactly one."""
    return isinstance(model, Multidimensional | Longitudinal) and bool(
        (model.distribution.factor_loadings.factor_mask.sum(axis=1) == 1).all()
        and not model.distribution.general_count
    )


def list_dimension_items(model: object, curve_indices: np.ndarray) -> dict[Label, pd.Index]:
    """Return by dimension the labels of the curves in `curve_indices`. Raise if any has several factors."""
    joint = _validate_model(model)
    assignment = joint.distribution.factor_loadings.assignment
    labels, is_member = assignment.items[curve_indices], assignment.is_member[curve_indices]
    if (is_composite := is_member.sum(axis=1) > 1).any():
        raise ModelError(
            f"This analysis needs one ability for each item, but {format_labels(labels[is_composite])} have "
            "cross-loadings. Pass birt.select_dimension(fit, name), which has the other items of a "
            f"dimension. These analyses include all items: {_JOINT_ANALYSES}."
        )
    masks = zip(assignment.dimensions.tolist(), is_member.T, strict=True)
    return {name: labels[mask] for name, mask in masks if mask.any()}


def _validate_model(model: object) -> Multidimensional | Longitudinal:
    if isinstance(model, Longitudinal):
        return model
    if not isinstance(model, Multidimensional):
        raise ModelError(
            f"Only a Multidimensional model has dimensions to select, not {type(model).__name__}."
        )
    if model.distribution.general_count:
        raise ModelError(
            f"This analysis needs one ability for each item, but under the {model.structure} structure an "
            "item depends on both the general factor and its own dimension. These analyses use their joint "
            f"posterior: {_JOINT_ANALYSES}. For the others, fit fit.model.one_factor()."
        )
    return model


def _build_marginal_model(joint: Multidimensional | Longitudinal, index: int) -> IRT:
    if isinstance(joint, Longitudinal):
        return joint.build_occasion_model(index)
    is_member, distribution = joint._assignment.is_member, joint.distribution
    if not (mask := is_member[:, index] & (is_member.sum(axis=1) == 1)).any():
        raise ModelError(
            f"Every item of the dimension {format_labels(distribution.dimensions[[index]])} has "
            "cross-loadings, so it has no unidimensional model."
        )
    data, anchors = joint.data.select(items=mask), joint.anchors
    has_anchors = anchors is not None and anchors.table.index.isin(data.item_ids).any()
    arguments = restrict_arguments(joint, data, anchors if has_anchors else None)
    item_names = {name for family in arguments["family"].values() for name in family.parameters}
    fixed = {name: values for name, values in arguments["fixed"].items() if name in joint._fixable_items}
    for name in ("mean", "sd"):
        fixed[name] = distribution.parameters[name].fixed_values[index :: is_member.shape[1]].tolist()
    if terms := list(filter(_build_term_filter(index), joint.effects.fixed_terms)):
        fixed["coefficient"] = np.concatenate([t.coefficients.fixed_values / t.scale for t in terms]).tolist()
    arguments |= {
        "fixed": fixed,
        "priors": {name: prior for name, prior in arguments["priors"].items() if name in item_names},
        "formula": joint.formula and _restrict_design(joint.formula, mask),
        "free_by_group": {n: v for n, v in (arguments["free_by_group"] or {}).items() if any(v.values())},
    }
    model_class = MarginalIRT if joint.formula and joint.formula.has_item_formula else IRT
    names = "groups", "reference", "predictors", "layout", "hierarchical_priors"
    return model_class(**{name: joint.settings[name] for name in names}, **arguments)


def _restrict_design(design: FormulaDesign, item_mask: np.ndarray) -> FormulaDesign:
    """Return `design` with the same terms and levels, and only the virtual items of `item_mask`."""
    if (split := design.split) is None:
        return design
    level_count = math.prod(map(len, split.levels))
    item, level = np.divmod(np.array(split.keys), level_count)
    keys = ((item_mask.cumsum() - 1)[item] * level_count + level)[item_mask[item]]
    item_ids = [label for label, is_kept in zip(split.item_ids, item_mask, strict=True) if is_kept]
    return replace(design, split=replace(split, item_ids=item_ids, keys=keys.tolist()))


def _build_term_filter(index: int) -> Callable[[FixedEffect | RandomEffect], bool]:
    return lambda term: term.factor_index in (None, index)


def _find_variable_sources(joint: Multidimensional | Longitudinal, model: IRT, index: int) -> VariableSources:
    is_curve_kept = joint.data.item_ids.isin(model.data.item_ids)[get_item_indices(joint)]
    sources: VariableSources = {name: (name, is_curve_kept) for name in model.measurement.variables}
    sources |= {n: (n, slice(index, None, len(joint.distribution.dimensions))) for n in ("mean", "sd")}
    is_kept, effects = _build_term_filter(index), joint.effects
    if OCCASION_COEFFICIENT in joint.variables:
        count = model.effects.coefficient_count
        sources["coefficient"] = OCCASION_COEFFICIENT, slice(index * count, (index + 1) * count)
    elif model.effects.fixed_terms:
        masks = [np.full(len(term.scale), is_kept(term)) for term in effects.fixed_terms]
        sources["coefficient"] = "coefficient", np.concatenate(masks)
    for term, source in zip(model.effects.random_terms, filter(is_kept, effects.random_terms), strict=True):
        sources |= {term.name: (source.name, slice(None)), term.sd.name: (source.sd.name, slice(None))}
    for block in effects.correlations:
        sources[block.name] = block.name, np.array([is_kept(a) and is_kept(b) for a, b in block.pairs])
    return {name: source for name, source in sources.items() if name in model.variables}
