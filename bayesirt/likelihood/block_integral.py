"""The integral over several abilities for one draw: by expectation propagation, and its sampled error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bayesirt.likelihood.block_plan import LANE_COUNT, BlockPlan, FactorPrior
from bayesirt.likelihood.expectation_propagation import Posterior, propagate_expectations
from bayesirt.likelihood.importance_sampling import (
    MAX_SAMPLE_COUNT,
    SampledErrors,
    get_sobol_points,
    sample_errors,
)
from bayesirt.likelihood.interpolation import build_interpolation_matrix
from bayesirt.parallel import map_chunks

# The number of segments in a chunk, which amortises the overhead of a thread.
_CHUNK_SEGMENT_COUNT = 4000
# The limit on one pattern's samples times blocks, which bounds the memory.
_MAX_SAMPLE_CELLS = 2**22
# The sampler interpolates by cubics, which need closer nodes than a sum does.
_MAX_SAMPLING_SPACING = 0.11
# Makes a covariance matrix positive definite if rounding errors alone prevent that.
_JITTER = 1e-12
_MIN_EIGENVALUE = 0.01


@dataclass(frozen=True, eq=False)
class BlockIntegral:
    """`log_table` has a column for each of the equally spaced `nodes`. Results are by response pattern."""

    plan: BlockPlan
    log_table: np.ndarray
    prior: FactorPrior
    nodes: np.ndarray

    def compute_loglik(self) -> np.ndarray:
        loglik = self._map_chunks(lambda plan, _: self._run_propagation(plan, 0)[0])
        return np.concatenate(loglik)[self.plan.slots]

    def compute_posterior(self) -> Posterior:
        posteriors = self._map_chunks(lambda plan, _: self._run_propagation(plan, len(plan.weight))[1])
        return Posterior(*(np.concatenate(parts)[self.plan.slots] for parts in zip(*posteriors, strict=True)))

    def estimate_errors(self, sample_count: int) -> SampledErrors:
        """Use at least `sample_count` samples for each pattern, and for each unit of its weight."""
        factor_count, block_count = self.plan.sizes[0], len(self.plan.loading_start) - 1
        points, limit = (
            get_sobol_points(factor_count),
            min(MAX_SAMPLE_COUNT, _MAX_SAMPLE_CELLS // block_count),
        )
        # The gradient's sampling error is inversely proportional to an eigenvalue, so tiny ones are damped.
        eigenvalues, eigenvectors = np.linalg.eigh(self.prior.correlation)
        inverses = eigenvalues**5 / (eigenvalues**6 + _MIN_EIGENVALUE**6)
        precision = (eigenvectors * inverses[..., None, :]) @ eigenvectors.mT
        factor = math.ceil((self.nodes[1] - self.nodes[0]) / _MAX_SAMPLING_SPACING)
        nodes = np.linspace(self.nodes[0], self.nodes[-1], factor * (len(self.nodes) - 1) + 1)
        upsampling = (
            build_interpolation_matrix(self.nodes, nodes) if factor > 1 else sparse.eye_array(len(nodes))
        )
        fine = replace(self, log_table=self.log_table @ upsampling.T, nodes=nodes)

        def estimate_chunk_errors(plan: BlockPlan, first_batch: int) -> SampledErrors:
            posterior = self._run_propagation(plan, len(plan.weight))[1]
            exponents = np.round(np.log2(np.minimum(sample_count * np.maximum(plan.weight, 1), limit)))
            shifts = np.random.default_rng([first_batch, sample_count]).integers(
                2**30, size=(len(plan.weight), 2, factor_count), dtype=np.int32
            )
            factors = np.linalg.cholesky(posterior.covariance + _JITTER * np.eye(factor_count))
            sampling = points, 2 ** exponents.astype(np.int64), shifts
            errors = SampledErrors(*sample_errors(*fine._get_arguments(plan), posterior, factors, sampling))
            cross_moment = posterior.mean[:, None] * errors.mean[..., None]
            moments = np.zeros_like(self.prior.correlation)
            np.add.at(
                moments,
                plan.group,
                plan.weight[:, None, None] * (errors.covariance + cross_moment + cross_moment.mT),
            )
            gradient = FactorPrior(*map(np.zeros_like, self.prior))._replace(
                correlation=precision @ moments @ precision / 2
            )
            return errors._replace(
                covariance=errors.covariance - errors.mean[:, None] * errors.mean[..., None],
                table_gradient=errors.table_gradient[: len(self.log_table)] @ upsampling,
                prior_gradient=errors.prior_gradient + gradient.flatten_arrays(),
            )

        *by_slot, table_gradients, prior_gradients = zip(
            *self._map_chunks(estimate_chunk_errors), strict=True
        )
        by_pattern = (np.concatenate(parts)[self.plan.slots] for parts in by_slot)
        return SampledErrors._make(
            [*by_pattern, np.sum(table_gradients, axis=0), np.sum(prior_gradients, axis=0)]
        )

    def _get_arguments(self, plan: BlockPlan) -> tuple:
        arrays = tuple(plan.arrays.values())
        return np.ascontiguousarray(self.log_table), self.prior.flatten_arrays()[0], self.nodes, arrays

    def _run_propagation(self, plan: BlockPlan, stored_count: int) -> tuple[np.ndarray, Posterior]:
        factor_count, block_count = plan.sizes[0], len(plan.loading_start) - 1
        shapes = (factor_count,), (factor_count, factor_count), (block_count, 3)
        posterior = Posterior(*(np.empty((stored_count, *shape)) for shape in shapes))
        return propagate_expectations(*self._get_arguments(plan), posterior, False)[0], posterior

    def _map_chunks[R](self, function: Callable[[BlockPlan, int], R]) -> list[R]:
        """Call `function` in parallel with each chunk of the plan and the index of its first batch."""
        # Each chunk recomputes the table's rows and the shared products, and copies the prior.
        segment_count = max(
            _CHUNK_SEGMENT_COUNT, 3 * len(self.plan.pairs), len(self.log_table), self.prior.mean.size // 8
        )
        return map_chunks(
            lambda batches: function(self.plan.select_batches(batches), batches.start),
            self.plan.batch_count,
            segment_count // (LANE_COUNT * (len(self.plan.loading_start) - 1)) + 1,
        )
