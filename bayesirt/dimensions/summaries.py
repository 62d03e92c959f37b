"""Tables of a fit's dimensions."""

import numpy as np
import pandas as pd

from bayesirt.core.data_items import PooledItems
from bayesirt.errors import ModelError
from bayesirt.latent.factor_structures import GroupedLabels, list_pairs
from bayesirt.measurement.columns import is_slope
from bayesirt.results import Fit
from bayesirt.scoring.joint_scores import get_factor_distribution


def dimension_correlations(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise the latent correlations between the dimensions, which are free of measurement error.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional` with the structure "correlated", "nested" or "higher-order".
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``first``, ``second``): ``correlation``, with its uncertainty. Under "nested" these are the
        correlations of the specific factors; under "higher-order", the products of two loadings.

        Correlations near 1 suggest that one dimension is enough.

    See Also
    --------
    general_share : The strength of a general factor.
    plot_dimensions : Plot the correlations.
    Multidimensional : The model.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> birt.dimension_correlations(fit)[["correlation", "correlation_sd"]].round(2)
                  correlation  correlation_sd
    first second
    want  do             0.77            0.04
    """
    distribution = get_factor_distribution(fit)
    if "correlation" not in fit.get_names():
        raise ModelError('This structure has no correlations. Use structure="correlated" or "nested".')
    pairs = GroupedLabels(distribution.design, list_pairs(distribution.dimensions), "pair")
    return fit.build_table(["correlation"], ci_prob).set_axis(pairs.index)


def general_share(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Estimate the explained common variance: the general factor's share, Σλ²/(Σλ² + Σγ²).

    λ and γ are the items' slopes on the standardised general and specific factors. Above 0.5, the general
    factor explains more than the others together.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional` whose structure has a general factor.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        ``general_share`` with its uncertainty: for the whole test in the row "all", then for the items of
        each dimension.

    See Also
    --------
    dimension_table : The factors' SDs and loadings.
    dimension_correlations : The latent correlations.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Reise, S. P. (2012). The rediscovery of bifactor measurement models. *Multivariate Behavioral Research*,
    47, 667-696.

    Examples
    --------
    >>> data = birt.datasets.load("pisa_math")
    >>> fit = birt.Multidimensional(data, "testlet", "testlet", family="Rasch").fit("ml", seed=1)
    >>> print(birt.general_share(fit).loc["all", "general_share"].round(2))
    0.65
    """
    get_factor_distribution(fit)
    if "general_share" not in fit.get_names():
        raise ModelError(
            'A correlated model has no general factor. Use structure="bifactor", "nested" or "higher-order".'
        )
    return fit.build_table(["general_share"], ci_prob)


def dimension_table(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise each factor of a multidimensional fit.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By dimension, after "general" if the items load on a general factor: ``n_items``, and the columns of
        `Fit.population`. ``sd`` is free in the Rasch family and for testlets, where a value near 0 means no
        local dependence. Under "higher-order", ``loading`` is the dimension's correlation with the general
        factor.

    See Also
    --------
    dimension_correlations : The latent correlations.
    summarise_slopes : The items' slopes on each factor.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> birt.dimension_table(fit)[["n_items", "sd"]].round(1)
               n_items   sd
    dimension
    want            12  1.4
    do              12  1.7
    """
    loadings = get_factor_distribution(fit).factor_loadings
    table, first_curves = fit.population(ci_prob=ci_prob), PooledItems(fit.model).curve_indices
    table.insert(0, "n_items", np.resize(loadings.factor_mask[first_curves].sum(axis=0), len(table)))
    return table


def summarise_slopes(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise each item's slope on each of its factors, including cross-loadings and specific slopes.

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``item``, ``dimension``): ``slope`` with its uncertainty. An item that differs by group has a row
        for each curve, such as "male/q1". A nominal item has the slope of its last category.

        Slopes are in the logistic metric, and are not standardised factor loadings.

    See Also
    --------
    plot_dimensions : Plot the slopes.
    Fit.items : All item parameters.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode").fit("ml", seed=1)
    >>> birt.summarise_slopes(fit)[["slope"]].head(3).round(1)
                           slope
    item        dimension
    S1WantCurse want         1.9
    S1WantScold want         2.1
    S1WantShout want         1.4
    """
    distribution = get_factor_distribution(fit)
    loadings = distribution.factor_loadings
    names = [*filter(is_slope, fit.get_names("item")), *loadings.variables]
    if not names:
        raise ModelError("The families of this fit have no `slope`. Use fit.items().")
    tables = {name: fit.build_table([name], ci_prob) for name in names}
    item, factor = np.nonzero(loadings.factor_mask)
    columns = {
        f"slope{suffix}": loadings.compute_slope_matrix(
            {name: table[name + suffix].to_numpy() for name, table in tables.items()}
        )[item, factor]
        for suffix in ("", "_sd", "_lower", "_upper")
    }
    levels = loadings.assignment.items[item], distribution.factors[factor]
    table = pd.DataFrame(columns, pd.MultiIndex.from_arrays(levels, names=["item", "dimension"]))
    table.attrs = tables[names[0]].attrs
    return table
