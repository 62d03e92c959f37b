"""Linear transformations of ability, as arrays whose last axis is (shift, stretch)."""

import numpy as np

IDENTITY = np.array([0.0, 1.0])


def compose_transformations(*transformations: np.ndarray) -> np.ndarray:
    """Return the transformation that applies the last of `transformations` first."""
    result = IDENTITY
    for inner in transformations:
        result = result[..., 1:] * inner + result * [1, 0]
    return result


def invert_transformation(transformation: np.ndarray) -> np.ndarray:
    return (IDENTITY - transformation * [1, 0]) / transformation[..., 1:]
