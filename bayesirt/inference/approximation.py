"""Fitting a normal approximation by variational inference, and checking one."""

import numpy as np
from scipy import linalg, sparse

from bayesirt.inference.density import Density
from bayesirt.inference.normal import BaseNormal, BlockLowRankNormal
from bayesirt.progress import track_progress

_ADVI_STEP_COUNT, _ANTITHETIC_PAIR_COUNT = 24, 50
# A large model gets fewer draws, whose gradients would otherwise cost more than the mode.
_IMPORTANCE_DRAW_RANGE, _MAX_IMPORTANCE_VALUES = (60, 600), 250_000
# The variance of the log ratios is a sum over items, so a large model fails by Pareto k even if its intervals
# are right. A block low-rank normal is also accepted if its gradient errors, in SD units, are below these.
_MAX_MEDIAN_ERROR, _MAX_ERROR = 0.25, 2.5


def fit_advi(
    density: Density,
    start: BaseNormal,
    rng: np.random.Generator,
    progressbar: bool,
    shifts_low_rank: bool = True,
) -> BaseNormal:
    """Return the normal that maximises the ELBO, by natural gradient ascent from `start`.

    Each step uses the current approximation's whitened coordinates z. There the gradient plus z is zero for
    an exact fit, so the gradient noise shrinks with the approximation error. A dense `start` gives a
    full-rank fit. A `BlockLowRankNormal` is only shifted, and rescaled along each coordinate of z.
    Unless `shifts_low_rank`, its mean does not change along its low-rank directions.
    """
    normal, is_low_rank = start, isinstance(start, BlockLowRankNormal)
    for step in track_progress(range(_ADVI_STEP_COUNT), "Fitting by ADVI", progressbar):
        z = normal.draw_standard_normal(
            _ANTITHETIC_PAIR_COUNT if is_low_rank else max(normal.size // 2, _ANTITHETIC_PAIR_COUNT), rng
        )
        z = np.concatenate([z, -z])
        gradient_error = np.nan_to_num(
            normal.whiten_gradient(density.evaluate_batch(normal.transform_standard_normal(z))[1]) + z,
            posinf=0,
            neginf=0,
        )
        # The decaying learning rate averages out the gradient noise.
        learning_rate = 1 / max(2, step - _ADVI_STEP_COUNT // 3)
        if is_low_rank:
            eigenvalues, eigenvectors = (
                (gradient_error * z).mean(axis=0),
                sparse.eye_array(normal.size, format="csr"),
            )
        else:
            cross_moment = gradient_error.T @ z / len(z)
            eigenvalues, eigenvectors = linalg.eigh((cross_moment + cross_moment.T) / 2, driver="evd")
        # Damp the step along eigenvectors with overestimated variance, where a full step would overshoot.
        damping = 1 + learning_rate * np.maximum(-eigenvalues, 0)
        shift = eigenvectors @ np.clip(
            learning_rate * (gradient_error.mean(axis=0) @ eigenvectors) / damping, -1, 1
        )
        if isinstance(normal, BlockLowRankNormal) and not shifts_low_rank:
            basis = np.linalg.qr(normal.right.T).Q
            shift -= basis @ (shift @ basis)
        scale_factors = np.clip(1 - learning_rate * eigenvalues, 0.5, 4) ** -0.5
        normal = normal.apply_affine_transform(shift, (eigenvectors * scale_factors) @ eigenvectors.T)
    return normal


def check_approximation(
    density: Density, normal: BaseNormal, rng: np.random.Generator
) -> tuple[float, np.ndarray | None]:
    """Return the importance ratios' Pareto k, and each coordinate's gradient error (None for a good fit)."""
    from arviz_stats.base import array_stats

    draw_count = np.clip(_MAX_IMPORTANCE_VALUES // max(normal.size, 1), *_IMPORTANCE_DRAW_RANGE)
    z = normal.draw_standard_normal(int(draw_count), rng)
    log_densities, gradients = density.evaluate_batch(normal.transform_standard_normal(z))
    log_ratio = np.nan_to_num(log_densities, nan=-1e30, neginf=-1e30) + 0.5 * (z**2).sum(axis=1)
    log_weights, pareto_k = array_stats.psislw(-log_ratio)
    # Pareto k measures only the tail shape, and is uninformative if all ratios are nearly equal.
    if pareto_k <= 0.7 or 1 / np.exp(2 * log_weights).sum() > draw_count / 4:
        return float(pareto_k), None
    errors = np.abs(normal.compute_gradient_error(np.nan_to_num(gradients), z)).mean(axis=0)
    is_close = np.median(errors) < _MAX_MEDIAN_ERROR and errors.max() < _MAX_ERROR
    return float(pareto_k), None if is_close and isinstance(normal, BlockLowRankNormal) else errors
