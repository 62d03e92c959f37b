"""The Bookmark procedure."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr
from scipy.special import ndtr, sici

from bayesirt.aliases import ColumnSelector, CutScores, ItemSelector, Seed
from bayesirt.core.data_items import PooledItems, compute_curve_weights, find_curve_indices, get_item_indices
from bayesirt.core.posterior import LatentPosterior, choose_draw_count, compute_latent_posterior
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.core.simulation import draw_scores
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.intervals import Interval, build_columns
from bayesirt.labels import convert_to_list
from bayesirt.latent import LatentDraw
from bayesirt.latent.model_data import ModelData
from bayesirt.parameters import Values
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring import abilities, ability_draws, plausible_values
from bayesirt.scoring.alignment import ScaleAligner
from bayesirt.scoring.roots import find_roots
from bayesirt.standards.contingency import compute_cohen_kappa
from bayesirt.standards.crossings import SEARCH_BOUND, find_crossings
from bayesirt.standards.placements import read_placements
from bayesirt.validation import check_choice

_DRAW_COUNT, _ALIGNMENT_STRIDE = 1000, 3
# Each summary function, and its standard error relative to that of the mean, for normal judgements.
_SUMMARIES: dict[str, tuple[Callable[..., Any], float]] = {
    "mean": (np.mean, 1.0),
    "median": (np.median, math.sqrt(math.pi / 2)),
}
# The product of the person count and the draw count when a share is simulated.
_SIMULATION_SIZE = 50_000


class Bookmark:
    """Standard setting by the Bookmark method: cut scores from panelists' placements in an item booklet.

    The booklet orders the items by difficulty. A bookmark on an item states that a person exactly at the cut
    has the response probability `rp` on that item. Cuts are on the ability scale of `fit`. Wherever a method
    takes a cut, it accepts a number or a row of `cuts`, whose uncertainty is then propagated.

    Parameters
    ----------
    fit : Fit
        A fit of a model with one continuous ability, such as `IRT`.
    rp : float
        The response probability, on each item's own curve. For partial credit it is the expected score over
        the maximum or, with ``pages="score"``, the probability of at least the page's score.
    offset : float, optional
        If given, each page is located at its difficulty plus `offset`, and `rp` is not used.
    pages : {"item", "score"}
        A page for each item, or for each score above 0 of each item.
    items : label, list of labels or glob, optional
        The booklet's items. By default, all. Where items differ by group or rater, their pooled curves are
        used, unless this selects one curve of each, as in ``"male/*"``.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Attributes
    ----------
    booklet : DataFrame
        By ``item``, or by (``item``, ``score``), easiest first: the ``page`` from 1, the ``difficulty``, and
        ``rp_location`` with its uncertainty. The difficulty of a polytomous item's score is its Thurstonian
        threshold.

    See Also
    --------
    Bookmark.cuts : The panel's cuts.
    Bookmark.impact : The proportion of persons below a cut.
    assess_cut_scores : The accuracy of cuts on the sum score.
    agreement : Compare two classifications.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Karantonis, A., & Sireci, S. G. (2006). The Bookmark standard-setting method: A literature review.
    *Educational Measurement: Issues and Practice*, 25(1), 4-12.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
    >>> birt.Bookmark(fit, rp=0.67).booklet[["page", "difficulty", "rp_location"]].head(3).round(2)
             page  difficulty  rp_location
    item
    M423Q01     1       -1.33        -0.62
    M496Q02     2       -1.17        -0.46
    M603Q01     3       -0.29         0.42
    """

    def __init__(
        self,
        fit: Fit,
        rp: float = 0.67,
        offset: float | None = None,
        *,
        pages: str = "item",
        items: ItemSelector | None = None,
        ci_prob: float | None = None,
    ) -> None:
        if len(validate_fit(fit).model.distribution.class_labels):
            raise ModelError(
                "A Bookmark needs a continuous ability, not classes. Fit birt.IRT(data, 'Rasch')."
            )
        check_ordered_scores(fit.model, "A Bookmark")
        check_choice("pages", pages, ("item", "score"))
        if not (_is_number(rp) and 0 < rp < 1):
            raise ModelError(f"`rp` must lie between 0 and 1, such as 0.67, not {rp!r}.")
        if offset is not None and not (_is_number(offset) and "difficulty" in fit.point):
            raise ModelError(
                f"`offset` must be a finite number, for items with a difficulty, not {offset!r}."
            )
        self.fit, self.rp, self.offset, self._interval = fit, rp, offset, Interval.from_probability(ci_prob)
        self.pages = pages
        fit.model.measurement.check_unidimensional()
        curve_indices = find_curve_indices(fit.model, items)
        labels, item_indices = fit.data.item_ids[get_item_indices(fit.model)], curve_indices
        self._pooled = None
        if (compute_curve_weights(fit.model, curve_indices) < 1).any():
            self._pooled = PooledItems(fit.model)
            labels = self._pooled.curves.labels
            item_indices = labels.get_indexer(
                fit.model.data.item_ids[pd.unique(get_item_indices(fit.model)[curve_indices])]
            )
        self._curves = (self._pooled or fit.model).curves
        index, page_items, page_scores = labels[item_indices], item_indices, np.zeros_like(item_indices)
        if pages == "score":
            max_score = self._curves.max_score[item_indices].astype(int)
            page_items = item_indices.repeat(max_score)
            page_scores = np.concatenate([np.arange(1, count + 1) for count in max_score])
            index = pd.MultiIndex.from_arrays([labels[page_items], page_scores], names=["item", "score"])
        (location,) = self._find_rp_locations([fit.point], page_items, page_scores)
        if (is_out_of_range := ~(np.abs(location) < SEARCH_BOUND)).any():
            subject = "items" if pages == "item" else "items and scores"
            raise ModelError(
                f"The curves of the {subject} {format_labels(index[is_out_of_range])} do not rise "
                f"through {rp:g}. Choose another `rp`, or name the other items in `items`."
            )
        order = np.argsort(location, kind="stable")
        page_items, page_scores, self._location = page_items[order], page_scores[order], location[order]
        self._draws = self._find_rp_locations(
            fit.select_draws(_DRAW_COUNT), page_items, page_scores, self._location
        )
        # Where slopes are free, locations are ratios, and a few outlying draws would dominate an SD.
        self._are_ratios = "slope" in fit.idata["posterior"]
        columns = {"page": np.arange(len(order)) + 1}
        if "difficulty" in fit.point:
            columns["difficulty"] = self._find_difficulties([fit.point], page_items, page_scores)[0]
        columns |= self._interval.summarise_draws("rp_location", self._draws, self._are_ratios)
        self.booklet = self._interval.build_table(
            columns | {"rp_location": self._location}, index[order], weighted=fit.weighted
        )

    def __repr__(self) -> str:
        rule = f"RP {self.rp:g}" if self.offset is None else f"difficulty + {self.offset:g}"
        unit = "items" if self.pages == "item" else "score points"
        return f"<Bookmark: {len(self.booklet):,} {unit} at {rule}>"

    def cuts(self, placements: pd.DataFrame, summary: str = "mean") -> pd.DataFrame:
        """Compute the panel's cut score in each round.

        Parameters
        ----------
        placements : DataFrame
            A row for each bookmark, with the boundary ``item`` or its ``page``. Optional columns: ``round``,
            ``panelist``, and ``level``, which names each of several cuts. With ``pages="score"``, a
            polytomous ``item`` needs its ``score``.
        summary : {"mean", "median"}
            How the panelists' individual cuts are combined.

        Returns
        -------
        DataFrame
            By round, or by (round, level): ``cut`` on the ability scale, with its uncertainty. Its SD has the
            parts ``se_panel``, from the panelists' disagreement, and ``se_items``, from the item parameters.
            ``se_scale`` is the part of ``se_items`` that moves all items and persons alike. Then
            ``n_panelists``, the ``lowest`` and ``highest`` of their cuts, and the proportions of `impact`.
            ``se_panel`` is 0 after a consensus, and NaN for a single bookmark.

        Examples
        --------
        >>> import pandas as pd
        >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
        >>> placements = pd.DataFrame({"round": [1, 1, 1, 2, 2, 2], "page": [2, 4, 6, 4, 4, 5]})
        >>> birt.Bookmark(fit).cuts(placements)[["cut", "se_panel"]].round(2)
                cut  se_panel
        round
        1      0.18      0.32
        2      0.44      0.01
        """
        check_choice("summary", summary, _SUMMARIES)
        table, (summarise, factor) = read_placements(placements, self.booklet.index), _SUMMARIES[summary]
        by_round = table.groupby(["round", "level"] if "level" in table else "round", sort=False)["page"]
        pages = [round_pages.to_numpy() - 1 for _, round_pages in by_round]
        panelist_cuts = [pd.Series(self._location[page]) for page in pages]
        cut, panelist_count = (
            np.array([summarise(cuts) for cuts in panelist_cuts]),
            np.array([len(cuts) for cuts in panelist_cuts]),
        )
        panel_se = factor * np.array([cuts.sem() for cuts in panelist_cuts])
        item_se, subset_se, aligned_se = (
            self._interval.summarise_draws(
                "cut",
                np.column_stack([summarise(draws[:, page], axis=1) for page in pages]),
                self._are_ratios,
            )["cut_sd"]
            for draws in (self._draws, self._draws[::_ALIGNMENT_STRIDE], self._aligned_draws)
        )
        # Only a subset of the draws is aligned, and it gives the ratio of the two SDs.
        aligned_se = item_se * aligned_se / np.where(subset_se > 0, subset_se, 1)
        sd = np.hypot(np.nan_to_num(panel_se), item_se)
        # Satterthwaite's degrees of freedom, because panels are small.
        df = np.divide(
            (panelist_count - 1) * sd**4,
            panel_se**4,
            out=np.full(len(panelist_count), np.inf),
            where=panel_se > 1e-12,
        )
        half_width = scipy.stats.t.ppf(self._interval.tails[1], df) * sd
        columns = build_columns("cut", cut, sd, cut - half_width, cut + half_width) | {
            "se_panel": panel_se,
            "se_items": item_se,
        }
        columns |= {
            "se_scale": np.sqrt(np.maximum(item_se**2 - aligned_se**2, 0)),
            "n_panelists": panelist_count,
            "lowest": np.array([*map(min, panelist_cuts)]),
            "highest": np.array([*map(max, panelist_cuts)]),
        }
        cuts = self._interval.build_table(
            columns, by_round.size().index, summary=summary, weighted=self.fit.weighted
        )
        return cuts.assign(**self.impact(cuts).drop(columns="cut")) if self.fit.data.n_persons else cuts

    def impact(
        self, cuts: CutScores | None = None, *, data: Responses | None = None, seed: Seed = None
    ) -> pd.DataFrame:
        """Estimate the impact data for a panel: the weighted proportion of persons below each cut.

        Parameters
        ----------
        cuts : numbers, or a row or table of `cuts`, optional
            The cuts, on the ability scale. By default, the location of each page.
        data : Responses, optional
            New persons.
        seed : int or Generator, optional
            For the `plausible_values` that give ``share_below``. By default a fixed one.

        Returns
        -------
        DataFrame
            ``share_below`` is the proportion whose ability is below the ``cut``, and its interval is that
            proportion at the ends of the cut's interval. ``share_wle`` is the proportion whose WLE is below
            the cut.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("pisa_math"), "Rasch").fit("ml", seed=1)
        >>> birt.Bookmark(fit).impact([-1, 0])[["cut", "share_below"]].round(1)
           cut  share_below
        0 -1.0          0.2
        1  0.0          0.5
        """
        if cuts is None:
            cuts = self.booklet.rename(columns=lambda name: name.replace("rp_location", "cut"))
        elif isinstance(cuts, pd.Series):
            cuts = pd.DataFrame([cuts]) if "cut" in cuts else cuts.to_frame("cut")
        elif not isinstance(cuts, pd.DataFrame):
            cuts = pd.DataFrame({"cut": [cut for cut, _ in parse_cuts(cuts)]})
        elif "cut" not in cuts:
            raise ModelError(f"A table of cuts needs a column 'cut'. This has {format_labels(cuts.columns)}.")
        estimates, cut = self._get_abilities(data), np.array([cut for cut, _ in parse_cuts(cuts)])
        if not estimates.model_data.weight.any():
            raise DataError("None of these persons has a response, so they have no share below a cut.")
        values = estimates.default_values if seed is None else estimates.draw_values(seed)

        order = np.argsort(values, axis=None)
        weight = np.cumulative_sum(
            estimates.model_data.weight[order // values.shape[1]], include_initial=True
        )

        def compute_share_below(points: np.ndarray) -> np.ndarray:
            shares = weight[np.searchsorted(values.ravel()[order], points)] / weight[-1]
            return np.where(np.isnan(points), np.nan, shares)

        columns = {"cut": cut, "share_below": compute_share_below(cut)}
        for bound in ("lower", "upper"):
            if f"cut_{bound}" in cuts:  # type: ignore[operator]
                columns[f"share_below_{bound}"] = compute_share_below(cuts[f"cut_{bound}"].to_numpy(float))  # type: ignore[index, union-attr]
        columns["share_wle"] = np.array([estimates.weight @ (estimates.wle < threshold) for threshold in cut])
        return self._interval.build_table(columns, cuts.index, weighted=estimates.model_data.is_weighted)  # type: ignore[union-attr]

    def below(self, cut: CutScores, *, data: Responses | None = None) -> pd.Series:
        """Compute each person's posterior probability of an ability below the cut.

        Parameters
        ----------
        cut : number, or a row of `cuts`
            The cut, on the ability scale.
        data : Responses, optional
            New persons. By default, the fitted persons.

        Returns
        -------
        Series
            The probability, by person.
        """
        estimates = self._get_abilities(data)
        return estimates.build_person_series(estimates.compute_probability_below(*_parse_cut(cut)), "below")

    def low(self, cut: CutScores, *, data: Responses | None = None) -> pd.Series:
        """Classify each person by whether their WLE is below the cut, as Feseker et al. (2021) do.

        Parameters
        ----------
        cut, data
            As in `below`.

        Returns
        -------
        Series
            True or false by person, and NA for a person without responses.
        """
        estimates = self._get_abilities(data)
        low = estimates.build_person_series(estimates.wle < _parse_cut(cut)[0], "low")
        return (
            low
            if (has_responses := estimates.model_data.response_counts > 0).all()
            else low.astype("boolean").where(has_responses)
        )

    def low_draws(
        self,
        cut: CutScores,
        n: int = 10,
        condition_on: ColumnSelector = (),
        *,
        data: Responses | None = None,
        seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.DataArray:
        """Draw classifications that include the uncertainty of both the abilities and the cut.

        Parameters
        ----------
        cut : number, or a row of `cuts`
            The cut, on the ability scale.
        n, condition_on, data, seed, progressbar
            As in `plausible_values`.

        Returns
        -------
        DataArray
            With the dims (``person``, ``pv``): whether each plausible value is below a draw of the cut.
            `agreement` and `estimate` accept it.
        """
        rng, (centre, sd) = np.random.default_rng(seed), _parse_cut(cut)
        values = plausible_values(self.fit, n, condition_on, data=data, seed=rng, progressbar=progressbar)
        return values.copy(data=values.to_numpy() < rng.normal(centre, sd, n)).rename("low")

    def accuracy(self, cuts: CutScores, *, seed: Seed = None) -> pd.Series:
        """Estimate the accuracy and consistency of classifying the fitted persons by their WLE.

        Parameters
        ----------
        cuts : numbers, or rows of `cuts`
            One or more cuts on the ability scale, which define the levels. They are treated as exact.
        seed : int or Generator, optional
            Seeds the random numbers, so that the result is reproducible.

        Returns
        -------
        Series
            ``accuracy`` is the proportion whose true ability is in the level of their WLE, and ``too_low``
            and ``too_high`` are the proportions placed in a lower and a higher level. ``consistency`` is the
            proportion placed in the same level by a simulated second administration of the same items, and
            ``kappa`` corrects it for chance.
        """
        edges, estimates = np.sort([cut for cut, _ in parse_cuts(cuts)]), self._get_abilities(None)
        level, pattern = np.searchsorted(edges, estimates.wle, side="right"), np.arange(len(estimates.wle))
        below = np.array(
            [
                0 * estimates.wle,
                *(estimates.compute_probability_below(edge) for edge in edges),
                1 + 0 * estimates.wle,
            ]
        )
        too_high, too_low = (
            estimates.weight @ below[level, pattern],
            estimates.weight @ (1 - below[level + 1, pattern]),
        )

        fit, model_data, rng, level_count = (
            self.fit,
            estimates.model_data,
            np.random.default_rng(seed),
            len(edges) + 1,
        )
        table = np.zeros(level_count * level_count)
        for theta in ability_draws(
            fit, _compute_draw_count(model_data, 50), seed=rng, progressbar=False
        ).to_numpy()[0]:
            retest = fit.data.with_scores(draw_scores(fit.model, fit.point, LatentDraw(theta), rng))
            wle = abilities(fit, "wle", data=retest)["ability"].fillna(0)
            cell = level[model_data.plan.pattern] * level_count + np.searchsorted(edges, wle, side="right")
            table += np.bincount(cell, model_data.weight, level_count * level_count)
        table = table.reshape(1, level_count, level_count) / table.sum()
        result = pd.Series(
            {
                "accuracy": 1 - too_low - too_high,
                "too_low": too_low,
                "too_high": too_high,
                "consistency": np.trace(table[0]),
                "kappa": compute_cohen_kappa(table)[0].item(),
            }
        )
        result.attrs["weighted"] = model_data.is_weighted
        return result

    def _get_item_values(self, draws: Sequence[Values]) -> Sequence[Values]:
        return draws if self._pooled is None else [*map(self._pooled.compute_values, draws)]

    def _find_rp_locations(
        self, draws: Sequence[Values], items: np.ndarray, scores: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the locations as draws × pages. `scores` is 0 for a page that is a whole item."""
        if self.offset is not None:
            start = None if start is None else start - self.offset
            return self._find_difficulties(draws, items, scores, start) + self.offset
        return find_crossings(self._curves, self._get_item_values(draws), items, scores, self.rp, start)

    def _find_difficulties(
        self, draws: Sequence[Values], items: np.ndarray, scores: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        draws = self._get_item_values(draws)
        difficulty = np.array([draw["difficulty"][items] for draw in draws])
        if len(pages := np.flatnonzero((scores > 0) & (self._curves.max_score[items] > 1))):
            start = None if start is None else start[pages]
            difficulty[:, pages] = find_crossings(
                self._curves, draws, items[pages], scores[pages], 0.5, start
            )
        return difficulty

    @cached_property
    def _aligned_draws(self) -> np.ndarray:
        """Some draws of the RP locations on the scale of the item estimates, where plausible values lie."""
        fit = self.fit
        counts = fit.model.model_data.data.category_counts.sum(axis=1)
        aligner = ScaleAligner(fit, np.median(self._location), 1.0, counts)
        pairs = list(zip(fit.select_draws(_DRAW_COUNT), self._draws, strict=True))[::_ALIGNMENT_STRIDE]
        return np.array(
            [aligner.find_alignment(draw).to_estimate_scale(locations) for draw, locations in pairs]
        )

    def _get_abilities(self, data: Responses | None) -> _SampleAbilities:
        return self._fitted_abilities if data is None else _SampleAbilities(self.fit, data)

    @cached_property
    def _fitted_abilities(self) -> _SampleAbilities:
        return _SampleAbilities(self.fit, None)


class _SampleAbilities:
    """The ability estimates of a sample, by response pattern."""

    def __init__(self, fit: Fit, data: Responses | None) -> None:
        self.fit, self._data = fit, data
        self.model_data = model_data = fit.get_model_data(data)
        self.weight = model_data.plan.weight / max(model_data.plan.weight.sum(), 1e-300)

    @cached_property
    def wle(self) -> np.ndarray:
        return find_roots(self.fit, self.model_data, self.fit.point, weighted=True).ability

    @cached_property
    def _posterior(self) -> LatentPosterior:
        fit, model_data = self.fit, self.model_data
        draws = [fit.point] if fit.is_optimum else fit.select_draws(choose_draw_count(fit))
        return compute_latent_posterior(fit, model_data, draws)

    def compute_probability_below(self, cut: float, sd: float = 0.0) -> np.ndarray:
        return np.clip(self._posterior.probabilities @ self._compute_node_fractions(cut, sd), 0, 1)

    def draw_values(self, seed: Seed) -> np.ndarray:
        """Plausible values, persons × draws."""
        count = _compute_draw_count(self.model_data, 200)
        return plausible_values(self.fit, count, data=self._data, seed=seed, progressbar=False).to_numpy()

    @cached_property
    def default_values(self) -> np.ndarray:
        """Plausible values from a fixed seed, so that a cut has the same share in every table."""
        return self.draw_values(0)

    def build_person_series(self, values: np.ndarray, name: str) -> pd.Series:
        series = pd.Series(values[self.model_data.plan.pattern], self.model_data.data.person_ids, name=name)
        series.attrs["surveyed"] = self.model_data.data.survey is not None
        return series

    def _compute_node_fractions(self, cut: float, sd: float = 0.0) -> np.ndarray:
        """Each node's fraction below a normal cut. Sinc interpolation is exact for smooth densities."""
        nodes = self._posterior.nodes
        spacing = nodes[1] - nodes[0]
        if sd > spacing:
            return ndtr((cut - nodes) / sd)
        z, weight = np.polynomial.hermite_e.hermegauss(15)
        return (
            0.5 + weight / weight.sum() @ sici(np.pi * (cut + sd * z[:, None] - nodes) / spacing)[0] / np.pi
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _compute_draw_count(model_data: ModelData, max_count: int) -> int:
    return min(-(-_SIMULATION_SIZE // model_data.data.n_persons), max_count)


def parse_cuts(cuts: CutScores) -> list[tuple[float, float]]:
    """Parse (cut, SD) pairs from one or more numbers, or rows of `Bookmark.cuts`."""
    if isinstance(cuts, pd.DataFrame):
        cuts = [row for _, row in cuts.iterrows()]
    cut_list = [cuts] if isinstance(cuts, pd.Series) and "cut" in cuts else convert_to_list(cuts)
    if not cut_list:
        raise ModelError("At least one cut is required.")
    return [_parse_cut(cut) for cut in cut_list]


def _parse_cut(cut: CutScores) -> tuple[float, float]:
    """A cut and its SD relative to the persons, which excludes ``se_scale``."""
    row = cut.iloc[0] if isinstance(cut, pd.DataFrame) and len(cut) == 1 else cut
    value, sd = (row.get("cut"), row.get("cut_sd", 0.0)) if isinstance(row, pd.Series) else (row, 0.0)
    if not (_is_number(value) and _is_number(sd) and sd >= 0):
        invalid_value = cut if value is None else value
        description = (
            f"a {type(invalid_value).__name__}" if np.ndim(invalid_value) else format_labels([invalid_value])
        )
        raise ModelError(
            f"A cut is a finite number or one row of `cuts`, such as cuts.iloc[-1], not {description}."
        )
    scale_se = row.get("se_scale", 0.0) if isinstance(row, pd.Series) else 0.0
    return float(value), math.sqrt(max(sd**2 - scale_se**2, 0))  # type: ignore[arg-type]
