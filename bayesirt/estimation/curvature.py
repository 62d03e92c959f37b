"""The correction of the Hessian under expectation propagation, along the directions where it matters."""

from dataclasses import replace

import numpy as np

from bayesirt.estimation.objective import OptimizationResult
from bayesirt.quadrature import Integrand
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation

# In standard errors: the shift of the optimum below which the curvature needs no check, and a probe's step.
_MIN_SHIFT, _PROBE_STEP = 0.25, 0.3
_MAX_RELATIVE_ERROR = 0.04
_MAX_PROBE_COUNT, _MAX_POWER_ITERATIONS = 3, 4


def correct_curvature(result: OptimizationResult) -> OptimizationResult:
    """Add a probe to the rule for each large relative error of the Hessian that power iteration finds."""
    if not (isinstance(result.quadrature, ExpectationPropagation) and len(result.mode.point)):
        return result
    rule, mode = result.quadrature, result.mode
    normal = mode.whitening if result.objective_type == "sampling" else mode.normal

    def compute_gradient(other_rule: ExpectationPropagation, point: np.ndarray) -> np.ndarray:
        return normal.whiten_gradient(result.with_quadrature(other_rule).density(point)[1])

    def measure_error(direction: np.ndarray) -> tuple[Integrand, np.ndarray]:
        point = result.clip_to_bounds(normal.transform_standard_normal(_PROBE_STEP * direction))
        probe = result.build_integrand(result.evaluate_outputs(point))
        return probe, (
            compute_gradient(rule.move_centre(probe), point) - compute_gradient(rule, point)
        ) / _PROBE_STEP

    # The first-order correction is largest along the directions that the data determine least.
    shift = compute_gradient(rule, mode.point) - compute_gradient(rule.move_centre(None), mode.point)
    if np.linalg.norm(shift) < _MIN_SHIFT:
        return result
    rule = rule.move_centre(result.build_integrand(result.values))
    for _ in range(_MAX_PROBE_COUNT):
        product = shift
        for _ in range(_MAX_POWER_ITERATIONS):
            direction = product / np.linalg.norm(product)
            probe, product = measure_error(direction)
            error, norm = abs(product @ direction), np.linalg.norm(product)
            if norm < _MAX_RELATIVE_ERROR / 2 or error > 0.9 * norm:
                break
        if error < max(_MAX_RELATIVE_ERROR, 0.7 * norm):
            break
        rule = replace(rule, probes=(*rule.probes, probe))
        shift = shift - (shift @ direction) * direction
    if not rule.probes:
        return result
    return replace(
        result.with_quadrature(rule).find_mode(mode.point), is_quadrature_checked=result.is_quadrature_checked
    )
