"""Default priors of many items, which learn a location and a scale for each ability."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesirt.parameters.levels import LEARNED_SHAPES, SCALE_PRIOR, NonCentredPrior, ScaledPrior
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.slope_layout import SlopeLayout
from bayesirt.parameters.specs import PARAMETER_SPECS

#: By each kind of intercept, the slope through which the origin of the scale changes it.
SLOPE_NAMES = {"intercept": "slope", "category_intercept": "category_slope"}


class AbilityScaledPrior(ScaledPrior):
    """All kinds of slope share the hyperparameter "slope_scale", which has a value for each ability."""

    abilities: pd.Index
    #: Labels × abilities: 1 for the ability that each slope multiplies.
    mask: np.ndarray

    def __init__(self, name: str, default: Prior, abilities: pd.Index, mask: np.ndarray) -> None:
        super().__init__(LEARNED_SHAPES.get(name, default), SCALE_PRIOR, True, default)
        vars(self).update(abilities=abilities, mask=mask)

    @property
    def hyperparameter_labels(self) -> dict[str, pd.Index]:
        return {"scale": self.abilities}

    def get_hyperparameter_name(self, parameter_name: str, suffix: str) -> str:
        return super().get_hyperparameter_name("slope", suffix)

    def select_constants(self, label_indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"mask": self.mask[label_indices]}

    def apply_hyperparameters(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        scale = _multiply_rows(values["mask"], values["scale"]) if "scale" in values else 1.0
        return super().apply_hyperparameters(settings, {"scale": scale})

    def move_values(self, free_values: Any, initial_level: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        ratio = _multiply_rows(values["mask"], values["scale"] / initial_level)
        return free_values * ratio, pt.log(ratio).sum()

    def sum_by_level(self, free_values: Any, constants: Mapping[str, Any]) -> Any:
        return (free_values[:, None] * constants["mask"]).sum(0)


class LocatedPrior(NonCentredPrior):
    """A normal prior of the logit at the abilities `level`, so that it is the same for any origin.

    Besides the hyperparameters and the constants, `values` has each value's "slope" and all "further_slopes".
    """

    level_name = "location"
    abilities: pd.Index
    layout: SlopeLayout
    #: The parameter with the further slopes, or "".
    further_name: str

    def __init__(self, default: Prior, abilities: pd.Index, layout: SlopeLayout, further_name: str) -> None:
        super().__init__(default, PARAMETER_SPECS["mean"].prior, True, default)
        vars(self).update(abilities=abilities, layout=layout, further_name=further_name)

    @property
    def typical_hyperparameters(self) -> dict[str, float]:
        return {"location": 0.0}

    @property
    def hyperparameter_labels(self) -> dict[str, pd.Index]:
        return {"location": self.abilities}

    def select_constants(self, label_indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[label_indices] for name, array in self.layout._asdict().items()}

    def apply_hyperparameters(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        shift = _compute_shift(values, values["location"]) if "location" in values else 0.0
        return {"mu": settings["mu"] - shift, "sigma": values.get("sd", settings["sigma"])}

    def is_non_centred(self, value_count: int, person_count: float) -> bool:
        return True

    def move_values(self, free_values: Any, initial_level: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        return free_values - _compute_shift(values, values["location"] - initial_level), None

    def _format_learned(self, parameter_name: str) -> str:
        sigma = f"{parameter_name}_sd" if "sd" in self.hyperpriors else f"{self.arguments['sigma']:g}"
        return f"Normal(mu=-{SLOPE_NAMES[parameter_name]}·{parameter_name}_location, sigma={sigma})"


class LocationScalePrior(LocatedPrior):
    """As `LocatedPrior`, with a learned SD. Too wide a prior would favour curves with high asymptotes."""

    @property
    def hyperpriors(self) -> dict[str, Prior]:
        # Without the lower bound, the mode of weakly determined intercepts would have an SD of 0.
        return super().hyperpriors | {"sd": Prior("TruncatedNormal", mu=0, sigma=3, lower=0.75)}

    @property
    def typical_hyperparameters(self) -> dict[str, float]:
        return super().typical_hyperparameters | {"sd": 1.5}


def _compute_shift(values: Mapping[str, Any], abilities: Any) -> Any:
    """Return the sum of slope·ability for each intercept."""
    layout = SlopeLayout._make(values[name] for name in SlopeLayout._fields)
    return _multiply_rows(layout.build_matrix(values["slope"], values["further_slopes"]), abilities)


def _multiply_rows(matrix: Any, vector: Any) -> Any:
    """Return matrix @ vector, for arrays or tensors with any leading axes."""
    return (matrix * vector[..., None, :]).sum(-1)
