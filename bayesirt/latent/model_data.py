"""Responses with each person's covariate pattern and weight, in the kernel's format."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesirt.data import Responses
from bayesirt.data.recoding import check_same_recoding
from bayesirt.design_matrix import find_known_indices
from bayesirt.errors import DataError, format_labels
from bayesirt.latent.person_design import CovariatePatterns
from bayesirt.likelihood import Plan


@dataclass(frozen=True, eq=False)
class ModelData:
    """Responses on a model's items."""

    data: Responses
    covariates: CovariatePatterns
    #: The responses before `reduce_to_sum_scores`.
    original: Responses | None = None
    _reductions: dict[bytes, ModelData] = field(default_factory=dict, init=False)

    @property
    def has_survey(self) -> bool:
        return self.data.survey is not None

    @property
    def is_weighted(self) -> bool:
        return self.data.design is not None and self.data.design.weighted

    @cached_property
    def response_counts(self) -> np.ndarray:
        """The number of responses of each person."""
        return np.diff(self.data.cells.start)

    @cached_property
    def weight(self) -> np.ndarray:
        """Each person's weight in the likelihood. The weights sum to the number of persons with responses."""
        has_responses = self.response_counts > 0
        weight = has_responses.astype(float)
        if self.is_weighted and has_responses.any():
            assert self.data.design is not None
            design = self.data.design if has_responses.all() else self.data.design.take(has_responses)
            weight[has_responses] = design.scaled_weight(self.covariates.person_groups[has_responses])
        return weight

    @cached_property
    def plan(self) -> Plan:
        plan = build_plan(self.data, self.covariates.codes)
        return replace(plan, weight=np.bincount(plan.pattern, self.weight).astype(float))

    @cached_property
    def graph_inputs(self) -> dict[str, np.ndarray]:
        """The responses as inputs of a model's graph."""
        return self.build_graph_inputs(self.weight)

    def build_graph_inputs(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        """Return `graph_inputs` under another `weight` by person."""
        plan = replace(self.plan, weight=np.bincount(self.plan.pattern, weight).astype(float))
        inputs = {f"plan.{name}": array for name, array in plan.arrays.items()}
        if self.original is not None:
            inputs["count_correction"] = _count_rows(self.original, weight) - _count_rows(self.data, weight)
        return inputs

    def reduce_to_sum_scores(self, item_codes: np.ndarray) -> ModelData:
        """Replace the scores by a canonical pattern with the same sum over items with equal `item_codes`.

        If those sum scores are sufficient statistics, the posteriors are unchanged and many persons share a
        pattern. Each log-likelihood changes by a term that is the same at all nodes.
        """
        if (key := item_codes.tobytes()) not in self._reductions:
            cells, scores = self.data.cells, np.zeros(self.data.n_responses, np.int8)
            for code in np.unique(item_codes):
                capacity = np.where(item_codes == code, self.data.max_score, 0)[cells.item]
                cumulative_capacity, cumulative_score = (
                    np.cumulative_sum(x, include_initial=True)
                    for x in (capacity, cells.score * (capacity > 0))
                )
                limit = cumulative_capacity[cells.start[:-1]] + np.diff(cumulative_score[cells.start])
                scores += np.clip(limit.repeat(self.response_counts) - cumulative_capacity[:-1], 0, capacity)
            self._reductions[key] = replace(self, data=self.data.with_scores(scores), original=self.data)
        return self._reductions[key]

    def compute_total_covariance(self, values: np.ndarray) -> np.ndarray:
        """Return the design covariance of ``weight @ values``."""
        assert self.data.design is not None
        return self.data.design.total_covariance(values * self.weight_ratio[:, None])

    @property
    def weight_ratio(self) -> np.ndarray:
        """The ratio of `weight` to the survey's weight, or 0 where that is 0."""
        design = self.data.design
        assert design is not None
        return np.divide(self.weight, design.weight, out=np.zeros(len(self.weight)), where=design.weight > 0)


def build_plan(data: Responses, codes: np.ndarray) -> Plan:
    """Return the kernel's plan for persons whose node weights are in the rows `codes`."""
    return Plan.from_responses(*data.cells, codes, (int(data.max_score.max()) + 1, data.n_items))


def find_booklets(data: Responses) -> np.ndarray:
    """Return a code for each person's set of administered items."""
    zero_scores = data.with_scores(np.zeros(data.n_responses, np.int8))
    return build_plan(zero_scores, np.zeros(data.n_persons, int)).pattern


def validate_responses(data: object) -> Responses:
    if not isinstance(data, Responses):
        raise DataError(
            f"`data` must be Responses, not {type(data).__name__}. "
            "Make them with birt.Responses.from_wide(frame) or birt.read_responses(path)."
        )
    return data


def align_items(data: Responses, reference: Responses) -> Responses:
    """Return new persons' responses on the items of `reference`, in that order."""
    indices = find_known_indices(validate_responses(data).item_ids, reference.item_ids, "items")
    check_same_recoding(data.cells, data.items, reference.items.iloc[indices])
    data = data.reindex_items(reference.items, indices)
    # A reflected score above the fit's range is negative.
    is_out_of_range = (data.cells.score < 0) | (data.cells.score > reference.max_score[data.cells.item])
    if is_out_of_range.any():
        items = reference.item_ids[np.unique(data.cells.item[is_out_of_range])]
        raise DataError(
            f"Items {format_labels(items)} have higher scores here than the fit allows. Score them alike, "
            "and list missing codes in `missing=` or `wrong=`."
        )
    return data


def _count_rows(data: Responses, weight: np.ndarray) -> np.ndarray:
    """Return the sum of the persons' `weight` for each row of the kernel's table."""
    row = data.cells.score * np.int64(data.n_items) + data.cells.item
    return np.bincount(
        row, weight.repeat(np.diff(data.cells.start)), (data.max_score.max() + 1) * data.n_items
    )
