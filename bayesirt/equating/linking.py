"""Linking two calibrations through their common items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr, stdtrit

from bayesirt.aliases import ColumnSelector, ItemSelector, LabelAssignment, Numbers, Seed
from bayesirt.core.data_items import get_facet_levels
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.equating.calibrations import DRAW_COUNT, Calibration
from bayesirt.equating.estimators import Calibrator
from bayesirt.equating.link_items import (
    RANDOM_ERROR_METHODS,
    LinkErrorSpec,
    build_membership,
    check_link_error,
    check_max_scores_match,
    check_reversed_keys,
    check_testlet_count,
    compute_satterthwaite_df,
    get_testlet_codes,
)
from bayesirt.equating.published import TableCalibration, read_table_calibration
from bayesirt.equating.scales import Scale
from bayesirt.equating.solver import METHODS, LinkItemParameters, LinkSolver
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name, warn
from bayesirt.intervals import Interval
from bayesirt.labels import find_indices
from bayesirt.parallel import limit_blas_threads
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.precision import validate_abilities
from bayesirt.validation import check_memory_limit

DRIFT_THRESHOLD, RMSD_THRESHOLD, SIGNIFICANCE_LEVEL = 0.3, 0.1, 0.01
DEFAULT_THETA = np.linspace(-4, 4, 61)
_MIN_METRIC_CHECK_ITEMS, _MIN_METRIC_CORRELATION, _MAX_STRETCH_RATIO = 6, 0.9, 1.4
# A table whose unit differs from the fit's by more than this factor is on a reporting scale.
_MAX_STANDARD_STRETCH = 4
_FIT_NAMES = "the reference fit", "the new fit"

type CalibrationPairs = Mapping[Any, tuple[Calibration, Calibration]]


@dataclass(frozen=True, eq=False, repr=False)
class Link(Scale):
    """The result of `link`: the transformation θ_reference = stretch·θ_new + shift, with its error.

    A link is a `Scale`, so it can also transform abilities, item parameters and population parameters.

    Attributes
    ----------
    shift, stretch : float
        The linking constants. Between Rasch fits, `stretch` is 1.
    error : float
        The link error of `shift`. It excludes the sampling error of the two groups' means.
    table : DataFrame
        By link item, or by (``group``, ``item``): the ``reference`` and ``new`` difficulties and their
        ``difference``; the ``drift`` that remains after linking, in logits, positive where the item has
        become harder; ``drift_sd`` and ``p``; the curves' ``rmsd``; and ``flag``.
    groups : DataFrame
        Each group's ``shift`` and ``n_items``. One row without `by`.

    See Also
    --------
    link : Estimate a link.
    plot_link : Plot the items' drift.
    Scale : The inherited methods.

    Examples
    --------
    >>> countries = birt.datasets.load("timss").split("country")
    >>> fits = [birt.IRT(data, "Rasch").fit("ml", seed=1) for data in countries.values()]
    >>> link = birt.link(*fits)
    >>> link.table[["reference", "new", "drift"]].head(3).round(2)
             reference   new  drift
    item
    M032166      -0.97 -1.53   1.53
    M032721       0.19 -0.51   1.38
    M032757      -0.49 -2.16   0.41
    """

    method: str
    error: float
    table: pd.DataFrame
    groups: pd.DataFrame
    _errors: pd.DataFrame

    def __repr__(self) -> str:
        items = self.table.index.unique("item")
        drifting = f"; drifting: {format_labels(self.flagged)}" if self.flagged else ""
        return (
            f"<Link ({self.method}, {len(items)} items): {self._equation}, error {self.error:.3g}{drifting}>"
        )

    @property
    def flagged(self) -> list[Any]:
        """The labels of the link items that are flagged for drift in any group."""
        return self.table.index[self.table["flag"]].unique("item").tolist()

    def summary(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the linking constants with their standard errors.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            A row each for ``shift`` and ``stretch``: the ``estimate``; ``se_draws``, its SD over the draws,
            which includes the sampling of persons; ``error_fixed`` and ``error_random``, the link errors with
            the items treated as fixed and as sampled; and ``se``, ``df`` and an interval, which also include
            the part of the selected link error that the draws omit.
        """
        interval, table = Interval(Interval.from_probability(ci_prob).prob, "eti"), self._errors
        half_width = (table["se"] * stdtrit(table["df"], interval.tails[1])).where(table["se"] > 0, 0)
        bounds = {
            "estimate_lower": table["estimate"] - half_width,
            "estimate_upper": table["estimate"] + half_width,
        }
        return interval.build_table(dict(table.items()) | bounds, table.index)


