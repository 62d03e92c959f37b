"""Necessary conditions for the items and the booklet design to identify the dimensions."""

import numpy as np

from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.labels import join_labels
from bayesirt.latent import ModelData
from bayesirt.latent.factor_structures import GENERAL, STRUCTURES, WHOLE_TEST, list_pairs
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.columns import get_family_masks
from bayesirt.measurement.dimension_assignment import DimensionAssignment, count_responses
from bayesirt.measurement.factor_loadings import FactorLoadings

_MIN_DIMENSION_COUNTS = {"correlated": 2, "nested": 2, "bifactor": 1, "testlet": 1, "higher-order": 3}


def check_assignment(structure: str, assignment: DimensionAssignment) -> None:
    """Raise if `structure` needs more dimensions or items, or if a dimension has a reserved name."""
    names, has_general = assignment.dimensions, STRUCTURES[structure].general_count
    if len(names) < (min_count := _MIN_DIMENSION_COUNTS[structure]):
        remedy = 'Use structure="correlated".' if len(names) == 2 else "For one ability, use birt.IRT."
        raise ModelError(
            f"The {structure} structure needs {min_count} or more dimensions, not {len(names)}. {remedy}"
        )
    if structure != "correlated" and (reserved := {GENERAL, WHOLE_TEST} & set(names)):
        raise ModelError(
            f"The {structure} structure reserves the name {format_labels(sorted(reserved))}. Rename that "
            "dimension."
        )
    if not has_general and not assignment.is_assigned.all():
        raise ModelError(
            f"Items {format_labels(assignment.items[~assignment.is_assigned])} are in no dimension. Assign "
            'them, remove them with data.drop(items=...), or use structure="bifactor" or "nested".'
        )
    if has_general and assignment.has_cross_loadings:
        raise ModelError(
            f"Items {format_labels(assignment.items[assignment.is_member.sum(axis=1) > 1])} are in several "
            f'dimensions, which the {structure} structure does not allow. Use structure="correlated".'
        )
    if has_general and len(names) == 1 and assignment.is_assigned.all():
        raise ModelError(
            "A dimension with all the items is confounded with the general factor. Assign some items to no "
            "dimension."
        )
    if (is_small := assignment.item_counts < 2).any():
        raise ModelError(
            f"The dimensions {format_labels(names[is_small])} have too few items to be identified: each "
            "needs at least 2. Merge them with others, or remove their items."
            + " Items may also be in no dimension."
            * has_general
        )


def check_composite_items(loadings: FactorLoadings, curves: ItemCurves) -> None:
    """Raise if an item with several slopes has a curve that is not a function of slope·θ."""
    theta = np.linspace(-1, 1, 3)[None]
    for family, family_mask in get_family_masks(curves.families).items():
        if not (is_composite := family_mask & loadings.is_composite).any():
            continue
        values = family.build_probe_values(int(curves.max_score[is_composite].max()), 1, 0.1)
        first, second = (
            family.compute_log_probabilities(theta * 2 / slope, values | {"slope": np.full(1, slope)})[0]
            for slope in (1.0, 2.0)
        )
        if "slope" not in family.parameters or not np.allclose(first, second):
            raise ModelError(
                f"The items {format_labels(curves.labels[is_composite])} load on several factors, but the "
                "curve "
                f'of their family {family.name!r} is no function of slope·θ. Choose a family such as "2PL", '
                '"3PL", "GPCM" or "GRM" for them, or give each one dimension under structure="correlated" '
                'or "testlet".'
            )


def check_rotation(distribution: MultivariateNormal) -> None:
    """Raise if cross-loadings make the likelihood invariant to a rotation of the dimensions."""
    loadings, correlation = distribution.factor_loadings, distribution.correlation
    if not (
        loadings.assignment.has_cross_loadings
        and loadings.further_slopes
        and correlation
        and correlation.free_count
    ):
        return
    fixed = loadings.compute_fixed_slopes()
    slopes = np.where(np.isnan(fixed), np.random.default_rng(0).uniform(1, 2, fixed.shape), fixed)
    # The slopes of a dimension may change only on the items for which they are free.
    is_unidentified = [
        np.linalg.matrix_rank(np.delete(slopes[is_fixed], k, axis=1)) < slopes.shape[1] - 1
        if is_fixed.any()
        else True
        for k, is_fixed in enumerate(~np.isnan(fixed.T))
    ]
    if any(is_unidentified) or np.linalg.matrix_rank(slopes) < slopes.shape[1]:
        names = distribution.dimensions[is_unidentified] if any(is_unidentified) else distribution.dimensions
        raise ModelError(
            f"The loading pattern does not identify the dimensions {format_labels(names)}, as other "
            "combinations of the dimensions fit equally well. Give every dimension an item that measures no "
            "other."
        )


