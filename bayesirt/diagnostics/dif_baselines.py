"""What `dif` compares each group with, and the anchor items that put the groups on one scale."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg
from scipy.sparse.csgraph import connected_components

from bayesirt.diagnostics.groups import divide_or_nan

#: From differences and their variances, and a mask of the items that have them, to a mask of the anchors.
type AnchorSelector = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Baseline(ABC):
    """Attributes are groups × items. Methods are linear in `values`, which are groups × items × draws."""

    precision: np.ndarray
    #: Whether both the group and the baseline have responses to the item.
    is_common: np.ndarray
    is_anchor: np.ndarray
    #: By group, its share of the baseline's persons.
    group_shares: np.ndarray

    @abstractmethod
    def compute_offsets(self, values: np.ndarray) -> np.ndarray:
        """Return the component that each group's anchors share: groups × 1 × draws, NaN without anchors."""

    @abstractmethod
    def compute_values(self, values: np.ndarray) -> np.ndarray:
        """Return the baseline of `values` without offsets, as items × draws."""

    def average_groups(self, values: np.ndarray) -> float:
        return float(self.group_shares @ np.where(self.group_shares > 0, values, 0))


@dataclass(frozen=True, eq=False)
class ReferenceBaseline(Baseline):
    """Each group has its own anchors with the reference group."""

    reference_index: int

    @classmethod
    def from_estimates(
        cls,
        values: np.ndarray,
        variance: np.ndarray,
        respondent_count: np.ndarray,
        select_anchors: AnchorSelector,
        reference_index: int,
    ) -> Self:
        is_reference = np.arange(len(values)) == reference_index
        is_common = (respondent_count > 0) & (respondent_count[reference_index] > 0) & ~is_reference[:, None]
        variance = variance + variance[reference_index]
        is_anchor = select_anchors(values - values[reference_index], variance, is_common)
        return cls(1 / variance, is_common, is_anchor, 1.0 * is_reference, reference_index)

    def compute_offsets(self, values: np.ndarray) -> np.ndarray:
        weights = self.is_anchor * self.precision
        weights = divide_or_nan(weights, weights.sum(axis=1, keepdims=True))
        weights[self.reference_index] = 0
        return weights[:, None] @ (values - values[self.reference_index])

    def compute_values(self, values: np.ndarray) -> np.ndarray:
        return values[self.reference_index]


@dataclass(frozen=True, eq=False)
class PooledBaseline(Baseline):
    """The precision-weighted mean over the groups, which approximates a fit with invariant items."""

    @classmethod
    def from_estimates(
        cls,
        values: np.ndarray,
        variance: np.ndarray,
        respondent_count: np.ndarray,
        select_anchors: AnchorSelector,
    ) -> Self:
        """Anchors are selected against the other groups, so that a large group's DIF is not diluted."""
        is_common = _mask_shared_items(respondent_count > 0)
        precision = is_common / variance
        aligned = values - _solve_offsets(precision, _invert_gram(precision), values[..., None])[..., 0]
        other_variance = divide_or_nan(1, np.where(is_common, precision.sum(axis=0) - precision, 1))
        other_mean = ((precision * aligned).sum(axis=0) - precision * aligned) * other_variance
        is_anchor = select_anchors(aligned - other_mean, variance + other_variance, is_common)
        is_anchor = _mask_shared_items(is_anchor)

        # Offsets are comparable only within a set of groups that anchors connect, so the largest is kept.
        components = connected_components(1.0 * is_anchor @ is_anchor.T, directed=False)[1]
        size = respondent_count.max(axis=1) * is_anchor.any(axis=1)
        is_linked = (components == np.bincount(components, size).argmax()) & (size > 0)
        is_common = _mask_shared_items(is_common & is_linked[:, None])
        shares = size * is_linked / max(size @ is_linked, 1)
        return cls(is_common / variance, is_common, is_anchor & is_common, shares)

    def compute_offsets(self, values: np.ndarray) -> np.ndarray:
        offsets = _solve_offsets(self.is_anchor * self.precision, self._inverse_gram, values)
        offsets -= np.tensordot(self.group_shares, offsets, 1)
        return np.where(self.group_shares[:, None, None] > 0, offsets, np.nan)

    def compute_values(self, values: np.ndarray) -> np.ndarray:
        return _average_over_groups(self.precision, np.nan_to_num(values))

    @cached_property
    def _inverse_gram(self) -> np.ndarray:
        return _invert_gram(self.is_anchor * self.precision)


def _mask_shared_items(mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the items that it has for one group only."""
    return mask & (mask.sum(axis=0) > 1)


def _average_over_groups(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.einsum("gi,gid->id", weights / np.maximum(weights.sum(axis=0), 1e-300), values)


def _invert_gram(weights: np.ndarray) -> np.ndarray:
    """Invert the normal equations of the group effects in a two-way layout, with the items absorbed."""
    shares = weights / np.maximum(weights.sum(axis=0), 1e-300)
    return linalg.pinvh(np.diag(weights.sum(axis=1)) - shares @ weights.T, rtol=1e-10)


def _solve_offsets(weights: np.ndarray, inverse_gram: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the group effects of a weighted least-squares fit of group + item to `values`."""
    return np.tensordot(inverse_gram, weights[:, None] @ (values - _average_over_groups(weights, values)), 1)
