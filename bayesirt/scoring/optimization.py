"""The convergence check for SciPy's optimisers."""

import numpy as np
from scipy.optimize import OptimizeResult

from bayesirt.errors import warn


def check_convergence(
    result: OptimizeResult, gradient: np.ndarray, tolerance: float, description: str
) -> None:
    """Warn if `result` is a failure and the projected `gradient` exceeds `tolerance`.

    SciPy also reports a failure where rounding error ends the line search at the optimum.
    """
    largest = np.max(np.abs(gradient), initial=0)
    if not result.success and not largest <= tolerance:
        warn(
            f"The optimiser for {description} did not converge (largest gradient {largest:.2g}, tolerance "
            f"{tolerance:g}), so the result is approximate."
        )
