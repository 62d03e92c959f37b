"""Point estimates of ability, and their reliability."""

import numpy as np
import pandas as pd

from bayesirt.core.posterior import choose_draw_count, compute_latent_posterior
from bayesirt.data import Responses
from bayesirt.errors import ModelError, suggest_name
from bayesirt.intervals import Columns, Interval, build_columns
from bayesirt.latent.model_data import ModelData
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import analyse_dimensions, is_multidimensional
from bayesirt.scoring.joint_scores import compute_joint_scores
from bayesirt.scoring.roots import find_roots

_METHODS = ("eap", "wle", "ml")


def abilities(
    fit: Fit, method: str = "eap", *, data: Responses | None = None, ci_prob: float | None = None
) -> pd.DataFrame:
    """Estimate each person's ability, with its standard error.

    Point estimates give biased statistics of groups, so use `plausible_values` for those.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    method : {"eap", "wle", "ml"}
        The expected a posteriori estimate (the posterior mean), Warm's weighted likelihood estimate, or the
        maximum likelihood estimate.
    data : Responses, optional
        New persons to score, on some or all of the fit's items. By default, the fitted persons.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By person: ``ability`` on the scale of the item parameters, ``ability_sd``, ``ability_lower``,
        ``ability_upper`` and ``n_responses``. A person without responses gets the population's distribution
        under "eap", and NaN otherwise. "ml" adds ``extreme``, which is true where the likelihood has no
        finite maximum; the row then has the WLE.

    See Also
    --------
    plausible_values : Draws for statistics of groups.
    reliability : The reliability of these scores.
    score_table : The ability for each sum score.

    Notes
    -----
    "eap" averages each person's posterior over the draws, so it carries the uncertainty of the items. After
    "ml" and "map" it is the posterior at the optimum. "wle" and "ml" take the items at their estimates, and
    their error is 1/√information.

    With several abilities, the rows are by (``person``, ``dimension``). "eap" then uses the responses on all
    dimensions, as `dimension_scores` does. "wle" and "ml" use only those on the dimension.

    References
    ----------
    Bock, R. D., & Mislevy, R. J. (1982). Adaptive EAP estimation of ability in a microcomputer environment.
    *Applied Psychological Measurement*, 6, 431-444.

    Warm, T. A. (1989). Weighted likelihood estimation of ability in item response theory. *Psychometrika*,
    54, 427-450.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> birt.abilities(fit, "eap")[["ability", "ability_sd"]].iloc[[0, -1]].round(2)
            ability  ability_sd
    person
    1         -1.87        0.69
    1000       0.73        0.80
    """
    if (name := str(method).lower()) not in _METHODS:
        raise ModelError(f"Unknown method {method!r}. {suggest_name(method, _METHODS)}")
    if is_multidimensional(fit):
        if name == "eap":
            return compute_joint_scores(fit, data, ci_prob, progressbar=False)
        return analyse_dimensions(abilities, fit, method=method, data=data, ci_prob=ci_prob)
    model_data, interval = (
        validate_fit(fit).get_model_data(data),
        Interval(Interval.from_probability(ci_prob).prob, "eti"),
    )
    columns = (
        _compute_eap(fit, model_data, interval)
        if name == "eap"
        else _compute_likelihood_estimates(fit, model_data, interval, name)
    )
    table = {column: values[model_data.plan.pattern] for column, values in columns.items()}
    if name != "eap":
        is_empty = model_data.response_counts == 0
        table = {
            column: np.where(is_empty, np.nan if v.dtype == float else False, v)
            for column, v in table.items()
        }
    table["n_responses"] = model_data.response_counts
    return interval.build_table(table, model_data.data.person_ids, method=name, weighted=fit.weighted)


def _compute_eap(fit: Fit, model_data: ModelData, interval: Interval) -> Columns:
    draws = [fit.point] if fit.is_optimum else fit.select_draws(choose_draw_count(fit))
    posterior = compute_latent_posterior(fit, model_data, draws)
    return build_columns("ability", *posterior.summarise_abilities(interval.tails))


def _compute_likelihood_estimates(
    fit: Fit, model_data: ModelData, interval: Interval, method: str
) -> Columns:
    roots = find_roots(fit, model_data, fit.point, weighted=method == "wle")
    columns = interval.summarise_normal("ability", roots.ability, roots.information**-0.5)
    return columns | ({"extreme": roots.is_extreme} if method == "ml" else {})


def reliability(fit: Fit, method: str = "eap", *, data: Responses | None = None) -> float | pd.Series:
    """Estimate the reliability of the ability estimates: the proportion of true variance in the scores.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    method : {"eap", "wle", "ml"}
        The type of score, as in `abilities`.
    data : Responses, optional
        New persons, on some or all of the fit's items. By default, the fitted persons.

    Returns
    -------
    float or Series
        The reliability among the persons with responses, using any sampling weights. 1 means no measurement
        error. With several abilities, a Series by dimension, each among the persons with responses on it, and
        NaN if those are fewer than two.

    See Also
    --------
    abilities : The scores.
    information : The precision at each ability.
    Responses.describe : Cronbach's alpha.

    Notes
    -----
    For "eap" it is var(EAP)/(var(EAP) + mean posterior variance). For "wle" and "ml" it is 1 −
    mean(SE²)/var(estimate), the person separation reliability, which can be negative on a very short test.

    References
    ----------
    Adams, R. J. (2005). Reliability as a measurement design effect. *Studies in Educational Evaluation*, 31,
    162-172.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> round(birt.reliability(fit), 2)
    0.73
    """
    table, weight = abilities(fit, method, data=data), fit.get_model_data(data).weight
    if np.count_nonzero(weight) < 2:
        raise ModelError("A reliability needs at least two persons with responses.")
    if not is_multidimensional(fit):
        return _compute_reliability(table, weight)
    names = table.index.unique("dimension")
    values = [_compute_reliability(table.iloc[k :: len(names)], weight) for k in range(len(names))]
    return pd.Series(values, names, name="reliability")


def _compute_reliability(table: pd.DataFrame, weight: np.ndarray) -> float:
    is_counted = (weight > 0) & (table["n_responses"].to_numpy() > 0)
    table, weight = table[is_counted], weight[is_counted]
    if len(table) < 2:
        return np.nan
    error = np.average(table["ability_sd"] ** 2, weights=weight)
    variance = np.cov(table["ability"], aweights=weight, ddof=table.attrs["method"] != "eap")
    return float(variance / (variance + error) if table.attrs["method"] == "eap" else 1 - error / variance)
