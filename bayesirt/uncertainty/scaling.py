"""Every group on one calibration's scale, under each replicate and each draw of the items."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayesirt.core.posterior import compute_likelihoods
from bayesirt.data import Responses
from bayesirt.errors import format_labels, warn
from bayesirt.latent import LogSpline, ModelData
from bayesirt.likelihood.inversion import invert_patterns
from bayesirt.models import IRT
from bayesirt.parameters import Values
from bayesirt.quadrature import Grid
from bayesirt.results import Fit
from bayesirt.scoring.groups import GroupFit
from bayesirt.survey import Design, Survey
from bayesirt.survey.statistics import compute_replicate_averages
from bayesirt.uncertainty.densities import compute_moments, compute_statistic
from bayesirt.uncertainty.perturbation import FINITE_DIFFERENCE_STEP, generate_perturbed_optima
from bayesirt.validation import validate_request_size

REPORTING_MEAN, REPORTING_SD = 500.0, 100.0
_MAX_GRID_SPACING, _GRID_HALF_WIDTH_SDS, _MAX_GRID_EXPANSIONS = 0.08, 4.5, 3


class Group(NamedTuple):
    """One group's person `rows`, its `design`, and its response `patterns` in the likelihood plan.

    `pattern_indices` has each person's index into `patterns`.
    """

    rows: np.ndarray
    design: Design
    patterns: np.ndarray
    pattern_indices: np.ndarray

    @property
    def effective_size(self) -> float:
        """By Kish's formula."""
        return self.design.weight.sum() ** 2 / np.sum(self.design.weight**2)


@dataclass(frozen=True, eq=False)
class GroupedSample:
    """The persons to be scaled, shared by all models."""

    model_data: ModelData
    labels: pd.Index
    members: Sequence[Group]

    @classmethod
    def from_responses(cls, data: Responses, columns: list) -> Self:
        model_data, design = (
            IRT(data, "Rasch", groups=columns).model_data,
            data.design or Survey().design(data.persons),
        )
        codes, labels = data.grouping(columns)
        members = [
            Group(rows, design.take(rows), *np.unique(model_data.plan.pattern[rows], return_inverse=True))
            for rows in np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        ]
        return cls(model_data, labels.rename("/".join(map(str, columns))), members)

    def compute_likelihoods(self, fit: Fit, items: Values, grid: Grid) -> np.ndarray:
        return compute_likelihoods(fit.model, self.model_data.plan, items, grid.nodes)

    def fit_distributions(
        self, fit: Fit, items: Values, grid: Grid, starts: Sequence[GroupFit] | None = None
    ) -> list[GroupFit]:
        """Fit each group's distribution, of the same kind as in `fit`, with the items fixed at `items`."""
        pattern_likelihoods = self.compute_likelihoods(fit, items, grid)
        normal_fits = [
            GroupFit.from_likelihoods(
                grid.nodes,
                pattern_likelihoods[group.patterns],
                np.bincount(group.pattern_indices, group.design.weight),
                (starts[k].mean, starts[k].sd) if starts else (0, 1),
            )
            for k, group in enumerate(self.members)
        ]
        if not isinstance(fit.model.distribution, LogSpline):
            return normal_fits
        return [
            normal.fit_spline(group.effective_size)
            for normal, group in zip(normal_fits, self.members, strict=True)
        ]


class DensityVariants(NamedTuple):
    """`densities` has a group's base density in row 0, followed by the variants in `changed_indices`."""

    changed_indices: np.ndarray
    densities: np.ndarray


