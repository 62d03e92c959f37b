"""Decomposition of the latent response variance by source, for each draw."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from bayesirt.errors import ModelError
from bayesirt.intervals import Columns, Interval
from bayesirt.results import Fit, validate_fit

SOURCES = pd.Index(["pupil", "school", "person", "item", "residual"], name="source")
#: The variance of the standard logistic distribution.
RESIDUAL_VARIANCE = np.pi**2 / 3


class VarianceTerms(NamedTuple):
    """The grand intercept and the three variances, as arrays of one shape."""

    intercept: np.ndarray
    pupil: np.ndarray
    school: np.ndarray
    item: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        """The variances, with a last axis indexed by `SOURCES`, like `share` and `ratio`."""
        residual = np.full_like(self.item, RESIDUAL_VARIANCE)
        return np.stack([self.pupil, self.school, self.pupil + self.school, self.item, residual], axis=-1)

    @property
    def share(self) -> np.ndarray:
        return self.variance / (self.pupil + self.school + self.item + RESIDUAL_VARIANCE)[..., None]

    @property
    def ratio(self) -> np.ndarray:
        return self.variance / (self.pupil + self.school)[..., None]

    @property
    def probability(self) -> np.ndarray:
        return expit(self.intercept)


class Decomposition(NamedTuple):
    """One fit's draws, and its optimum if it has one."""

    draws: VarianceTerms
    optimum: VarianceTerms | None

    @classmethod
    def from_fit(cls, fit: Fit) -> Decomposition:
        def extract_terms(values: Mapping[str, np.ndarray]) -> VarianceTerms:
            intercept = values["grand_intercept"][..., 0]
            sds = (values.get(f"sd_{level}", np.zeros(1))[..., 0] for level in VarianceTerms._fields[1:])
            return VarianceTerms(intercept, *(np.broadcast_to(sd**2, intercept.shape) for sd in sds))

        draws = extract_terms(
            {name: fit.get_values(name) for name in validate_crossed_fit(fit).get_names("group")}
        )
        return cls(draws, extract_terms(fit.point) if fit.is_optimum else None)

    def summarize_terms(self, names: Sequence[str], interval: Interval) -> Columns:
        """Summarize the terms in `names` by the optimum or the posterior mean (the median for a ratio)."""
        columns: Columns = {}
        for name in names:
            draws = getattr(self.draws, name)
            columns |= interval.summarise_draws(name, draws.reshape(len(draws), -1), is_ratio=name == "ratio")
            if self.optimum is not None:
                columns[name] = np.ravel(getattr(self.optimum, name))
                if name in ("variance", "share", "ratio"):
                    # Extend the interval to include the optimum: if a variance is estimated at 0, all its
                    # draws are positive.
                    columns[f"{name}_lower"] = np.minimum(columns[f"{name}_lower"], columns[name])
                    columns[f"{name}_upper"] = np.maximum(columns[f"{name}_upper"], columns[name])
        return columns


def variance_components(
    fits: Fit | Mapping[Any, Any], *, names: Sequence[str] | None = None, ci_prob: float | None = None
) -> pd.DataFrame:
    """Decompose the latent response variance into pupil, school, item and residual components.

    Parameters
    ----------
    fits : Fit or mapping
        A fit of `Crossed`, or a mapping of them. Tuples as keys, or nested mappings, give several levels.
    names : list of str, optional
        Names for those levels of the index.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        Rows ``pupil``, ``school``, ``person`` (their sum), ``item`` and ``residual`` (π²/3). Columns
        ``variance``, ``share`` (of the total, from 0 to 1) and ``ratio`` (to the person variance, so the
        item's is the variance component ratio), each with its uncertainty over the draws. Estimates are the
        optimum or posterior means, but medians for the ratio. With predictors, variances are what those
        leave unexplained. Without a school level, its row is zero.

        Variances are in squared logits. An item ratio above 1 means that the items differ more than the
        persons do.

    See Also
    --------
    Crossed : The model.
    variance_draws : The draws of these quantities.
    plot_variance_components : Plot the shares.
    variance_study : Many countries and domains.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> birt.variance_components(fit)[["variance", "share", "ratio"]].round(2)
              variance  share  ratio
    source
    pupil         0.83   0.16   0.59
    school        0.57   0.11   0.41
    person        1.40   0.27   1.00
    item          0.42   0.08   0.30
    residual      3.29   0.64   2.34
    """
    return _build_summary_table(fits, ["variance", "share", "ratio"], SOURCES, names, ci_prob)