def link(
    reference_fit: Fit | pd.DataFrame,
    new_fit: Fit | pd.DataFrame,
    method: str | None = None,
    *,
    items: ItemSelector | None = None,
    by: ColumnSelector | None = None,
    error: LinkErrorSpec = "random",
    weights: str = "normal",
    theta: Numbers | None = None,
    testlets: LabelAssignment | None = None,
    seed: Seed = None,
    progressbar: bool = True,
) -> Link:
    """Link two separate calibrations: estimate the transformation between their scales from common items.

    Parameters
    ----------
    reference_fit, new_fit : Fit or DataFrame
        Separate IRT calibrations, with the same family for each link item. Rasch fits are only shifted.
        One of them may be a table like `Fit.items`, with any standard errors in its ``_sd`` columns.
        `convert_item_parameters` makes one from published parameters.
    method : {"mean", "haebara", "stocking-lord"}, optional
        The linking method. "mean" matches the mean slope and intercept, "haebara" each item's characteristic
        curves, and "stocking-lord" the test characteristic curve. By default "mean", or "stocking-lord" if
        the curves have asymptotes or no intercept that transforms with the scale.
    items : label, list of labels or glob, optional
        The link items. By default, all that the fits share. Those that `free_by_group` frees are left out,
        and the others are compared without the effects of person and response columns.
    by : name, list of names or glob, optional
        Person columns, such as the state. Each group is calibrated and linked separately, and the shifts
        are averaged without weights. For Rasch fits.
    error : {"random", "jackknife", "fixed"} or float
        How the link error is estimated, or its value. "random" treats the L link items as a sample of items,
        and gives SD(differences)/√L or its counterpart for the method. "jackknife" repeats the link without
        each item, as "random" does for testlets of unequal size. "fixed" counts only the error of their
        estimates, √Σ(se_new² + se_reference²)/L.
    weights : {"normal", "flat"}
        The weights of the abilities at which curves are compared.
    theta : sequence, optional
        The abilities at which curves are compared, on the reference scale. By default, 61 from −4 to 4.
    testlets : name or mapping, optional
        An item column, or a mapping from items to testlets. The random-link error then samples testlets.
    seed : int or Generator, optional
        For the calibrations that `by` makes, and the draws from a table's standard errors.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    Link
        The transformation θ_reference = stretch·θ_new + shift, with its error and each item's drift.

    See Also
    --------
    Link : The result.
    trend : Link several occasions and test the changes.
    IRT : Fixed-parameter calibration with `anchors`.
    equate_scores : Equate sum scores.

    References
    ----------
    Haebara, T. (1980). Equating logistic ability scales by a weighted least squares method. *Japanese
    Psychological Research*, 22, 144-149.

    Kolen, M. J., & Brennan, R. L. (2014). *Test equating, scaling, and linking* (3rd ed.). Springer.

    Stocking, M. L., & Lord, F. M. (1983). Developing a common metric in item response theory. *Applied
    Psychological Measurement*, 7, 201-210.

    Examples
    --------
    Each calibration has a mean ability of 0, so the shift is the difference between the countries:

    >>> countries = birt.datasets.load("timss").split("country")
    >>> fits = [birt.IRT(data, "Rasch").fit("ml", seed=1) for data in countries.values()]
    >>> link = birt.link(*fits)
    >>> round(link.shift, 2), round(link.error, 2)
    (2.08, 0.26)
    """
    pair = _read_calibrations(reference_fit, new_fit, items, seed)
    has_table = any(isinstance(calibration, TableCalibration) for calibration in pair)
    method = choose_method(*pair) if method is None else method
    for option, value, choices in (("method", method, METHODS), ("weights", weights, ("normal", "flat"))):
        if str(value).lower() not in choices:
            raise ModelError(f"Unknown `{option}` {value!r}. {suggest_name(value, choices)}")
    check_link_error(error)
    labels = _select_link_items(pair, items, method.lower())
    testlet_codes = get_testlet_codes(
        testlets, pair[0].data.items.loc[labels].combine_first(pair[1].data.items)
    )[labels]
    pairs: CalibrationPairs = {"all": pair}
    if by is not None:
        if has_table or not all(calibration.is_rasch and calibration.data.n_persons for calibration in pair):
            raise ModelError("A link `by` groups needs two Rasch fits that include their person data.")
        if any(calibration.pooled for calibration in pair):
            raise ModelError(
                "A link `by` groups calibrates each group again, without the fits' facets, DIF terms and "
                "`free_by_group`. Link the fits without `by`."
            )
        rng = np.random.default_rng(seed)
        groups = [
            Calibrator(calibration.fit.method, rng, progressbar).calibrate_groups(
                calibration, by, f"In {name}"
            )
            for calibration, name in zip(pair, _FIT_NAMES, strict=True)
        ]
        pairs = pair_groups(groups[0], groups[1], _FIT_NAMES)
    indices = [calibration.data.item_ids.get_indexer(labels) for calibration in pair]
    estimates_stretch = not any(pair[0].curves.declared_families[k].unit_slope for k in indices[0])
    start = 0.0, 1.0
    if has_table and pair[0].has_location[indices[0]].all():
        reference, new = (LinkItemParameters.from_calibration(calibration, labels) for calibration in pair)
        # A table may give Rasch items another slope, such as 1.7 or that of a reporting scale.
        estimates_stretch |= not np.allclose(reference.values["slope"][0], new.values["slope"][0])
        start = _compare_metrics(reference, new)
    theta = start[0] + start[1] * DEFAULT_THETA if theta is None else validate_abilities(theta)
    # The curves of about 1,000 items are compared at once, in several arrays.
    value_count = 8 * max(len(labels), 1000) * pair[0].curves.score_count * len(theta)
    check_memory_limit(f"`link` at {len(theta):,} abilities", value_count, "Pass fewer in `theta`.")
    solver = LinkSolver.from_options(method.lower(), estimates_stretch, theta, weights.lower(), start)
    source = (
        None
        if isinstance(pair[1], TableCalibration)
        else Calibration.from_fit(pair[1].fit)
        if pair[1].pooled
        else pair[1]
    )
    with limit_blas_threads():
        return build_link(source, pairs, testlet_codes, solver, error, _FIT_NAMES, is_grouped=by is not None)


