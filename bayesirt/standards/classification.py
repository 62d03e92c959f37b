"""The classes of a mixture, and class membership."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import entr

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core.posterior import choose_draw_count, compute_latent_posterior
from bayesirt.data import Responses
from bayesirt.intervals import Columns, Interval
from bayesirt.latent.model_data import ModelData
from bayesirt.models.mixtures.degeneracy import (
    compute_score_probabilities,
    find_degenerate_classes,
    validate_mixture_fit,
)
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.scoring.chains import generate_classes
from bayesirt.scoring.imputation import impute_latent_values
from bayesirt.scoring.roots import compute_information_terms

_DRAW_COUNT = 400
_WLE_TOLERANCE, _MAX_ITERATIONS = 2e-3, 40


def classes(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise the latent classes of a mixture, and how well they separate the persons.

    Parameters
    ----------
    fit : Fit
        A fit of `MixtureRasch`, `UnconstrainedMixtureRasch` or `LatentClass`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By class, lowest first: the class proportion ``share``, the ``location`` in logits and any ``sd``,
        with their uncertainty; ``modal_share``, the proportion of persons for whom it is the most probable
        class; and ``acp``, their average probability of it. A `MixtureRasch` adds ``cut``: the WLE at which
        this class and the next are equally probable, for a person who takes all items. There is no cut next
        to an empty class, or between classes that coincide. ``attrs["entropy"]`` is the relative entropy,
        which indicates a high separation above 0.8, a medium one above 0.6, and a low one above 0.4.

    See Also
    --------
    classify : Each person's class probabilities.
    class_profiles : Each class's item probabilities.
    select_classes : Choose the number of classes.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> birt.classes(fit)[["share", "location", "acp"]].round(2)
           share  location   acp
    class
    1       0.61     -0.78  0.94
    2       0.39      1.21  0.91
    """
    model, interval = validate_mixture_fit(fit).model, Interval.from_probability(ci_prob)
    table = fit.build_table([name for name in fit.get_names("class") if name != "base_share"], ci_prob)
    if model.measurement.item_map.has_one_curve:
        table = table.assign(**_compute_cuts(fit, interval))
    if fit.data.n_persons:
        modal_share, acp, entropy = compute_classification_quality(fit)
        table = table.assign(modal_share=modal_share, acp=acp)
        table.attrs["entropy"] = entropy
    return table


def classify(fit: Fit, *, data: Responses | None = None) -> pd.DataFrame:
    """Compute each person's posterior probability of each latent class.

    After "nuts" or "advi" it is averaged over the draws, and otherwise taken at the optimum.

    Parameters
    ----------
    fit : Fit
        A fit of a mixture, such as `MixtureRasch`.
    data : Responses, optional
        New persons, on some or all of the fit's items.

    Returns
    -------
    DataFrame
        By person: a column of probabilities for each class, named 1, 2, ...; ``modal``, the most probable
        class; and ``n_responses``. A person without responses gets the class proportions.

    See Also
    --------
    class_draws : Draws of the class, for statistics of groups.
    classes : Summarise the classes.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> birt.classify(fit).head(3).round(2)
               1     2  modal  n_responses
    person
    1       0.00  1.00      2           11
    2       1.00  0.00      1           11
    3       0.99  0.01      1           11
    """
    labels, model_data = validate_mixture_fit(fit).model.distribution.class_labels, fit.get_model_data(data)
    probability = _compute_class_probabilities(fit, model_data)[model_data.plan.pattern]
    table = pd.DataFrame(probability, model_data.data.person_ids, labels.tolist())
    table = table.assign(modal=labels[probability.argmax(axis=1)], n_responses=model_data.response_counts)
    table.attrs = {"weighted": fit.weighted, "surveyed": model_data.data.survey is not None}
    return table


