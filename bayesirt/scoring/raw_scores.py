"""Abilities by raw score. ML and WLE tables need the raw score to be a sufficient statistic."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.aliases import ItemSelector, ItemSets, Label
from bayesirt.core.administration import is_complete
from bayesirt.core.data_items import check_one_curve_per_item, find_curve_indices
from bayesirt.core.requirements import is_single_level
from bayesirt.data import Cells, Responses
from bayesirt.errors import ModelError, format_labels, suggest_name, warn
from bayesirt.families import curves
from bayesirt.intervals import Interval
from bayesirt.labels import find_first_rows
from bayesirt.latent import CovariatePatterns
from bayesirt.latent.model_data import ModelData, build_plan
from bayesirt.results import Fit
from bayesirt.scoring.by_dimension import run_by_dimension
from bayesirt.scoring.roots import Roots, find_roots
from bayesirt.scoring.sum_scores import (
    Populations,
    check_sum_scores,
    find_form,
    get_max_scores,
    summarise_abilities,
)
from bayesirt.validation import check_memory_limit

_METHODS = ("ml", "wle", "eap")
_MAX_BOOKLETS = 500


@dataclass(frozen=True, eq=False)
class RawScores:
    """Rows that each have a set of items, marked in `is_administered`, and a raw `score` on them."""

    is_administered: sparse.csr_array
    score: np.ndarray
    max_score: np.ndarray
    #: By row, the lowest raw score that can occur.
    min_total: np.ndarray | int = 0

    @classmethod
    def from_responses(cls, data: Responses) -> tuple[Self, np.ndarray]:
        """Return the distinct rows in `data`, and each person's row index."""
        reduced = _build_model_data(data).reduce_to_sum_scores(np.zeros(data.n_items, int))
        cells, row = data.cells, reduced.plan.pattern
        total, first_rows = (
            np.bincount(cells.person, cells.score, data.n_persons).astype(int),
            find_first_rows(row),
        )
        is_administered = cells._replace(score=np.ones_like(cells.score)).to_sparse(data.n_items)
        return cls(is_administered[first_rows], total[first_rows], data.max_score), row

    @cached_property
    def max_total(self) -> np.ndarray:
        return self.is_administered @ self.max_score

    @property
    def is_extreme(self) -> np.ndarray:
        return (self.score == self.min_total) | (self.score == self.max_total)

    @cached_property
    def cell_rows(self) -> np.ndarray:
        """The row of each entry of `is_administered`."""
        return np.repeat(np.arange(len(self.score)), np.diff(self.is_administered.indptr))

    def select_rows(self, rows: np.ndarray, score: np.ndarray | None = None) -> Self:
        min_total = np.broadcast_to(self.min_total, self.score.shape)[rows]
        return type(self)(
            self.is_administered[rows],
            self.score[rows] if score is None else score,
            self.max_score,
            min_total,
        )

    def estimate_abilities(self, fit: Fit, method: str = "ml") -> tuple[np.ndarray, np.ndarray]:
        """Return each row's ability and information. "ml" extrapolates to zero and perfect scores."""
        roots = self._find_roots(fit, weighted=method == "wle")
        ability, information = roots.ability, roots.information
        extreme_rows = np.flatnonzero(self.is_extreme & (self.max_total - self.min_total > 3))
        if method == "ml" and len(extreme_rows):
            inward_sign = np.where((self.score == self.min_total)[extreme_rows], 1, -1)
            nearest = [
                self.select_rows(extreme_rows, self.score[extreme_rows] + k * inward_sign)
                ._find_roots(fit, False)
                .ability
                for k in (1, 2, 3)
            ]
            extrapolation = extrapolate_logit(*nearest)
            # With widely spaced items the extrapolation can be non-monotone, and the WLE is kept.
            is_monotone = inward_sign * (nearest[0] - extrapolation) > 0
            ability[extreme_rows[is_monotone]] = extrapolation[is_monotone]
            information[extreme_rows] = self.select_rows(extreme_rows)._compute_information(
                fit, ability[extreme_rows]
            )
        return ability, information

    def _find_roots(self, fit: Fit, weighted: bool) -> Roots:
        """Return the roots for one pattern with each row's score. All such patterns have the same roots."""
        start, item, row_count = self.is_administered.indptr, self.is_administered.indices, len(self.score)
        max_score = self.max_score[item]
        preceding_total = (
            np.cumsum(max_score) - max_score - (np.cumsum(self.max_total) - self.max_total)[self.cell_rows]
        )
        cells = Cells(start, item, np.clip(self.score[self.cell_rows] - preceding_total, 0, max_score))
        model_data = _build_model_data(
            Responses(cells, pd.DataFrame(index=range(row_count)), fit.model.model_data.data.items)
        )
        roots, pattern = find_roots(fit, model_data, fit.point, weighted), model_data.plan.pattern
        return Roots(roots.ability[pattern], roots.information[pattern], roots.is_extreme[pattern])

    def _compute_information(self, fit: Fit, theta: np.ndarray) -> np.ndarray:
        log_p, slope = fit.model.curves.compute_log_probabilities(
            fit.point, theta[self.cell_rows, None], 1, self.is_administered.indices
        )
        return np.bincount(self.cell_rows, np.sum(np.exp(log_p) * slope**2, axis=(0, 2)))