def success_probability(
    fits: Fit | Mapping[Any, Any], *, names: Sequence[str] | None = None, ci_prob: float | None = None
) -> pd.DataFrame:
    """Estimate the probability that an average pupil of an average school answers an average item correctly.

    Parameters
    ----------
    fits, names, ci_prob
        As in `variance_components`.

    Returns
    -------
    DataFrame
        A row for each fit: the grand ``intercept`` and its logistic, ``probability``. All effects and coded
        predictors are zero there, so it lies further from one half than the proportion correct does.

    See Also
    --------
    plot_success_probability : Plot it by country.
    variance_components : The variances around it.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> birt.success_probability(fit)[["intercept", "probability"]].round(2)
           intercept  probability
    group
    all         0.15         0.54
    """
    return _build_summary_table(fits, ["intercept", "probability"], None, names, ci_prob)


def variance_draws(fit: Fit) -> xr.Dataset:
    """Return the draws of the variance components, for ArviZ.

    Parameters
    ----------
    fit : Fit
        A fit of `Crossed`.

    Returns
    -------
    Dataset
        ``variance``, ``share`` and ``ratio`` with the dims (``chain``, ``draw``, ``source``), as
        `variance_components` defines them, and the success ``probability`` with the dims (``chain``,
        ``draw``).

    See Also
    --------
    variance_components : Their summary.
    success_probability : The summary of the probability.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> dict(birt.variance_draws(fit)["share"].sizes)
    {'chain': 1, 'draw': 1000, 'source': 5}
    """
    draws, chain_count = Decomposition.from_fit(fit).draws, fit.idata["posterior"].sizes.get("chain", 1)
    draws = VarianceTerms(*(values.reshape(chain_count, -1) for values in draws))
    variables: dict[str, Any] = {
        name: (("chain", "draw", "source"), getattr(draws, name)) for name in ("variance", "share", "ratio")
    }
    variables["probability"] = ("chain", "draw"), draws.probability
    coords = {"chain": np.arange(chain_count), "draw": np.arange(draws.item.shape[1]), "source": SOURCES}
    return xr.Dataset(variables, coords)


