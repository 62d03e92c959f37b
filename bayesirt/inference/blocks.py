"""The diagonal blocks of a precision matrix, and their estimation from products with a few vectors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt._backend import compile_kernel
from bayesirt._backend.simd import VECTOR_WIDTH
from bayesirt._backend.sparse_dot import multiply_csr_matrix
from bayesirt.inference.hessian import compute_whitening_factor, map_eigenvalues

#: Maps row vectors to their products with the precision matrix.
type PrecisionOperator = Callable[[np.ndarray], np.ndarray]
#: For each size of block, an array of blocks × size × size.
type Stacks = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class BlockStructure:
    """For each coordinate, the index of its `block` and of its `variable`."""

    block: np.ndarray
    variable: np.ndarray

    @cached_property
    def stack_indices(self) -> list[np.ndarray]:
        """For each size of block, the coordinates as blocks × size."""
        order, sizes = np.argsort(self.block, kind="stable"), np.bincount(self.block)
        return [
            order[sizes[self.block[order]] == size].reshape(-1, size) for size in np.unique(sizes[sizes > 0])
        ]

    @cached_property
    def index_in_block(self) -> np.ndarray:
        index = np.empty(len(self.block), int)
        for indices in self.stack_indices:
            index[indices] = np.arange(indices.shape[1])
        return index

    @cached_property
    def entry_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column indices of the entries within the blocks, in the order of the stacks."""
        grids = [np.broadcast_arrays(x[:, :, None], x[:, None]) for x in self.stack_indices]
        row, column = (np.concatenate(parts, axis=None) for parts in zip(*grids, strict=True))
        return row, column

    def select_coordinates(self, mask: np.ndarray) -> BlockStructure:
        return BlockStructure(self.block[mask], self.variable[mask])

    def assign_colours(self, colour_count: int | np.ndarray) -> np.ndarray:
        """Return equal codes for the same coordinate of one block in each run of `colour_count` blocks."""
        # The random rotations prevent a periodic design, such as alternating dimensions, from matching them.
        rotations = np.random.default_rng(0).integers(2**16, size=self.block.max() + 1)
        colours = (self.block + rotations[self.block // colour_count]) % colour_count
        keys = self.variable, self.index_in_block, colours
        return pd.factorize(np.ravel_multi_index(keys, [key.max() + 1 for key in keys]))[0]

    def estimate_entries(
        self,
        multiply_precision: PrecisionOperator,
        feasible_directions: np.ndarray,
        colour_count: int | np.ndarray = 48,
    ) -> np.ndarray:
        """Estimate the precision at `entry_indices`, from one probe for each of `assign_colours`.

        Random signs cancel most of the cross terms between the blocks of a probe. A coordinate at a bound
        takes its sign from `feasible_directions`, which is zero for the others.
        """
        (row, column), colour = self.entry_indices, self.assign_colours(colour_count)
        signs = draw_probe_signs(feasible_directions)
        products = multiply_precision((np.arange(colour.max() + 1)[:, None] == colour) * signs)
        return np.nan_to_num(products[colour[column], row] * signs[column])

    def compute_product_entries(self, left: Any, right: Any) -> np.ndarray:
        """Return ``left.T @ right`` at `entry_indices` only, for two dense or two CSR matrices."""
        if not sparse.issparse(left):
            return np.concatenate([left.T[x] @ right.T[x].mT for x in self.stack_indices], axis=None)
        row, column = self.entry_indices
        first_entry = np.empty(len(self.block), np.int64)
        starts = np.flatnonzero(self.index_in_block[column] == 0)
        first_entry[row[starts]] = starts
        return _sum_row_products(*map(_get_csr_arrays, (left, right)), first_entry, np.bincount(row), column)

    def reshape_entries(self, entries: np.ndarray) -> Stacks:
        """Return the blocks whose values at `entry_indices` are `entries`."""
        shapes = [(*indices.shape, indices.shape[1]) for indices in self.stack_indices]
        return [
            *map(np.reshape, np.split(entries, np.cumsum(np.prod(shapes, axis=1))[:-1]), shapes, strict=True)
        ]

    def split_stacks(self, entries: np.ndarray) -> Stacks:
        """Return the symmetric part of `reshape_entries`."""
        return [(x + x.mT) / 2 for x in self.reshape_entries(entries)]

    def join_stacks(self, stacks: Iterable[np.ndarray]) -> sparse.csr_array:
        entries = np.concatenate(list(stacks), axis=None)
        return sparse.csr_array((entries, self.entry_indices), shape=(len(self.block),) * 2)

    def apply_to_eigenvalues(self, function: Callable, entries: np.ndarray) -> sparse.csr_array:
        """Return the matrix function of each symmetric block in `entries`."""
        return self.join_stacks(map_eigenvalues(function, x) for x in self.split_stacks(entries))

    def decouple_coordinates(self, stacks: Stacks, is_free: np.ndarray) -> Stacks:
        """Return `stacks` with only the diagonal entry of each coordinate outside `is_free`."""
        masks = (is_free[indices] for indices in self.stack_indices)
        return [
            stack * (mask[:, :, None] & mask[:, None] | np.eye(mask.shape[1], dtype=bool))
            for stack, mask in zip(stacks, masks, strict=True)
        ]

    def compute_block_factor(self, stacks: Stacks, is_free: np.ndarray) -> sparse.csr_array:
        """Return each block's whitening factor over its free coordinates."""
        factor = self.join_stacks(map(compute_whitening_factor, self.decouple_coordinates(stacks, is_free)))
        mask = sparse.diags_array(is_free * 1.0)
        return (mask @ factor @ mask).tocsr()

    def refine_stacks(
        self,
        stacks: Stacks,
        multiply_precision: PrecisionOperator,
        feasible_directions: np.ndarray,
        colour_count: int | np.ndarray,
        min_ratio: float,
    ) -> Stacks:
        """Return positive definite estimates of the blocks, at least `min_ratio` times the previous `stacks`.

        The probes are whitened by `stacks`, so the cross terms are small even for a nearly singular block.
        """
        cholesky_factors = [
            np.linalg.cholesky(x) for x in self.decouple_coordinates(stacks, feasible_directions == 0)
        ]
        inverse = self.join_stacks(map(np.linalg.inv, cholesky_factors))
        entries = self.estimate_entries(
            lambda vectors: multiply_precision(vectors @ inverse) @ inverse.T,
            feasible_directions,
            colour_count,
        )
        refined = []
        for cholesky_factor, stack in zip(cholesky_factors, self.split_stacks(entries), strict=True):
            eigenvalues, eigenvectors = np.linalg.eigh(stack)
            factor = cholesky_factor @ (
                eigenvectors * np.sqrt(np.maximum(np.abs(eigenvalues), min_ratio))[:, None]
            )
            stack = factor @ factor.mT
            # The ridge keeps the next Cholesky factorisation stable.
            refined.append(stack + np.eye(stack.shape[1]) * (1e-10 * stack + 1e-8))
        return refined


def multiply_sparse_product(
    vectors: np.ndarray, left: sparse.csr_array, right: sparse.csr_array
) -> np.ndarray:
    """Return ``vectors @ left.T @ right``."""
    columns = np.zeros((left.shape[1], len(vectors) + -len(vectors) % VECTOR_WIDTH))
    columns[:, : len(vectors)] = vectors.T
    products = multiply_csr_matrix(columns, *_get_csr_arrays(left), left.shape[0], False)
    return multiply_csr_matrix(products, *_get_csr_arrays(right), right.shape[1], True).T[: len(vectors)]


def _get_csr_arrays(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays of `matrix`, in the dtypes for which the kernels are compiled."""
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data


@compile_kernel()
def _sum_row_products(
    left: tuple, right: tuple, first_entry: np.ndarray, entry_count: np.ndarray, entry_column: np.ndarray
) -> np.ndarray:
    """`left` and `right` are CSR matrices. `first_entry` and `entry_count` are by row of the result."""
    (left_start, left_column, left_values), (right_start, right_column, right_values) = left, right
    entries, right_row = np.zeros(len(entry_column)), np.zeros(len(first_entry))
    for row in range(len(left_start) - 1):
        for k in range(np.uintp(right_start[row]), np.uintp(right_start[row + 1])):
            right_row[np.uintp(right_column[k])] += right_values[k]
        for k in range(np.uintp(left_start[row]), np.uintp(left_start[row + 1])):
            coordinate = np.uintp(left_column[k])
            first = first_entry[coordinate]
            for entry in range(np.uintp(first), np.uintp(first + entry_count[coordinate])):
                entries[entry] += left_values[k] * right_row[np.uintp(entry_column[entry])]
        for k in range(np.uintp(right_start[row]), np.uintp(right_start[row + 1])):
            right_row[np.uintp(right_column[k])] = 0.0
    return entries


def draw_probe_signs(feasible_directions: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return reproducible random signs, and `feasible_directions` where those are not zero."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], len(feasible_directions))
    return np.where(feasible_directions, feasible_directions, signs)
