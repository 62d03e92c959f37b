"""Time the log-likelihood of a whole PISA cycle and its gradient.

    python benchmarks/gpu.py                   JAX, on its default device
    python -m benchmarks.gpu --backend numba   the package's kernel, on one core

The JAX run needs only JAX and NumPy, on Python 3.12 or later. Both print the same value and gradient norm.
"""

import argparse
import importlib.util
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

GROUP_COUNT, ITEM_COUNT, SCORE_COUNT = 80, 400, 3
CLUSTER_SIZE, CLUSTERS_PER_FORM, FORM_COUNT = 15, 4, 192
KERNEL_PATH = Path(__file__).resolve().parents[1] / "bayesirt" / "likelihood" / "jax_kernel.py"


class Job(NamedTuple):
    """The responses in compressed rows by person, and the kernel's two tables."""

    start: np.ndarray
    item: np.ndarray
    score: np.ndarray
    group: np.ndarray
    weight: np.ndarray
    log_table: np.ndarray
    log_weights: np.ndarray


def normalise_logs(logits: np.ndarray, axis: int) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True)


def simulate_job(person_count: int, node_count: int) -> Job:
    """A form has four clusters. Every tenth item gives partial credit, and 3% of responses are missing."""
    # Unlike Generator, RandomState keeps its stream in every NumPy release.
    rng = np.random.RandomState(1)
    slope, difficulty = rng.lognormal(0.1, 0.25, ITEM_COUNT), rng.normal(size=ITEM_COUNT)
    second_step = np.where(np.arange(ITEM_COUNT) % 10 == 0, difficulty + 0.8, 1e3)
    mean, sd = rng.normal(0, 0.5, GROUP_COUNT), rng.lognormal(0, 0.1, GROUP_COUNT)

    def compute_logits(theta: np.ndarray, item: np.ndarray) -> np.ndarray:
        first = slope[item] * (theta - difficulty[item])
        return np.stack([0 * first, first, first + slope[item] * (theta - second_step[item])])

    clusters = np.array_split(np.arange(ITEM_COUNT), -(-ITEM_COUNT // CLUSTER_SIZE))
    forms = np.zeros((FORM_COUNT, ITEM_COUNT), bool)
    for form in forms:
        form[np.concatenate([clusters[k] for k in rng.permutation(len(clusters))[:CLUSTERS_PER_FORM]])] = True
    group, lengths, items, scores = np.arange(person_count) * GROUP_COUNT // person_count, [], [], []
    for members in np.array_split(group, max(person_count // 10_000, 1)):
        person, item = np.nonzero(forms[rng.randint(FORM_COUNT, size=len(members))])
        is_answered = rng.random_sample(len(item)) > 0.03
        person, item = person[is_answered], item[is_answered]
        masses = np.exp(compute_logits(rng.normal(mean[members], sd[members])[person], item)).cumsum(axis=0)
        scores.append((rng.random_sample(len(item)) * masses[-1] > masses[:-1]).sum(axis=0).astype(np.int8))
        lengths.append(np.bincount(person, minlength=len(members)))
        items.append(item.astype(np.int32))
    nodes = np.linspace(-6.5, 6.5, node_count)
    return Job(
        np.append(0, np.concatenate(lengths).cumsum()),
        np.concatenate(items),
        np.concatenate(scores),
        group,
        rng.uniform(0.5, 1.5, person_count),
        normalise_logs(compute_logits(nodes, np.arange(ITEM_COUNT)[:, None]), 0).reshape(-1, node_count),
        normalise_logs(-0.5 * ((nodes - mean[:, None]) / sd[:, None]) ** 2, 1),
    )


def prepare_jax(job: Job, dtype: str) -> tuple[Callable[[], tuple], str]:
    import jax

    jax.config.update("jax_enable_x64", True)
    spec = importlib.util.spec_from_file_location("jax_kernel", KERNEL_PATH)
    kernel = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel)
    row = job.score.astype(np.int32) * ITEM_COUNT + job.item
    patterns = kernel.pack_patterns(job.start, row, job.group, job.log_table.shape[1])
    arguments = jax.device_put(
        (job.log_table.astype(dtype), job.log_weights.astype(dtype), patterns, job.weight)
    )
    function = jax.jit(kernel.sum_over_nodes)
    return lambda: jax.block_until_ready(function(*arguments)), jax.devices()[0].device_kind


def prepare_numba(job: Job, dtype: str) -> tuple[Callable[[], tuple], str]:
    from bayesirt.likelihood import GridLikelihood, Plan

    plan = Plan.from_responses(job.start, job.item, job.score, job.group, (SCORE_COUNT, ITEM_COUNT))
    arrays = plan.arrays | {"weight": np.bincount(plan.pattern, job.weight)}
    return lambda: GridLikelihood.compute_outputs(
        job.log_table, job.log_weights, *arrays.values()
    ), "one core"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=["jax", "numba"], default="jax")
    parser.add_argument("--persons", type=int, default=600_000)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    job = simulate_job(options.persons, options.nodes)
    for dtype in ("float64", "float32") if options.backend == "jax" else ("float64",):
        started = time.perf_counter()
        evaluate, device = {"jax": prepare_jax, "numba": prepare_numba}[options.backend](job, dtype)
        value, counts, _ = evaluate()
        times = [time.perf_counter()]
        for _ in range(options.repeats):
            evaluate()
            times.append(time.perf_counter())
        result = vars(options) | {
            "device": device,
            "dtype": dtype,
            "responses": len(job.item),
            "setup_seconds": round(times[0] - started, 2),
            "median_milliseconds": round(1000 * float(np.median(np.diff(times))), 3),
            "loglik": float(value),
            "gradient_norm": float(np.linalg.norm(np.asarray(counts, float))),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
