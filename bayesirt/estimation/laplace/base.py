"""Draws and standard errors around a marginal mode, with the corrections for a survey and for anchors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from bayesirt.estimation.corrections import add_anchor_variances, evaluate_interleaved_points
from bayesirt.estimation.level_weights import compute_level_weights, find_sampled_levels
from bayesirt.estimation.low_rank_sandwich import Meat
from bayesirt.estimation.objective import Objective, OptimizationResult
from bayesirt.estimation.sandwich import build_sandwich_normal
from bayesirt.inference import BaseNormal, Mode, Normal
from bayesirt.inference.blocks import BlockStructure
from bayesirt.inference.normal import OutputFunction
from bayesirt.parameters import Independent
from bayesirt.parameters.partial_centring import compute_min_detectable_sd


class MarginalApproximation(ABC):
    """`IntegratedEffects` that are normal in the scores of `partial_centring`, given the parameters.

    A point has the coordinates of `parameters`. It may continue with the error of each level's score, which
    is the deviation from its conditional mode.
    """

    @property
    @abstractmethod
    def parameters(self) -> list[Independent]: ...

    @property
    @abstractmethod
    def mode(self) -> Mode: ...

    @property
    @abstractmethod
    def joint_objective(self) -> Objective:
        """The objective over the parameters and the effects, whose start has the sites at the mode."""

    @abstractmethod
    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def check_approximation(
        self, normal: BaseNormal, rng: np.random.Generator
    ) -> tuple[float, np.ndarray | None]: ...

    @abstractmethod
    def _transform_errors(self, noise: np.ndarray) -> np.ndarray:
        """Return the errors of the scores, from rows of independent standard normal values."""

    @abstractmethod
    def _compute_conditional_variances(self) -> dict[str, np.ndarray]:
        """Return the variances given the parameters, of at least those variables that have any."""

    @abstractmethod
    def _mask_errors(self, variances: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the standard errors, with NaN for unidentified variables."""

    @property
    def is_constrained(self) -> np.ndarray | np.bool_:
        """A mask of the coordinates that a `Boundary` constrains."""
        return np.False_

    def build_result(self) -> OptimizationResult:
        joint = self.joint_objective
        return _MarginalResult(
            joint.model,
            joint.objective_type,
            joint.quadrature,
            joint.start,
            self.mode,
            integrated_effects=self,
        )

    def draw_outputs(self, points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if normal := self._joint_normal:
            points = normal.transform_standard_normal(rng.standard_normal((*points.shape[:-1], normal.size)))
        elif normal := self._marginal_sandwich:
            z = rng.standard_normal((*points.shape[:-1], normal.size))
            points = self._append_errors(normal.transform_standard_normal(z), rng)
            points[..., len(normal.centre) :] *= self._error_scale
        else:
            points = self._append_errors(points, rng)
        return evaluate_interleaved_points(self._anchor_functions or [self.evaluate_outputs], points)

    def draw_raw_outputs(self, points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.evaluate_outputs(self._append_errors(points, rng))

    def compute_standard_errors(self, normal: BaseNormal) -> dict[str, np.ndarray]:
        """An effect has its conditional variance, plus the parameters' contribution by the delta method."""
        if self._joint_normal:
            variances = self._joint_normal.compute_variances(self.evaluate_outputs)
        else:
            variances = (self._marginal_sandwich or normal).compute_variances(self.evaluate_outputs)
            for name, variance in self._compute_conditional_variances().items():
                variances[name] += variance
        return self._mask_errors(add_anchor_variances(variances, self._anchor_functions, self.mode.point))

    def _append_errors(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shape = points.shape[:-1]
        errors = self._transform_errors(rng.standard_normal((int(np.prod(shape)), self._level_count)))
        return np.concatenate([points, errors.reshape(*shape, -1)], axis=-1)

    def _split_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the parameters' coordinates and the scores' errors."""
        size = len(self.mode.point)
        return points[..., :size], points[..., size:] if points.shape[-1] > size else 0.0

    @property
    def _anchor_functions(self) -> list[OutputFunction]:
        """`evaluate_outputs` under each draw of the anchors."""
        return []

    @property
    def _level_count(self) -> int:
        return len(self.joint_objective.model.effects.random_effects.is_free)

    @cached_property
    def _joint_normal(self) -> BaseNormal | None:
        """The distribution of whole points, or None if the errors are independent of the parameters."""
        if not has_joint_sandwich(self.joint_objective):
            return None
        count, marginal_factor = self._level_count, self.mode.normal.covariance_factor
        factor = linalg.block_diag(marginal_factor, self._transform_errors(np.eye(count)).T)
        return self._apply_sandwich(Normal(np.pad(self.mode.point, (0, count)), factor))

    @cached_property
    def _marginal_sandwich(self) -> BaseNormal | None:
        """Without `_joint_normal`, the parameters' distribution under a survey."""
        objective, normal = self.joint_objective, self.mode.normal
        if not objective.uses_sandwich:
            return None
        return (
            build_sandwich_normal(objective, normal, self.evaluate_outputs, np.empty(0, int))
            if normal.size
            else normal
        )

    @cached_property
    def _error_scale(self) -> np.ndarray:
        """Without `_joint_normal`, the factor that removes each level's weight from its error."""
        return np.sqrt(compute_level_weights(self.joint_objective.model))

    def _apply_sandwich(
        self, normal: BaseNormal, low_rank_parts: tuple[BlockStructure, Meat] | None = None
    ) -> BaseNormal:
        """`normal` is the distribution of whole points."""
        score_indices = len(self.mode.point) + np.arange(self._level_count)
        return build_sandwich_normal(
            self.joint_objective, normal, self.evaluate_outputs, score_indices, low_rank_parts
        )


@dataclass(frozen=True, eq=False)
class _MarginalResult(OptimizationResult):
    """A result whose points have the coordinates of `integrated_effects`, not those of the graph."""

    @property
    def is_constrained(self) -> np.ndarray | np.bool_:
        return self._approximation.is_constrained

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return self._approximation.evaluate_outputs(points)

    @property
    def _approximation(self) -> MarginalApproximation:
        assert isinstance(self.integrated_effects, MarginalApproximation)
        return self.integrated_effects


def has_joint_sandwich(objective: Objective) -> bool:
    """Return whether the sandwich covers random effects, which it does for levels outside the design."""
    return objective.uses_sandwich and not find_sampled_levels(objective.model).all()


def compute_min_sd_precision(sd: float, scale: float, information: np.ndarray) -> float:
    """Return the minimum precision of x in SD = `scale`·|sinh x|, as the Hessian may vanish near 0."""
    min_sd = compute_min_detectable_sd(information)
    return (2 * scale / min_sd) ** 2 if sd < min_sd else -np.inf


def compute_sd_scale(information: np.ndarray) -> float:
    """Return the typical standard error of an effect, from the `information` on each level."""
    return float(max(information.mean(), 0.25) ** -0.5)


def get_natural_bounds(parameter: Independent, with_priors: bool) -> tuple[float, float]:
    lower, upper = parameter.spec.optimizer_bounds
    return tuple(np.clip(parameter.prior.support, lower, upper)) if with_priors else (lower, upper)


def mask_fixed_coordinates(
    variances: dict[str, np.ndarray], parameters: list[Independent], is_fixed: np.ndarray
) -> None:
    """Set NaN where `is_fixed`. Parameters of one name are consecutive parts of a variable."""
    offsets, start = dict.fromkeys(variances, 0), 0
    for parameter in parameters:
        indices = parameter.free_indices[is_fixed[start : start + parameter.free_count]]
        variances[parameter.name][offsets[parameter.name] + indices] = np.nan
        offsets[parameter.name] += len(parameter.fixed_values)
        start += parameter.free_count
