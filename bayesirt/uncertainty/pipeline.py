"""The steps of Robitzsch (2022): calibrate each family on a pooled sample, then scale every group."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial as bind_arguments
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, DaskClient, Seed
from bayesirt.batch import (
    OutputDirectory,
    derive_seed,
    fit_many,
    get_root_entropy,
    prepare_output_directory,
    report_results,
    run_tasks,
)
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, collect_warnings, format_labels, suggest_name, warn
from bayesirt.estimation.methods import count_posterior_draws
from bayesirt.families import FAMILIES, Family, family_named
from bayesirt.labels import convert_to_list
from bayesirt.latent import get_distribution_class
from bayesirt.latent.model_data import validate_responses
from bayesirt.measurement.fixed_values import get_fixable_columns
from bayesirt.models import IRT
from bayesirt.parallel import get_core_count, limit_blas_threads
from bayesirt.parameters import Prior
from bayesirt.parameters.settings import check_known_names, copy_fixed_values
from bayesirt.survey import Survey
from bayesirt.uncertainty.scaling import Group, GroupedSample, Scaling
from bayesirt.uncertainty.study import ScalingStudy
from bayesirt.validation import validate_request_size

# Below this confounding, pooling shrinks the differences between groups by less than the same proportion.
_MAX_CONFOUNDING = 0.01
_TYPICAL_NODE_COUNT = 500
_CHOICES = {"calibration": ("auto", "pooled", "groups"), "replication": ("refit", "reweight")}
_WEIGHT_COLUMN = "calibration_weight"


def scaling_study(
    data: Responses,
    groups: ColumnSelector,
    families: Iterable[str | Family] | Mapping[Any, str | Family] = FAMILIES,
    method: str = "nuts",
    calibration_size: int | None = 500,
    *,
    seed: Seed = None,
    n_values: int = 20,
    priors: Mapping[str, Prior] | None = None,
    fixed: Mapping[str, Any] | None = None,
    monotone: bool | None = None,
    distribution: Literal["normal", "spline"] = "normal",
    calibration: Literal["auto", "pooled", "groups"] = "auto",
    replication: Literal["refit", "reweight"] = "refit",
    partial: Literal["wrong", "right", "drop"] = "wrong",
    executor: Executor | DaskClient | None = None,
    folder: OutputDirectory = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> ScalingStudy:
    """Scale groups under several IRT families, to measure how much their results depend on the family.

    Each family is calibrated on the same sample. With those item parameters fixed, each group's distribution
    of ability is estimated, and transformed to a pooled mean of 500 and SD of 100.

    Parameters
    ----------
    data : Responses
        Its survey gives the weights and replicates. Without one, persons are a simple random sample.
    groups : name, list of names or glob
        Person columns, such as the country.
    families : names or Family objects, or a mapping from labels to them
        The families to compare. By default, the eleven `FAMILIES`.
    method : {"nuts", "advi", "map", "ml"}
        The estimation method, as in `IRT.fit`.
    calibration_size : int or None
        The number of random persons from each group in the calibration sample. None uses all persons.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    n_values : int
        The number of draws of the items, each with its plausible value.
    priors, fixed : mapping, optional
        As in `IRT`. Each family takes the entries for the parameters that it has.
    monotone : bool, optional
        Constrain quadratic curves to be monotonic between θ = −3 and 3. By default only the 4PLQ's, by any
        method: unconstrained, they can make the scale non-monotonic, so that it no longer orders the groups.
    distribution : {"normal", "spline"}
        The shape of ability. With "spline", the calibration estimates one shape, as in `IRT`, and each group
        then gets its own.
    calibration : {"auto", "pooled", "groups"}
        One distribution for the whole calibration sample, as in the paper, or a mean and SD for each group.
        By default pooled, if all groups took the items in about the same proportions.
    replication : {"refit", "reweight"}
        Refit each group's distribution under each replicate, or, as in the paper, reweight fixed plausible
        values, which understates the errors of cluster samples.
    partial : {"wrong", "right", "drop"}
        How partial credit is scored if any family is for binary items. By default only the top score
        counts as right, as in the paper.
    executor, folder, **sampler_options
        For the calibrations, as in `fit_many`.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    ScalingStudy
        The groups' statistics under each family, and the model error.

    See Also
    --------
    ScalingStudy : The result.
    model_error : The same summary of any table of estimates.
    plot_model_error : Plot the result.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> data = birt.datasets.load("fims")
    >>> study = birt.scaling_study(data, "country", ["1PL", "2PL"], "ml", None, n_values=5, seed=1)
    >>> study.by_model("mean").round(0)
    model      1PL    2PL
    country
    AUS      458.0  456.0
    JPN      542.0  544.0
    """
    _check_settings(calibration_size, n_values, calibration=calibration, replication=replication)
    get_distribution_class(distribution)
    if (n_draws := count_posterior_draws(method, sampler_options)) and n_draws < n_values:
        raise ModelError(f"`n_values` is {n_values}, but there are only {n_draws} draws. Raise `draws`.")
    families_by_label, columns = (
        _resolve_families(families),
        validate_responses(data).columns(() if groups is None else groups),
    )
    dichotomised: list[Any] = []
    if partial == "drop" or not all(family.is_polytomous for family in families_by_label.values()):
        dichotomised = [] if partial == "drop" else data.item_ids[data.max_score > 1].tolist()
        data = data.dichotomise(partial)
    grouped_sample = _validate_groups(data, columns)
    # Each model stores each group's prior and density for each plausible value. Reweighting also stores each
    # person's values.
    values_per_model = (
        2 * len(grouped_sample.labels) * _TYPICAL_NODE_COUNT + (replication == "reweight") * data.n_persons
    )
    validate_request_size("n_values", n_values, len(families_by_label) * values_per_model)
    folder = prepare_output_directory(folder)
    entropy = get_root_entropy(seed, folder)

    calibration_sample = _draw_calibration_sample(
        grouped_sample, calibration_size, derive_seed(entropy, "sample")
    )
    _check_calibration_sample(calibration_sample, columns)
    by_group = calibration == "groups" or (
        calibration == "auto" and _compute_confounding(calibration_sample, columns) > _MAX_CONFOUNDING
    )
    models = _build_models(
        calibration_sample,
        families_by_label,
        columns if by_group else None,
        monotone,
        priors,
        fixed,
        distribution,
    )
    fits = fit_many(
        models,
        method,
        seed=entropy,
        executor=executor,
        folder=folder,
        progressbar=progressbar,
        **sampler_options,
    )

    perturbation_seed = derive_seed(entropy, "moves")
    tasks = {
        name: bind_arguments(Scaling.from_fit, fit, grouped_sample, n_values, perturbation_seed)
        for name, fit in fits.items()
    }
    completed_tasks = run_tasks(tasks, None, get_core_count(), "Scaling the groups", progressbar)
    with limit_blas_threads(), closing(completed_tasks):
        outcomes = dict(completed_tasks)
    scalings, failures = report_results({name: outcomes[name] for name in tasks})
    failures = fits.failures | failures
    if not scalings:
        raise next(iter(failures.values()))
    return ScalingStudy(
        scalings,
        failures,
        columns=columns,
        dichotomised=dichotomised,
        replication=replication,
        seed=derive_seed(entropy, "values"),
    )


def _check_settings(calibration_size: object, n_values: object, **choices: str) -> None:
    if calibration_size is not None and not (
        isinstance(calibration_size, Integral) and int(calibration_size) > 1
    ):
        raise ModelError(
            f"`calibration_size` must be an integer of at least 2, or None, not {calibration_size!r}."
        )
    if not (isinstance(n_values, Integral) and int(n_values) > 1):
        raise ModelError(f"`n_values` must be an integer of at least 2, not {n_values!r}.")
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ModelError(f"Unknown `{name}` {value!r}. {suggest_name(value, _CHOICES[name])}")


def _resolve_families(families: Iterable[str | Family] | Mapping[Any, str | Family]) -> dict[Any, Family]:
    if isinstance(families, Mapping):
        families_by_label = {label: family_named(family) for label, family in families.items()}
    else:
        resolved = [family_named(family) for family in convert_to_list(families)]
        families_by_label = {family.name: family for family in resolved}
        if len(families_by_label) < len(resolved):
            raise ModelError(
                f"The families {format_labels((family.name for family in resolved), 20)} repeat a name. List "
                "each once, or label them in a mapping."
            )
    if not families_by_label:
        raise ModelError("`families` is empty. Name at least one, or omit it for the paper's eleven.")
    return families_by_label


def _validate_groups(data: Responses, columns: list[Any]) -> GroupedSample:
    if len(data.grouping(columns)[1]) < 2:
        raise DataError(
            f"Everyone has the same {format_labels(columns)}. A scaling study compares two groups or more."
        )
    grouped_sample = GroupedSample.from_responses(data, columns)
    if any(
        is_empty := [
            not len(_get_eligible_indices(grouped_sample, group)) for group in grouped_sample.members
        ]
    ):
        raise DataError(
            f"The groups {format_labels(grouped_sample.labels[is_empty])} have no responses, or no weight. "
            "Drop them."
        )
    if any(has_single_unit := [not group.design.df for group in grouped_sample.members]):
        warn(
            f"There are no standard errors for {format_labels(grouped_sample.labels[has_single_unit])}: all "
            "persons of a group are in one sampling unit. Use larger groups."
        )
    return grouped_sample


def _get_eligible_indices(grouped_sample: GroupedSample, group: Group) -> np.ndarray:
    """Return the indices within `group` of the persons with a positive weight and at least one response."""
    return np.flatnonzero(
        (group.design.weight > 0) & (grouped_sample.model_data.response_counts[group.rows] > 0)
    )


def _draw_calibration_sample(grouped_sample: GroupedSample, size: int | None, seed: int) -> Responses:
    """Draw up to `size` persons from each group, and scale each group's weights to the same total."""
    data, rng = grouped_sample.model_data.data, np.random.default_rng(seed)
    factor = np.zeros(data.n_persons)
    for group in grouped_sample.members:
        selected = rng.permutation(_get_eligible_indices(grouped_sample, group))[:size]
        factor[group.rows[selected]] = 1 / group.design.weight[selected].sum()
    sample, factor = data.select(persons=factor > 0), factor[factor > 0]
    if np.ptp(factor) == 0:
        return sample
    survey, persons = (
        _ensure_weight_column(sample.survey or Survey()),
        sample.persons.assign(**{_WEIGHT_COLUMN: 1.0}),
    )
    roles = [
        part.get_role_columns(persons.columns) for part in [part for _, part in survey.parts] or [survey]
    ]
    names = list(dict.fromkeys(name for role in roles for name in (*role.weight, *role.replicates)))
    scaled = (
        persons[names].apply(pd.to_numeric).mul(factor * len(factor) / len(grouped_sample.labels), axis=0)
    )
    return sample.with_persons(scaled).with_survey(survey)


