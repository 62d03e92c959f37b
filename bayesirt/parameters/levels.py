"""Default priors with a fixed shape and one learned level."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pytensor.tensor as pt

from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import PARAMETER_SPECS

#: The fewest free slopes from which their scale is learned.
MIN_SLOPE_COUNT = 3
SCALE_PRIOR = Prior("LogNormal", mu=0, sigma=0.35)
#: A learned scale needs no allowance for an unknown unit, so these are narrower than the fixed defaults.
LEARNED_SHAPES = {
    "slope": Prior("Normal", mu=1, sigma=0.75),
    "category_slope": Prior("Normal", mu=0, sigma=1.5),
}
# Above this count, or this multiple of the square root of the person count, values with a learned scale have
# a funnel in their natural coordinates.
_MIN_NON_CENTRED_COUNT, _MIN_NON_CENTRED_RATIO = 1000, 10


@dataclass(frozen=True, init=False, repr=False)
class LevelPrior(Prior, ABC):
    """A prior whose `settings` hold at the typical level, and follow a hyperparameter with the prior `level`.

    Unless `is_learned`, the level is fixed. Priors with and without one thus share a compiled graph.
    """

    #: The key of the level in `hyperpriors`.
    level_name: ClassVar[str]

    level: Prior
    is_learned: bool
    #: The default that this prior replaces. None for a user's prior, which replaces any.
    default: Prior | None

    def __init__(self, shape: Prior, level: Prior, is_learned: bool, default: Prior | None) -> None:
        super().__init__(shape.distribution, **shape.arguments)
        vars(self).update(level=level, is_learned=is_learned, default=default)

    @property
    def hyperpriors(self) -> dict[str, Prior]:
        return {self.level_name: self.level}

    @property
    def learns_hyperparameters(self) -> bool:
        return self.is_learned

    def format_distribution(self, parameter_name: str = "") -> str:
        return self._format_learned(parameter_name) if self.is_learned else super().format_distribution()

    @abstractmethod
    def _format_learned(self, parameter_name: str) -> str: ...


class NonCentredPrior(LevelPrior):
    """A prior whose values can be sampled at a constant level, and then moved to the learned one."""

    @abstractmethod
    def is_non_centred(self, value_count: int, person_count: float) -> bool: ...

    @abstractmethod
    def move_values(self, free_values: Any, initial_level: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return `free_values` at the level in `values`, and the log Jacobian, or None if it is 0."""


class ScaledPrior(NonCentredPrior):
    """A normal distribution times the level, so that the prior is the same for any unit of the scale."""

    level_name = "scale"

    @property
    def typical_hyperparameters(self) -> dict[str, float]:
        return {"scale": 1.0}

    def apply_hyperparameters(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value * values.get("scale", 1.0) for name, value in settings.items()}

    def is_non_centred(self, value_count: int, person_count: float) -> bool:
        min_count = min(_MIN_NON_CENTRED_COUNT, _MIN_NON_CENTRED_RATIO * person_count**0.5)
        return self.is_learned and value_count > min_count

    def move_values(self, free_values: Any, initial_level: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        ratio = values["scale"] / initial_level[0]
        return free_values * ratio, free_values.shape[0] * pt.log(ratio)

    def sum_by_level(self, free_values: Any, constants: Mapping[str, Any]) -> Any:
        """Return the sum of the values that each level scales. `constants` are from `select_constants`."""
        return free_values.sum()

    def _format_learned(self, parameter_name: str) -> str:
        name = self.get_hyperparameter_name(parameter_name, "scale")
        return f"{name}·{Prior(self.distribution, **self.arguments)}"


class MeanPrior(LevelPrior):
    """A beta distribution whose mean is the level. On the log scale, its spread hardly depends on that."""

    level_name = "mean"

    @property
    def typical_hyperparameters(self) -> dict[str, float]:
        return {"mean": self.arguments["alpha"] / sum(self.arguments.values())}

    def apply_hyperparameters(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        if "mean" not in values:
            return dict(settings)
        return {"alpha": settings["alpha"], "beta": settings["alpha"] * (1 / values["mean"] - 1)}

    def _format_learned(self, parameter_name: str) -> str:
        return f"Beta(alpha={self.arguments['alpha']:g}) with mean {parameter_name}_mean"


# The level of an asymptote has a positive density at 0, and a light upper tail: under a heavier one, small
# samples drift to high asymptotes and steep slopes.
_LEVELS: dict[str, tuple[type[ScaledPrior | MeanPrior], Prior]] = {
    "slope": (ScaledPrior, SCALE_PRIOR),
    "guessing": (MeanPrior, Prior("TruncatedNormal", mu=0, sigma=0.1, lower=0, upper=1)),
    "slipping": (MeanPrior, Prior("TruncatedNormal", mu=0, sigma=0.05, lower=0, upper=1)),
}


def add_level_priors(priors: Mapping[str, Prior], learned_names: Collection[str]) -> dict[str, Prior]:
    """Return the user's `priors` with the defaults that have a level, which only `learned_names` learn."""
    completed = dict(priors)
    for name, (prior_class, level) in _LEVELS.items():
        default, is_learned = PARAMETER_SPECS[name].prior, name in learned_names
        if name not in priors:
            shape = LEARNED_SHAPES.get(name, default) if is_learned else default
            completed[name] = prior_class(shape, level, is_learned, default)
        elif priors[name].is_scalar and priors[name].signature == default.signature:
            completed[name] = prior_class(priors[name], level, False, None)
    return completed