def check_specific_factors(distribution: MultivariateNormal, curves: ItemCurves) -> None:
    """Raise if the specific factors are confounded with the general factor, or have too many free slopes."""
    loadings = distribution.factor_loadings
    if not loadings.general_count:
        return
    if loadings.further_slopes is None:
        _check_testlet_count(distribution, curves)
        return
    assignment, is_free = loadings.assignment, loadings.further_slopes.is_free
    # Two items have one covariance, which identifies only the product of their slopes.
    if (is_small := (assignment.item_counts == 2) & (is_free @ (assignment.is_member * 1) == 2)).any():
        raise ModelError(
            f"The dimensions {format_labels(assignment.dimensions[is_small])} have too few items to be "
            'identified: with a general factor, each needs at least 3. Use structure="testlet", which needs '
            '2, or fix one "specific_slope" in each with `fixed`, or assign their items to no dimension.'
        )
    correlation = distribution.correlation
    if (
        assignment.is_assigned.all()
        and correlation
        and correlation.free_count
        and distribution.sd.free_count
        and not is_free.any()
    ):
        raise ModelError(
            "With fixed slopes, correlated dimensions are confounded with the general factor. Assign some "
            'items to no dimension, use family="GPCM", or use structure="bifactor".'
        )


def _check_testlet_count(distribution: MultivariateNormal, curves: ItemCurves) -> None:
    """Two testlets have one covariance, which cannot identify both of their SDs and scales."""
    assignment = distribution.factor_loadings.assignment
    has_free_slopes = np.all(curves.is_free.get("slope", True))
    has_free_sds = distribution.sd.is_free.reshape(-1, len(distribution.factors))[:, 1:].all()
    if (
        len(assignment.dimensions) == 2
        and assignment.is_assigned.all()
        and has_free_slopes
        and has_free_sds
        and not any("slope" in family.common for family in curves.families)
    ):
        raise ModelError(
            f"With free slopes, the two testlets {format_labels(assignment.dimensions)} do not identify the "
            'general factor. Assign some items to no testlet, or use structure="correlated" or '
            'family="Rasch".'
        )


def check_overlap(distribution: MultivariateNormal, model_data: ModelData) -> None:
    """Raise if a group's responses do not inform a dimension's variance, a correlation or a loading."""
    design, names = distribution.design, distribution.dimensions
    all_counts = count_responses(model_data.data, distribution.factor_loadings.assignment.is_member)
    for index, group in enumerate(design.groups):
        counts = all_counts[(model_data.weight > 0) & (model_data.covariates.person_groups == index)]
        nobody = "Nobody" + f" in the group {format_labels([group])}" * bool(design.columns)
        if (is_unidentified := counts.max(axis=0, initial=0) < 2).any():
            raise DataError(
                f"{nobody} took two items of the dimensions {format_labels(names[is_unidentified])}, so they "
                "cannot be identified. Merge them with others, or remove their items."
            )
        has_overlap, correlation = counts.T @ counts > 0, distribution.correlation
        if (
            correlation
            and correlation.free_count
            and (is_disjoint := ~has_overlap[np.triu_indices(len(names), 1)]).any()
        ):
            pairs = join_labels(list_pairs(names)[is_disjoint].to_frame(index=False))
            raise DataError(
                f"{nobody} took items of both dimensions in {format_labels(pairs)}, so their correlation "
                'cannot be estimated. The "higher-order" and "bifactor" structures need no such pair.'
            )
        if distribution.loading and (is_isolated := has_overlap.sum(axis=0) < 2).any():
            raise DataError(
                f"{nobody} who took items of {format_labels(names[is_isolated])} took any of another "
                "dimension, so their loading cannot be estimated. Remove their items."
            )


def is_weakly_identified(loadings: FactorLoadings) -> bool:
    """Return whether only differences between slope ratios separate the general factor from two others."""
    slopes = loadings.further_slopes
    return bool(
        loadings.general_count
        and slopes
        and len(loadings.assignment.dimensions) == 2
        and slopes.is_free.all()
    )