def _ensure_weight_column(survey: Survey) -> Survey:
    if survey.parts:
        return replace(
            survey, parts=tuple((label, _ensure_weight_column(part)) for label, part in survey.parts)
        )
    return replace(survey, weight=_WEIGHT_COLUMN) if survey.weight is None else survey


def _check_calibration_sample(sample: Responses, columns: list[Any]) -> None:
    if (is_unobserved := ~sample.category_counts.any(axis=1)).any():
        raise DataError(
            "The calibration sample has no responses to the items "
            f"{format_labels(sample.item_ids[is_unobserved])}. Raise `calibration_size`, or remove them with "
            "data.drop(items=...)."
        )
    # A pooled calibration does not detect groups without common items. The fits emit the warnings later.
    with collect_warnings():
        IRT(sample, "Rasch", groups=columns).check_data()


def _compute_confounding(sample: Responses, columns: list[Any]) -> float:
    """The squared canonical correlation of a response's group and item: 0 if all groups have equal booklets.

    One pooled normal attributes up to this proportion of the groups' abilities to item difficulty.
    """
    (codes, labels), cells = sample.grouping(columns), sample.cells
    weight = np.ones(sample.n_persons) if sample.design is None else sample.design.weight
    table = np.zeros((len(labels), sample.n_items))
    np.add.at(table, (codes[cells.person], cells.item), weight[cells.person])
    independent = np.outer(table.sum(axis=1), table.sum(axis=0))
    return np.linalg.norm((table - independent / table.sum()) / np.sqrt(independent), 2) ** 2


