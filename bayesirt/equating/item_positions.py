"""The location and scale of each link item's curve on each occasion, from the separate calibrations."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.equating.calibrations import DRAW_COUNT, Calibration
from bayesirt.equating.occasions import Occasions
from bayesirt.scoring.groups import compute_normal_weights
from bayesirt.scoring.roots import compute_information_terms

_NODE_COUNT, _NODE_RANGE = 61, 4
# The SD of drift in log slope, relative to that in difficulty. It affects only small-sample corrections.
_RELATIVE_SLOPE_DRIFT = 0.5


class ItemPositions(NamedTuple):
    """Each position has d coordinates: a shift of the curve, and a stretch if the item has its own slope.

    `values` is (1 + draws) × occasions × link items × d. `information` is occasions × link items × d × d,
    and 0 where an item is no link item. `link_weights` is link items × d × d: the weights in a link of
    separate calibrations. `drift_factor`, of that shape, is a square root of the working covariance of drift.
    """

    values: np.ndarray
    information: np.ndarray
    link_weights: np.ndarray
    drift_factor: np.ndarray


def compute_rasch_positions(occasions: Occasions, separate: Sequence[Calibration]) -> ItemPositions:
    """Return the difficulties as the positions."""
    link_mask, item_indices = _find_link_items(occasions)
    pairs = list(zip(separate, item_indices, strict=True))
    difficulty = np.stack([calibration.difficulty[:, indices] for calibration, indices in pairs], 1)
    information = np.array([compute_item_information(calibration)[indices] for calibration, indices in pairs])
    ones = np.ones((link_mask.shape[1], 1, 1))
    return ItemPositions(
        (difficulty * link_mask)[..., None], (information * link_mask)[..., None, None], ones, ones
    )


def compute_curve_positions(
    occasions: Occasions, separate: Sequence[Calibration], transformations: np.ndarray, link_method: str
) -> ItemPositions:
    """Project each curve onto the shifts and stretches of the item's mean curve over the occasions.

    `transformations` (occasions × 2) map the `separate` calibrations to the common scale.
    """
    link_mask, item_indices = _find_link_items(occasions)
    sds = transformations[:, 1] * [calibration.fit.point["sd"].item() for calibration in separate]
    means = transformations[:, 0]
    theta = np.linspace(min(means - _NODE_RANGE * sds), max(means + _NODE_RANGE * sds), _NODE_COUNT)
    densities = np.array([compute_normal_weights(theta, *pair) for pair in zip(means, sds, strict=True)])
    nodes = (theta - transformations[:, :1]) / transformations[:, 1:]

    # By occasion, score, link item and node: the probabilities, and their derivatives in theta.
    score_count = max(calibration.curves.score_count for calibration in separate)
    probabilities, derivatives = np.zeros((2, len(separate), score_count, link_mask.shape[1], _NODE_COUNT))
    counts, slopes = np.zeros((2, *link_mask.shape))
    for k, (calibration, indices) in enumerate(zip(separate, item_indices, strict=True)):
        point, stretch = calibration.fit.point, transformations[k, 1]
        log_p, log_derivative = calibration.curves.compute_log_probabilities(point, nodes[k], 1, indices)
        probabilities[k, : len(log_p)] = p = np.exp(log_p)
        derivatives[k, : len(log_p)] = p * np.nan_to_num(log_derivative) / stretch
        counts[k] = _count_respondents(calibration)[indices] * link_mask[k]
        slopes[k] = point["slope"][indices] / stretch if link_method == "mean" else 0
    proportions = counts / counts.sum(axis=0)
    mean_probability, mean_derivative = np.einsum("oi,aokiq->akiq", proportions, [probabilities, derivatives])
    score_function = mean_derivative / np.maximum(mean_probability, 1e-12)

    families = compress(occasions.families, occasions.is_link_item)
    has_item_slopes = not all(family.unit_slope or "slope" in family.common for family in families)
    basis = np.vander(theta, 1 + has_item_slopes, increasing=True)
    products = basis[:, :, None] * basis[:, None]
    item_information = np.sum(score_function * mean_derivative, axis=0)
    information = np.tensordot(counts[..., None] * densities[:, None] * item_information, products, 1)
    total = information.sum(axis=0)
    projection = -(score_function * (counts.T @ densities))[..., None] * (basis @ np.linalg.pinv(total))

    values = np.empty((1 + DRAW_COUNT, *link_mask.shape, basis.shape[1]))
    for k, (calibration, indices) in enumerate(zip(separate, item_indices, strict=True)):
        sensitivity = projection * probabilities[k, ..., None]
        log_derivatives = calibration.compute_log_derivatives(nodes[k])[:, :, indices]
        jacobian = np.einsum("ckiq,kiqd->cid", log_derivatives, sensitivity[: log_derivatives.shape[1]])
        values[:, k] = sensitivity.sum(axis=(0, 2))
        values[1:, k] += np.einsum("rci,cid->rid", calibration.parameter_errors[..., indices], jacobian)

    drift_factor = np.tile(np.eye(basis.shape[1]), (link_mask.shape[1], 1, 1))
    if link_method == "mean":
        link_weights = drift_factor * np.sum(proportions * slopes, axis=0)[:, None, None]
    else:
        score_derivative = np.tensordot(np.arange(score_count), mean_derivative, 1)
        node_weights = score_derivative.sum(axis=0) * densities.mean(axis=0)
        link_weights = np.tensordot(score_derivative * node_weights, products, 1)
    if has_item_slopes:
        # A change of slope rotates the curve about the centre of its information.
        drift_factor[:, 0, 1] = -total[:, 0, 1] / np.maximum(total[:, 0, 0], 1e-300)
        drift_factor[:, :, 1] *= _RELATIVE_SLOPE_DRIFT
    return ItemPositions(values * link_mask[..., None], information, link_weights, drift_factor)


def compute_item_information(calibration: Calibration) -> np.ndarray:
    """Return the information on each item's location in a one-group `calibration`, given the abilities."""
    fit = calibration.fit
    nodes = compute_latent_posterior(fit, quadrature=fit.quadrature).nodes
    density = compute_normal_weights(nodes, fit.point["mean"].item(), fit.point["sd"].item())
    return _count_respondents(calibration) * (compute_information_terms(fit, fit.point, nodes)[1] @ density)


def _count_respondents(calibration: Calibration) -> np.ndarray:
    cells, weight = calibration.data.cells, calibration.fit.model.model_data.weight
    return np.bincount(cells.item, weight[cells.person], calibration.data.n_items)


def _find_link_items(occasions: Occasions) -> tuple[np.ndarray, np.ndarray]:
    """Return occasions × link items: whether the item links, and its index in the separate calibration."""
    link_mask = occasions.get_link_mask(range(len(occasions.labels)))
    item_indices = np.array([pool.item_indices[k] for k, pool in enumerate(occasions.separate_pools)])
    return link_mask[:, occasions.is_link_item], item_indices[:, occasions.is_link_item].clip(min=0)
