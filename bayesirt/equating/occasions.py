"""The items administered on each occasion, and the link steps that connect the occasions."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, ItemSelector, LabelAssignment
from bayesirt.data import Cells, Responses
from bayesirt.data.order import order_occasions
from bayesirt.equating.calibrations import DRAW_COUNT
from bayesirt.equating.link_items import (
    RANDOM_ERROR_METHODS,
    LinkErrorSpec,
    check_max_scores_match,
    check_reversed_keys,
    check_testlet_count,
    get_testlet_codes,
)
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name, warn
from bayesirt.families import Family
from bayesirt.labels import find_indices, normalize_labels
from bayesirt.measurement.assignment import assign_families
from bayesirt.validation import check_memory_limit

EQUATINGS = ("concurrent", "anchor", "difference")
# An unobserved top score with at least this expected count is treated as absent by design, not by chance.
_MIN_EXPECTED_COUNT = 5


class LinkStep(NamedTuple):
    """Links occasion `new` to occasion `reference` through their common `items` (a mask)."""

    new: int
    reference: int
    equating: str
    items: np.ndarray


class PooledData(NamedTuple):
    """The responses of a subset of occasions.

    `rows` indexes the persons in the full data. `item_indices` (occasions × items) has each item's index in
    `data`, or −1.
    """

    data: Responses
    rows: np.ndarray
    item_indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Occasions:
    """Responses by occasion.

    `occasion_codes` has each person's occasion, `counts` is occasions × items × scores, and `testlet_codes`
    and `families` have each item's testlet and family.
    """

    data: Responses
    columns: list[Any]
    occasion_codes: np.ndarray
    labels: pd.Index
    counts: np.ndarray
    is_candidate: np.ndarray
    testlet_codes: pd.Series
    families: Sequence[Family]

    @classmethod
    def from_responses(
        cls,
        data: Responses,
        occasion: ColumnSelector,
        items: ItemSelector,
        testlets: LabelAssignment,
        family: object,
    ) -> Self:
        families = assign_families(family, data.item_ids, None)
        if len(nominal_items := data.item_ids[[entry.nominal for entry in families]]):
            raise ModelError(
                f"`trend` needs ordered scores, but the items {format_labels(nominal_items)} are nominal. "
                'Score them in order, and use a `family` such as "GPCM".'
            )
        occasion_codes, labels = order_occasions(data, occasion)
        if len(labels) < 2:
            raise DataError(
                f"Everyone has the same {format_labels(data.columns(occasion))}. A trend needs two "
                "occasions: stack them with `stack_occasions`."
            )
        cells, shape = data.cells, (len(labels), *data.category_counts.shape)
        is_administered = (
            np.bincount(occasion_codes[cells.person] * shape[1] + cells.item, minlength=shape[0] * shape[1])
            > 0
        )
        link_count = np.sum(is_administered.reshape(shape[:2]).sum(axis=0) > 1)
        # The calibrations, the links and `LinkErrors` hold several arrays of the link items' draws.
        check_memory_limit(
            f"A trend of {len(labels):,} occasions and {link_count:,} common items",
            (8 if all(entry.unit_slope for entry in families) else 16)
            * DRAW_COUNT
            * len(labels)
            * int(link_count),
            "Compare fewer occasions or items.",
        )
        flat_indices = (occasion_codes[cells.person] * shape[1] + cells.item) * shape[2] + cells.score
        counts = np.bincount(flat_indices, minlength=np.prod(shape)).reshape(shape)
        if (is_empty := ~counts.any(axis=(1, 2))).any():
            raise DataError(f"The occasions {format_labels(labels[is_empty])} have no responses. Drop them.")
        candidate_indices = (
            np.arange(data.n_items) if items is None else find_indices(items, data.item_ids, "item")
        )
        is_candidate = np.isin(np.arange(data.n_items), candidate_indices)
        return cls(
            data,
            data.columns(occasion),
            occasion_codes,
            labels,
            counts,
            is_candidate,
            get_testlet_codes(testlets, data.items),
            families,
        )

    @cached_property
    def is_administered(self) -> np.ndarray:
        """Mask of shape occasions × items, the shape of `max_scores` and `is_linkable` too."""
        return self.counts.any(axis=2)

    @cached_property
    def max_scores(self) -> np.ndarray:
        return np.max((self.counts > 0) * np.arange(self.counts.shape[2]), axis=2).clip(min=1)

    @cached_property
    def is_linkable(self) -> np.ndarray:
        """Mask of the candidate link items for which every score is observed on the occasion."""
        return self.is_candidate & (np.count_nonzero(self.counts, axis=2) > self.max_scores.max(axis=0))

    @cached_property
    def is_link_item(self) -> np.ndarray:
        return self.is_linkable.sum(axis=0) > 1

    @cached_property
    def families_by_label(self) -> dict[str, Family]:
        """The family of each item of any pool, by its label as text."""
        return {
            f"{prefix}{label}": family
            for prefix in (*(f"{occasion}/" for occasion in self.labels), "")
            for label, family in zip(self.data.item_ids, self.families, strict=True)
        }

    @cached_property
    def separate_pools(self) -> list[PooledData]:
        return [self.build_pool([occasion_index]) for occasion_index in range(len(self.labels))]

    def format_names(self, occasion_indices: Sequence[int]) -> str:
        return " and ".join(map(str, self.labels[occasion_indices]))

    def get_link_mask(self, occasion_indices: Sequence[int]) -> np.ndarray:
        """Return the mask (occasions × items) of the link items among `occasion_indices`."""
        is_eligible = self.is_linkable & np.isin(np.arange(len(self.labels)), occasion_indices)[:, None]
        return is_eligible & (is_eligible.sum(axis=0) > 1)

    def build_pool(self, occasion_indices: Sequence[int], links_only: bool = False) -> PooledData:
        """Pool `occasion_indices` into one test. Non-link items are separate items on each occasion."""
        data, link_mask = self.data, self.get_link_mask(occasion_indices)
        is_included = (
            link_mask
            if links_only
            else self.is_administered & np.isin(np.arange(len(link_mask)), occasion_indices)[:, None]
        )
        keys = np.arange(data.n_items) * (len(link_mask) + 1) + np.where(
            link_mask, 0, 1 + np.arange(len(link_mask))[:, None]
        )
        item_indices = np.full(is_included.shape, -1)
        unique_keys, first_indices, item_indices[is_included] = np.unique(
            keys[is_included], return_index=True, return_inverse=True
        )
        item, occasion_numbers = np.divmod(unique_keys, len(link_mask) + 1)
        needs_prefix = (occasion_numbers > 0) & (np.bincount(item)[item] > 1)
        labels = [
            f"{self.labels[number - 1]}/{label}" if is_prefixed else label
            for label, number, is_prefixed in zip(
                data.item_ids[item], occasion_numbers, needs_prefix, strict=True
            )
        ]
        items = (
            data.items.iloc[item]
            .set_axis(normalize_labels(labels))
            .assign(max_score=self.max_scores[is_included][first_indices])
        )

        rows = np.flatnonzero(np.isin(self.occasion_codes, occasion_indices))
        subset = data.select(persons=np.isin(self.occasion_codes, occasion_indices))
        column = item_indices[self.occasion_codes[rows][subset.cells.person], subset.cells.item]
        start = np.cumulative_sum(column >= 0, include_initial=True)[subset.cells.start]
        cells = Cells(start, column[column >= 0], subset.cells.score[column >= 0])
        # Each occasion is weighted by its number of persons, regardless of the sum of its weights.
        survey = subset.survey and copy.replace(subset.survey, weight_scaling="group")
        cells = Cells.from_sparse(cells.to_sparse(len(items)))
        return PooledData(
            Responses(cells, subset.persons, items, data.credit, survey=survey), rows, item_indices
        )

    def plan_link_steps(self, equating: str | Mapping[Any, str], error: LinkErrorSpec) -> list[LinkStep]:
        """Repeatedly link the earliest linkable occasion to the linked one with the most common testlets."""
        methods = self._parse_equating(equating)
        self._check_scoring()
        linked, steps, min_testlet_count = [0], [], 2 if error in RANDOM_ERROR_METHODS else 1
        while unlinked := [new for new in range(len(self.labels)) if new not in linked]:
            candidates = [
                LinkStep(new, reference, methods[new], self.is_linkable[new] & self.is_linkable[reference])
                for new in unlinked
                for reference in linked
            ]
            testlet_counts = [self.testlet_codes[step.items].nunique() for step in candidates]
            best = max(
                zip(candidates, testlet_counts, strict=True),
                key=lambda entry: (min(entry[1], min_testlet_count), -entry[0].new, entry[1]),
            )[0]
            if not best.items.any():
                raise self._build_unlinked_error(linked, unlinked)
            check_testlet_count(
                self.testlet_codes[best.items], error, self.format_names([best.reference, best.new])
            )
            linked.append(best.new)
            steps.append(best)
        return steps

    def _parse_equating(self, equating: str | Mapping[Any, str]) -> dict[int, str]:
        later_labels = self.labels[1:].tolist()
        methods = dict(equating) if isinstance(equating, Mapping) else dict.fromkeys(later_labels, equating)
        if set(methods) != set(later_labels):
            raise ModelError(
                "`equating` must specify a method for each later occasion: "
                f"{format_labels(later_labels, 20)}, not {format_labels(methods, 20)}."
            )
        for method in methods.values():
            if str(method).lower() not in EQUATINGS:
                raise ModelError(f"Unknown `equating` {method!r}. {suggest_name(method, EQUATINGS)}")
        return {
            occasion_index: methods[label].lower() for occasion_index, label in enumerate(later_labels, 1)
        }

    def _check_scoring(self) -> None:
        item_ids, respondent_counts = self.data.item_ids, self.counts.sum(axis=2)
        scores = np.arange(self.counts.shape[2])
        for pair in map(list, combinations(range(len(self.labels)), 2)):
            excess_counts = np.sum(
                self.counts[pair] * (scores > self.max_scores[pair].min(axis=0)[:, None]), axis=2
            )
            expected_counts = (
                excess_counts / np.maximum(respondent_counts[pair], 1) * respondent_counts[pair[::-1]]
            )
            is_mismatched = self.is_candidate & (expected_counts.max(axis=0) >= _MIN_EXPECTED_COUNT)
            first, second = (
                pd.Series(self.max_scores[occasion_index], item_ids)[is_mismatched] for occasion_index in pair
            )
            check_max_scores_match(
                first, second, [self.format_names([occasion_index]) for occasion_index in pair]
            )
        common = self.is_candidate & (self.is_administered.sum(axis=0) > 1)
        check_reversed_keys(
            {
                self.format_names([occasion_index]): pool.data
                for occasion_index, pool in enumerate(self.separate_pools)
            },
            item_ids[common],
        )
        if len(incomplete := np.argwhere(common & self.is_administered & ~self.is_linkable)):
            cases = [
                f"{item_ids[item]} in {self.labels[occasion_index]}" for occasion_index, item in incomplete
            ]
            warn(
                f"Some score does not occur on the common items {format_labels(cases)}, so they are not used "
                "as link items on those occasions."
            )

    def _build_unlinked_error(self, linked: list[int], unlinked: list[int]) -> DataError:
        def format_items(occasion_indices: list[int]) -> str:
            return format_labels(self.data.item_ids[self.is_administered[occasion_indices].any(axis=0)], 4)

        return DataError(
            f"No chain of link items connects {self.format_names(unlinked)} (with the items "
            f"{format_items(unlinked)}) to {self.format_names(linked)} (with {format_items(linked)}). Give "
            "the same items the same names, as `stack_occasions` does, and list them in `items` if you pass "
            "it."
        )


def find_components(steps: Sequence[LinkStep], *equatings: str) -> np.ndarray:
    """Return each occasion's root in the components connected by `steps` with a method in `equatings`."""
    component_ids = np.arange(len(steps) + 1)
    for step in steps:
        if step.equating in equatings:
            component_ids[step.new] = component_ids[step.reference]
    return component_ids
