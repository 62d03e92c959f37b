"""Properties of a model's parts that several analyses require."""

from bayesirt.core.model import LatentVariableModel
from bayesirt.errors import ModelError, format_labels


def is_single_level(model: LatentVariableModel) -> bool:
    """Return whether `model` has one ability, one curve per item, and random effects only from formulas."""
    measurement, effects = model.measurement, model.effects
    has_curves = measurement.item_map.has_one_curve and measurement.loadings.is_unidimensional
    has_classes = bool(len(model.distribution.class_labels))
    return has_curves and not has_classes and (effects.is_general or not effects.random_terms)


def check_ordered_scores(model: LatentVariableModel, analysis: str) -> None:
    """Raise if `model` has nominal items. `analysis` names what needs ordered scores, such as "`q3`"."""
    curves = model.measurement.virtual_items
    if curves.is_nominal.any():
        items = format_labels(curves.labels[curves.is_nominal])
        raise ModelError(
            f"{analysis} needs ordered scores, but the items {items} are nominal. Leave them out of the "
            'model, or score them in order and use a family such as "GPCM".'
        )