def _build_model_data(data: Responses) -> ModelData:
    return ModelData(data.with_survey(None), CovariatePatterns.create_single_pattern(data.n_persons))


def extrapolate_logit(nearest: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Return the logit one score beyond three others, assuming a constant second difference."""
    return 3 * nearest - 3 * second + third


@run_by_dimension
def score_table(
    fit: Fit,
    booklets: ItemSets | None = None,
    *,
    method: str = "ml",
    items: ItemSelector | None = None,
    group: Label | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Build a conversion table from each sum score to an ability estimate.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    booklets : name, list of names or mapping, optional
        The test forms, as person columns or as a mapping from labels to items. By default, each set of items
        that a person took is a form, numbered from 1.
    method : {"ml", "wle", "eap"}
        "eap" is the posterior mean given the sum score, for any family with ordered scores. "ml" and "wle"
        need equal slopes, under which the sum score is sufficient. Zero and perfect scores have no finite ML
        estimate. They are extrapolated as 3·l1 − 3·l2 + l3 from the three nearest estimates, where l1 is the
        nearest, or get the WLE where that rule cannot extend the table.
    items : label, list of labels, glob or mask, optional
        One form, instead of `booklets`. "*" selects all items.
    group : label, optional
        The group of the fit whose distribution of ability is the prior of "eap". By default it is that of
        all fitted persons or, if `booklets` names person columns, of each booklet's persons.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``booklet``, ``score``), or by ``score`` for `items` or if everyone took the same items:
        ``ability`` with its uncertainty, its ``increase`` over the score below, and ``extreme``. "eap" adds
        ``share``, the probability of the score. ``attrs["items"]`` lists each booklet's items.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    See Also
    --------
    abilities : Scores from whole response patterns.
    equate_scores : Convert sum scores between forms.
    Scale.apply : Put the table on a reporting scale.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Lord, F. M., & Wingersky, M. S. (1984). Comparison of IRT true-score and equipercentile observed-score
    "equatings". *Applied Psychological Measurement*, 8, 453-461.

    Thissen, D., Pommerich, M., Billeaud, K., & Williams, V. S. L. (1995). Item response theory for scores on
    tests including polytomous items with ordered responses. *Applied Psychological Measurement*, 19, 39-49.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> birt.score_table(fit, method="wle")[["ability", "ability_sd"]].round(2)
           ability  ability_sd
    score
    0        -3.90        1.66
    1        -2.54        1.07
    2        -1.71        0.94
    3        -0.96        0.95
    4        -0.12        1.07
    5         1.26        1.67
    """
    if (name := str(method).lower()) not in _METHODS:
        raise ModelError(f"Unknown method {method!r}. {suggest_name(method, _METHODS)}")
    check_sum_scores(fit, "`score_table`")
    if items is not None and booklets is not None:
        raise ModelError("Give `items` for one form or `booklets` for several, not both.")
    if group is not None and name != "eap":
        raise ModelError(f'The method {name!r} does not depend on `group`. Omit it, or use method="eap".')
    interval, data = Interval(Interval.from_probability(ci_prob).prob, "eti"), fit.model.model_data.data
    items_by_booklet = _find_booklets(fit, booklets) if items is None else {1: find_form(fit, items, "items")}
    forms = list(items_by_booklet.values())
    is_administered = np.zeros((len(forms), data.n_items), np.int8)
    for row, (label, form) in zip(is_administered, items_by_booklet.items(), strict=True):
        _check_booklet(fit, label, form)
        if name != "eap":
            _check_sufficiency(fit, form)
        row[form] = 1
    min_score, max_score = _find_attainable_scores(fit)
    min_total, sizes = is_administered @ min_score, is_administered @ (max_score - min_score) + 1
    booklet, score = np.repeat(np.arange(len(sizes)), sizes), np.concatenate(list(map(np.arange, sizes)))
    score += min_total[booklet]
    if name == "eap":
        has_labels = booklets is not None and not isinstance(booklets, Mapping)
        populations = Populations.from_fit(
            fit, forms, group, data.grouping(booklets)[0] if has_labels else None
        )
        first_rows = np.cumulative_sum(is_administered @ get_max_scores(fit) + 1, include_initial=True)
        columns = {
            column: values[first_rows[booklet] + score]
            for column, values in summarise_abilities(populations, forms, interval).items()
        }
    else:
        check_memory_limit(
            f"`score_table` of {len(sizes):,} booklets",
            8 * int(sizes @ is_administered.sum(axis=1)) * fit.model.curves.score_count,
            "Name fewer `booklets`.",
        )
        rows = RawScores(sparse.csr_array(is_administered)[booklet], score, max_score, min_total[booklet])
        ability, information = rows.estimate_abilities(fit, name)
        columns = interval.summarise_normal("ability", ability, information**-0.5)
    is_lowest = score == min_total[booklet]
    columns |= {
        "increase": np.where(is_lowest, np.nan, np.diff(columns["ability"], prepend=0)),
        "extreme": is_lowest | (score == (min_total + sizes - 1)[booklet]),
    }
    levels = [pd.Index(list(items_by_booklet), tupleize_cols=False), range(score.max() + 1)]
    index = pd.MultiIndex(levels, [booklet, score], names=["booklet", "score"])
    return interval.build_table(
        columns,
        index.droplevel("booklet") if booklets is None and len(forms) == 1 else index,
        method=name,
        weighted=fit.weighted,
        items={label: data.item_ids[form].tolist() for label, form in items_by_booklet.items()},
    )


def _find_attainable_scores(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's lowest and highest score. By ML, an empty outer category has probability 0."""
    max_score = get_max_scores(fit)
    if fit.method != "ml" or not fit.model.measurement.item_map.has_one_curve:
        return np.zeros_like(max_score), max_score
    is_observed = fit.model.curves.pool_category_counts(fit.model.model_data.data.category_counts) > 0
    is_estimated = fit.model.curves.find_varying_items("intercept") & is_observed.any(axis=1)
    max_observed = is_observed.shape[1] - 1 - is_observed[:, ::-1].argmax(axis=1)
    return is_observed.argmax(axis=1) * is_estimated, np.where(is_estimated, max_observed, max_score)


def _find_booklets(fit: Fit, booklets: ItemSets) -> dict[Any, np.ndarray]:
    data = fit.model.model_data.data
    if isinstance(booklets, Mapping) and booklets:
        return {label: find_curve_indices(fit.model, items) for label, items in booklets.items()}
    if booklets is not None:
        codes, labels = data.grouping(booklets)
        cell_booklet = codes[data.cells.person]
        items = [np.unique(data.cells.item[cell_booklet == code]) for code in range(len(labels))]
        max_response_count = pd.Series(np.diff(data.cells.start)).groupby(codes).max().to_numpy()
        if (is_mixed := max_response_count < list(map(len, items))).any():
            warn(
                f"Nobody with the booklets {format_labels(labels[is_mixed])} answered all the items found in "
                "them, so their tables fit nobody. If the labels repeat across occasions, name both "
                "columns, as in "
                'booklets=["year", "booklet"].'
            )
        return dict(zip(labels, items, strict=True))
    if not data.n_responses or is_complete(data):
        return {1: np.arange(data.n_items)}
    cells = data.cells
    blank = data.with_scores(np.zeros_like(cells.score))
    persons = np.sort(find_first_rows(build_plan(blank, np.zeros(data.n_persons, int)).pattern))
    item_sets = persons[np.diff(cells.start)[persons] > 0]
    if len(item_sets) > _MAX_BOOKLETS:
        raise ModelError(
            f"The persons took {len(item_sets):,} different sets of items. Name the `booklets` or the "
            '`items`, or score each person with abilities(fit, "wle").'
        )
    return {number: cells.item[cells.start[k] : cells.start[k + 1]] for number, k in enumerate(item_sets, 1)}


def _check_booklet(fit: Fit, label: Label, items: np.ndarray) -> None:
    if not len(items):
        raise ModelError(f"The booklet {format_labels([label])} has no items. Leave it out.")
    check_one_curve_per_item(fit.model, items, f"The table of the booklet {format_labels([label])}")


def _check_sufficiency(fit: Fit, items: np.ndarray) -> None:
    families = fit.model.curves.declared_families if is_single_level(fit.model) else []
    is_logistic = families and all(
        families[k].curve in (curves.compute_linear_logit, curves.compute_partial_credit) for k in items
    )
    if not is_logistic or np.ptp(slope := fit.point["slope"][items]) > 1e-9 or slope[0] <= 0:
        raise ModelError(
            'A raw score determines the ability only in an IRT model with equal slopes: "Rasch" or "1PL". '
            'Use method="eap", or score these persons with abilities(fit).'
        )
