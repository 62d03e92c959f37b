"""The reduction of responses to the sufficient statistics of a Rasch model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from bayesirt._backend import compile_kernel
from bayesirt.data import Cells
from bayesirt.estimation.multistart.newton import SufficientStatistics
from bayesirt.labels import find_first_rows
from bayesirt.latent.class_shares import build_predictor_matrix
from bayesirt.latent.model_data import ModelData, find_booklets


@dataclass(frozen=True, eq=False)
class WeightedScores:
    """The arrays that all replicates of a data set share. `booklet` has a code for each person's items."""

    cells: Cells
    slope: np.ndarray
    score_count: int
    weight: np.ndarray
    booklet: np.ndarray
    pattern: np.ndarray
    design: np.ndarray

    @classmethod
    def from_model_data(cls, model_data: ModelData, slope: np.ndarray) -> Self:
        data, covariates = model_data.data, model_data.covariates
        booklet = find_booklets(data)
        design = np.column_stack([np.ones(len(covariates.group)), build_predictor_matrix(covariates)])
        score_count = int(data.max_score.max()) + 1
        return cls(data.cells, slope, score_count, model_data.weight, booklet, covariates.codes, design)

    def compute_statistics(self, scores: np.ndarray) -> SufficientStatistics:
        """Return the sufficient statistics of `scores`, which are in the order of `cells`."""
        counts = np.zeros((len(self.slope), self.score_count))
        cells = self.cells._replace(score=scores).as_read_only()
        totals = _sum_weighted_scores(*cells, self.slope, self.weight, counts)
        total_codes, distinct_totals = pd.factorize(totals.round(9))
        key = (self.booklet * len(self.design) + self.pattern) * len(distinct_totals) + total_codes
        first_rows = find_first_rows(cell := pd.factorize(key, sort=True)[0])
        return SufficientStatistics(
            *self._booklet_items,
            np.searchsorted(self.booklet[first_rows], np.arange(self.booklet.max() + 2)),
            totals[first_rows],
            self.pattern[first_rows].astype(np.int64),
            np.bincount(cell, self.weight),
            np.ascontiguousarray(self.design),
            counts,
        )

    @cached_property
    def _booklet_items(self) -> tuple[np.ndarray, np.ndarray]:
        cells = Cells.from_sparse(self.cells.to_sparse(len(self.slope))[find_first_rows(self.booklet)])
        return cells.start.copy(), cells.item.astype(np.int64)


@compile_kernel()
def _sum_weighted_scores(
    start: np.ndarray,
    item: np.ndarray,
    score: np.ndarray,
    slope: np.ndarray,
    weight: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Return each person's Σ slope·score, and add their `weight` to the `counts` of their scores."""
    totals = np.empty(len(weight))
    for person in range(len(weight)):
        total = 0.0
        for cell in range(start[person], start[person + 1]):
            total += slope[item[cell]] * score[cell]
            counts[item[cell], score[cell]] += weight[person]
        totals[person] = total
    return totals
