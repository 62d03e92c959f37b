"""The evaluation of statistics in each group, and of differences from a reference group."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bayesirt.errors import DataError, format_labels
from bayesirt.survey.design import Design
from bayesirt.survey.requests import StatisticRequest
from bayesirt.survey.results import GroupResult, PooledResult
from bayesirt.validation import check_memory_limit

# Where persons are the units, the jackknife is delete-one while units × groups × components² is below
# JACKKNIFE_BUDGET. Otherwise it uses as many random groups as that limit allows.
JACKKNIFE_BUDGET = 1_000_000
MIN_JACKKNIFE_GROUPS = 500


@dataclass(frozen=True, eq=False)
class GroupedDesign:
    """A design with the groups of `by=`.

    Attributes
    ----------
    group_rows : list of ndarray
        Each group's row indices.
    labels : Index or None
        The groups' labels, or None without `by=`.
    reference : int or None
        The index of the group that is subtracted from the others.
    sample : ndarray of int
        Each person's independent sample.
    """

    design: Design
    group_rows: list[np.ndarray]
    labels: pd.Index | None
    reference: int | None
    sample: np.ndarray
    _domains: dict[int, tuple[Design, list[Design]]] = field(default_factory=dict, init=False)

    def compute_results(
        self, request: StatisticRequest, label: object, value_count: int, *, has_terms: bool
    ) -> dict[int, PooledResult]:
        """Return the pooled result of each reported group, by its index."""
        component_count = 1 if request.component_labels is None else len(request.component_labels)
        cost = len(self.group_rows) * component_count**2 + request.replicate_cost
        design, domains = self._get_domains(max(MIN_JACKKNIFE_GROUPS, JACKKNIFE_BUDGET // cost))
        check_memory_limit(
            f"`estimate` of {label!r} with {design.n_replicates:,} replicates",
            design.n_replicates * component_count * (value_count + component_count * has_terms),
            "Use fewer bands, classes or regressors.",
        )

        def compute_group_result(group: int) -> GroupResult:
            rows, domain = self.group_rows[group], domains[group]
            try:
                return GroupResult(request.compute(domain, rows), len(rows), domain.df)
            except DataError as error:
                if self.labels is None:
                    raise
                raise DataError(f"In the group {format_labels([self.labels[group]])}: {error}") from None

        groups = [group for group in range(len(domains)) if group != self.reference]
        if self.reference is None:
            return {group: compute_group_result(group).pool_values(design) for group in groups}
        reference = compute_group_result(self.reference)
        pooled_reference = reference.pool_values(design)
        return {
            group: compute_group_result(group).subtract_group(reference).pool_values(design)
            if self._is_in_reference_sample[self.group_rows[group]].any()
            else compute_group_result(group).pool_values(design).subtract_independent(pooled_reference)
            for group in groups
        }

    @cached_property
    def _is_in_reference_sample(self) -> np.ndarray:
        return np.isin(self.sample, self.sample[self.group_rows[self.reference or 0]])

    def _get_domains(self, max_jackknife_groups: int) -> tuple[Design, list[Design]]:
        """Return the refined design and each group's domain, cached by the number of replicates."""
        design = self.design.refine_jackknife(max_jackknife_groups)
        if design.n_replicates not in self._domains:
            domains = [design] if self.labels is None else [design.take(rows) for rows in self.group_rows]
            self._domains[design.n_replicates] = design, domains
        return self._domains[design.n_replicates]
