"""Predictive checks under several abilities, at draws from each person's joint posterior.

The responses and their replicates are evaluated at the same abilities, which is valid under any routing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.diagnostics.groups import GroupData, Groups
from bayesirt.diagnostics.mean_squares import compute_deviations, compute_terms, is_at_wle
from bayesirt.diagnostics.replication import Comparison, PredictiveCheck, Replication
from bayesirt.errors import ModelError, format_labels
from bayesirt.intervals import Columns
from bayesirt.parallel import limit_blas_threads
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.scoring.response_sampler import ResponseSample, ResponseSampler

# The Monte Carlo SD of a person's mean over this many samples is about a tenth of its posterior SD.
_POINT_SAMPLE_COUNT = 128
#: The row of the residual x − E, after the five of `compute_terms`.
RESIDUAL_ROW = 5


class SampledTerms(NamedTuple):
    """The terms of a group's responses at one `sample` of the abilities."""

    sample: ResponseSample
    #: Terms × (scores·items·nodes).
    table: np.ndarray

    @classmethod
    def from_sample(cls, sample: ResponseSample) -> Self:
        terms = np.concatenate([compute_terms(sample.log_p), compute_deviations(sample.log_p)[None]])
        return cls(sample, terms.reshape(len(terms), -1))

    def get_terms(self, score: np.ndarray, rows: int | slice) -> np.ndarray:
        return self.table[rows].take(self.sample.locate_scores(score), axis=-1)


class AveragedTerms(NamedTuple):
    """The posterior means of the observed responses' terms, as terms × responses."""

    terms: np.ndarray

    def get_terms(self, score: np.ndarray, rows: int | slice) -> np.ndarray:
        return self.terms[rows]


type ResponseTerms = SampledTerms | AveragedTerms


@dataclass(frozen=True, eq=False, kw_only=True)
class JointGroups(Groups):
    """Groups whose tables are `ResponseTerms`, because their persons share no nodes."""

    sampler: ResponseSampler

    @classmethod
    def from_arguments(
        cls, fit: Fit, at: str, by: ColumnSelector | None = None, data: Responses | None = None
    ) -> Self:
        if is_at_wle(at):
            raise ModelError(
                'With several abilities, this check uses their joint posterior. Omit at="wle", or pass '
                "birt.select_dimension(fit, name)."
            )
        groups, distribution = Groups.from_fit(fit, by, data, fit_distributions=False), fit.model.distribution
        if not set(groups.columns) <= {*distribution.group_columns, *distribution.cluster_columns}:
            raise ModelError(
                f"The model has no distribution of ability by {format_labels(groups.columns)}, so their "
                "differences in ability would count as misfit. Fit it with these columns as `groups`."
            )
        return cls(**vars(groups), sampler=ResponseSampler(fit.model, groups.model_data, fit.point))

    def compute_tables(self, draw: Values | None = None) -> list[Any]:
        """Return each group's terms at a new sample under `draw`, or by default their posterior means."""
        if draw is None:
            return self._averaged_terms
        terms = SampledTerms.from_sample(self.sampler.draw_sample(draw))
        return [
            terms._replace(sample=terms.sample._replace(offset=terms.sample.offset[cells]))
            for cells in self._cell_indices
        ]

    @cached_property
    def _cell_indices(self) -> list[np.ndarray]:
        person = self.model_data.data.cells.person
        return [np.flatnonzero(np.isin(person, group.rows)) for group in self.group_data]

    @cached_property
    def _averaged_terms(self) -> list[AveragedTerms]:
        score = self.model_data.data.cells.score
        terms = SampledTerms.from_sample(self.sampler.draw_sample(self.fit.point))
        total = np.zeros((len(terms.table), len(score)))
        with limit_blas_threads():
            for _ in range(_POINT_SAMPLE_COUNT):
                sample = self.sampler.draw_sample(self.fit.point)
                total += terms._replace(sample=sample).get_terms(score, slice(None))
        return [AveragedTerms(total[:, cells] / _POINT_SAMPLE_COUNT) for cells in self._cell_indices]


@dataclass(frozen=True, eq=False)
class JointCheck(PredictiveCheck):
    """A check of `JointGroups`."""

    compute_statistics: Callable[[GroupData, Any], Columns]
    replication: Replication = "conditional"

    def get_sd(self, name: str) -> np.ndarray:
        """Return the SD due to the sampling of persons. That over draws includes the abilities' noise."""
        return np.sqrt(self._sampling_errors.get_variance(name))

    def _draw_comparison(self, tables: Sequence[Any], replicate_count: int = 1) -> Comparison:
        if isinstance(tables[0], AveragedTerms):
            tables = self.groups.compute_tables(self.groups.fit.point)
        pairs: list[tuple[GroupData, SampledTerms]] = list(zip(self.groups.group_data, tables, strict=True))
        replicates = [
            [group.with_scores(terms.sample.draw_scores(self.rng)) for group, terms in pairs]
            for _ in range(replicate_count)
        ]
        return Comparison(tables, self.groups.group_data, replicates)
