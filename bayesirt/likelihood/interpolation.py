"""The interpolation of log-probabilities between abilities."""

import numpy as np
from scipy import interpolate

_SPLINE_DEGREE = 7


def build_interpolation_matrix(knots: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the weights of a spline's values at `knots`, as nodes × knots. It is constant beyond `knots`."""
    return interpolate_rows(np.eye(len(knots)), knots, nodes).T


def interpolate_rows(values: np.ndarray, knots: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the values at `nodes` of the spline through each row of `values`."""
    if len(values) > len(knots):
        return values @ build_interpolation_matrix(knots, nodes).T
    spline = interpolate.make_interp_spline(knots, values, _SPLINE_DEGREE, axis=1, check_finite=False)
    return spline(np.clip(nodes, knots[0], knots[-1]))
