"""The JAX conversion against the kernel. JAX is imported within the tests, as it starts threads."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt.likelihood import GridLikelihood, Plan
from benchmarks import gpu
from tests.contracts.models import ANALYSED_MODELS, ignore_fit_warnings
from tests.models.test_item_responses import build_model, create_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_dense", [True, False])
def test_sum_matches_the_kernel(is_dense, monkeypatch):
    from bayesirt._backend import jax_dispatch  # noqa: F401 (enables double precision)
    from bayesirt.likelihood import jax_kernel
    from bayesirt.likelihood.jax_functions import build_grid_function

    monkeypatch.setattr(jax_kernel, "_CHUNK_ELEMENT_COUNT", 100_000)
    if not is_dense:
        monkeypatch.setattr(jax_kernel, "_MAX_ROWS_PER_RESPONSE", 0)
        monkeypatch.setattr(jax_kernel, "_MAX_GROUP_COUNT", 0)
    job = gpu.simulate_job(1001, 24)
    job.log_table[0, 0] = -np.inf
    plan = Plan.from_responses(job.start, job.item, job.score, job.group, (3, gpu.ITEM_COUNT))
    assert len(plan.pairs)
    arrays = [*(plan.arrays | {"weight": np.bincount(plan.pattern, job.weight)}).values()]
    actual = build_grid_function(arrays)(job.log_table, job.log_weights, *arrays)
    for result, expected in zip(
        actual, GridLikelihood.compute_outputs(job.log_table, job.log_weights, *arrays), strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "name", ["group", "person", "irt_grm", "crossed", "spline", "mixture_rasch", "correlated"]
)
def test_density_and_gradient_match_the_kernel(name):
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    with ignore_fit_warnings():
        model = ANALYSED_MODELS[name]().pymc if name in ANALYSED_MODELS else build_model(create_data(), name)
    rng, logp = np.random.default_rng(0), model.logp()
    start = pm.initial_point.make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies={},
        return_transformed=True,
    )
    point = [x + rng.normal(0, 0.2, x.shape) for x in compile_graph([], start)()]
    value, *gradients = compile_graph(model.value_vars, [logp, *pt.grad(logp, model.value_vars)])(*point)
    actual_value, actual_gradients = jax.jit(jax.value_and_grad(get_jaxified_logp(model)))(point)
    # The nodes of ItemResponses differ between the backends.
    tolerance = 1e-7 if name in ANALYSED_MODELS else 2e-3
    assert actual_value == pytest.approx(value, abs=tolerance)
    np.testing.assert_allclose(np.concatenate(actual_gradients), np.concatenate(gradients), atol=tolerance)


def test_numpyro_samples_the_posterior():
    model = birt.IRT(birt.datasets.load("lsat"), "Rasch")
    options = {"chains": 1, "random_seed": 1, "progressbar": False, "idata_kwargs": {"log_likelihood": False}}
    fit = birt.Fit(model, pm.sample(500, tune=300, model=model.pymc, nuts_sampler="numpyro", **options))
    np.testing.assert_allclose(
        fit.items()["intercept"], model.fit("map", seed=1).items()["intercept"], atol=0.04
    )


def test_benchmark_runs_without_the_package():
    for path in (gpu.KERNEL_PATH, Path(gpu.__file__)):
        ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 12))
    command = [sys.executable, "-I", gpu.__file__, "--persons=500", "--repeats=1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = float(gpu.prepare_numba(gpu.simulate_job(500, 64), "float64")[0]()[0])
    assert [json.loads(line)["loglik"] for line in lines] == pytest.approx([expected] * 2, rel=1e-6)
