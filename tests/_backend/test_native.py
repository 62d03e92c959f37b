"""The interpreter's densities, against the NumPy backend."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt._backend.native import NativeDensity
from bayesirt.inference import Density
from bayesirt.parameters import StartingPoint
from benchmarks.workloads import simulate_logistic
from tests.contracts.models import DIMENSION_MODELS, FORMULA_MODELS
from tests.contracts.test_densities import CASES, START, select_quadrature

MODELS = CASES | FORMULA_MODELS | DIMENSION_MODELS
QUICK_MODELS = ["irt_grm", "crossed"]


def combine_functions(x, table):
    y = table * x
    terms = [
        pt.clip(y, -0.5, 0.7) + abs(y) ** 1.5 + pt.minimum(y, x) / (2 + pt.sqr(x)),
        pt.switch((y > 0) & ~(x <= -1) | pt.eq(table, 1), pt.sigmoid(y), pt.expm1(y)),
        pt.log1mexp(-pt.softplus(y)) + pt.sqrt(pt.exp(y)) + pt.log1p(y**2) + pt.sign(y) * x,
        ((y > 0) + (y > -1)) * y + pt.clip(y, x[0], x[1]),
        pt.special.log_softmax(y, axis=0) * table + pt.special.logsumexp(y, axis=1, keepdims=True),
    ]
    return sum(term.sum() for term in terms) + y.min(axis=0).sum() + y.max(axis=1).sum()


def combine_selections(x, table):
    indices = pt.arange(3 * x.shape[0]) * 7 % x.shape[0]
    y = pt.concatenate([x[indices] ** 2, table[0], x[::-1]]).reshape((5, -1)).T
    y = y[1:, ::2].inc(x[0] * x[1])[0].set(0.5)
    return (
        pt.sum(pt.zeros_like(x)[indices].inc(x[indices] ** 3) * table)
        + (y**2).sum()
        + pt.tile(x, 2)[1::3].sum()
    )


def select_by_value(x, table):
    upper = pytensor.gradient.disconnected_grad(pt.exp(x[0]))
    return (table[:, pt.argmax(x)] * x[0] ** 2).sum() + pt.arange(0, upper, 0.5).sum() * x[1]


@pytest.mark.parametrize(
    "build_value",
    [combine_functions, combine_selections, pytest.param(select_by_value, marks=pytest.mark.slow)],
)
def test_graph_agrees_with_numpy_for_any_shape(build_value):
    x, table = pt.dvector("x"), pytensor.shared(np.ones((2, 2)), "table")
    outputs = [value := build_value(x, table), pt.grad(value, x)]
    native, reference, rng = (
        NativeDensity([x], outputs),
        compile_graph([x], outputs),
        np.random.default_rng(0),
    )
    for shape in rng.integers(2, 40, (12, 2)):
        data = {"table": rng.normal(size=shape)}
        density = native.bind_data(data, [shape[1]])
        for point in rng.normal(size=(2, shape[1])):
            for actual, expected in zip(density(point), reference(point, data=data), strict=True):
                assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def test_nan_is_not_hidden_by_a_maximum():
    x = pt.dvector("x")
    value = pt.maximum(pt.log(x), 0).sum() + pt.minimum(0, pt.log(x + 1)).max()
    density = NativeDensity([x], [value, pt.grad(value, x)]).bind_data({}, [2])
    assert np.isfinite(density(np.ones(2))[0]) and np.isnan(density(np.array([1, -0.5]))[0])


@pytest.mark.parametrize(
    "name", [name if name in QUICK_MODELS else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_model_is_interpreted_and_agrees_with_numpy(name):
    model = MODELS[name]()
    start = START if name in CASES and isinstance(model, birt.IRT) else StartingPoint()
    graph = model.build_graph(select_quadrature(model), start, with_priors=True)
    native, reference = Density(graph, "numba"), Density(graph, "numpy")
    assert native._compiled._tracer.is_static
    point = native.start + np.random.default_rng(0).normal(0, 0.2, len(native.start))
    for actual, expected in zip(native(point), reference(point), strict=True):
        assert np.isfinite(expected).all()
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("item_count", [20, 200], ids=["in_range", "underflowing"])
def test_single_precision_error_is_negligible(item_count):
    data = birt.Responses.from_wide(simulate_logistic(np.random.default_rng(0), (3000, item_count)))
    model = birt.IRT(data)
    double = Density(model.build_graph(model.quadrature, StartingPoint(), with_priors=True), "numba")
    single = double.with_single_precision().bind_native_density()
    for point in double.start + np.random.default_rng(1).normal(0, 0.1, (3, len(double.start))):
        assert single(point)[0] != double(point)[0]
        for actual, expected in zip(single(point), double(point), strict=True):
            assert_allclose(actual, expected, rtol=0, atol=0.01)
    # The kernel restores the processor's handling of subnormal numbers.
    assert np.float64(1e-300) * 1e-10 > 0
