"""An IRT model restricted to a subset of its items and persons, as `screen` refits it."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.formulas import FormulaDesign
from bayesirt.formulas.design import ITEM, PERSON_PARAMETERS, FixedTerm, RandomTerm
from bayesirt.measurement import Anchors
from bayesirt.models.anchors import validate_anchors
from bayesirt.models.irt import IRT
from bayesirt.models.item_model import ItemModel
from bayesirt.results import Fit


def validate_restrictable_model(model: object) -> IRT:
    if not isinstance(model, IRT):
        raise ModelError(
            f'`screen` takes a model that it can refit, such as birt.IRT(data, "Rasch"), not '
            f"{type(model).__name__}."
        )
    return model


def restrict_model(model: IRT, data: Responses, anchors: Anchors | None) -> IRT:
    """Return `model` restricted to the items and persons of `data`, with `anchors` replacing its anchors."""
    return model.replace(**restrict_arguments(model, data, anchors))


def restrict_arguments(model: ItemModel, data: Responses, anchors: Anchors | None) -> dict[str, Any]:
    """Return the arguments of `model` that depend on its items, for those of `data`."""
    item_indices, curves = model.data.item_ids.get_indexer(data.item_ids), model._item_curves
    if anchors is not None:
        if not len(rows := np.flatnonzero(anchors.table.index.isin(data.item_ids))):
            raise ModelError(
                "Every anchor misfits, so none remains to identify the scale. Screen without `anchors`."
            )
        anchors = Anchors(
            anchors.table.iloc[rows],
            anchors.families and [anchors.families[k] for k in rows.tolist()],
            anchors.draws and {name: draws[:, rows] for name, draws in anchors.draws.items()},
        )
    anchor_labels = [label for source in (model.anchors, anchors) if source for label in source.table.index]
    fixed_item_values = {
        name: np.where(data.item_ids.isin(anchor_labels), np.nan, values[item_indices])
        for name, values in curves.fixed_values.items()
    }
    families = [curves.declared_families[k] for k in item_indices]
    absent_names = {name for family in curves.families for name in family.parameters} - {
        name for k in item_indices for name in curves.families[k].parameters
    }
    return {
        "data": data,
        "family": dict(zip(data.item_ids, families, strict=True)),
        "fixed": {name: value for name, value in model.fixed.items() if name not in model._fixable_items}
        | {name: values for name, values in fixed_item_values.items() if not np.isnan(values).all()},
        "priors": {
            name: prior
            if name in ("mean", "sd")
            else prior.select_labels(model.data.item_ids, item_indices, data.item_ids)
            for name, prior in model.priors.items()
            if name not in absent_names
        },
        "monotone": model.monotone and any(family.monotone for family in families),
        "anchors": anchors,
        # The levels of the terms and the virtual items follow the data.
        "formula": model.formula and model.formula.formulas,
        "free_by_group": model.free_by_group
        and {
            name: {group: [i for i in items if i in data.item_ids] for group, items in by_group.items()}
            for name, by_group in model.free_by_group.items()
        },
    }


def build_scoring_model(model: IRT, data: Responses, calibration: Fit, is_reversed: np.ndarray) -> IRT:
    """Return the model of `data` with the items and the population of `calibration` fixed.

    `is_reversed` marks the reverse-keyed items. Those that `calibration` lacks get a free slope.
    """
    arguments = restrict_arguments(model, data, validate_anchors(calibration, data))
    is_reversed = is_reversed & ~data.item_ids.isin(calibration.data.item_ids)
    # Under a slope that it shares with the other items, a reversed item would bias the ability estimates.
    arguments["family"] = {
        item: ("GPCM" if max_score > 1 else "2PL")
        if is_item_reversed and (family.unit_slope or "slope" in family.common)
        else family
        for (item, family), max_score, is_item_reversed in zip(
            arguments["family"].items(), data.max_score, is_reversed, strict=True
        )
    }
    arguments["fixed"] = _get_population_values(calibration) | {
        name: np.where(is_reversed, np.nan, values)
        for name, values in arguments["fixed"].items()
        if name in model._fixable_items
    }
    if model.formula is not None and model.formula.has_item_formula:
        arguments["formula"] = _replace_item_level_terms(restrict_model(model, data, model.anchors))
        # The other priors name terms that may have been removed.
        names = {name for family in model.curves.families for name in family.parameters}
        arguments["priors"] = {name: prior for name, prior in arguments["priors"].items() if name in names}
    return model.replace(**arguments)


def _get_population_values(fit: Fit) -> dict[str, dict[Any, float]]:
    """Return the estimates of the distribution of ability, in the form of `fixed`."""
    model, person_targets = fit.model, ("mean", "sd")
    sd_names = [term.sd.name for term in model.effects.random_terms if term.target in person_targets]
    values = {
        name: dict(zip(model.get_labels(name), fit.point[name], strict=True))
        for name in [*model.distribution.parameters, *sd_names]
    }
    for term in model.effects.fixed_terms:
        if term.target in person_targets:
            labels = term.coefficients.labels
            estimates = fit.point["coefficient"][model.get_labels("coefficient").get_indexer(labels)]
            values.setdefault("coefficient", {}).update(zip(labels, estimates, strict=True))
    return values


def _replace_item_level_terms(model: IRT) -> FormulaDesign:
    """Return the design with the term `item` in place of the terms that are constant within each item."""
    design = model.formula
    assert design is not None
    facets = set(design.split.columns if design.split else ())

    def is_kept(term: FixedTerm | RandomTerm) -> bool:
        columns = {*term.coding.columns, *(term.factor if isinstance(term, RandomTerm) else ())}
        return term.parameter in PERSON_PARAMETERS or bool(columns & facets)

    fixed_terms, random_terms = (
        [*filter(is_kept, design.fixed_terms)],
        [*filter(is_kept, design.random_terms)],
    )
    formulas = []
    for parameter, text in zip(design.parameters, design.formulas, strict=True):
        terms = [term.coding.name for term in fixed_terms if term.parameter == parameter]
        terms += [
            f"({f'0 + {term.coding.name}' if term.coding.columns else 1} | {':'.join(map(str, term.factor))})"
            for term in random_terms
            if term.parameter == parameter
        ]
        right_side = " + ".join(dict.fromkeys([ITEM, *terms]))
        formulas.append(text if parameter in PERSON_PARAMETERS else f"{parameter} ~ {right_side}")
    item_parameters = [name for name in design.parameters if name not in PERSON_PARAMETERS]
    return replace(
        design,
        formulas=formulas,
        item_parameters=item_parameters,
        fixed_terms=fixed_terms,
        random_terms=random_terms,
    )
