"""The choice between sparse and dense matrix products."""

import math

import numpy as np
from scipy import sparse

_MAX_SPARSE_FRACTION = 0.1


def choose_matrix_format(matrix: sparse.csr_array) -> sparse.csr_array | np.ndarray:
    """Return `matrix` as a dense array if it has so many entries that dense products are faster."""
    return matrix.toarray() if matrix.nnz > _MAX_SPARSE_FRACTION * math.prod(matrix.shape) else matrix
