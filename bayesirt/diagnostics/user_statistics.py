"""A posterior predictive check of any function of the scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core.simulation import draw_persons, draw_scores
from bayesirt.diagnostics.accumulators import RunningMoments, TailCounts
from bayesirt.diagnostics.groups import Groups, divide_or_nan, draw_weight_perturbation
from bayesirt.diagnostics.replication import (
    DEFAULT_DRAW_COUNT,
    SIGNIFICANCE_LEVEL,
    draw_complete_scores,
    draw_replicate,
    get_posterior_draws,
    validate_draw_count,
)
from bayesirt.diagnostics.routing import check_imputable, detect_routing
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.intervals import Columns, Interval
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.results import Fit, validate_fit
from bayesirt.validation import check_memory_limit, validate_request_size

# The lower bound of a perturbed weight, relative to the weight.
_MIN_WEIGHT_FACTOR = 1e-3


def run_predictive_check(
    fit: Fit,
    statistic: Callable[[pd.DataFrame], Any],
    by: ColumnSelector | None = None,
    *,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Run a posterior predictive check of any function of the scores.

    The statistic of the observed data is compared with its values in replicated data, in which new persons
    answer the same items.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    statistic : callable
        Takes a persons × items DataFrame like `Responses.to_wide`, and returns a number, or numbers under
        constant labels as a Series, a mapping, an array or a DataFrame. It needs no weights: with a weighted
        fit, the rows are resampled in proportion to them.
    by : name, list of names or glob, optional
        Person columns, within whose groups `statistic` is computed.
    draws, seed, ci_prob, progressbar
        As in `item_fit`, except that `draws` cannot be 0.

    Returns
    -------
    DataFrame
        By the labels of `statistic`, after ``group`` if `by` is given: ``observed``, ``expected`` with its
        predictive interval, the two-sided ``p``, and ``flag``, which is true where ``p`` is below 0.05.
        ``attrs["routed"]`` is true if the booklets depend on ability. The missing scores of every table are
        then imputed.

    See Also
    --------
    score_distribution : A built-in check of the sum scores.
    odds_ratios : A built-in check of item pairs.

    References
    ----------
    Gelman, A., Meng, X.-L., & Stern, H. (1996). Posterior predictive assessment of model fitness via realized
    discrepancies. *Statistica Sinica*, 6, 733-807.

    Sinharay, S., Johnson, M. S., & Stern, H. S. (2006). Posterior predictive assessment of item response
    theory models. *Applied Psychological Measurement*, 30, 298-321.

    Examples
    --------
    Does the model reproduce the SD of the sum scores?

    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> table = birt.run_predictive_check(fit, lambda scores: scores.sum(axis=1).std(), draws=50, seed=1)
    >>> table[["observed", "expected"]].round(1).to_numpy().tolist()
    [[1.2, 1.2]]
    """
    model_data, rng = validate_fit(fit).get_model_data(None), np.random.default_rng(seed)
    data, draws, interval = fit.data, validate_draw_count(draws, False), Interval.from_probability(ci_prob)
    if not callable(statistic):
        raise ModelError(
            f"`statistic` must be a function of a table of scores, such as `lambda scores: scores.mean()`, "
            f"not {statistic!r}."
        )
    if not data.n_responses:
        raise DataError("There are no responses to check.")
    check_memory_limit(
        f"Score tables of {data.n_persons:,} persons and {data.n_items:,} items",
        4 * data.n_persons * data.n_items,
        "Check a fit of fewer persons or items, such as birt.IRT(data.select(...), anchors=fit).",
    )
    routed_groups, observed_scores = _find_routed_groups(fit), data.to_wide().to_numpy()
    codes, labels = (np.zeros(data.n_persons, int), [None]) if by is None else data.grouping(by)
    evaluators = {
        labels[code]: _GroupEvaluator(
            statistic, fit, np.flatnonzero((codes == code) & (model_data.weight > 0))
        )
        for code in np.unique(codes[model_data.weight > 0])
    }

    def draw_tables(draw: Values) -> list[np.ndarray]:
        if routed_groups is None:
            scores = draw_scores(fit.model, draw, draw_persons(fit.model, draw, rng), rng)
            return [observed_scores, data.with_scores(scores).to_wide().to_numpy()]
        (group,), (tables,) = routed_groups.group_data, routed_groups.compute_tables(draw)
        samples = group, draw_replicate(group, tables, rng)
        return [draw_complete_scores(sample, tables, rng) for sample in samples]

    results = []
    for draw in track_progress(get_posterior_draws(fit, draws), "Replicating", progressbar):
        tables, weights = draw_tables(draw), [model_data.weight]
        if model_data.has_survey:
            factor = np.maximum(1 + draw_weight_perturbation(model_data, rng), _MIN_WEIGHT_FACTOR)
            weights.append(model_data.weight * factor)
        offset = rng.random()
        rows = [
            np.concatenate([e.evaluate_scores(table, weight, offset) for e in evaluators.values()])
            for weight in weights
            for table in tables
        ]
        validate_request_size("draws", draws, 2 * np.size(rows))
        results.append(rows)

    indices = {label: evaluator.labels for label, evaluator in evaluators.items()}
    index = (
        indices[None]
        if by is None
        else pd.concat(
            {label: pd.Series(0, index) for label, index in indices.items()}, names=["group"]
        ).index
    )
    columns = _compare_statistics(*np.swapaxes(results, 0, 1), interval=interval)
    return interval.build_table(columns, index, weighted=model_data.is_weighted, routed=bool(routed_groups))


