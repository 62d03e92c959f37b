"""The default priors of items that are so many that independent priors would set the origin and the unit."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesirt.measurement.factor_loadings import FactorLoadings
from bayesirt.measurement.model import MeasurementModel
from bayesirt.parameters import Independent, Prior
from bayesirt.parameters.ability_levels import (
    SLOPE_NAMES,
    AbilityScaledPrior,
    LocatedPrior,
    LocationScalePrior,
)
from bayesirt.parameters.levels import MIN_SLOPE_COUNT
from bayesirt.parameters.slope_layout import SlopeLayout
from bayesirt.parameters.specs import PARAMETER_SPECS
from bayesirt.parameters.variables import SCALAR_LABELS


def add_invariant_priors(
    measurement: MeasurementModel, factors: pd.Index | None, given_names: Collection[str]
) -> MeasurementModel:
    """Give the priors a learned location and scale on each of `factors`, or on one ability if that is None.

    The parameters in `given_names` keep the user's priors.
    """
    curves, loadings = measurement.virtual_items, measurement.loadings
    layout, abilities = SlopeLayout.from_main_mask(np.ones((len(curves.labels), 1))), SCALAR_LABELS
    further: Independent | None = None
    if factors is not None:
        assert isinstance(loadings, FactorLoadings)
        layout, abilities, further = (
            loadings.slope_layout,
            factors.rename("prior_factor"),
            loadings.further_slopes,
        )
    priors, defaults = dict(curves.priors), _get_default_priors(measurement)

    prior_class = LocationScalePrior if "guessing" in defaults else LocatedPrior
    for name in defaults.keys() & SLOPE_NAMES.keys() - {*given_names}:
        priors[name] = prior_class(defaults[name], abilities, layout, further.name if further else "")

    slope_names = {*SLOPE_NAMES.values(), *([further.name] if further else [])}
    slope_count = sum(p.free_count for p in curves.parameters if p.name in slope_names and not p.is_common)
    if slope_count >= MIN_SLOPE_COUNT and slope_names.isdisjoint(given_names):
        # A slope that several factors share follows the unit of the first.
        mask = np.eye(len(abilities))[layout.main_mask.argmax(axis=1)]
        for name in defaults.keys() & slope_names:
            priors[name] = AbilityScaledPrior(name, defaults[name], abilities, mask)
        if further:
            assert isinstance(loadings, FactorLoadings)
            mask = np.eye(len(abilities))[loadings.further_indices[1]]
            prior = AbilityScaledPrior(further.name, further.spec.prior, abilities, mask)
            loadings = replace(loadings, further_slopes=replace(further, prior=prior))
    return replace(measurement, virtual_items=replace(curves, priors=priors), loadings=loadings)


def _get_default_priors(measurement: MeasurementModel) -> dict[str, Prior]:
    """Return the usual prior of each item parameter, except that of an intercept without a slope."""
    families = dict.fromkeys(measurement.virtual_items.families)
    defaults = {
        name: PARAMETER_SPECS.get(name, family.kind(name)).prior
        for family in families
        for name in family.parameters
    }
    for name, slope_name in SLOPE_NAMES.items():
        if any(name in family.parameters and slope_name not in family.parameters for family in families):
            del defaults[name]
    return defaults
