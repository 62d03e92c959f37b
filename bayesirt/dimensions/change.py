"""Change between the occasions of a longitudinal fit: of the population, and of each person."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from bayesirt.aliases import Label
from bayesirt.data import Responses
from bayesirt.errors import ModelError, suggest_name
from bayesirt.intervals import Columns, Interval
from bayesirt.labels import resolve_date_label
from bayesirt.latent.factor_structures import GroupedLabels, list_pairs
from bayesirt.latent.growth import LinearGrowth, OccasionNormal
from bayesirt.measurement.dimension_assignment import count_responses
from bayesirt.parallel import limit_blas_threads
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.results import Fit, validate_fit

_DRAW_COUNT = 40


def estimate_change(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Estimate the distribution of change between each pair of occasions, free of measurement error.

    Parameters
    ----------
    fit : Fit
        A fit of `Longitudinal`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By any groups and (``first``, ``second``), each with its uncertainty: the ``mean`` and the ``sd`` of
        the second ability minus the first, and the ``covariance`` and ``correlation`` of the two. With
        predictors these are conditional on them, as in `Fit.population`.

        The mean and SD are on the ability scale.

    See Also
    --------
    score_change : Each person's change.
    estimate_growth : The parameters of linear growth.
    Longitudinal : The model.

    References
    ----------
    Andersen, E. B. (1985). Estimating latent correlations between repeated testings. *Psychometrika*, 50,
    3-16.

    Examples
    --------
    >>> import numpy as np
    >>> items = {"difficulty": np.linspace(-1.5, 1.5, 12)}
    >>> ability = np.random.default_rng(0).normal(size=300)
    >>> before = birt.simulate_responses("Rasch", items, 300, mean=ability, sd=0.5, seed=1)
    >>> after = birt.simulate_responses("Rasch", items, 300, mean=ability + 0.5, sd=0.5, seed=2)
    >>> data = birt.Responses.concat({0: before, 1: after}, "occasion")
    >>> fit = birt.Longitudinal(data, "Rasch").fit("ml", seed=1)
    >>> birt.estimate_change(fit)[["mean", "sd", "correlation"]].round(1)
                  mean   sd  correlation
    first second
    0     1        0.6  0.7          0.8
    """
    distribution = _get_occasions(fit)
    size, offsets = len(distribution.dimensions), np.arange(len(distribution.design.groups))[:, None]
    first, second = ((offsets * size + indices).ravel() for indices in np.triu_indices(size, 1))

    def compute_change(values: Values) -> Values:
        sd = values["sd"]
        mean = values.get("mean", np.zeros_like(sd))
        covariance = sd[..., first] * sd[..., second] * values["correlation"]
        return {
            "mean": mean[..., second] - mean[..., first],
            "sd": np.sqrt(np.maximum(sd[..., first] ** 2 + sd[..., second] ** 2 - 2 * covariance, 0)),
            "covariance": covariance,
        }

    pairs = GroupedLabels(distribution.design, list_pairs(distribution.dimensions), "pair").index
    table = fit.build_table(["correlation"], ci_prob).set_axis(pairs)
    return _add_functions(table, fit, compute_change, {"sd": (0, np.inf)})


