"""`multiply_sparse_matrix` and its gradient, against SciPy."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from scipy import sparse

from bayesirt._backend import compile_graph
from bayesirt._backend.native import NativeDensity
from bayesirt._backend.sparse_dot import get_sparse_inputs, multiply_sparse_matrix


def build_matrices():
    rng = np.random.default_rng(1)
    scattered = rng.normal(size=(30, 40)) * (rng.random((30, 40)) < 0.3)
    scattered[[0, 7, -1]] = 0
    # Rows of at least 8 adjacent columns take the kernel's contiguous branch.
    contiguous = np.pad(rng.normal(size=(5, 11)), [(0, 0), (3, 2)])
    contiguous[1, 6] = 0
    # The first and last columns are 7 apart, as in a contiguous row, but the others are out of order.
    unsorted = sparse.csr_array((rng.normal(size=8), [0, 6, 5, 4, 3, 2, 1, 7], [0, 8]), shape=(1, 9))
    return {
        "scattered": sparse.csr_array(scattered),
        "contiguous": sparse.csr_array(contiguous),
        "unsorted": unsorted,
        "integer": sparse.eye_array(4, dtype=int, format="csr"),
        "all_zero": sparse.csr_array((3, 4)),
        "no_rows": sparse.csr_array((0, 4)),
        "no_columns": sparse.csr_array((3, 0)),
    }


MATRICES = build_matrices()
parametrize_matrices = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def build_product():
    """Return a vector, and its product with a matrix whose arrays are named shared variables."""
    arrays, vector = get_sparse_inputs(MATRICES["integer"]), pt.dvector("vector")
    return vector, multiply_sparse_matrix(
        vector, **{name: pytensor.shared(a, name) for name, a in arrays.items()}
    )


@cache
def compile_objective(compile_function):
    vector, product = build_product()
    objective = pt.sin(product).sum()
    return compile_function([vector], [objective, pt.grad(objective, vector)])


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@parametrize_matrices
def test_value_and_gradient_match_scipy(matrix, backend):
    vector, inputs = np.random.default_rng(2).normal(size=matrix.shape[1]), get_sparse_inputs(matrix)
    if backend == "numba":
        value, gradient = compile_objective(NativeDensity).bind_data(inputs, [len(vector)], None)(vector)
    else:
        value, gradient = compile_objective(compile_graph)(vector, data=inputs)
    assert value == pytest.approx(np.sin(matrix @ vector).sum(), abs=1e-12)
    np.testing.assert_allclose(gradient, matrix.T @ np.cos(matrix @ vector), atol=1e-12)


@pytest.mark.parametrize("batch_shape", [(), (3,), (0,), (2, 3)])
@parametrize_matrices
def test_batched_product_and_gradient_match_scipy(matrix, batch_shape):
    vector, product = build_product()
    batch = pt.tensor(dtype="float64", shape=(None,) * (len(batch_shape) + 1))
    outputs = vectorize_graph([product, pt.grad(pt.sin(product).sum(), vector)], {vector: batch})
    vectors = np.random.default_rng(3).normal(size=(*batch_shape, matrix.shape[1]))
    actual, gradient = compile_graph([batch], outputs)(vectors, data=get_sparse_inputs(matrix))
    expected = vectors @ matrix.toarray().T
    np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)
    np.testing.assert_allclose(gradient, np.cos(expected) @ matrix.toarray(), atol=1e-12, strict=True)