def _read_calibrations(
    reference: Fit | pd.DataFrame, new: Fit | pd.DataFrame, items: ItemSelector | None, seed: Seed
) -> tuple[Calibration, Calibration]:
    """Return both sides of a link, with one curve for each item."""
    fits = [validate_fit(side) for side in (reference, new) if not isinstance(side, pd.DataFrame)]
    if not fits:
        raise ModelError("`link` needs at least one Fit, which states the items' families, not two tables.")
    for fit in fits:
        check_ordered_scores(fit.model, "`link`")
    if len(fits) == 2:
        # Fits with the same seed share random numbers, so their errors would cancel unless the draws are
        # offset.
        first, second = Calibration.from_fit(fits[0], DRAW_COUNT // 3), Calibration.from_fit(fits[1])
        levels = _find_common_levels(*fits)
        return first.pool_items(levels), second.pool_items(levels)
    fitted, rng = (
        Calibration.from_fit(fits[0]).pool_items({}),
        np.random.default_rng(0 if seed is None else seed),
    )
    # A child stream is independent of the fit's draws, even if the fit had the same seed.
    table = reference if isinstance(reference, pd.DataFrame) else new
    published = read_table_calibration(table, fitted, items, rng.spawn(1)[0])
    return (published, fitted) if table is reference else (fitted, published)


def _compare_metrics(reference: LinkItemParameters, new: LinkItemParameters) -> tuple[float, float]:
    """Return the initial (shift, stretch) for a link with a table, which may be on a reporting scale.

    Warn if the difficulties and the slopes imply different stretches, as after a wrong scaling constant.
    """
    slopes, intercepts = (
        np.array([side.values[name][0] for side in (reference, new)]) for name in ("slope", "intercept")
    )
    if not (slopes.sum(axis=1) > 0).all():
        return 0.0, 1.0
    shift, stretch = np.array([np.sum(intercepts[1] - intercepts[0]), slopes[1].sum()]) / slopes[0].sum()
    is_informative = np.all(slopes > 0.5 * np.median(slopes, axis=1, keepdims=True).clip(min=0), axis=0)
    if is_informative.sum() >= _MIN_METRIC_CHECK_ITEMS:
        covariance = np.cov(intercepts[:, is_informative] / slopes[:, is_informative])
        if covariance[0, 1] > _MIN_METRIC_CORRELATION * np.sqrt(np.prod(np.diag(covariance))):
            by_difficulty = np.sqrt(covariance[0, 0] / covariance[1, 1])
            if abs(np.log(by_difficulty / stretch)) > np.log(_MAX_STRETCH_RATIO):
                warn(
                    f"The link items' difficulties imply a stretch of {by_difficulty:.3g}, but their slopes "
                    f"one of {stretch:.3g}. If the table has a scaling constant such as D = 1.7, pass it "
                    "through `convert_item_parameters` once."
                )
    is_standard = (
        abs(shift) < DEFAULT_THETA[-1] and 1 / _MAX_STANDARD_STRETCH < stretch < _MAX_STANDARD_STRETCH
    )
    return (0.0, 1.0) if is_standard else (shift, stretch)


def _find_common_levels(reference_fit: Fit, new_fit: Fit) -> dict[Any, Any]:
    """Return a level of each facet that both fits have, at which their curves are compared."""
    reference, new = (get_facet_levels(fit.model) for fit in (reference_fit, new_fit))
    levels = {name: [x for x in reference[name] if x in new[name]] for name in reference if name in new}
    if disjoint := [name for name, common in levels.items() if not common]:
        raise DataError(
            f"The fits have no level of {format_labels(disjoint)} in common, so its effects cannot be told "
            "from a shift of the scale. Give it random effects, if its levels are samples of one population."
        )
    return {name: common[0] for name, common in levels.items()}


def choose_method(reference: Calibration, new: Calibration) -> str:
    """Select a curve method if items have asymptotes or no location parameter, and otherwise "mean".

    Slopes and intercepts are strongly correlated with asymptotes, so only the curves are then well
    determined.
    """
    is_shared = reference.data.item_ids.isin(new.data.item_ids)
    asymptotes = [
        reference.values.get(name, np.zeros((1, len(is_shared))))[0] for name in ("guessing", "slipping")
    ]
    needs_curves = ~reference.has_location | np.any(np.nan_to_num(asymptotes), axis=0)
    return "stocking-lord" if needs_curves[is_shared].any() else "mean"


def pair_groups(
    reference: Mapping[Any, Calibration], new: Mapping[Any, Calibration], names: Sequence[str]
) -> CalibrationPairs:
    """Pair the calibrations of the groups that are in both `reference` and `new`."""
    pairs = {label: (calibration, new[label]) for label, calibration in reference.items() if label in new}
    if not pairs:
        raise DataError(
            f"No group is in both {names[0]} ({format_labels(reference, 4)}) and {names[1]} "
            f"({format_labels(new, 4)})."
        )
    if unmatched := [label for label in (*reference, *new) if label not in pairs]:
        warn(
            f"The groups {format_labels(unmatched)} are not in both {' and '.join(names)}, so the link "
            "leaves them out."
        )
    return pairs


class _GroupLink(NamedTuple):
    """One group's link. The last axis of each array is (shift, stretch).

    In `contributions` and `jackknife_estimates`, the axis before it indexes testlets.
    """

    coefficients: np.ndarray
    fixed_variance: np.ndarray
    contributions: np.ndarray
    jackknife_estimates: np.ndarray
    table: pd.DataFrame


def build_link(
    new: Calibration | None,
    pairs: CalibrationPairs,
    testlet_codes: pd.Series,
    solver: LinkSolver,
    error: LinkErrorSpec,
    names: Sequence[str],
    is_grouped: bool,
) -> Link:
    """Return the mean of the links of `pairs`. `testlet_codes` has the testlet of each link item."""
    unique_codes, group_links = testlet_codes.unique(), {}
    if error == "random" and testlet_codes.value_counts().nunique() > 1:
        # A large testlet has high leverage on the link, so its residual underestimates its drift.
        error = "jackknife"
    for label, pair in pairs.items():
        group_codes = testlet_codes[
            testlet_codes.index.isin(pair[0].data.item_ids) & testlet_codes.index.isin(pair[1].data.item_ids)
        ]
        link_description = " and ".join(names) + f" in the group {format_labels([label])}" * is_grouped
        if not len(group_codes):
            raise DataError(f"No item links {link_description}. Merge small groups.")
        check_testlet_count(group_codes, error, link_description)
        item_parameters = (
            LinkItemParameters.from_calibration(pair[0], group_codes.index),
            LinkItemParameters.from_calibration(pair[1], group_codes.index),
        )
        has_location = bool(pair[0].has_location[pair[0].data.item_ids.get_indexer(group_codes.index)].all())
        group_links[label] = _link_group(
            *item_parameters,
            group_codes.index,
            build_membership(group_codes.to_numpy(), unique_codes),
            solver,
            error,
            has_location,
        )

    coefficients, fixed_variance, contributions, jackknife_estimates = (
        np.mean([group_link[k] for group_link in group_links.values()], axis=0) for k in range(4)
    )
    fixed_variance, testlet_count = fixed_variance / len(group_links), len(unique_codes)
    factor, draw_variance = (
        testlet_count**2 / (testlet_count - 1 or np.nan),
        np.var(coefficients[1:], axis=0, ddof=1),
    )
    random_variance = (
        (testlet_count - 1) * np.var(jackknife_estimates, axis=0)
        if error == "jackknife"
        else factor * contributions[0].var(axis=0)
    )
    link_variance, excess_variance, estimated_variance = fixed_variance, np.zeros(2), np.zeros(2)
    if error in RANDOM_ERROR_METHODS:
        # Calibration error adds to the between-item variance, and is already included in the draws.
        link_variance, excess_variance = (
            random_variance,
            np.maximum(
                random_variance - factor * np.mean((contributions[1:] - contributions[0]).var(axis=1), 0), 0
            ),
        )
        estimated_variance = random_variance * (excess_variance > 0)
    elif error != "fixed":
        link_variance = excess_variance = np.array([float(error) ** 2, 0])
    errors = {
        "estimate": coefficients[0],
        "se": np.sqrt(draw_variance + excess_variance),
        "se_draws": np.sqrt(draw_variance),
        "error_fixed": np.sqrt(fixed_variance),
        "error_random": np.sqrt(random_variance),
        "df": compute_satterthwaite_df(
            draw_variance + excess_variance, (estimated_variance, np.array(testlet_count - 1))
        ),
    }
    table = pd.concat({label: group_link.table for label, group_link in group_links.items()}, names=["group"])
    groups = pd.DataFrame(
        [(group_link.coefficients[0, 0], len(group_link.table)) for group_link in group_links.values()],
        pd.Index(list(group_links), name="group"),
        ["shift", "n_items"],
    )
    return Link(
        new,
        coefficients,
        solver.method,
        float(np.sqrt(link_variance[0])),
        table if is_grouped else table.droplevel("group"),
        groups,
        pd.DataFrame(errors, ["shift", "stretch"]),
        _link_se=tuple(np.sqrt(excess_variance)),
    )


def _link_group(
    reference: LinkItemParameters,
    new: LinkItemParameters,
    labels: pd.Index,
    membership: sparse.csr_array,
    solver: LinkSolver,
    error: LinkErrorSpec,
    has_location: bool,
) -> _GroupLink:
    """Link one group. `membership` is 1 for each item of a testlet, as testlets × items."""
    all_items = np.ones((1, len(labels)), bool)
    estimate = solver.solve_coefficients(
        reference, new, np.zeros(1, int), all_items, np.array(solver.start), 1e-9
    ).coefficients[0]
    coefficients, initial_contributions, final_contributions = solver.solve_draws(
        reference, new, 1 + DRAW_COUNT, estimate
    )
    jackknife_estimates = np.zeros((membership.shape[0], 2))
    if error == "jackknife":
        jackknife_estimates = solver.solve_jackknife(reference, new, membership, estimate)
    table = (
        _build_drift_table(reference, new, coefficients)
        if has_location
        else pd.DataFrame({"flag": all_items[0] & False})
    )
    table.insert(table.shape[1] - 1, "rmsd", solver.compute_rmsd(reference, new, estimate))
    if solver.estimates_stretch:
        table["flag"] |= table["rmsd"] > RMSD_THRESHOLD
    fixed_variance = np.var(initial_contributions[1:], axis=0, ddof=1).sum(axis=0)
    return _GroupLink(
        coefficients,
        fixed_variance,
        np.stack([final_contributions[..., k] @ membership.T for k in range(2)], axis=-1),
        jackknife_estimates,
        table.set_axis(labels.rename("item")),
    )


def _build_drift_table(
    reference: LinkItemParameters, new: LinkItemParameters, coefficients: np.ndarray
) -> pd.DataFrame:
    reference_values, new_values = reference.values, new.values
    drift = (
        reference_values["intercept"]
        + reference_values["slope"] * coefficients[:, :1]
        - new_values["intercept"]
    )
    # Centre on the median: one item with large drift shifts the link, which gives the others an apparent
    # drift of opposite sign.
    deviation, sd = np.abs(drift[0] - np.median(drift[0])), drift[1:].std(axis=0, ddof=1)
    p = 2 * ndtr(-deviation / np.maximum(sd, 1e-9))
    reference_difficulty, new_difficulty = (
        -values["intercept"][0] / values["slope"][0] for values in (reference_values, new_values)
    )
    columns = {
        "reference": reference_difficulty,
        "new": new_difficulty,
        "difference": new_difficulty - reference_difficulty,
        "drift": drift[0],
    }
    return pd.DataFrame(
        columns | {"drift_sd": sd, "p": p, "flag": (deviation >= DRIFT_THRESHOLD) & (p < SIGNIFICANCE_LEVEL)}
    )


def _select_link_items(pair: Sequence[Calibration], items: ItemSelector, method: str) -> pd.Index:
    reference, new = (calibration.data for calibration in pair)
    labels = reference.item_ids[reference.item_ids.isin(new.item_ids)]
    if not len(labels):
        raise DataError(
            f"The fits have no item in common: the reference has {format_labels(reference.item_ids, 4)}, and "
            f"the new one {format_labels(new.item_ids, 4)}. Give the same items the same names, as "
            "`stack_occasions` does."
        )
    if items is not None:
        selected = reference.item_ids[find_indices(items, reference.item_ids, "item")]
        explicit_items = [item for item in np.atleast_1d(np.array(items, object)) if item in set(selected)]
        if (missing := [item for item in explicit_items if item not in labels]) or not labels.isin(
            selected
        ).any():
            raise DataError(f"The new fit does not have the link items {format_labels(missing or selected)}.")
        labels = labels[labels.isin(selected)]
    is_freed = labels.isin([*pair[0].freed_items, *pair[1].freed_items])
    if is_freed.all():
        raise DataError(f"`free_by_group` frees all the link items, {format_labels(labels)}. Name others.")
    labels = labels[~is_freed]
    check_max_scores_match(reference.items["max_score"][labels], new.items["max_score"], _FIT_NAMES)
    item_indices = [data.item_ids.get_indexer(labels) for data in (reference, new)]
    _check_families_match(pair, item_indices, labels)
    if method == "mean" and (lacks_location := ~pair[0].has_location[item_indices[0]]).any():
        raise ModelError(
            f"The curves of {format_labels(labels[lacks_location])} have no intercept that follows a change "
            "of "
            'scale. Use method="haebara" or "stocking-lord".'
        )
    check_reversed_keys(dict(zip(_FIT_NAMES, (reference, new), strict=True)), labels)
    is_identified = pair[0].is_identified[item_indices[0]] & pair[1].is_identified[item_indices[1]]
    if not is_identified.all():
        message = (
            f"Some score of the items {format_labels(labels[~is_identified])} does not occur in one of the "
            "fits"
        )
        if not is_identified.any():
            raise DataError(f"{message}, which leaves no link item.")
        warn(f"{message}, so the link leaves them out.")
    return labels[is_identified]


def _check_families_match(
    pair: Sequence[Calibration], item_indices: Sequence[np.ndarray], labels: pd.Index
) -> None:
    def get_family_names(calibration: Calibration, indices: np.ndarray) -> np.ndarray:
        curves = calibration.curves
        names = np.array([curves.declared_families[k].name for k in indices], object)
        return np.where((curves.max_score[indices] == 1) & np.isin(names, ["GPCM", "GRM"]), "2PL", names)

    reference, new = map(get_family_names, pair, item_indices, strict=True)
    if (is_mismatched := reference != new).any():
        raise ModelError(
            f"The items {format_labels(labels[is_mismatched])} are {reference[is_mismatched][0]} in the "
            f"reference fit and {new[is_mismatched][0]} in the new one, and no linear transformation maps "
            "one to the other. Fit both with the same family."
        )