def estimate_growth(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Estimate the distribution of the persons' initial levels and growth rates.

    Parameters
    ----------
    fit : Fit
        A fit of `Longitudinal` with ``growth="linear"``.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By group, on the ability scale and each with its uncertainty: ``initial_mean`` and ``initial_sd`` at
        the first occasion, ``rate_mean`` and ``rate_sd`` for one unit of time, and the ``correlation`` of
        initial level and rate.

    See Also
    --------
    estimate_change : The change between two occasions.
    Longitudinal : The model.

    Examples
    --------
    >>> import numpy as np
    >>> items = {"difficulty": np.linspace(-1.5, 1.5, 12)}
    >>> ability = np.random.default_rng(0).normal(size=300)
    >>> before = birt.simulate_responses("Rasch", items, 300, mean=ability, sd=0.5, seed=1)
    >>> after = birt.simulate_responses("Rasch", items, 300, mean=ability + 0.5, sd=0.5, seed=2)
    >>> data = birt.Responses.concat({0: before, 1: after}, "occasion")
    >>> fit = birt.Longitudinal(data, "Rasch", growth="linear").fit("ml", seed=1)
    >>> birt.estimate_growth(fit)[["initial_sd", "rate_mean", "rate_sd"]].round(1)
           initial_sd  rate_mean  rate_sd
    group
    all           1.1        0.6      0.7
    """
    if not isinstance(distribution := _get_occasions(fit), LinearGrowth):
        raise ModelError('This fit has no growth curve. Use growth="linear", or birt.estimate_change(fit).')
    scales = {"initial": 1, "rate": np.ptp(distribution.times)}
    tables = {name: fit.build_table([f"growth_{name}"], ci_prob) for name in ("mean", "sd", "correlation")}
    columns = {
        str(column).replace("growth", factor): values.to_numpy()[index::2] / scale
        for index, (factor, scale) in enumerate(scales.items())
        for name in ("mean", "sd")
        for column, values in tables[name].items()
    }
    columns |= {str(name).removeprefix("growth_"): x.to_numpy() for name, x in tables["correlation"].items()}
    table = pd.DataFrame(columns, distribution.design.labels)
    table.attrs = tables["mean"].attrs
    return table


def score_change(
    fit: Fit,
    first: Label | None = None,
    second: Label | None = None,
    *,
    data: Responses | None = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Estimate each person's change in ability between two occasions, as a posterior mean.

    Parameters
    ----------
    fit : Fit
        A fit of `Longitudinal`.
    first, second : label, optional
        The two occasions. By default, the earliest and the latest.
    data : Responses, optional
        New persons, on some or all of the fit's occasions.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        By person: ``change``, the second ability minus the first; ``change_sd``; a normal interval from those
        two; ``n_responses_first`` and ``n_responses_second``. For a missed occasion, the change is a
        prediction from the other occasions.

    See Also
    --------
    estimate_change : The distribution of change.
    abilities : Each person's ability on each occasion.

    Notes
    -----
    After "nuts" and "advi" the uncertainty includes that of the parameters; after "ml" and "map" it
    conditions on the optimum.

    Examples
    --------
    >>> import numpy as np
    >>> items = {"difficulty": np.linspace(-1.5, 1.5, 12)}
    >>> ability = np.random.default_rng(0).normal(size=300)
    >>> before = birt.simulate_responses("Rasch", items, 300, mean=ability, sd=0.5, seed=1)
    >>> after = birt.simulate_responses("Rasch", items, 300, mean=ability + 0.5, sd=0.5, seed=2)
    >>> data = birt.Responses.concat({0: before, 1: after}, "occasion")
    >>> fit = birt.Longitudinal(data, "Rasch").fit("ml", seed=1)
    >>> birt.score_change(fit)[["change", "change_sd"]].head(3).round(1)
            change  change_sd
    person
    0          1.0        0.6
    1          1.2        0.6
    2          0.5        0.6
    """
    distribution = _get_occasions(fit)
    indices = _find_occasions(distribution.dimensions, first, second)
    model, model_data = fit.model, fit.get_model_data(data)
    draws = [fit.point] if fit.is_optimum else fit.select_draws(_DRAW_COUNT)
    contrast, moments = np.subtract(*np.eye(len(distribution.dimensions))[indices[::-1]]), np.zeros(())
    with limit_blas_threads():
        rule = fit.quadrature.refine_for_scoring(
            model.build_integrand(fit.point, model_data), model_data is not model.model_data
        )
        assert isinstance(rule, ExpectationPropagation)
        for values in track_progress(draws, "Scoring", progressbar):
            z, covariance = rule.compute_standardised_posterior(model.build_integrand(values, model_data))
            mean, sd = (
                x[model_data.plan.group] for x in distribution.compute_moments(values, model_data.covariates)
            )
            change, weights = (mean + sd * z) @ contrast, sd * contrast
            moments = moments + np.stack(
                [change, change**2 + np.vecdot(weights, np.matvec(covariance, weights))]
            )
    change, mean_square = moments[:, model_data.plan.pattern] / len(draws)
    interval = Interval(Interval.from_probability(ci_prob).prob, "eti")
    columns = interval.summarise_normal("change", change, np.sqrt(np.maximum(mean_square - change**2, 0)))
    counts = count_responses(model_data.data, distribution.factor_loadings.factor_mask[:, indices])
    columns |= {"n_responses_first": counts[:, 0], "n_responses_second": counts[:, 1]}
    return interval.build_table(columns, model_data.data.person_ids, method="eap", weighted=fit.weighted)


def _get_occasions(fit: object) -> OccasionNormal:
    model = validate_fit(fit).model
    if not isinstance(model.distribution, OccasionNormal):
        raise ModelError(f"This needs a Fit of a Longitudinal model, not of {type(model).__name__}.")
    return model.distribution


def _find_occasions(occasions: pd.Index, first: Label | None, second: Label | None) -> list[int]:
    labels = occasions.tolist()
    requested = labels[0] if first is None else first, labels[-1] if second is None else second
    selected = [resolve_date_label(label, labels) for label in requested]
    for label in selected:
        if label not in labels:
            raise ModelError(f"The fit has no occasion {label!r}. {suggest_name(label, occasions)}")
    if selected[0] == selected[1]:
        raise ModelError(f"`first` and `second` are both {selected[0]!r}. Name two different occasions.")
    return [labels.index(label) for label in selected]


def _add_functions(
    table: pd.DataFrame,
    fit: Fit,
    function: Callable[[Values], Values],
    supports: Mapping[str, tuple[float, float]],
) -> pd.DataFrame:
    """Prepend to `table` the summaries of a `function` of the parameters, with errors from their draws."""
    interval, estimates = Interval(table.attrs["ci_prob"], table.attrs["ci_kind"]), function(fit.point)
    columns: Columns = {}
    for name, draws in function({name: fit.get_values(name) for name in fit.point}).items():
        if fit.is_optimum:
            support = supports.get(name, (-np.inf, np.inf))
            columns |= interval.summarise_normal(name, estimates[name], draws.std(axis=0), support)
        else:
            columns |= interval.summarise_draws(name, draws)
    columns |= {str(name): column.to_numpy() for name, column in table.items()}
    return interval.build_table(columns, table.index, **table.attrs)
