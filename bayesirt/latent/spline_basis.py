"""The spline terms by which a log density differs from the standard normal's.

A saved fit has coefficients of these terms, so their definition is part of the file format.
"""

import numpy as np
import pandas as pd
from scipy.special import softmax

from bayesirt.likelihood.splines import KNOT_LIMIT

TERM_LABELS = pd.Index(["cubic", "quartic", "quintic", "sextic"], name="spline_term")
IS_ODD_TERM = np.array([True, False, True, False])
#: For integrals over a density. The last term of a sum is at most exp(−32) times the one at `KNOT_LIMIT`.
POINTS = np.linspace(-9, 9, 145)
# Each term's SD under the standard normal. The same prior therefore shrinks rougher terms more.
_TERM_SDS = np.array([0.3, 0.2, 0.12, 0.08])
# From four consecutive coefficients of uniform cubic B-splines to a segment's polynomial.
_B_SPLINE_MATRIX = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def _evaluate_polynomials(polynomials: np.ndarray, points: np.ndarray) -> np.ndarray:
    position = np.clip(points + KNOT_LIMIT, 0, 2 * KNOT_LIMIT)
    segment = np.minimum(position.astype(int), 2 * KNOT_LIMIT - 1)
    return np.einsum("qp,qpk->qk", np.vander(position - segment, 4, increasing=True), polynomials[segment])


def _build_term_polynomials() -> np.ndarray:
    """Orthogonalise the splines that resemble 1, u, ..., u⁶ under the standard normal, and drop the first 3.

    Those only normalise, shift and scale a density, so their coefficients would not be identified.
    """
    # Three equal B-spline coefficients at each end join the spline smoothly to a constant.
    centres = np.clip(np.arange(-KNOT_LIMIT - 1.0, KNOT_LIMIT + 2), 1 - KNOT_LIMIT, KNOT_LIMIT - 1)
    powers = np.vander(centres, 3 + len(TERM_LABELS), increasing=True)
    polynomials = np.stack([_B_SPLINE_MATRIX @ powers[j : j + 4] for j in range(2 * KNOT_LIMIT)])
    values = _evaluate_polynomials(polynomials, POINTS)
    cholesky_factor = np.linalg.cholesky((values.T * softmax(-(POINTS**2) / 2)) @ values)
    return polynomials @ np.linalg.inv(cholesky_factor.T)[:, 3:] * _TERM_SDS


#: Segments × powers × terms, in the form of `likelihood.splines`.
TERM_POLYNOMIALS = _build_term_polynomials()


def evaluate_terms(points: np.ndarray) -> np.ndarray:
    """Return points × terms."""
    return _evaluate_polynomials(TERM_POLYNOMIALS, points)
