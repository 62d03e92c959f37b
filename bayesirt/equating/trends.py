"""Change over time, after Afrassa and Keeves (1997)."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesirt.aliases import BooleanMask, ColumnSelector, ItemSelector, Label, LabelAssignment, Numbers, Seed
from bayesirt.data import Responses
from bayesirt.display import format_ascii
from bayesirt.equating.affine import compose_transformations
from bayesirt.equating.chain import Chain
from bayesirt.equating.estimators import Calibrator
from bayesirt.equating.link_items import LinkErrorSpec, check_link_error
from bayesirt.equating.linking import Link
from bayesirt.equating.occasions import Occasions
from bayesirt.equating.reports import Report, ReportOptions
from bayesirt.equating.scales import Scale
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.families import Family
from bayesirt.latent.model_data import validate_responses
from bayesirt.parallel import limit_blas_threads
from bayesirt.results import Fit


class Trend:
    """The result of `trend`: several occasions on one scale, and the changes between them.

    Means, SDs and changes are in points of the reporting scale.

    Attributes
    ----------
    means : DataFrame
        By ``occasion``: ``mean`` with its errors, ``sd``, ``sd_se``, ``n``, ``deff``, ``effective_n``, and
        ``n_items`` per person. With `by`, this and the next three tables are indexed by ``group`` first,
        starting with "all".
    changes : DataFrame
        By (``earlier``, ``later``), for every two occasions: ``change``; ``se`` and its sources
        ``se_sampling``, ``se_calibration`` and ``se_link``; ``link_error``; ``df``, ``t``, ``p`` and
        ``significant_at``; ``p_decline``; ``effect_size`` with its label ``effect``; and ``years``.
        With `statistics` or `cuts`, the level ``statistic`` precedes ``earlier``.
    estimates : DataFrame
        By (``statistic``, ``occasion``): the ``estimate`` of each requested statistic, with the same errors.
    sds : DataFrame
        The same comparison of the SDs, with their ``difference`` and ``ratio``.
    links : DataFrame
        By occasion after the first: what it was linked ``onto``, its ``equating`` and ``n_items``; in logits
        the equating ``constant``, its range over `link_by` and its ``error``; and the ``drifting`` items.
        With free slopes, ``shift`` and ``stretch`` replace the constant.

    See Also
    --------
    trend : Estimate a trend.
    plot_trend : Plot the means.
    plot_changes : Plot the changes.
    reporting_scale : Move it to another scale.

    Examples
    --------
    >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
    >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
    >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
    >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
    >>> result = birt.trend(data, "year", method="ml", seed=1)
    >>> result.means[["mean", "sd", "n"]].round(1)
               mean    sd    n
    occasion
    2015      497.5  82.2  500
    2018      523.3  97.9  500
    """

    def __init__(self, chain: Chain, request: ReportOptions) -> None:
        self._chain, self._request = chain, request
        with limit_blas_threads():
            self._report = report = Report.from_chain(chain, request)
            self.means, self.changes, self.sds = (
                report.build_means_table(),
                report.build_changes_table(),
                report.build_sds_table(),
            )
            self.estimates = report.build_estimates_table()
            self.links = chain.build_link_table()

    def __repr__(self) -> str:
        columns = [
            "change",
            "se",
            "se_sampling",
            "se_calibration",
            "se_link",
            "t",
            "p_decline",
            "effect_size",
        ]
        unit_name = "logit" if self.is_rasch else "θ"
        scale = f"{self._request.centre:.4g} + {self._request.unit:.4g}·{unit_name}"
        table = self.changes[columns].round(2 if self._request.cuts is None else 3).to_string()
        return f"Trend over {format_labels(self._labels)}, on the scale {scale}\n{table}"

    __str__ = format_ascii

    @property
    def is_rasch(self) -> bool:
        """Whether all slopes are 1, so that the scale is one of logits."""
        return self._chain.is_rasch

    @property
    def fits(self) -> dict[Any, Fit]:
        """By occasion, the fit that scores it. Concurrent occasions share one."""
        return {
            label: scorer.calibration.fit
            for label, scorer in zip(self._labels, self._chain.scorers, strict=True)
        }

    @property
    def scales(self) -> dict[Any, Scale]:
        """By occasion, the transformation from the scale of its fit in `fits` to the reporting scale."""
        chain, unit, scales = self._chain, self._request.unit, {}
        for k, (label, transformation) in enumerate(zip(self._labels, chain.transformations, strict=True)):
            (shift, stretch), calibration = transformation[0], chain.scorers[k].calibration
            shift_se, stretch_se = (
                unit * np.sqrt(chain.errors.compute_variance([k], np.array([gradient])).drift_variance)
                for gradient in ([1, shift], [0, stretch])
            )
            coefficients = compose_transformations(np.array([self._request.centre, unit]), transformation)
            scales[label] = Scale(calibration, coefficients, _link_se=(shift_se, stretch_se))
        return scales

    @property
    def separate_fits(self) -> dict[Any, Fit]:
        """By occasion, its separate calibration."""
        return {
            label: calibration.fit
            for label, calibration in zip(self._labels, self._chain.separate_calibrations, strict=True)
        }

    @property
    def item_links(self) -> dict[Any, Link]:
        """For each row of `links`, the link of the two `separate_fits`, with each item's drift."""
        return dict(zip(self.links.index, self._chain.links, strict=True))

    def items(self) -> pd.DataFrame:
        """Summarise the item parameters of each occasion on the reporting scale.

        Returns
        -------
        DataFrame
            By (``occasion``, ``item``): ``difficulty`` and any steps, and ``link``, which is true for a link
            item. With free slopes, the table has all the parameters.
        """
        occasions, tables = self._chain.occasions, {}
        link_mask = occasions.get_link_mask(range(len(self._labels)))
        for occasion_index, (label, scale) in enumerate(self.scales.items()):
            is_administered, table = (
                occasions.is_administered[occasion_index],
                scale.items(ci_prob=self._request.ci_prob),
            )
            variables = self.fits[label].model.variables
            locations = tuple(name for name, variable in variables.items() if variable.is_item_location)
            if self.is_rasch:
                table = table.loc[:, table.columns.str.startswith(locations)]
            table = table.iloc[
                self._chain.scorers[occasion_index].pool.item_indices[occasion_index, is_administered]
            ]
            tables[label] = table.set_axis(occasions.data.item_ids[is_administered]).assign(
                link=link_mask[occasion_index, is_administered]
            )
        return pd.concat(tables, names=["occasion"])

    def grade_gains(self, grade: Label) -> pd.DataFrame:
        """Estimate the gain in achievement between adjacent grades on each occasion.

        All persons with a grade are included, regardless of `where`.

        Parameters
        ----------
        grade : name
            The person column of grades.

        Returns
        -------
        DataFrame
            By (``occasion``, ``lower``, ``upper``): the ``gain`` from the lower grade to the upper one in
            scale points, its ``se``, and its ``effect_size``.
        """
        return self._report.build_grade_gains_table(grade)

    def report(self, **changes: Any) -> Self:
        """Report the same calibrations under other settings, without fitting again.

        Parameters
        ----------
        **changes
            ``by``, ``where``, ``statistics``, ``cuts``, ``grade_gain``, ``grade_effect_size``,
            ``calibration_error`` or ``ci_prob``, as in `trend`.

        Returns
        -------
        Trend
            A new result. This one is unchanged.

        Examples
        --------
        >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
        >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
        >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
        >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
        >>> result = birt.trend(data, "year", method="ml", seed=1)
        >>> result.report(statistics=["mean", "sd"]).changes.index.unique("statistic").tolist()
        ['mean', 'sd']
        """
        valid_names = [entry.name for entry in fields(ReportOptions)][1:]
        for name in changes:
            if name not in valid_names:
                raise ModelError(f"`report` has no option {name!r}. {suggest_name(name, valid_names)}")
        request = self._request
        gain_options: dict[str, Any] = {}
        if "grade_gain" in changes or "grade_effect_size" in changes:
            gain_options = {"grade_gain": None, "grade_effect_size": None}
        elif "unit" in changes and not isinstance(request.grade_gain, str | None):
            gain_options = {"grade_gain": request.grade_gain * changes["unit"] / request.unit}
        if request.cuts is not None and "cuts" not in changes and changes.keys() & {"centre", "unit"}:
            # The levels keep their meaning on the new scale.
            cuts = (request.selection.cuts - request.centre) / request.unit
            changes["cuts"] = changes.get("centre", request.centre) + changes.get("unit", request.unit) * cuts
        request = replace(request, **gain_options | changes)
        request.selection.check_method(self._chain.scorers[0].calibration.fit.method)
        return type(self)(self._chain, request)

    @property
    def _labels(self) -> pd.Index:
        return self._chain.occasions.labels


