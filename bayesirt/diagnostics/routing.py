"""Detecting that the items administered depend on the responses, as under routing and stopping rules."""

import numpy as np
from scipy.special import ndtri

from bayesirt.core import LatentVariableModel
from bayesirt.core.data_items import get_item_split
from bayesirt.diagnostics.groups import GroupData, Groups, divide_or_nan
from bayesirt.diagnostics.replication import Replication
from bayesirt.errors import ModelError, format_labels
from bayesirt.quadrature import NodeTable

# A false detection only reduces power, as the conditional checks also hold for random booklets.
_FALSE_DETECTION_RATE = 0.001


def detect_routing(groups: Groups) -> bool:
    """Whether booklets are related to ability, beyond what the model's groups and predictors explain."""
    if np.isin(groups.model_data.response_counts, (0, groups.fit.data.n_items)).all():
        return False
    pairs = zip(groups.group_data, groups.compute_tables(), strict=True)
    z = np.concatenate([_compute_z_scores(groups, group, tables) for group, tables in pairs])
    return bool(np.any(np.abs(z) > -ndtri(_FALSE_DETECTION_RATE / 2 / len(z))))


def check_imputable(model: LatentVariableModel) -> None:
    """Raise unless each item that was not administered has one curve from which to impute its score."""
    if split := get_item_split(model):
        raise ModelError(
            "The booklets depend on ability, so the scores on the other items would be imputed, but their "
            f"curves differ by {format_labels(split.columns)}. Use birt.item_fit or birt.residuals."
        )


def choose_replication(groups: Groups, draws: int) -> Replication:
    """The replication scheme for a check whose estimates do not depend on the choice."""
    return "conditional" if draws and detect_routing(groups) else "marginal"


def compute_booklet_features(group: GroupData, tables: NodeTable) -> tuple[np.ndarray, np.ndarray]:
    """Return by person the posterior minus the prior mean of ability, and their items' mean easiness."""
    prior, cells, response_count = np.exp(tables.log_weights), group.cells, np.diff(group.cells.start)
    residual = (group.compute_posterior(tables) @ tables.nodes)[group.plan.pattern]
    residual -= (prior @ tables.nodes)[group.prior_index]
    probability = group.compute_probabilities(tables) @ prior.mean(axis=0)
    item_mean = np.arange(len(probability)) @ probability
    easiness = np.bincount(cells.person, item_mean[cells.item], len(residual)) / np.maximum(response_count, 1)
    return residual, easiness


def _compute_z_scores(groups: Groups, group: GroupData, tables: NodeTable) -> np.ndarray:
    """The correlation of ability with being given each item, and with the booklet's mean item score, as z."""
    residual, easiness = compute_booklet_features(group, tables)
    weight = group.weight / group.weight.sum()
    term = weight * (residual - weight @ residual)
    share, total, squares = (groups.sum_curves(group.sum_by_item(x)) for x in (weight, term, term**2))
    variance = squares * (1 - share) ** 2 + (term @ term - squares) * share**2
    item_z = divide_or_nan(total, np.sqrt(np.where(share < 1 - 1e-9, variance, 0)))

    # A small adaptive test has too few respondents per item for `item_z`.
    products = term * (easiness - weight @ easiness).round(9)
    return np.append(item_z, divide_or_nan(products.sum(), np.linalg.norm(products)))
