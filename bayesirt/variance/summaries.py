"""Variance components compared across countries and domains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

from bayesirt.aliases import Seed
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.intervals import Columns, Interval, build_columns
from bayesirt.labels import check_unique_labels
from bayesirt.results import Fit
from bayesirt.variance.components import (
    SOURCES,
    Decomposition,
    VarianceTerms,
    build_product_index,
    count_pupils_by_school,
    flatten_fits,
    stack_decompositions,
)
from bayesirt.variance.pairing import ItemMultipliers

DEFAULT_LABEL = "all"
_DRAW_COUNT = 1000
_COUNT_COLUMNS = ["n_responses", "n_pupils", "n_schools", "n_items"]
_VARIANCE_COLUMNS = ["var_pupil", "var_school", "var_item"]
_QUANTITIES = "intercept", "probability", "share", "ratio"


@dataclass(frozen=True)
class Quantities:
    """Arrays indexed by (row, fit), `share` and `ratio` also by source. Row 0 is the estimate, then draws."""

    intercept: np.ndarray
    probability: np.ndarray
    share: np.ndarray
    ratio: np.ndarray


class VarianceStudy:
    """Fits of the crossed model by country and domain, and the summaries of Marcq & Braeken (2022).

    Created by `variance_study`, from existing fits, or by `from_estimates`.

    A summary is the statistic of the fits' estimates, as in the paper. Its SD and interval are those of the
    same statistic over joint draws, recentred on the estimate. They treat the countries as fixed. Fits of
    one domain with common items have correlated item sampling errors, to the extent that their item effects
    correlate.

    Parameters
    ----------
    fits : mapping
        Fits of `Crossed` by country, by (country, domain), or nested as ``{country: {domain: fit}}``.
    seed : int or Generator, optional
        Seeds the pairing of the draws of different fits.

    Attributes
    ----------
    fits : dict
        By (country, domain). Without domains, the domain is "all".
    failures : dict
        The error of each model that could not be fitted.

    See Also
    --------
    variance_study : Fit a study.
    plot_variance_components : Plot the shares by country.
    common_item_sensitivity : Refit it on the common items.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({
    ...     "country": ["A", "B", "C"] * 2,
    ...     "domain": ["math"] * 3 + ["reading"] * 3,
    ...     "intercept": [0.1, -0.4, 0.5, 0.6, 0.2, 0.9],
    ...     "var_pupil": [0.9, 0.7, 1.1, 0.8, 0.7, 1.0],
    ...     "var_school": [0.5, 0.6, 0.1, 0.4, 0.5, 0.1],
    ...     "var_item": [1.9, 2.1, 1.6, 1.3, 1.5, 1.2],
    ... })
    >>> study = birt.VarianceStudy.from_estimates(table)
    >>> study.across_countries().xs("item", level="source")[["mean", "min", "max"]].round(2)
             mean   min   max
    domain
    math     0.29  0.26  0.31
    reading  0.23  0.21  0.25
    """

    def __init__(self, fits: Mapping[Any, Any], *, seed: Seed = 0) -> None:
        if not isinstance(fits, Mapping):
            raise ModelError("A VarianceStudy takes a mapping of fits, such as {(country, domain): fit}.")
        index, fit_list = flatten_fits(fits, None)
        counts = pd.DataFrame([_compute_counts(fit) for fit in fit_list], columns=_COUNT_COLUMNS)
        self._initialize_state(index, [Decomposition.from_fit(fit) for fit in fit_list], counts, seed)
        self.fits = dict(zip(self.index, fit_list, strict=True))

    @classmethod
    def from_estimates(cls, table: pd.DataFrame) -> Self:
        """Create a study from external estimates. Their uncertainty is unknown, and reported as NaN.

        Parameters
        ----------
        table : DataFrame
            With ``country``, optionally ``domain``, ``intercept``, ``var_pupil``, ``var_school`` and
            ``var_item``, as columns or in the index. `estimates` gives such a table.

        Returns
        -------
        VarianceStudy
            A study with the summaries, but without fits.
        """
        table, required_columns = table.reset_index(), ["intercept", *_VARIANCE_COLUMNS]
        if missing_columns := [name for name in ["country", *required_columns] if name not in table]:
            raise DataError(f"The table of estimates lacks the columns {format_labels(missing_columns)}.")
        index = table.set_index([name for name in ("country", "domain") if name in table]).index
        values = table[required_columns].apply(pd.to_numeric, errors="coerce").to_numpy(float)
        is_invalid = (
            ~np.isfinite(values).all(axis=1) | (values[:, 1:] < 0).any(axis=1) | ~values[:, 1:3].any(axis=1)
        )
        if is_invalid.any() or not len(table):
            raise DataError(
                f"The rows {format_labels(index[is_invalid])} need numbers in "
                f"{format_labels(required_columns)}, with no negative variance and some variance between "
                "persons."
            )
        nan_draws, study = VarianceTerms(*np.full((4, 2), np.nan)), cls.__new__(cls)
        decompositions = [Decomposition(nan_draws, VarianceTerms(*row)) for row in values]
        study._initialize_state(
            index, decompositions, table[[name for name in _COUNT_COLUMNS if name in table]], 0
        )
        return study

    def _initialize_state(
        self, index: pd.Index, decompositions: list[Decomposition], counts: pd.DataFrame, seed: Seed
    ) -> None:
        if index.nlevels > 2:
            raise ModelError(f"Keys are a country, or (country, domain), not {index[0]!r}.")
        check_unique_labels(index, "Countries, or pairs of country and domain,", "Give each one fit.")
        self.index = build_product_index(index, *[pd.Index([DEFAULT_LABEL])] * (index.nlevels == 1))
        self.index = self.index.set_names(["country", "domain"])
        self.fits = {}
        self.failures: dict[Any, BaseException] = {}
        #: The `StudyConfig` from `variance_study`, which the sensitivity analyses modify and refit.
        self.config: Any = None
        self._decompositions, self._counts, self._seed = decompositions, counts.set_axis(self.index), seed

    def __repr__(self) -> str:
        failed = f"; failed: {format_labels(self.failures)}" if self.failures else ""
        return (
            f"<VarianceStudy: {len(self.countries)} countries, domains {format_labels(self.domains)}{failed}>"
        )

    @property
    def countries(self) -> pd.Index:
        """The labels of the countries."""
        return self.index.unique("country")

    @property
    def domains(self) -> pd.Index:
        """The labels of the domains."""
        return self.index.unique("domain")

    def estimates(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Tabulate the parameter estimates of each fit.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (country, domain): the sample sizes, the grand ``intercept`` in logits, the success
            ``probability``, and ``var_pupil``, ``var_school`` and ``var_item``, with their uncertainty.
        """
        names = ["intercept", "probability", "pupil", "school", "item"]
        table = stack_decompositions(
            self._decompositions, names, self.index, Interval.from_probability(ci_prob)
        )
        table.columns = table.columns.str.replace(r"^(?=pupil|school|item)", "var_", regex=True)
        for position, (name, column) in enumerate(self._counts.items()):
            table.insert(position, name, column)
        return table

    def components(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Tabulate the variance components of each fit.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (country, domain, source), the columns of `variance_components`.
        """
        index = build_product_index(self.index, SOURCES)
        return stack_decompositions(
            self._decompositions, ["variance", "share", "ratio"], index, Interval.from_probability(ci_prob)
        )

    def across_countries(self, quantity: str = "share", *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise each variance component across the countries.

        Parameters
        ----------
        quantity : {"share", "ratio"}
            The component as a proportion of the total variance, or as a ratio to the person variance.
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (domain, source): ``mean``, ``sd``, ``min`` and ``max``, with their uncertainty.
            ``min_country`` and ``max_country`` name the extremes. The mean ratio is a mean of ratios.
        """
        if quantity not in ("share", "ratio"):
            raise ModelError(f'`quantity` is "share" or "ratio", not {quantity!r}.')
        values = getattr(self.quantities, quantity)
        statistics = {"mean": np.mean, "sd": _compute_sample_sd, "min": np.min, "max": np.max}
        columns = {
            name: self._apply_by_domain(lambda indices, f=statistic: f(values[:, indices], axis=1))  # type: ignore[misc]
            for name, statistic in statistics.items()
        }
        table = summarize_statistics(
            columns, build_product_index(self.domains, SOURCES), ci_prob, (0, np.inf)
        )
        country = self.index.get_level_values("country").to_numpy()
        for name, find_extreme in (("min", np.argmin), ("max", np.argmax)):
            extreme_countries = [
                country[indices[find_extreme(values[0, indices], axis=0)]]
                for indices in self._fit_indices_by_domain
            ]
            table[f"{name}_country"] = np.concatenate(extreme_countries)
        return table

    def success_correlations(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Correlate each share of the variance with the success probability, across the countries.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (domain, source): Pearson's ``correlation``, with its uncertainty.
        """
        quantities = self.quantities
        values = self._apply_by_domain(
            lambda indices: compute_pearson_correlation(
                quantities.share[:, indices], quantities.probability[:, indices, None]
            )
        )
        return summarize_statistics(
            {"correlation": values}, build_product_index(self.domains, SOURCES), ci_prob, (-1, 1)
        )

    def rank_correlation(
        self, ranking: Mapping[Any, float] | pd.Series | pd.DataFrame, *, ci_prob: float | None = None
    ) -> pd.DataFrame:
        """Correlate the countries' grand intercepts with an external ranking.

        Parameters
        ----------
        ranking : Series or mapping by country, or DataFrame with a column for each domain
            The external values, such as the official means. Ranks with 1 for the best give a negative
            correlation. Countries without a value are excluded.
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By domain: Spearman's ``correlation`` with its uncertainty, and ``n_countries``, the number
            included.
        """
        if isinstance(ranking, pd.DataFrame):
            aligned_ranking = ranking.stack().reindex(self.index)
        else:
            aligned_ranking = pd.Series(ranking)
            aligned_ranking = aligned_ranking.reindex(
                self.index if aligned_ranking.index.nlevels > 1 else self.index.droplevel("domain")
            )
        score = pd.to_numeric(aligned_ranking, errors="coerce").to_numpy(float)
        if np.isnan(score).all():
            raise DataError(
                f"The ranking has no number for any of the countries {format_labels(self.countries)}."
            )
        ranked_indices = [indices[~np.isnan(score[indices])] for indices in self._fit_indices_by_domain]
        values = [
            compute_spearman_correlation(self.quantities.intercept[:, indices], score[None, indices])
            for indices in ranked_indices
        ]
        table = summarize_statistics(
            {"correlation": np.stack(values, axis=1)}, self.domains, ci_prob, (-1, 1)
        )
        table["n_countries"] = list(map(len, ranked_indices))
        return table

    def domain_correlations(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Correlate each share of the variance between pairs of domains, across the countries.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (domain, other domain, source): Pearson's ``correlation``, with its uncertainty.
        """
        self._check_multiple_domains()
        pairs, share, values = list(combinations(range(len(self.domains)), 2)), self.quantities.share, []
        for pair in pairs:
            paired_indices = self._fit_indices[:, pair][(self._fit_indices[:, pair] >= 0).all(axis=1)]
            values.append(
                compute_pearson_correlation(share[:, paired_indices[:, 0]], share[:, paired_indices[:, 1]])
            )
        labels = pd.MultiIndex.from_arrays([self.domains[indices] for indices in np.transpose(pairs)])
        index = build_product_index(labels.set_names(["domain", "other"]), SOURCES)
        return summarize_statistics({"correlation": np.hstack(values)}, index, ci_prob, (-1, 1))

    def ranges(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Measure how much each country's shares of the variance differ between the domains.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (country, source): ``range``, the largest share minus the smallest. NaN if a domain is missing.
        """
        index = build_product_index(self.countries, SOURCES)
        return summarize_statistics({"range": self._ranges.reshape(-1, len(index))}, index, ci_prob, (0, 1))

    def mean_ranges(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Average `ranges` over the countries that have every domain.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By source: the mean ``range``, with its uncertainty.
        """
        if not (has_all_domains := (self._fit_indices >= 0).all(axis=1)).any():
            raise ModelError(f"No country has a fit of every domain of {format_labels(self.domains)}.")
        return summarize_statistics(
            {"range": self._ranges[:, has_all_domains].mean(axis=1)}, SOURCES, ci_prob, (0, 1)
        )

    @cached_property
    def quantities(self) -> Quantities:
        """The inputs of the summaries. The draws are shuffled, because fits may share a seed."""
        rng, interval, arrays_by_fit = np.random.default_rng(self._seed), Interval(0.5, "eti"), []
        multipliers = ItemMultipliers(_DRAW_COUNT, rng)
        for key, decomposition in zip(self.index, self._decompositions, strict=True):
            rows = np.resize(rng.permutation(len(decomposition.draws.item)), _DRAW_COUNT)
            paired = VarianceTerms(*(values[rows] for values in decomposition.draws))
            if key in self.fits:
                paired = multipliers.reorder_draws(paired, self.fits[key], key[1])
            estimates, draws = (
                decomposition.summarize_terms(_QUANTITIES, interval),
                [getattr(paired, n) for n in _QUANTITIES],
            )
            arrays_by_fit.append(
                [
                    np.concatenate([estimates[name].reshape(values[:1].shape), values])
                    for name, values in zip(_QUANTITIES, draws, strict=True)
                ]
            )
        return Quantities(*(np.stack(values, axis=1) for values in zip(*arrays_by_fit, strict=True)))

    @cached_property
    def _fit_indices(self) -> np.ndarray:
        """The index of each fit, or −1 if absent: countries × domains."""
        indices = self.index.get_indexer(build_product_index(self.countries, self.domains))
        return indices.reshape(len(self.countries), -1)

    @property
    def _fit_indices_by_domain(self) -> list[np.ndarray]:
        return [indices[indices >= 0] for indices in self._fit_indices.T]

    @property
    def _ranges(self) -> np.ndarray:
        self._check_multiple_domains()
        ranges = np.ptp(self.quantities.share[:, self._fit_indices], axis=2)
        return np.where((self._fit_indices >= 0).all(axis=1)[:, None], ranges, np.nan)

    def _apply_by_domain(self, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.hstack([statistic(indices) for indices in self._fit_indices_by_domain])

    def _check_multiple_domains(self) -> None:
        if len(self.domains) < 2:
            raise ModelError(
                "This compares domains, and the study has one. Pass variance_study a mapping such as "
                '{"reading": reading, "science": science}.'
            )


def summarize_statistics(
    statistics: Columns, index: pd.Index, ci_prob: float | None, support: tuple[float, float]
) -> pd.DataFrame:
    """Summarize `statistics`, in which row 0 is the estimate and the other rows are draws.

    Noise in the draws inflates dispersions and attenuates correlations, so they determine only the interval's
    width, not its location.
    """
    interval = Interval.from_probability(ci_prob)
    columns: Columns = {}
    for name, (estimate, *rows) in statistics.items():
        draws = np.array(rows)
        _, sd, *limits = interval.summarise_draws(name, draws - np.median(draws, axis=0) + estimate).values()
        columns |= build_columns(name, estimate, sd, *np.clip(limits, *support))
    return interval.build_table(columns, index, weighted=False)


def compute_pearson_correlation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Correlate `x` and `y` along axis 1. NaN for fewer than three values, or if either is constant."""
    if x.shape[1] < 3:
        return np.full(np.sum(x * y, axis=1).shape, np.nan)
    x, y = (values - values.mean(axis=1, keepdims=True) for values in (x, y))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.sum(x * y, axis=1) / np.sqrt(np.sum(x**2, axis=1) * np.sum(y**2, axis=1))


def compute_spearman_correlation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return compute_pearson_correlation(scipy.stats.rankdata(x, axis=1), scipy.stats.rankdata(y, axis=1))


def _compute_sample_sd(values: np.ndarray, axis: int) -> np.ndarray:
    return values.std(axis, ddof=1) if values.shape[axis] > 1 else values.sum(axis) * np.nan


def _compute_counts(fit: Fit) -> list[float]:
    """Return the counts in `_COUNT_COLUMNS`. All but `n_items` are NaN for a fit saved without persons."""
    data, model_data = fit.data, fit.model.model_data
    if not data.n_persons:
        return [np.nan, np.nan, np.nan, data.n_items]
    school_count = int(np.count_nonzero(count_pupils_by_school(fit))) if fit.get_names("school") else np.nan
    item_count = int(data.category_counts.any(axis=1).sum())
    return [data.n_responses, int(np.count_nonzero(model_data.response_counts)), school_count, item_count]
