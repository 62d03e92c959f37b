"""Differential item functioning."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bayesirt.aliases import ColumnSelector, ItemSelector, Label, Seed
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.aligned_items import ItemAligner, average_over_draws
from bayesirt.diagnostics.dif_anchors import grade_dif
from bayesirt.diagnostics.groups import Groups, divide_or_nan
from bayesirt.diagnostics.interpolated_likelihood import create_group_likelihood
from bayesirt.diagnostics.replication import DEFAULT_DRAW_COUNT, validate_draw_count
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name, warn
from bayesirt.intervals import Interval, build_columns
from bayesirt.labels import find_indices
from bayesirt.results import Fit
from bayesirt.scoring.by_dimension import run_by_dimension
from bayesirt.validation import check_choice


@run_by_dimension
def dif(
    fit: Fit,
    by: ColumnSelector,
    *,
    parameter: str = "difficulty",
    against: str = "reference",
    reference: Label | None = None,
    anchors: ItemSelector | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Estimate differential item functioning (DIF): how an item differs between equally able groups.

    Uniform DIF is a difference in difficulty, and non-uniform DIF a difference in slope. The groups'
    difference in ability, called impact, is estimated from anchor items and removed first.

    Parameters
    ----------
    fit : Fit
        With or without `by` as its groups. If its items differ by group, this gives the DIF that remains.
    by : name, list of names or glob
        The person columns that define the groups.
    parameter : {"difficulty", "slope"}
        Uniform or non-uniform DIF.
    against : {"reference", "pooled"}
        The baseline: the `reference` group, or the item parameters of all groups together.
    reference : label, optional
        The reference group. By default that of the fit, if `by` gives its groups, or else the first.
    anchors : label, list of labels or glob, optional
        The items that are assumed to have no DIF, and so determine the impact. By default, the majority of
        items that agree on the impact, without any whose difficulty has grade C.
    draws : int
        The number of error draws. 0 gives point estimates only.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        By (``group``, ``item``), without the reference group: ``n``, ``n_reference``, ``dif``, ``logit``,
        ``effect_size`` and ``anchor``. ``dif`` is the group's difficulty or slope minus the baseline's, so a
        positive value means that the item is harder, or more discriminating, in the group. For a difficulty,
        ``logit`` is ``dif`` times the slope, and ``effect_size`` is ``dif`` divided by the baseline's SD of
        ability. For a slope, ``logit`` is ``dif`` times that SD, and ``effect_size`` is ``dif`` divided by
        the baseline's slope. Values are NaN where the group or the baseline did not take the item.

        Draws add the uncertainty of ``dif``, ``p``, ``grade`` and ``flag``. Grade B (moderate) needs an
        absolute ``logit`` of at least 0.43 and ``p`` below 0.05. Grade C (large) needs one of at least 0.64
        that is significantly above 0.43. Other items have grade A, and ``flag`` marks B and C.
        ``attrs["impact"]`` has each group's difference in mean ability, or for slopes its ratio of SDs.

        With several abilities, each dimension is analysed separately, in the index level ``dimension``.

    Raises
    ------
    DataError
        If `by` has one level.

    See Also
    --------
    plot_dif : Plot the result.
    compare_invariance_levels : Test the invariance of the whole test.
    IRT : Model DIF with `free_by_group`.

    References
    ----------
    Holland, P. W., & Wainer, H. (Eds.) (1993). *Differential item functioning*. Erlbaum.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("fims"), "Rasch", groups="country").fit("ml", seed=1)
    >>> birt.dif(fit, "country", seed=1).loc["JPN", ["dif", "grade"]].nlargest(2, "dif").round(2)
              dif grade
    item
    M1PTI14  1.12     C
    M1PTI12  0.86     C
    """
    draws, interval = validate_draw_count(draws), Interval(Interval.from_probability(ci_prob).prob, "eti")
    check_choice("parameter", parameter, ("difficulty", "slope"))
    check_choice("against", against, ("reference", "pooled"))
    if against == "pooled" and reference is not None:
        raise ModelError(f'against="pooled" has no reference group. Omit reference={reference!r}.')
    if by is None:
        raise DataError("`by` must name the person column whose groups are compared.")
    groups = Groups.from_fit(fit, by, fit_distributions=False)
    assert groups.labels is not None
    check_ordered_scores(fit.model, "`dif`")
    reference_index = None if against == "pooled" else find_reference_index(fit, by, groups.labels, reference)
    reference = None if reference_index is None else groups.labels.tolist()[reference_index]
    likelihood, items = create_group_likelihood(groups), fit.data.item_ids
    anchor_indices = None if anchors is None else find_indices(anchors, items, "item")
    aligner = ItemAligner(
        likelihood, reference_index, anchor_indices, draws, np.random.default_rng(seed), progressbar
    )
    aligned = aligner.align_parameter(parameter)
    baseline, is_focal = aligned.baseline, np.arange(len(groups.labels)) != reference_index
    if (is_unlinked := is_focal & ~baseline.is_anchor.any(axis=1)).any():
        others = "the other groups" if reference is None else format_labels([reference])
        warn(
            f"The groups {format_labels(groups.labels[is_unlinked])} share too few items with {others} to "
            "separate DIF from ability, so their `dif` is NaN. Pass `anchors` that both took, or another "
            "`reference`."
        )

    def subtract_baseline(values: np.ndarray) -> np.ndarray:
        return np.where(baseline.is_common[..., None], values - baseline.compute_values(values), np.nan)

    def sum_squares(errors: np.ndarray) -> np.ndarray:
        return np.square(subtract_baseline(errors)).sum(axis=-1)

    estimate = subtract_baseline(aligned.values)[..., 0]
    if parameter == "slope":
        baseline_slope = baseline.compute_values(aligned.values)[:, 0]
        effect_size = divide_or_nan(estimate, np.abs(baseline_slope))
    else:
        effect_size = divide_or_nan(estimate, baseline.average_groups(aligned.sd))
    baseline_count = (baseline.group_shares > 0) @ likelihood.respondent_count
    columns = {
        "n": likelihood.respondent_count,
        "n_reference": np.broadcast_to(baseline_count, estimate.shape),
        "dif": estimate,
    }
    logit = estimate * aligned.logit_factor
    effect_columns = {"logit": logit, "effect_size": effect_size, "anchor": baseline.is_anchor}
    if draws:
        se = np.sqrt(np.max([average_over_draws(sum_squares, errors) for errors in aligned.errors], axis=0))
        df = aligner.compute_degrees_of_freedom(baseline)[:, None]
        half_width = stdtrit(df, interval.tails[1]) * se
        columns |= build_columns("dif", estimate, se, estimate - half_width, estimate + half_width)
        effect_columns |= grade_dif(np.abs(logit), se * aligned.logit_factor, df)
    labels = groups.labels[is_focal]
    return replace(groups, labels=labels).build_table(
        {name: values[is_focal] for name, values in (columns | effect_columns).items()},
        items,
        interval,
        parameter=parameter,
        reference=reference,
        impact=dict(zip(labels, aligned.impact[is_focal].tolist(), strict=True)),
    )


def find_reference_index(fit: Fit, by: ColumnSelector, labels: pd.Index, reference: Label) -> int:
    if reference is None and fit.data.columns(by) == fit.model.distribution.group_columns:
        reference = fit.model.settings.get("reference")
    if reference is not None and reference not in labels.tolist():
        raise ModelError(f"The reference {reference!r} is not a group. {suggest_name(reference, labels)}")
    return 0 if reference is None else labels.get_loc(reference)
