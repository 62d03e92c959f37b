"""The kernel's evaluation plan: each distinct pattern and each common partial product is computed once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from bayesirt.labels import find_first_rows
from bayesirt.likelihood.kernel import sum_factors, sum_over_nodes, sum_pairs
from bayesirt.likelihood.shared_products import find_shared_products
from bayesirt.parallel import map_chunks

# The chunk size, in patterns times nodes, that amortises the overhead of a thread.
_CHUNK_ELEMENT_COUNT = 600_000


@dataclass(frozen=True, eq=False)
class Plan:
    """Responses in the kernel's input format.

    A table has one row for each score and item, at ``score * n_items + item``. Each of `pairs` adds a row,
    the product of two earlier ones. Pattern ``p`` is the product of the rows
    ``factors[start[p]:start[p + 1]]``, belongs to ``group[p]`` and counts ``weight[p]`` times.
    `pattern` gives each person's pattern.
    """

    pairs: np.ndarray
    start: np.ndarray
    factors: np.ndarray
    group: np.ndarray
    weight: np.ndarray
    pattern: np.ndarray

    @classmethod
    def from_responses(
        cls, start: np.ndarray, item: np.ndarray, score: np.ndarray, group: np.ndarray, shape: tuple[int, int]
    ) -> Self:
        """Build the plan for responses sorted by person and item, and a table of `shape` (scores, items)."""
        row = score.astype(np.int32) * np.int32(shape[1]) + item.astype(np.int32, copy=False)
        pattern = _factorize_patterns(start, row.astype(np.min_scalar_type(shape[0] * shape[1])), group)
        representative = find_first_rows(pattern)
        is_representative, length = np.zeros(len(pattern), bool), np.diff(start)
        is_representative[representative] = True
        response_mask = is_representative.repeat(length)
        start, factors = (
            np.cumulative_sum(length[representative], dtype=np.int64, include_initial=True),
            row[response_mask],
        )
        pairs = find_shared_products(
            start, factors, item[response_mask].astype(np.int32, copy=False), shape[0] * shape[1]
        )

        # Sort the patterns by length, then by first factor, for branch prediction and cache locality.
        length = np.diff(start)
        order = np.lexsort((np.append(factors[: start[-1]], 0)[start[:-1]], length))
        sorted_start = np.cumulative_sum(length[order], include_initial=True)
        factors = factors[
            np.repeat(start[order] - sorted_start[:-1], length[order]) + np.arange(sorted_start[-1])
        ]
        pattern = np.argsort(order)[pattern]
        group = group[representative[order]].astype(np.int32)
        return cls(pairs, sorted_start, factors, group, np.bincount(pattern).astype(float), pattern)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The kernel's arguments after the two tables, in order."""
        return {name: getattr(self, name) for name in ("pairs", "start", "factors", "group", "weight")}

    def compute_loglik(
        self, log_table: np.ndarray, log_prior: np.ndarray | None, add_to: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each pattern's log-likelihood, and add its posterior over nodes to its row of `add_to`."""

        def compute_chunk_loglik(chunk: slice) -> np.ndarray:
            return self._evaluate_chunk(
                chunk, log_table, log_prior, None if add_to is None else add_to[chunk]
            )

        return np.concatenate(self.map_chunks(compute_chunk_loglik, log_table.shape[1]))

    def compute_posteriors(
        self, log_table: np.ndarray, log_prior: np.ndarray | None, chunk: slice
    ) -> np.ndarray:
        """Return the posteriors of the patterns in `chunk`: normalised likelihoods if `log_prior` is None."""
        posterior = np.zeros((len(self.group[chunk]), log_table.shape[1]))
        self._evaluate_chunk(chunk, log_table, log_prior, posterior)
        return posterior

    def map_chunks[R](self, function: Callable[[slice], R], n_nodes: int) -> list[R]:
        """Map `function` over chunks of patterns in parallel. A chunk's posteriors fit in the CPU cache."""
        # Each chunk recomputes all the shared products.
        return map_chunks(
            function, len(self.group), max(_CHUNK_ELEMENT_COUNT // n_nodes, 3 * len(self.pairs))
        )

    @cached_property
    def persons_by_pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """The person indices sorted by pattern, and each pattern's start offset in them."""
        by_pattern = sparse.coo_array(
            (np.ones(len(self.pattern), bool), (self.pattern, np.arange(len(self.pattern)))),
            shape=(len(self.group), len(self.pattern)),
        ).tocsr()
        return by_pattern.indices.astype(np.int64), by_pattern.indptr.astype(np.int64)

    def compute_expected_counts(self, log_table: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Return the posterior expected number of persons at each node with each row's response."""
        return self._run_kernel(log_table, log_prior, None, compute_counts=True)[1]

    def compute_loglik_and_counts(
        self, log_table: np.ndarray, log_prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log-likelihoods, the expected counts, and each group's expected size at each node."""
        return self._run_kernel(log_table, log_prior, None, compute_counts=True)

    def map_row_sums[R](self, table: np.ndarray, function: Callable[[slice, np.ndarray], R]) -> list[R]:
        """Call `function` with each chunk of patterns and the sums of their rows of `table`."""
        rows = sum_pairs(np.ascontiguousarray(table), self.pairs)
        return map_chunks(
            lambda chunk: function(
                chunk, sum_factors(rows, self.start[chunk.start : chunk.stop + 1], self.factors)
            ),
            len(self.group),
            max(_CHUNK_ELEMENT_COUNT // 4 // rows.shape[1], 1),
        )

    def _evaluate_chunk(
        self, chunk: slice, log_table: np.ndarray, log_prior: np.ndarray | None, posterior: np.ndarray | None
    ) -> np.ndarray:
        group = self.group[chunk]
        if log_prior is None:
            group, log_prior = np.zeros_like(group), np.zeros((1, log_table.shape[1]))
        elif len(log_prior) > len(group):
            group, log_prior = np.arange(len(group), dtype=np.int32), log_prior[group]
        chunk_plan = replace(self, start=self.start[chunk.start : chunk.stop + 1], group=group)
        return chunk_plan._run_kernel(log_table, log_prior, posterior, compute_counts=False)[0]

    def _run_kernel(
        self, log_table: np.ndarray, log_prior: np.ndarray, posterior: np.ndarray | None, compute_counts: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tables = np.ascontiguousarray(log_table), np.ascontiguousarray(log_prior)
        posterior = np.empty((0, 0)) if posterior is None else posterior
        return sum_over_nodes(
            *tables, self.pairs, self.start, self.factors, self.group, self.weight, posterior, compute_counts
        )


def _factorize_patterns(start: np.ndarray, row: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return one index per distinct combination of `group` and responses, in order of appearance."""
    buffers = [None, pa.py_buffer(start.astype(np.int64) * row.itemsize), pa.py_buffer(row)]
    as_bytes = pa.Array.from_buffers(pa.large_binary(), len(group), buffers)
    responses = as_bytes.dictionary_encode().indices.to_numpy().astype(np.int64)
    return pd.factorize(responses * (int(group.max(initial=0)) + 1) + group)[0]
