"""Disclosure control for ``Fit.save(persons=False)``: no saved estimate reveals one person's result."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg

from bayesirt.core import SpecifiedModel
from bayesirt.core.data_items import get_item_split
from bayesirt.core.labelled_draws import PARAMETER_GROUPS, select_hyperparameters, select_variables
from bayesirt.data import Cells, Responses
from bayesirt.design_matrix import PredictorCoding
from bayesirt.errors import format_labels
from bayesirt.formulas import FormulaDesign
from bayesirt.formulas.design import PERSON_PARAMETERS
from bayesirt.labels import normalize_labels
from bayesirt.latent import ModelData, PersonDesign
from bayesirt.latent.growth import GROWTH_SPECS
from bayesirt.parameters.correlations import Correlations
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.quadrature import Quadrature
from bayesirt.quadrature.grid import choose_ability_grid
from bayesirt.results.cell_sizes import (
    MIN_CELL_SIZE,
    check_cell_sizes,
    check_formula_cells,
    check_split_cells,
    compute_ability_weights,
    count_cell_persons,
    raise_disclosure_error,
)
from bayesirt.results.draws import ModelDraws

#: The largest share of a person's fitted mean that their own ability may contribute.
MAX_LEVERAGE = 0.5
_INITIAL_GRID_SPACING = 0.5


def remove_persons(fit: ModelDraws) -> ModelDraws:
    """Return the calibration without persons, schools, small groups, rare levels and user-added variables."""
    model, data = fit.model, fit.data
    layout, is_retained = model.settings.get("layout"), model.model_data.weight > 0
    design = model.settings.get("formula")
    design = design and _integrate_clusters(design)
    # A loaded calibration has no persons to count.
    if data.n_persons:
        check_cell_sizes(fit)
        distribution = model.distribution
        columns = [
            *distribution.group_columns,
            *distribution.cluster_columns,
            *distribution.predictor_columns,
        ]
        if layout is None and columns:
            raise_disclosure_error(
                f"the rare values of {format_labels(columns)} cannot be omitted from this model",
                "Leave these columns out",
            )
        if design is not None:
            check_formula_cells(model, design)
        elif split := get_item_split(model):
            check_split_cells(model, split.person_columns)
        if layout is not None:
            layout, is_retained = _suppress_small_cells(model, layout)
    if layout is not None and model.distribution.cluster_columns and design is None:
        layout = replace(layout, groups=[])
    reduced = _build_model(model, layout, design)
    calibration = ModelDraws(reduced, _select_groups(fit, reduced))
    if data.n_persons:
        model_data = reduced.get_model_data(data.select(persons=is_retained))
        for index, weight in enumerate(compute_ability_weights(reduced, model_data)):
            _check_leverage(model_data, index, weight)
        is_changed = layout != model.settings.get("layout") or bool(model.distribution.cluster_columns)
        is_changed |= model.distribution.has_person_moments
        if not model.is_quadrature_fixed and is_changed:
            # The fit's grid ends a fixed number of SDs from the most extreme group or school mean.
            integrand = reduced.build_integrand(calibration.point, model_data)
            if model.measurement.loadings.is_unidimensional:
                rule: Quadrature = choose_ability_grid(integrand, _INITIAL_GRID_SPACING)
            else:
                rule = reduced.quadrature.refine_nodes(integrand)
            calibration.idata.attrs.update(rule.to_attributes())
    return calibration


def _integrate_clusters(design: FormulaDesign) -> FormulaDesign:
    """Return `design` without the levels of the random effects on the persons, unless items have them too."""
    item_factors = [
        set(term.factor) for term in design.random_terms if term.parameter not in PERSON_PARAMETERS
    ]
    terms = [
        term if set(term.factor) in item_factors else replace(term, levels=[]) for term in design.random_terms
    ]
    return replace(design, random_terms=terms)


def _suppress_small_cells(model: SpecifiedModel, layout: PersonDesign) -> tuple[PersonDesign, np.ndarray]:
    """The layout without small groups and rare levels, and a mask of the persons who are in neither."""
    has_weight = model.model_data.weight > 0
    predictors, is_retained = _suppress_rare_levels(model, layout.predictors, has_weight)
    groups = layout.groups
    if model.distribution.group_columns:
        codes = layout.encode_groups(model.data)
        is_large = count_cell_persons(model, codes, len(groups)) >= MIN_CELL_SIZE
        is_fixed = ~model.distribution.get_moment_parameter("mean").is_free.reshape(len(groups), -1)
        if (is_fixed := (is_fixed & ~is_fixed[is_large].any(axis=0)).any(axis=1)).any():
            raise_disclosure_error(
                f"the groups {format_labels(layout.labels[is_fixed])} have fewer than {MIN_CELL_SIZE} "
                "persons, and the other means are relative to theirs",
                "Choose a larger `reference` or merge small groups,",
            )
        groups, is_retained = layout.labels[is_large].tolist(), is_retained & is_large[codes]
    if not is_retained.any():
        raise_disclosure_error("every person is in a small group or a rare level", "Merge these")
    return replace(layout, groups=groups, predictors=predictors), is_retained


def _suppress_rare_levels(
    model: SpecifiedModel, coding: PredictorCoding, has_weight: np.ndarray
) -> tuple[PredictorCoding, np.ndarray]:
    """The coding without rare levels, and a mask of the persons in none. A 0/1 column has two levels."""
    columns, all_levels, is_term_kept, is_retained = [], [], [], has_weight.copy()
    for name, levels in zip(coding.columns, coding.levels, strict=True):
        column, is_common = model.data.persons[name], np.ones(2, bool)
        if levels is not None or column.astype(float).isin([0, 1]).all():
            labels = pd.Index([0, 1] if levels is None else levels)
            codes = labels.get_indexer(column.astype(int) if levels is None else normalize_labels(column))
            is_common = count_cell_persons(model, codes, len(labels)) >= MIN_CELL_SIZE
            # The other coefficients are contrasts with the first level, and class shares average all levels.
            if not is_common[0] or (len(model.distribution.class_labels) and not is_common.all()):
                raise_disclosure_error(
                    f"the values {format_labels(labels[~is_common])} of the predictor "
                    f"{format_labels([name])} have fewer than {MIN_CELL_SIZE} persons",
                    "Merge them with other values",
                )
            is_retained &= is_common[codes]
            levels = levels and labels[is_common].tolist()
        is_term_kept += is_common[1:].tolist()
        if is_common[1:].any():
            columns.append(name)
            all_levels.append(levels)
    centre, scale = (np.compress(is_term_kept, values).tolist() for values in (coding.centre, coding.scale))
    return PredictorCoding(columns, all_levels, centre, scale), is_retained


def _check_leverage(model_data: ModelData, ability_index: int, weight: np.ndarray) -> None:
    """Outlying predictor values or weights can isolate one person in cells of any size."""
    covariates = model_data.covariates
    designs = [x[ability_index :: x.shape[0] // len(covariates.group)] for x in covariates.designs.values()]
    blocks = [design[:, np.unique(design.indices)].toarray() for design in designs]
    matrix = np.hstack([np.empty((len(covariates.group), 0)), *blocks])
    pattern_weight = np.bincount(covariates.codes, weight, len(covariates.group))
    group_weight = np.maximum(np.bincount(covariates.group, pattern_weight), 1e-300)[covariates.group]
    group_sums = pd.DataFrame(matrix * pattern_weight[:, None]).groupby(covariates.group).transform("sum")
    centred = matrix - group_sums.to_numpy() / group_weight[:, None]
    precision = linalg.pinvh((centred.T * pattern_weight) @ centred)
    leverage = weight * (1 / group_weight + np.sum(centred @ precision * centred, axis=1))[covariates.codes]
    if (is_isolated := leverage > MAX_LEVERAGE).any():
        raise_disclosure_error(
            "the predictors or weights isolate the persons "
            f"{format_labels(model_data.data.person_ids[is_isolated])} (leverage up to {leverage.max():.2f}, "
            f"maximum {MAX_LEVERAGE})",
            "Trim the outlying values or omit these persons,",
        )


def _build_model(
    model: SpecifiedModel, layout: PersonDesign | None, design: FormulaDesign | None
) -> SpecifiedModel:
    """The model without persons under `layout`, with no setting that names a suppressed label."""
    settings = model.get_resolved_settings()
    fixed, priors, person_columns = dict(settings["fixed"]), dict(settings["priors"]), []
    if layout is not None:
        original, settings["layout"] = settings["layout"], layout
        person_columns = list(dict.fromkeys([*layout.columns, *layout.predictors.columns]))
        fixed.pop("school_effect", None)
        if 0 < len(layout.groups) < len(original.groups):
            is_kept = original.labels.isin(layout.groups)
            parameters = model.distribution.parameters
            for name in parameters.keys() & {"mean", "sd", "correlation", "loading", *GROWTH_SPECS}:
                labels, parameter = parameters[name].labels, parameters[name]
                mask = is_kept.repeat(len(labels) // len(is_kept))
                # The parameter holds a fixed correlation r as (1 + r)/2.
                values = parameter.fixed_values
                values = 2 * values - 1 if isinstance(parameter, Correlations) else values
                fixed[name] = values[mask].tolist()
                if name in priors:
                    priors[name] = priors[name].select_labels(labels, mask, labels[mask])
            settings["reference"] = None
        if len(dropped := original.predictors.labels.difference(layout.predictors.labels)):
            labels = model.get_labels("coefficient")
            values = broadcast_to_labels("coefficient", fixed.get("coefficient"), labels, "predictor")
            for term in model.effects.fixed_terms:
                # With several abilities, each label has its dimension as a prefix.
                if term.coding is original.predictors:
                    dropped = dropped.append(term.coefficients.labels[term.coding.labels.isin(dropped)])
            fixed["coefficient"] = values[~labels.isin(dropped)].tolist()
            if not fixed["coefficient"]:
                del fixed["coefficient"]
                priors.pop("coefficient", None)
    response_columns = None
    if design is not None:
        settings["formula"] = design
        person_columns += [name for name in model.person_columns if name not in person_columns]
        if split := get_item_split(model):
            response_columns = pd.DataFrame(columns=list(split.response_columns), index=pd.RangeIndex(0))
    cells = Cells(np.zeros(1, int), np.empty(0, int), np.empty(0, int))
    persons = pd.DataFrame(columns=person_columns, index=pd.RangeIndex(0))
    data = Responses(cells, persons, model.data.items, model.data.credit, response_columns=response_columns)
    settings.update(data=data, fixed=fixed, priors=priors)
    return model.replace(**settings)


def _select_groups(fit: ModelDraws, reduced: SpecifiedModel) -> xr.DataTree:
    """The variables and labels that `reduced` has, without anything that the user added to `fit.idata`."""
    groups = {}
    for group in filter(fit.idata.__contains__, PARAMETER_GROUPS):
        variables = select_variables(fit.model, fit.idata, group)
        variables |= select_hyperparameters(fit.model, fit.idata, group)
        names = [name for name in variables if name in reduced.posterior_variables]
        groups[group] = reduced.to_dataset(
            {
                n: variables[n].to_numpy()[..., fit.model.get_labels(n).isin(reduced.get_labels(n))]
                for n in names
            }
        )
    if "sample_stats" in fit.idata:
        statistics = fit.idata["sample_stats"].to_dataset().reset_coords(drop=True).drop_attrs()
        groups["sample_stats"] = statistics.drop_dims(set(statistics.dims) - {"chain", "draw"})
    attrs: dict[Any, Any] = {name: v for name, v in fit.idata.attrs.items() if isinstance(v, Real)}
    attrs |= {"method": fit.method, "weighted": int(fit.weighted), **fit.quadrature.to_attributes()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
