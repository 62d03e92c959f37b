"""Empirical and model-implied item characteristic curves."""

import numpy as np
import pandas as pd

from bayesirt.aliases import ItemSelector, Numbers
from bayesirt.core.data_items import find_curve_indices
from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.diagnostics.groups import coarsen_quadrature
from bayesirt.intervals import Columns, Interval
from bayesirt.parallel import map_chunks
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import run_by_dimension
from bayesirt.scoring.precision import validate_abilities
from bayesirt.validation import check_curve_memory, validate_integer

_DRAW_COUNT = 200
# The number of probabilities whose draws are in memory at once.
_CHUNK_VALUE_COUNT = 1 << 15


@run_by_dimension
def item_curves(
    fit: Fit, theta: Numbers | None = None, *, items: ItemSelector | None = None, ci_prob: float | None = None
) -> pd.DataFrame:
    """Compute the item characteristic curves: the model's probability of each score at each ability.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    theta : float or sequence, optional
        The abilities, on the scale of the item parameters. By default, −4 to 4 in steps of 0.1.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``item``, ``score``, ``ability``): ``probability``, with its uncertainty over the draws.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_item_curves : Plot the curves.
    empirical_curves : The observed proportions.
    information : The item information functions.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> birt.item_curves(fit, [-2, 0, 2], items="item3").loc[("item3", 1), ["probability"]].round(2)
             probability
    ability
    -2.0            0.17
     0.0            0.86
     2.0            0.99
    """
    theta, interval = validate_abilities(theta), Interval.from_probability(ci_prob)
    item_indices = find_curve_indices(validate_fit(fit).model, items)
    check_curve_memory(len(item_indices), len(theta), 2 * _DRAW_COUNT * fit.model.measurement.score_count)

    draws = fit.select_draws(_DRAW_COUNT)

    def summarise_items(indices: np.ndarray) -> Columns:
        def compute_probabilities(draw: dict[str, np.ndarray]) -> np.ndarray:
            log_p = fit.model.curves.compute_log_probabilities(draw, theta, item=indices)[0]
            return np.exp(log_p).swapaxes(0, 1).ravel()

        columns = interval.summarise_draws("probability", np.array([*map(compute_probabilities, draws)]))
        return columns | ({"probability": compute_probabilities(fit.point)} if fit.is_optimum else {})

    chunk_size = max(_CHUNK_VALUE_COUNT // (len(theta) * fit.model.measurement.score_count), 1)
    parts = map_chunks(lambda chunk: summarise_items(item_indices[chunk]), len(item_indices), chunk_size)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    index, is_possible = _build_score_index(fit, item_indices, pd.Index(theta, name="ability"))
    return interval.build_table(columns, index, weighted=fit.weighted)[is_possible]


@run_by_dimension
def empirical_curves(fit: Fit, bins: int = 10, *, items: ItemSelector | None = None) -> pd.DataFrame:
    """Compute empirical item curves: the observed proportion of each score in bands of ability.

    The bands contain about equally many persons. Each person is allocated to them by their posterior
    distribution, because binning by a point estimate would overestimate the slope of every curve.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    bins : int
        The number of bands.
    items : label, list of labels or glob, optional
        The items to include. By default, all.

    Returns
    -------
    DataFrame
        By (``item``, ``score``, ``band``): the band's mean ``ability``, its number of persons ``n``, and the
        ``observed`` and ``expected`` proportions. If the item fits, the two are close in every band.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    plot_item_curves : Plot them over the model's curves.
    item_fit : Their distance as the RMSD.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> table = birt.empirical_curves(fit, 3, items="M423Q01")
    >>> table.loc[("M423Q01", 1), ["ability", "observed", "expected"]].round(2)
          ability  observed  expected
    band
    1       -1.29      0.59      0.51
    2       -0.01      0.77      0.78
    3        1.34      0.86      0.93
    """
    model_data, bins = validate_fit(fit).get_model_data(None), validate_integer("bins", bins)
    item_indices = find_curve_indices(fit.model, items)
    quadrature = coarsen_quadrature(fit.quadrature).halve_spacing().halve_spacing()
    posterior = compute_latent_posterior(fit, model_data, quadrature=quadrature)
    (nodes, log_table, _), counts = posterior.tables, posterior.compute_expected_counts()
    mass = counts.sum(axis=(0, 1))
    band = pd.factorize(np.minimum((mass.cumsum() - mass / 2) / mass.sum() * bins, bins - 1).astype(int))[0]
    is_in_band = band[:, None] == np.arange(band.max() + 1)
    probability = np.exp(log_table.reshape(counts.shape)[:, item_indices])
    counts = counts[:, item_indices]
    respondent_counts = np.broadcast_to(counts.sum(axis=0), counts.shape)
    band_counts = respondent_counts @ is_in_band
    sums = {
        "ability": respondent_counts * nodes,
        "observed": counts,
        "expected": respondent_counts * probability,
    }
    columns = {
        name: (values @ is_in_band) / np.where(band_counts > 0, band_counts, np.nan)
        for name, values in sums.items()
    } | {"n": band_counts}
    index, is_possible = _build_score_index(fit, item_indices, pd.RangeIndex(1, band.max() + 2, name="band"))
    table = pd.DataFrame({name: values.swapaxes(0, 1).ravel() for name, values in columns.items()}, index)[
        is_possible
    ]
    table.attrs["weighted"] = fit.weighted
    return table


def _build_score_index(
    fit: Fit, item_indices: np.ndarray, inner_level: pd.Index
) -> tuple[pd.MultiIndex, np.ndarray]:
    """An index over all scores of the test, and a mask of those that each item can have."""
    scores = pd.RangeIndex(fit.model.measurement.score_count, name="score")
    is_possible = scores.to_numpy() <= fit.model.model_data.data.max_score[item_indices, None]
    return pd.MultiIndex.from_product(
        [fit.model.model_data.data.item_ids[item_indices], scores, inner_level]
    ), is_possible.ravel().repeat(len(inner_level))