def school_effects(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise each school's random effect on ability.

    Parameters
    ----------
    fit : Fit
        A fit of `Crossed` with a school level.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By school: ``school_effect`` in logits with its uncertainty, and ``n_pupils``, the number with
        responses. A positive effect means higher ability. The effects are shrunk towards 0, more so in small
        schools.

    See Also
    --------
    item_effects : The items' effects.
    variance_components : The variance between schools.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> birt.school_effects(fit)[["school_effect", "n_pupils"]].head(3).round(2)
            school_effect  n_pupils
    school
    900015          -0.35        11
    900029           0.53        11
    900041           0.45        11
    """
    table = validate_crossed_fit(fit).build_table(fit.get_names("school"), ci_prob, "school level")
    if fit.data.n_persons:
        table["n_pupils"] = count_pupils_by_school(fit)
    return table


def item_effects(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise each item's random effect.

    Parameters
    ----------
    fit : Fit
        A fit of `Crossed`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By item: ``item_effect`` in logits, with its uncertainty. It is the residual easiness given the grand
        intercept and any item predictors, so a positive effect means an easier item.

    See Also
    --------
    school_effects : The schools' effects.
    variance_components : The variance between items.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> birt.item_effects(fit)[["item_effect"]].head(3).round(2)
             item_effect
    item
    M192Q01        -0.36
    M406Q01        -0.45
    M406Q02        -1.30
    """
    return validate_crossed_fit(fit).build_table(["item_effect"], ci_prob)


def count_pupils_by_school(fit: Fit) -> np.ndarray:
    """Return the number of pupils with responses in each school. `fit` must have the school effects."""
    (term,) = (term for term in fit.model.effects.random_terms if term.name == "school_effect")
    codes = term.encode_levels(fit.data.persons, "persons")
    return np.bincount(codes[fit.model.model_data.response_counts > 0], minlength=len(term.levels))


def validate_crossed_fit(fit: object) -> Fit:
    """Return `fit`, and raise unless it has the variables of a variance decomposition."""
    fit = validate_fit(fit)
    if not {"grand_intercept", "sd_pupil", "sd_item", "item_effect"} <= fit.model.variables.keys():
        raise ModelError(
            f"Expected a fit of birt.Crossed(data, school=...). In {type(fit.model).__name__} the items "
            "are not random, so they have no variance."
        )
    return fit


def flatten_fits(fits: Mapping[Any, Any], names: Sequence[str] | None) -> tuple[pd.Index, list[Fit]]:
    """Flatten the possibly nested mapping `fits` into an index of keys and a list of fits."""

    def iterate_fits(
        node: Fit | Mapping[Any, Any], key: tuple[Any, ...]
    ) -> Iterator[tuple[tuple[Any, ...], Fit]]:
        if not isinstance(node, Mapping):
            yield key, validate_crossed_fit(node)
            return
        for label, child in node.items():
            yield from iterate_fits(child, (*key, *(label if isinstance(label, tuple) else [label])))

    keyed_fits = list(iterate_fits(fits, ()))
    if len(depths := {len(key) for key, _ in keyed_fits}) != 1:
        raise ModelError(
            "The keys of the fits must all have the same number of parts, such as (country, domain)."
            if keyed_fits
            else "The mapping contains no fits."
        )
    depth, keys = depths.pop(), [key for key, _ in keyed_fits]
    names = [names] if isinstance(names, str) else names
    if names is not None and len(names) != depth:
        raise ModelError(f"`names` has {len(names)} names for keys of {depth} parts, such as {keys[0]!r}.")
    index = pd.MultiIndex.from_tuples(keys, names=names or (["fit"] if depth == 1 else None))
    return index if depth > 1 else index.get_level_values(0), [fit for _, fit in keyed_fits]


def build_product_index(*indexes: pd.Index) -> pd.Index:
    """Return the Cartesian product of `indexes`, preserving their order."""
    index_grid = np.indices([len(index) for index in indexes]).reshape(len(indexes), -1)
    columns = [
        index.get_level_values(level).take(positions)
        for index, positions in zip(indexes, index_grid, strict=True)
        for level in range(index.nlevels)
    ]
    # Levels in order of appearance keep the index sorted, so that partial lookups work without a warning.
    codes, levels = zip(*(column.factorize() for column in columns), strict=True)
    return pd.MultiIndex(levels, codes, names=[column.name for column in columns])


def stack_decompositions(
    decompositions: Sequence[Decomposition], columns: Sequence[str], index: pd.Index, interval: Interval
) -> pd.DataFrame:
    summaries = [decomposition.summarize_terms(columns, interval) for decomposition in decompositions]
    concatenated = {name: np.concatenate([summary[name] for summary in summaries]) for name in summaries[0]}
    return interval.build_table(concatenated, index, weighted=False)


def _build_summary_table(
    fits: Fit | Mapping[Any, Any],
    columns: list[str],
    rows: pd.Index | None,
    names: Sequence[str] | None,
    ci_prob: float | None,
) -> pd.DataFrame:
    if isinstance(fits, Mapping):
        index, fit_list = flatten_fits(fits, names)
        index = index if rows is None else build_product_index(index, rows)
    else:
        fit_list = [validate_crossed_fit(fits)]
        index = fits.model.get_labels("grand_intercept") if rows is None else rows
    return stack_decompositions(
        [Decomposition.from_fit(fit) for fit in fit_list], columns, index, Interval.from_probability(ci_prob)
    )