@dataclass(frozen=True, eq=False)
class Scaling:
    """The groups' distributions under one model.

    Attributes
    ----------
    replicate_densities : by group
        Its density under the full weights, and under the replicates that change it.
    draw_densities : by group
        Its density under each draw of the items; for an optimum, at it and after each perturbation.
    priors : ndarray, shape (values, groups, nodes)
        The distribution used to draw each plausible value.
    """

    fit: Fit
    groups: GroupedSample
    grid: Grid
    replicate_densities: Sequence[DensityVariants]
    draw_densities: Sequence[DensityVariants]
    priors: np.ndarray

    @classmethod
    def from_fit(cls, fit: Fit, groups: GroupedSample, n_values: int, seed: int) -> Self:
        grid, group_fits = _fit_groups_on_adapted_grid(fit, groups)
        if any(is_at_bound := [not group_fit.is_interior.all() for group_fit in group_fits]):
            warn(
                f"The responses of the groups {format_labels(groups.labels[is_at_bound])} do not determine a "
                "mean and an SD. These were fixed at their bounds, so the errors are too small. Merge small "
                "groups, and drop those with only zero or perfect scores."
            )
        replicate_densities = [
            _compute_replicate_densities(*pair) for pair in zip(group_fits, groups.members, strict=True)
        ]
        if fit.is_optimum:
            densities = [
                _refit_densities(group_fits, groups, groups.compute_likelihoods(fit, items, grid))
                for items in generate_perturbed_optima(fit, n_values, seed)
            ]
            priors = [[group_fit.prior for group_fit in group_fits]] * n_values
        else:
            densities, priors = [[group_fit.density for group_fit in group_fits]], []
            for items in fit.select_draws(n_values):
                refits = groups.fit_distributions(fit, items, grid, group_fits)
                densities.append([group_fit.density for group_fit in refits])
                priors.append([group_fit.prior for group_fit in refits])
        draw_densities = [
            DensityVariants(np.arange(len(priors)), array) for array in np.swapaxes(densities, 0, 1)
        ]
        return cls(fit, groups, grid, replicate_densities, draw_densities, np.array(priors))

    def compute_replicate_deviations(self, statistic: str) -> np.ndarray:
        """Return the deviation of `statistic` under each replicate: replicates × groups."""
        values = self._compute_scaled_statistic(
            statistic, self.replicate_densities, self.groups.members[0].design.n_replicates
        )
        return values[1:] - values[0]

    def compute_draw_errors(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's `statistic`, and its calibration errors as draws × groups."""
        values = self._compute_scaled_statistic(statistic, self.draw_densities, len(self.priors))
        if self.fit.is_optimum:
            base_densities = [
                DensityVariants(variants.changed_indices[:0], variants.densities[:1])
                for variants in self.replicate_densities
            ]
            return self._compute_scaled_statistic(statistic, base_densities, 0)[0], (
                values[1:] - values[0]
            ) / FINITE_DIFFERENCE_STEP
        estimate = values[1:].mean(axis=0)
        return estimate, values[1:] - estimate

    def draw_plausible_values(self, seed: int) -> np.ndarray:
        """Return persons × values, standardised by column. Equal seeds share random numbers."""
        model_data, rng = self.groups.model_data, np.random.default_rng(seed)
        codes = model_data.covariates.codes
        validate_request_size("n_values", len(self.priors), 3 * len(codes))
        values, weights = np.empty((len(codes), len(self.priors))), np.empty(len(codes))
        for k, pattern_likelihoods in enumerate(self._iterate_likelihoods()):
            read_rows = partial(_multiply_priors, pattern_likelihoods, self.priors[k], model_data.plan.group)
            values[:, k] = invert_patterns(
                model_data.plan, read_rows, self.grid.nodes, rng.random(len(codes))
            )
        for group in self.groups.members:
            weights[group.rows] = group.design.weight / group.design.weight.sum() / len(self.groups.members)
        values -= weights @ values
        return REPORTING_MEAN + REPORTING_SD * values / np.sqrt(weights @ values**2)

    def _iterate_likelihoods(self) -> Iterator[np.ndarray]:
        fit, value_count = self.fit, len(self.priors)
        if fit.is_optimum:
            return iter([self.groups.compute_likelihoods(fit, fit.point, self.grid)] * value_count)
        return (
            self.groups.compute_likelihoods(fit, items, self.grid) for items in fit.select_draws(value_count)
        )

    def _compute_scaled_statistic(
        self, statistic: str, by_group: Sequence[DensityVariants], variant_count: int
    ) -> np.ndarray:
        """Return (1 + `variant_count`) × groups. Each variant is standardised with equal group weights."""
        nodes, unscaled = self.grid.nodes, np.empty((3, 1 + variant_count, len(by_group)))
        for k, (changed_indices, densities) in enumerate(by_group):
            statistics = np.array(
                [*compute_moments(nodes, densities), compute_statistic(statistic, nodes, densities)]
            )
            unscaled[:, :, k] = statistics[:, :1]
            unscaled[:, 1 + changed_indices, k] = statistics[:, 1:]
        mean, variance, values = unscaled
        centre = mean.mean(axis=1, keepdims=True)
        stretch = REPORTING_SD / np.sqrt(np.mean(variance + (mean - centre) ** 2, axis=1, keepdims=True))
        return stretch * values if statistic == "sd" else REPORTING_MEAN + stretch * (values - centre)


def _multiply_priors(
    likelihoods: np.ndarray, priors: np.ndarray, group: np.ndarray, chunk: slice
) -> np.ndarray:
    return likelihoods[chunk] * priors[group[chunk]]


def _fit_groups_on_adapted_grid(fit: Fit, groups: GroupedSample) -> tuple[Grid, list[GroupFit]]:
    """Refine and widen the grid, as groups may have smaller SDs or more extreme means than the pool."""
    grid = fit.grid
    assert grid is not None
    grid = grid.halve_spacing() if grid.spacing > _MAX_GRID_SPACING else grid
    for _ in range(_MAX_GRID_EXPANSIONS):
        grid = grid.extend_range()
        group_fits = groups.fit_distributions(fit, fit.point, grid)
        limits = [
            group_fit.mean + sign * _GRID_HALF_WIDTH_SDS * group_fit.sd
            for group_fit in group_fits
            if group_fit.is_interior.all()
            for sign in (-1, 1)
        ]
        if all(grid.lower < end < grid.upper for end in limits):
            break
    return grid, group_fits


def _compute_replicate_densities(fit: GroupFit, group: Group) -> DensityVariants:
    averages = compute_replicate_averages(group.design, fit.compute_posteriors()[group.pattern_indices])
    # Most jackknife replicates do not change a given group. NaN means that the replicate drops the whole
    # group.
    changed_indices = np.flatnonzero(np.abs(averages - fit.density).max(axis=1) > 1e-12)
    return DensityVariants(
        changed_indices, np.vstack([fit.density, fit.apply_newton_step(averages[changed_indices])])
    )


def _refit_densities(
    group_fits: Sequence[GroupFit], groups: GroupedSample, pattern_likelihoods: np.ndarray
) -> list[np.ndarray]:
    return [
        group_fit.apply_newton_step(group_fit.compute_mean_posterior(pattern_likelihoods[group.patterns]))
        for group_fit, group in zip(group_fits, groups.members, strict=True)
    ]
