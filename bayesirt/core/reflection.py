"""Reversing the ability scale, which leaves the likelihood unchanged."""

from collections.abc import Mapping, Sequence

import numpy as np

from bayesirt.measurement.columns import is_slope
from bayesirt.parameters import Independent, ReportedVariable, Values

# So that one extreme slope does not decide the direction.
_MAX_SLOPE = 3


def is_reflectable(variables: Mapping[str, ReportedVariable], parameters: Sequence[Independent]) -> bool:
    """Return whether only the default priors determine the direction of the scale."""
    return any(map(is_slope, variables)) and all(parameter.is_symmetric for parameter in parameters)


def reflect_draws(
    variables: Mapping[str, ReportedVariable], draws: Values, reference: Values | None
) -> Values:
    """Reflect the draws whose slopes oppose those of `reference`, or are mostly negative if that is None."""
    # The codes of nominal categories may be arbitrary, so any other items define the convention.
    names = ["slope"] if reference is None and "slope" in draws else list(filter(is_slope, draws))
    slope = _concatenate_slopes(draws, names)
    agreement = (
        np.clip(slope, -_MAX_SLOPE, _MAX_SLOPE).sum(axis=-1)
        if reference is None
        else slope @ _concatenate_slopes(reference, names)
    )
    if not np.any(is_reversed := agreement < 0):
        return draws
    points = {name: variables[name].reflection_point for name in draws}
    return {
        name: np.where(is_reversed[..., None] & ~np.isnan(points[name]), 2 * points[name] - values, values)
        for name, values in draws.items()
    }


def _concatenate_slopes(values: Values, names: Sequence[str]) -> np.ndarray:
    return np.nan_to_num(np.concatenate([values[name] for name in names], axis=-1))