def class_draws(
    fit: Fit,
    n: int = 10,
    condition_on: ColumnSelector = (),
    *,
    data: Responses | None = None,
    seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Draw each person's latent class `n` times, each time under another draw of the parameters.

    These are the counterpart of plausible values for a mixture. With them,
    ``estimate(data, draws, "shares", by=...)`` and `agreement` include the uncertainty of the classification.

    Parameters
    ----------
    fit : Fit
        A fit of a mixture, such as `MixtureRasch`.
    n, condition_on, data, seed
        As in `plausible_values`. The items and locations are fixed at each draw, and the shares follow the
        conditioning model.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataArray
        Classes from 1, with the dims (``person``, ``pv``).

    See Also
    --------
    classify : The class probabilities.
    estimate : Class proportions by group.
    agreement : Compare two classifications.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> draws = birt.class_draws(fit, 5, seed=1)
    >>> birt.estimate(fit.data, draws, "shares")["estimate"].round(1).tolist()
    [0.6, 0.4]
    """
    validate_mixture_fit(fit)
    # A derived seed: common random numbers with `plausible_values` under the same `seed` would inflate
    # agreement.
    rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
    draws = impute_latent_values(fit, n, condition_on, data, rng, progressbar, generate_classes)
    return (
        draws.copy(data=draws.to_numpy().astype(int) + 1).rename("class").assign_attrs(source="class_draws")
    )


def class_profiles(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Compute each latent class's probability of the highest score on each item.

    Parameters
    ----------
    fit : Fit
        A fit of a mixture, such as `MixtureRasch` or `LatentClass`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``class``, ``item``): ``probability``, with its uncertainty.

    See Also
    --------
    plot_class_profiles : Plot the profiles.
    classes : Summarise the classes.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> birt.class_profiles(fit)["probability"].unstack("class").head(3).round(2)
    class       1     2
    item
    M192Q01  0.28  0.74
    M406Q01  0.26  0.72
    M406Q02  0.13  0.52
    """
    model, interval, data = validate_mixture_fit(fit).model, Interval.from_probability(ci_prob), fit.data

    top_scores = data.max_score, np.arange(data.n_items)

    def compute_probabilities(draw: Values) -> np.ndarray:
        return compute_score_probabilities(fit, draw)[top_scores].T.ravel()

    columns = interval.summarise_draws(
        "probability", np.array([compute_probabilities(draw) for draw in fit.select_draws(_DRAW_COUNT)])
    )
    if fit.is_optimum:
        columns["probability"] = compute_probabilities(fit.point)
    index = pd.MultiIndex.from_product([model.distribution.class_labels, data.item_ids])
    return interval.build_table(columns, index, weighted=fit.weighted)


def compute_classification_quality(fit: Fit) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each class's modal share and ACP, and the relative entropy, over persons with responses."""
    model_data = fit.get_model_data(None)
    probability, weight = (
        _compute_class_probabilities(fit, model_data),
        model_data.plan.weight / model_data.plan.weight.sum(),
    )
    modal, class_count = probability.argmax(axis=1), probability.shape[1]
    share = np.bincount(modal, weight, class_count)
    acp = np.bincount(modal, weight * probability.max(axis=1), class_count) / np.where(
        share > 0, share, np.nan
    )
    entropy = 1 - weight @ entr(probability).sum(axis=1) / np.log(class_count) if class_count > 1 else np.nan
    return share, acp, float(entropy)


def _compute_class_probabilities(fit: Fit, model_data: ModelData) -> np.ndarray:
    """Return the posterior class probabilities, as patterns × classes."""
    draws = [fit.point] if fit.is_optimum else fit.select_draws(max(choose_draw_count(fit), _DRAW_COUNT // 2))
    return compute_latent_posterior(fit, model_data, draws).compute_class_probabilities()


def _compute_cuts(fit: Fit, interval: Interval) -> Columns:
    # The range is wide enough for the WLE of a zero or perfect score.
    centre, half_width = (
        np.median(fit.point["difficulty"]),
        8 + np.ptp(np.clip(fit.point["difficulty"], -4, 4)) / 2,
    )
    limits = centre - half_width, centre + half_width

    def compute_cuts(draw: Values) -> np.ndarray:
        """Return the weighted score at which adjacent classes are equally likely, converted to a WLE."""
        log_zero = fit.model.curves.compute_log_probabilities(draw, draw["location"])[0][0].sum(axis=0)
        location = draw["location"]
        score = -np.diff(np.log(draw["share"]) + log_zero) / np.maximum(np.diff(location), 1e-9)
        midpoint = np.clip((location[1:] + location[:-1]) / 2, *limits)
        return np.append(_convert_scores_to_wle(fit, draw, score, midpoint, limits), np.nan)

    columns = interval.summarise_draws(
        "cut", np.array([compute_cuts(draw) for draw in fit.select_draws(_DRAW_COUNT)])
    )
    if fit.is_optimum:
        columns["cut"] = compute_cuts(fit.point)
    is_empty, is_coincident = find_degenerate_classes(fit)
    is_undefined = (
        is_empty
        | np.append(is_empty[1:] | np.diag(is_coincident, 1), True)
        | (np.abs(columns["cut"] - centre) > half_width - 2 * _WLE_TOLERANCE)
    )
    return {name: np.where(is_undefined, np.nan, values) for name, values in columns.items()}


def _convert_scores_to_wle(
    fit: Fit, draw: Values, score: np.ndarray, start: np.ndarray, limits: tuple[float, float]
) -> np.ndarray:
    """Return the WLE of each weighted `score` within `limits`, by Newton's method with bisection."""
    theta, (lower, upper) = start, np.outer(limits, np.ones(len(score)))
    for _ in range(_MAX_ITERATIONS if len(score) else 0):
        slope, *terms = compute_information_terms(fit, draw, theta, order=2)
        information, warm_correction = np.maximum(terms[0].sum(axis=0), 1e-200), terms[1].sum(axis=0)
        residual = score + slope[0].sum(axis=0) + warm_correction / (2 * information)
        lower, upper = np.where(residual > 0, [theta, upper], [lower, theta])
        previous, theta = theta, theta + residual / information
        theta = np.where((lower <= theta) & (theta <= upper), theta, (lower + upper) / 2)
        if np.abs(theta - previous).max() < _WLE_TOLERANCE:
            break
    return theta
