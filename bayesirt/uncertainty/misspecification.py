"""The bias of abilities estimated under misspecified curves (Robitzsch 2022, appendix)."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.optimize.elementwise import find_root
from scipy.special import ndtri

from bayesirt.aliases import ItemSelector, Numbers
from bayesirt.errors import ModelError, format_labels, suggest_name, warn
from bayesirt.labels import convert_to_list
from bayesirt.results import Fit
from bayesirt.scoring.groups import compute_normal_weights
from bayesirt.scoring.precision import validate_abilities
from bayesirt.uncertainty.curves import Curves, convert_to_curves
from bayesirt.uncertainty.densities import parse_percentile

type Method = Literal["exact", "expected", "observed"]

_METHODS = ("exact", "expected", "observed")
_BRACKET_STEP, _MAX_ABSOLUTE_BIAS, _ROOT_TOLERANCE = 0.25, 20, 1e-12
_STANDARD_NODES = np.linspace(-5, 5, 401)


def misspecification_bias(
    true: Curves | Fit,
    working: Curves | Fit,
    theta: Numbers | None = None,
    *,
    method: Method = "exact",
    items: ItemSelector | None = None,
) -> pd.DataFrame:
    """Compute the asymptotic bias of the ML ability estimate when the item curves are misspecified.

    Responses follow the `true` curves, but ability is estimated under the `working` curves. The bias is the
    limit of the estimate on a long test, minus the true ability.

    Parameters
    ----------
    true, working : Curves or Fit
        The two sets of curves, on one scale. Every working item must be among the true ones.
    theta : numbers, optional
        The true abilities. By default, −4 to 4 in steps of 0.1.
    method : {"exact", "expected", "observed"}
        "exact" solves the expected likelihood equation. The others take one Newton step towards its root,
        with the working model's expected information (equation A10 of Robitzsch, 2022) or with the observed
        information (A9). One step overshoots under strong misfit.
    items : labels or glob, optional
        The items to include. By default, all.

    Returns
    -------
    DataFrame
        By true ``ability``: ``bias``, and ``estimate``, which is the ability plus the bias. Both are infinite
        where no working ability explains the true probabilities, as below a working model's guessing level.

    See Also
    --------
    group_bias : The bias of group statistics.
    plot_misspecification_bias : Plot the bias.
    project_curves : The closest working curves.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> true = birt.Curves.of("3PL", slope=1.5, intercept=[-1, 0, 1], guessing=0.2)
    >>> working = birt.Curves.of("2PL", birt.project_curves(true, "2PL"))
    >>> birt.misspecification_bias(true, working, [-2, 0, 2]).round(2)
             bias  estimate
    ability
    -2.0     0.41     -1.59
     0.0    -0.09     -0.09
     2.0     0.53      2.53
    """
    theta = validate_abilities(theta)
    bias = _compute_bias(convert_to_curves(true), convert_to_curves(working), theta, method, items)
    table = pd.DataFrame({"bias": bias, "estimate": theta + bias}, pd.Index(theta, name="ability"))
    table.attrs["method"] = method
    return table


def group_bias(
    true: Curves | Fit | Mapping[Any, Curves | Fit],
    working: Curves | Fit,
    population: pd.DataFrame | None = None,
    statistics: str | Iterable[str] = ("mean", "sd", "p10", "p90"),
    *,
    method: Method = "exact",
    items: ItemSelector | None = None,
) -> pd.DataFrame:
    """Compute the bias that misspecified item curves cause in the statistics of normally distributed groups.

    Parameters
    ----------
    true : Curves or Fit, or a mapping from groups to them
        The curves that the responses follow. They may differ by group.
    working : Curves or Fit
        The curves under which ability is estimated.
    population : DataFrame, optional
        By group, the true ``mean`` and ``sd``, like `Fit.population`. By default, standard normal.
    statistics : "mean", "sd" or percentiles such as "p10"
        The statistics whose bias is computed.
    method, items
        As in `misspecification_bias`.

    Returns
    -------
    DataFrame
        The bias on the ability scale, with a row for each group and a column for each statistic.

    See Also
    --------
    misspecification_bias : The bias at each ability.
    scaling_study : The effect of the family on real data.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> true = birt.Curves.of("3PL", slope=1.5, intercept=[-1, 0, 1], guessing=0.2)
    >>> working = birt.Curves.of("2PL", birt.project_curves(true, "2PL"))
    >>> birt.group_bias(true, working, statistics=["mean", "p10"]).round(2)
           mean   p10
    group
    all    0.05  0.05
    """
    if population is None:
        population = pd.DataFrame(
            {"mean": 0.0, "sd": 1.0}, list(true) if isinstance(true, Mapping) else ["all"]
        )
    _check_population(population, true)
    probabilities = {statistic: parse_percentile(statistic) for statistic in convert_to_list(statistics)}
    rows = []
    for group, mean, sd in population[["mean", "sd"]].itertuples():
        true_curves, theta = (
            convert_to_curves(true[group] if isinstance(true, Mapping) else true),
            mean + sd * _STANDARD_NODES,
        )
        estimate = theta + _compute_bias(true_curves, convert_to_curves(working), theta, method, items)
        rows.append(
            [
                _compute_statistic_bias(statistic, probability, estimate, mean, sd)
                for statistic, probability in probabilities.items()
            ]
        )
    table = pd.DataFrame(rows, population.index.rename(population.index.name or "group"), list(probabilities))
    if (is_unbounded := ~np.isfinite(table).all(axis=1)).any():
        warn(
            f"In the groups {format_labels(table.index[is_unbounded])}, some abilities have no finite "
            "estimate under the working curves, and so some statistics have none. Use percentiles nearer "
            "the median."
        )
    table.attrs["method"] = method
    return table


def _check_population(population: object, true: object) -> None:
    if not (isinstance(population, pd.DataFrame) and {"mean", "sd"} <= set(population.columns)):
        raise ModelError("`population` must be a DataFrame with the columns 'mean' and 'sd', by group.")
    values = population[["mean", "sd"]].apply(pd.to_numeric, errors="coerce")
    if (is_invalid := ~(np.isfinite(values).all(axis=1) & (values["sd"] > 0))).any():
        raise ModelError(
            f"The groups {format_labels(population.index[is_invalid])} need a finite mean and an sd above 0."
        )
    if isinstance(true, Mapping) and (missing := [group for group in population.index if group not in true]):
        raise ModelError(f"`true` has no curves for the groups {format_labels(missing)}.")


@np.errstate(invalid="ignore")
def _compute_statistic_bias(
    statistic: str, probability: float | None, estimate: np.ndarray, mean: float, sd: float
) -> float:
    weights = compute_normal_weights(_STANDARD_NODES)
    if probability is None:
        estimated_mean = weights @ estimate
        return (
            estimated_mean - mean
            if statistic == "mean"
            else np.sqrt(weights @ (estimate - estimated_mean) ** 2) - sd
        )
    # Sort, because non-monotonic curves can change the order of the abilities.
    order = np.argsort(estimate, kind="stable")
    cdf = weights[order].cumsum() - weights[order] / 2
    return float(np.interp(probability, cdf, estimate[order]) - mean - sd * ndtri(probability))


def _compute_bias(
    true: Curves, working: Curves, theta: np.ndarray, method: str, items: ItemSelector
) -> np.ndarray:
    if method not in _METHODS:
        raise ModelError(f"Unknown method {method!r}. {suggest_name(method, _METHODS)}")
    item_indices = working.get_binary_item_indices(items)
    if missing := [item for item in working.labels[item_indices] if item not in true.labels]:
        raise ModelError(
            f"The true curves lack the items {format_labels(missing)}. Choose the common ones with `items=`."
        )
    true_probability = true.compute_probabilities(
        theta, true.get_binary_item_indices(working.labels[item_indices])
    )[0]

    def compute_score(abilities: np.ndarray, theta_indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        probability, weight = working.compute_probabilities(abilities, item_indices, 1)
        return np.sum((true_probability[:, theta_indices] - probability) * weight, axis=0)

    if method != "exact":
        probability, weight, second_derivative = working.compute_probabilities(theta, item_indices, 2)
        information = probability * (1 - probability) * weight**2
        information -= (true_probability - probability) * second_derivative if method == "observed" else 0
        return compute_score(theta) / information.sum(axis=0)

    # Find the nearest root in the ascent direction, because non-monotonic curves have other, distant roots.
    direction, estimate = np.sign(compute_score(theta)), theta.copy()
    for _ in range(int(_MAX_ABSOLUTE_BIAS / _BRACKET_STEP)):
        if not (is_ascending := direction * compute_score(estimate + direction * _BRACKET_STEP) > 0).any():
            break
        estimate += is_ascending * direction * _BRACKET_STEP
    bracket = np.sort([estimate, estimate + direction * _BRACKET_STEP], axis=0)
    root = find_root(
        compute_score, tuple(bracket), args=(np.arange(len(theta)),), tolerances={"xatol": _ROOT_TOLERANCE}
    )
    # The bracket is invalid only where the bias is infinite, or the score at `estimate` is rounding error.
    estimate = np.where(root.success, root.x, estimate)
    return np.where(is_ascending, np.copysign(np.inf, direction), estimate - theta)