def trend(
    data: Responses,
    occasion: Label,
    equating: str | Mapping[Any, str] = "concurrent",
    by: ColumnSelector | None = None,
    method: str = "nuts",
    grade_gain: float | Label | None = None,
    *,
    family: str | Family | Mapping[Any, str | Family] = "Rasch",
    statistics: str | Sequence[str] | None = None,
    cuts: Numbers | None = None,
    where: BooleanMask | None = None,
    items: ItemSelector | None = None,
    link_by: ColumnSelector | None = None,
    error: LinkErrorSpec = "random",
    testlets: LabelAssignment | None = None,
    calibration_error: str = "items",
    grade_effect_size: float | None = None,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> Trend:
    """Put the samples of several occasions on one scale, and estimate the changes in achievement.

    Each change's standard error combines the errors of sampling, calibration and linking.

    If all slopes are 1, results are on the scale 500 + 100·logit, where 500 is the mean difficulty of the
    first occasion's items. Otherwise the first occasion has mean 500 and SD 100.

    Parameters
    ----------
    data : Responses
        All occasions, as from `stack_occasions`. Its survey, if any, gives the weights and sampling errors.
    occasion : name
        The person column. Numbers, dates and labels such as "wave 10" go in ascending order. Other text
        must have been stacked, earliest first, or be an ordered `pandas.Categorical`.
    equating : {"concurrent", "anchor", "difference"} or mapping
        "concurrent" calibrates all occasions together. "anchor" calibrates each separately, with the link
        items fixed at their concurrent values. "difference" calibrates each separately, and joins them by the
        default method of `link`. A mapping gives a method for each later occasion.
    by : name, list of names or glob, optional
        Person columns whose groups are reported too.
    method : {"nuts", "advi", "map", "ml", "jml"}
        The estimation method, as in `IRT.fit`. "jml" is that of Afrassa & Keeves (1997): `joint_ml`, followed
        by the means of the persons' estimates.
    grade_gain : float or name, optional
        A year of learning in scale points, or the person column of grades to estimate it from.
    family : str, Family or mapping
        As in `IRT`: any with ordered scores.
    statistics : str or list of str, optional
        Among "mean", "sd", percentiles such as "p10", and "shares". By default, the mean.
    cuts : number or list of numbers, optional
        The edges of proficiency levels on the reporting scale, in increasing order. They add "shares".
    where : boolean mask, optional
        The persons to compare, such as `comparable_persons`. The calibration uses all persons.
    items : label, list of labels or glob, optional
        The items that may link, by default all. The others are still scored, as new items on each occasion.
    link_by : name, list of names or glob, optional
        For "difference" with slopes of 1: person columns, such as the state, as `by` in `link`.
    error : {"random", "fixed"} or float
        The link error: a jackknife over the link items, the error of their estimates alone, or a value in
        logits for each link (with free slopes, in SDs of the first occasion).
    testlets : name or mapping, optional
        As in `link`.
    calibration_error : {"items", "persons"}
        The source of the calibration error. "items" takes it from the draws of the item parameters. "persons"
        takes the root mean square of the persons' standard errors over √n, which counts part of the sampling
        error again.
    grade_effect_size : float, optional
        Instead of `grade_gain`, a year of learning as an effect size.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    progressbar : bool
        Whether to show a progress bar.
    **sampler_options
        As in `IRT.fit`.

    Returns
    -------
    Trend
        Its tables ``means`` and ``changes`` have the main results.

    See Also
    --------
    Trend : The result.
    stack_occasions : Prepare the data.
    link : Link two existing fits.
    Longitudinal : Change within the same persons.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Kolen, M. J., & Brennan, R. L. (2014). *Test equating, scaling, and linking* (3rd ed.). Springer.

    Examples
    --------
    The true change is 0.3 logits, or 30 points:

    >>> items = {"difficulty": [-1.5, -1, -0.5, 0, 0, 0.5, 1, 1.5]}
    >>> old = birt.simulate_responses("Rasch", items, 500, seed=1)
    >>> new = birt.simulate_responses("Rasch", items, 500, mean=0.3, seed=2)
    >>> data = birt.Responses.concat({2015: old, 2018: new}, "year")
    >>> result = birt.trend(data, "year", method="ml", seed=1)
    >>> result.changes[["change", "effect_size"]].round(1)
                   change  effect_size
    earlier later
    2015    2018     25.7          0.3
    """
    check_link_error(error)
    estimator = Calibrator.from_options(method, seed, progressbar, sampler_options)
    occasions = Occasions.from_responses(validate_responses(data), occasion, items, testlets, family)
    estimator = estimator.with_families(occasions.families_by_label)
    request = ReportOptions(
        occasions, by, where, grade_gain, grade_effect_size, calibration_error, ci_prob, statistics, cuts
    )
    request.selection.check_method(estimator.method)
    steps = occasions.plan_link_steps(equating, error)
    if link_by is not None and not (
        data.columns(link_by) and any(step.equating == "difference" for step in steps)
    ):
        raise ModelError('`link_by` is for equating="difference". To report by groups, use `by`.')
    if link_by is not None and not estimator.has_unit_slopes:
        raise ModelError('`link_by` averages shifts, so it needs the `family` "Rasch" or "RSM".')
    with limit_blas_threads():
        return Trend(Chain.from_occasions(occasions, steps, estimator, error, link_by), request)
