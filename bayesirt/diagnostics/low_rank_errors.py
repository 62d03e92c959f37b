"""The errors of `dif` on many items, from a precision that is block diagonal by item plus low rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.inference.block_low_rank import estimate_block_low_rank
from bayesirt.inference.blocks import BlockStructure, multiply_sparse_product
from bayesirt.inference.normal import BlockLowRankNormal

#: Draws are generated in batches of this size, which limits memory use.
BATCH_SIZE = 100


class SparseHessian(NamedTuple):
    """A negative Hessian, which is ``within_items - factor.T @ factor``."""

    within_items: sparse.csr_array
    factor: sparse.csr_array

    def transform_parameters(self, jacobian: sparse.csr_array) -> SparseHessian:
        return SparseHessian(jacobian.T @ self.within_items @ jacobian, self.factor @ jacobian)


@dataclass(frozen=True, eq=False)
class LowRankErrors:
    """The precision is the sum of `hessians` and ``prior_factor.T @ prior_factor``.

    `block` has the block of each parameter. The parameters of one item share a block.
    """

    hessians: Sequence[SparseHessian]
    prior_factor: sparse.csr_array
    block: np.ndarray

    def draw_errors(self, draw_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield batches of parameters × draws, whose covariance is the inverse of the precision."""
        for start in range(0, draw_count, BATCH_SIZE):
            shape = min(BATCH_SIZE, draw_count - start), len(self.block)
            yield self._normal.transform_standard_normal(rng.standard_normal(shape)).T

    def solve_errors(self, gradients: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield batches of the errors due to the prior and to `gradients`, which is parameters × draws."""
        for batch in np.split(gradients.T, range(BATCH_SIZE, gradients.shape[1], BATCH_SIZE)):
            noise = batch + rng.standard_normal((len(batch), self.prior_factor.shape[0])) @ self.prior_factor
            # One step of iterative refinement corrects the approximation of the precision.
            errors = self._normal.multiply_covariance(noise)
            yield (errors + self._normal.multiply_covariance(noise - self._multiply_precision(errors))).T

    @cached_property
    def _normal(self) -> BlockLowRankNormal:
        blocks, origin = BlockStructure(self.block, np.zeros_like(self.block)), np.zeros(len(self.block))
        entries = blocks.compute_product_entries(self.prior_factor, self.prior_factor)
        for within_items, factor in self.hessians:
            entries += within_items[blocks.entry_indices] - blocks.compute_product_entries(factor, factor)
        stacks = blocks.split_stacks(entries)
        return estimate_block_low_rank(origin, self._multiply_precision, blocks, origin, stacks)

    def _multiply_precision(self, vectors: np.ndarray) -> np.ndarray:
        products = multiply_sparse_product(vectors, self.prior_factor, self.prior_factor)
        for within_items, factor in self.hessians:
            products += vectors @ within_items - multiply_sparse_product(vectors, factor, factor)
        return products