def _find_routed_groups(fit: Fit) -> Groups | None:
    """Return the fit's persons if their booklets depend on one ability."""
    if not (
        fit.model.measurement.loadings.is_unidimensional and detect_routing(groups := Groups.from_fit(fit))
    ):
        return None
    check_imputable(fit.model)
    return groups


@dataclass
class _GroupEvaluator:
    """Calls `statistic` on the persons at `rows`. Its first result defines `labels`."""

    statistic: Callable[[pd.DataFrame], Any]
    fit: Fit
    rows: np.ndarray
    labels: Any = None
    # The scores, rows and result of the first call. Without weights or imputation, the data repeat it.
    _first_call: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def evaluate_scores(self, scores: np.ndarray, weight: np.ndarray, offset: float) -> np.ndarray:
        """Evaluate a systematic resample that starts at `offset`. Equal weights select each person once."""
        cumulative = weight[self.rows].cumsum()
        positions = (np.arange(len(self.rows)) + offset) * (cumulative[-1] / len(self.rows))
        rows = self.rows[np.searchsorted(cumulative[:-1], positions, side="right")]
        if (first := self._first_call) and first[0] is scores and np.array_equal(first[1], rows):
            return first[2]
        data = self.fit.data
        table = pd.DataFrame(scores[rows].astype(float, copy=False), data.person_ids[rows], data.item_ids)
        values = self._align_result(_convert_result(self.statistic(table)))
        self._first_call = self._first_call or (scores, rows, values)
        return values

    def _align_result(self, result: pd.Series) -> np.ndarray:
        if self.labels is None:
            self.labels = result.index
        if not result.index.equals(self.labels):
            if len(changed := result.index.symmetric_difference(self.labels)) or not result.index.is_unique:
                raise ModelError(
                    f"`statistic` must return the same labels for every table, but {format_labels(changed)} "
                    "changed. Complete its result, as in `.reindex(labels, fill_value=0)`."
                )
            result = result.reindex(self.labels)
        return result.to_numpy()


def _convert_result(result: Any) -> pd.Series:  # noqa: ANN401
    try:
        if isinstance(result, np.ndarray) and result.ndim == 2:
            result = pd.DataFrame(result)
        if isinstance(result, pd.DataFrame):
            result = result.stack(list(range(result.columns.nlevels)))
        elif not isinstance(result, Mapping) and np.ndim(result) == 0:
            result = {"value": float(result)}
        series = pd.Series(result, dtype=float)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"`statistic` must return a number, or a Series, mapping, array or DataFrame of numbers: {error}."
        ) from error
    if series.empty:
        raise ModelError("`statistic` returned no values.")
    names = [name or "statistic" for name in series.index.names]
    if len(set(names)) < len(names):
        names = [f"{name}{number}" for number, name in enumerate(names, 1)]
    return series.where(np.isfinite(series)).rename_axis(names)


def _compare_statistics(
    observed: np.ndarray, replicated: np.ndarray, *perturbed: np.ndarray, interval: Interval
) -> Columns:
    """Each argument is draws × statistics. `perturbed` has both again, under perturbed weights."""
    moments, tails = RunningMoments(), TailCounts()
    for index in range(len(observed)):
        moments.add_values({"observed": observed[index], "replicated": replicated[index]})
        if perturbed:
            moments.add_values({"data_error": perturbed[0][index] - observed[index]})
            moments.add_values({"replicate_error": perturbed[1][index] - replicated[index]})
    if perturbed:
        # The replicates have the weights but no clusters, so the ratio is the clusters' design effect.
        design_effect = divide_or_nan(*map(moments.get_variance, ("data_error", "replicate_error")))
        centre = moments.get_mean("replicated")
        replicated = centre + np.sqrt(np.fmax(design_effect, 1)) * (replicated - centre)
    for data_row, row in zip(observed, replicated, strict=True):
        tails.add_comparison({"statistic": row}, {"statistic": data_row})
    columns = interval.summarise_draws("expected", replicated)
    for index in np.flatnonzero(
        np.isnan(columns["expected"]) & (moments.get_count("replicated") > 0)
    ).tolist():
        finite = replicated[np.isfinite(replicated[:, index]), index, None]
        for name, values in interval.summarise_draws("expected", finite).items():
            columns[name][index] = values.item()
    p = tails.get_p_value("statistic", is_two_sided=True)
    is_constant = (observed == observed[0]).all(axis=0)
    mean = np.where(is_constant, observed[0], moments.get_mean("observed"))
    return {"observed": mean, **columns, "p": p, "flag": p < SIGNIFICANCE_LEVEL}
