"""Comparing fits of the same responses."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.diagnostics.leave_one_out import compute_loo
from bayesirt.errors import ModelError, format_labels, warn
from bayesirt.estimation.estimators import select_estimator
from bayesirt.latent.model_data import ModelData
from bayesirt.results import Fit, validate_fit
from bayesirt.validation import validate_integer

_MAX_PARETO_K = 0.7


def compare(
    fits: Mapping[Any, Fit], *, criteria: bool = True, draws: int = 1000, progressbar: bool = True
) -> pd.DataFrame:
    """Compare fitted models by leave-one-out cross-validation (LOO) and information criteria.

    One person is left out at a time, with ability integrated out, by Pareto-smoothed importance sampling.

    Parameters
    ----------
    fits : mapping
        Fits of the same responses and weights, by name.
    criteria : bool
        Whether to add the columns of `Fit.criteria`, which requires an ML fit of each model that was fitted
        by another method. They are omitted if some models have random effects on the items and others do not,
        or if ML does not apply to one of them.
    draws : int
        The number of draws of each fit to use.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        By model, best first. ``elpd`` is the expected log predictive density, summed over persons with any
        sampling weights, and ``se`` is its standard error. ``elpd_diff`` is the difference from the best
        model, and ``dse`` its standard error; a difference beyond twice ``dse`` is unlikely to be due to
        chance. ``p`` is the effective number of parameters. ``pareto_k`` is the largest Pareto shape of any
        person, and ``n_unreliable`` counts those above 0.7. Standard errors follow the survey's design, if
        there is one. ``ghp_diff`` is the excess of the Gilula-Haberman penalty over the best, which is
        notable above 0.001.

    See Also
    --------
    Fit.criteria : The criteria of one fit.
    assess_model_fit : Absolute fit.
    compare_invariance_levels : Compare the levels of measurement invariance.

    References
    ----------
    Vehtari, A., Gelman, A., & Gabry, J. (2017). Practical Bayesian model evaluation using leave-one-out
    cross-validation and WAIC. *Statistics and Computing*, 27, 1413-1432.

    Examples
    --------
    >>> data = birt.datasets.load("timss")
    >>> fits = {family: birt.IRT(data, family).fit("ml", seed=1) for family in ["Rasch", "GPCM"]}
    >>> birt.compare(fits)[["n_parameters", "aic"]].round(1)
           n_parameters      aic
    model
    GPCM           26.0  20895.8
    Rasch          16.0  21647.3
    """
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError('`compare` takes a mapping of fits, such as {"Rasch": rasch_fit, "2PL": other_fit}.')
    validate_integer("draws", draws, 100)
    samples = {name: validate_fit(fit).get_model_data(None) for name, fit in fits.items()}
    name, model_data = next(iter(samples.items()))
    orders = {other: _match_person_order(fits[name], fit) for other, fit in fits.items()}
    if mismatched_names := [other for other, order in orders.items() if order is None]:
        raise ModelError(
            f"The fits {format_labels(mismatched_names)} are of other persons, items, scores or weights than "
            f"{format_labels([name])}. Likelihoods of different data cannot be compared."
        )
    results = {name: compute_loo(fit, draws, progressbar) for name, fit in fits.items()}
    elpd = np.column_stack([result.elpd[orders[name]] for name, result in results.items()])
    total = model_data.weight @ elpd
    table = pd.DataFrame(
        {
            "elpd": total,
            "se": _compute_total_errors(model_data, elpd),
            "elpd_diff": total - total.max(),
            "dse": _compute_total_errors(model_data, elpd - elpd[:, [total.argmax()]]),
            "p": [samples[name].weight @ (result.lpd - result.elpd) for name, result in results.items()],
            "pareto_k": [pd.Series(result.pareto_k).max() for result in results.values()],
            "n_unreliable": [int(np.sum(result.pareto_k > _MAX_PARETO_K)) for result in results.values()],
        },
        pd.Index(list(fits), name="model", tupleize_cols=False),
    )
    if (is_unreliable := table["n_unreliable"] > 0).any():
        warn(
            f"Pareto k is above {_MAX_PARETO_K} for some persons under "
            f"{format_labels(table.index[is_unreliable])}, so their `elpd` is unreliable. "
            'Use method="nuts" and more `draws`, or use the information criteria.'
        )
    if criteria and _have_comparable_criteria(fits.values()):
        table = table.join(pd.DataFrame([fit.criteria() for fit in fits.values()], table.index))
        table["ghp_diff"] = table["ghp"] - table["ghp"].min()
    table.attrs = {"unit": "person", "weighted": model_data.is_weighted}
    return table.sort_values("elpd", ascending=False)


def _have_comparable_criteria(fits: Collection[Fit]) -> bool:
    """Whether ML applies to all models, and all or none have random effects on the items."""
    try:
        for fit in fits:
            select_estimator(fit.model).check_method(fit.model, "ml")
    except ModelError:
        return False
    # A likelihood with the items integrated out is not comparable to one with fixed items.
    random_terms = (fit.model.effects.random_terms for fit in fits)
    return len({any(term.target not in ("mean", "sd") for term in terms) for terms in random_terms}) == 1


def _match_person_order(first: Fit, other: Fit) -> np.ndarray | None:
    """The indices in `other` of the persons of `first`, or None unless the two hold the same data."""
    first_data, other_data = first.data, other.data
    order = other_data.person_ids.get_indexer(first_data.person_ids)
    if (first_data.n_persons, set(first_data.item_ids)) != (
        other_data.n_persons,
        set(other_data.item_ids),
    ) or (order < 0).any():
        return None
    cells = (
        first_data.cells
        if first_data is other_data
        else other_data.with_survey(None)
        .select(persons=first_data.person_ids, items=first_data.item_ids)
        .cells
    )
    is_equal = all(map(np.array_equal, first_data.cells, cells, strict=True)) and np.allclose(
        first.model.model_data.weight, other.model.model_data.weight[order]
    )
    return order if is_equal else None


def _compute_total_errors(model_data: ModelData, values: np.ndarray) -> np.ndarray:
    centred = values - np.average(values, axis=0, weights=model_data.weight)
    if not model_data.has_survey:
        return np.sqrt(model_data.weight @ centred**2)
    return np.sqrt(np.diag(model_data.compute_total_covariance(centred)))
