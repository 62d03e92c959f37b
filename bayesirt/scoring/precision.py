"""Test and item information as functions of ability."""

import numpy as np
import pandas as pd

from bayesirt.aliases import ItemSelector, Numbers
from bayesirt.core.data_items import compute_curve_weights, find_curve_indices
from bayesirt.errors import ModelError
from bayesirt.intervals import Interval
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import run_by_dimension
from bayesirt.scoring.roots import compute_information_terms
from bayesirt.validation import check_curve_memory

_DRAW_COUNT = 200


def validate_abilities(theta: Numbers) -> np.ndarray:
    """Return `theta` as a vector. The default is −4 to 4 in steps of 0.1."""
    theta = np.arange(-40, 41) / 10 if theta is None else np.atleast_1d(theta)
    if theta.ndim != 1 or not len(theta) or theta.dtype.kind not in "iuf" or not np.isfinite(theta).all():
        raise ModelError("`theta` must be one finite ability, or a list of them.")
    return theta.astype(float)


@run_by_dimension
def information(
    fit: Fit,
    theta: Numbers | None = None,
    *,
    items: ItemSelector | None = None,
    by_item: bool = False,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Compute the test or item information function.

    An item's Fisher information is Σ P′²/P over its scores, and the test information is the sum over the
    items.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    theta : float or sequence, optional
        The abilities, on the scale of the item parameters. By default, −4 to 4 in steps of 0.1.
    items : label, list of labels or glob, optional
        The items to include. By default all, even if nobody took all of them, so name a booklet's items to
        get its information. An item with a curve for each group or rater counts once, with the mean of the
        selected curves.
    by_item : bool
        Whether to give each item's information instead of the sum.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By ``ability``, or by (``item``, ``ability``): ``information`` with its uncertainty over the draws,
        and ``se``, the standard error of measurement 1/√information.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_information : Plot the function.
    reliability : One figure for the whole population.

    References
    ----------
    Lord, F. M. (1980). *Applications of item response theory to practical testing problems*. Erlbaum.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> birt.information(fit, [-2, 0, 2])[["information", "se"]].round(2)
             information    se
    ability
    -2.0            1.08  0.96
     0.0            0.92  1.04
     2.0            0.17  2.43
    """
    theta, labels, interval = (
        validate_abilities(theta),
        validate_fit(fit).model.model_data.data.item_ids,
        Interval.from_probability(ci_prob),
    )
    item_indices = find_curve_indices(fit.model, items)
    curve_weights = compute_curve_weights(fit.model, item_indices)
    check_curve_memory(
        len(item_indices), len(theta), 6 * fit.model.curves.score_count + 2 * _DRAW_COUNT * bool(by_item)
    )

    def compute_information(draw: dict[str, np.ndarray]) -> np.ndarray:
        item_information = compute_information_terms(fit, draw, theta, item=item_indices)[1]
        return item_information.ravel() if by_item else curve_weights @ item_information

    columns = interval.summarise_draws(
        "information", np.array([compute_information(draw) for draw in fit.select_draws(_DRAW_COUNT)])
    )
    if fit.is_optimum:
        columns["information"] = compute_information(fit.point)
    with np.errstate(divide="ignore"):
        columns["se"] = columns["information"] ** -0.5
    index = pd.Index(theta, name="ability")
    return interval.build_table(
        columns,
        pd.MultiIndex.from_product([labels[item_indices], index]) if by_item else index,
        weighted=fit.weighted,
    )
