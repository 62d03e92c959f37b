"""A local model of a quadrature rule's error, as a function of the kernel's flat arguments."""

from typing import Any, NamedTuple, Self

import numpy as np

# Each argument's change, and the number of secant steps, saturate here, so that no distant mode arises.
_MAX_CHANGE, _MAX_STEP_COUNT = 10.0, 15.0


class ErrorExpansion(NamedTuple):
    """A linear function plus a quadratic of low rank. The fields are arrays or tensors."""

    centre: Any
    value: Any
    gradient: Any
    #: Each row maps a change of the arguments to a number of steps, along which there is a curvature.
    directions: Any
    curvatures: Any

    @classmethod
    def from_gradient(cls, centre: np.ndarray, value: float, gradient: np.ndarray) -> Self:
        return cls(centre, value, gradient, np.zeros((1, len(centre))), np.zeros(1))

    def add_secant(self, point: np.ndarray, gradient: np.ndarray) -> Self:
        """Return the symmetric rank-one update that has `gradient` at `point`."""
        step = point - self.centre
        residual = gradient - self.gradient - (self.curvatures * (self.directions @ step)) @ self.directions
        curvature = residual @ step
        return self._replace(
            directions=np.vstack([self.directions, residual / curvature]),
            curvatures=np.append(self.curvatures, curvature),
        )

    def evaluate_at(self, point: Any) -> Any:
        change = _saturate_values(point - self.centre, _MAX_CHANGE)
        step_counts = _saturate_values((self.directions * change).sum(axis=1), _MAX_STEP_COUNT)
        return self.value + (self.gradient * change).sum() + (self.curvatures * step_counts**2).sum() / 2


def _saturate_values(values: Any, limit: float) -> Any:
    return values / (1 + (values / limit) ** 2) ** 0.5