def _build_models(
    sample: Responses,
    families: Mapping[Any, Family],
    groups: ColumnSelector,
    monotone: bool | None,
    priors: Mapping[str, Prior] | None,
    fixed: Mapping[str, Any] | None,
    distribution: Literal["normal", "spline"],
) -> dict[Any, IRT]:
    if not isinstance(priors, Mapping | None):
        raise ModelError(
            '`priors` takes a mapping from parameters to priors, such as {"slope": birt.Prior(...)}.'
        )
    settings = {"priors": dict(priors or {}), "fixed": copy_fixed_values(fixed)}
    known_names: dict[str, dict[str, None]] = {option: {} for option in settings}
    models = {}
    for label, family in families.items():
        is_monotone = (
            family is family_named("4PLQ") if monotone is None else monotone and bool(family.monotone)
        )
        base_model = IRT(sample, family, groups=groups, monotone=is_monotone, distribution=distribution)
        latent_names = base_model.distribution.parameters
        parameter_names = {
            "priors": [*base_model.curves.families[0].parameters, *latent_names],
            "fixed": [*get_fixable_columns(base_model.curves.families, sample.max_score), *latent_names],
        }
        family_settings = {
            option: {
                name: value for name, value in settings[option].items() if name in parameter_names[option]
            }
            for option in settings
        }
        models[label] = base_model.replace(**family_settings)
        for option in settings:
            known_names[option] |= dict.fromkeys(parameter_names[option])
    for option in settings:
        check_known_names(settings[option], known_names[option], option)
    return models
