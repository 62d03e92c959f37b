"""How time and memory scale with the core count and the data size, and the startup time."""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.special import expit

from benchmarks.harness import Row, record_results, run_isolated, time_call, time_repeated_calls
from benchmarks.workloads import create_workload, draw_booklet_mask, draw_responses

QUIET = {"seed": 1, "progressbar": False}
_FAMILIES = ("2PL", "GRM", "3PL")


def time_by_core_count(job: str, seed: int) -> Row:
    """The process is confined to one core and to two by turns. Each time is the best of three."""
    import bayesirt as birt

    warnings.simplefilter("ignore", birt.FitWarning)
    method, frames = job.split()[-1], [create_workload("calibration", seed + k) for k in range(8)]
    data = [birt.Responses.from_wide(frame) for frame in frames]

    def run_job() -> None:
        if job == "nuts":
            birt.IRT(data[0]).fit(draws=500, **QUIET)
        elif method == "nuts":
            birt.fit_many({k: birt.IRT(part, "2PL") for k, part in enumerate(data[:2])}, draws=250, **QUIET)
        else:
            birt.fit_many({k: birt.IRT(part, "2PL") for k, part in enumerate(data)}, method, **QUIET)

    available, times = sorted(os.sched_getaffinity(0)), {1: [], 2: []}
    run_job()
    for n in (1, 2) * 3:
        os.sched_setaffinity(0, available[:n])
        times[n].append(time_call(run_job)[0])
    one, two = map(min, times.values())
    return {"job": job, "one": one, "two": two, "ratio": one / two}


def measure_core_scaling(seed: int) -> list[Row]:
    return [run_isolated(time_by_core_count, job, seed) for job in ("nuts", "fit_many nuts", "fit_many ml")]


def time_fit(n_persons: int, n_items: int, clusters: int, seed: int) -> Row:
    """A 2PL in which each person sees two of the clusters of items."""
    import bayesirt as birt
    from bayesirt.estimation import find_optimum

    rng = np.random.default_rng(seed)
    logit = rng.lognormal(0.1, 0.3, n_items) * (rng.normal(size=(n_persons, 1)) - rng.normal(size=n_items))
    data = birt.Responses.from_wide(
        draw_responses(rng, expit(logit), draw_booklet_mask(rng, logit.shape, clusters, 2))
    )
    row, fit = time_repeated_calls(lambda: birt.IRT(data).fit("ml", **QUIET))
    result = find_optimum(fit.model, "sampling")
    gradient = min(time_call(lambda: result.density(result.mode.point))[0] for _ in range(200))
    sizes = {
        "persons": n_persons,
        "items": n_items,
        "responses": data.n_responses,
        "nodes": result.quadrature.node_count,
    }
    return sizes | {"gradient_ms": 1000 * gradient, "ml_seconds": row["seconds"]}


def measure_size_scaling(seed: int) -> list[Row]:
    shapes = [(13_000, 101, 7), (130_000, 101, 7), (13_000, 1010, 70), (13_000, 1010, 7)]
    return [run_isolated(time_fit, *shape, seed) for shape in shapes]


def write_cycle(path: Path, seed: int) -> Row:
    """600,000 pupils in 80 countries, each with 30 of 300 items."""
    rng = np.random.default_rng(seed)
    slope, difficulty = rng.lognormal(0.1, 0.3, 300), rng.normal(size=300)
    for country, mean in enumerate(rng.normal(0, 0.5, 80)):
        probability = expit(slope * (rng.normal(mean, 1, (7500, 1)) - difficulty))
        frame = draw_responses(rng, probability, draw_booklet_mask(rng, probability.shape, 20, 2)).astype(
            "Int8"
        )
        frame.assign(country=country).to_csv(path, mode="a", header=not country, index=False)
    return {}


def scale_cycle(path: Path) -> Row:
    import bayesirt as birt

    reading, data = time_call(lambda: birt.read_responses(path, "i*"))
    fitting, fit = time_call(lambda: birt.IRT(data, groups="country").fit("ml", **QUIET))
    drawing = time_call(lambda: birt.plausible_values(fit, 10, **QUIET))[0]
    return {"responses": data.n_responses, "read": reading, "calibrate": fitting, "values": drawing}


def measure_cycle(seed: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        run_isolated(write_cycle, path := Path(folder, "cycle.csv"), seed)
        return [run_isolated(scale_cycle, path)]


def time_first_fits(seed: int) -> Row:
    """How much longer each family's first NUTS fit takes than its second, in one process."""
    import bayesirt as birt

    warnings.simplefilter("ignore", birt.FitWarning)
    data, row = birt.datasets.load("verbal_aggression"), {}
    for family in _FAMILIES:
        scores = data if family == "GRM" else data.dichotomise("right")
        first, second = (
            time_call(partial(birt.IRT(scores, family).fit, seed=seed, progressbar=False))[0]
            for _ in range(2)
        )
        row[family] = first - second
    return row


def measure_startup(seed: int) -> list[Row]:
    """Whole processes, without numba's and PyTensor's caches and then with them."""
    quick_start = (Path(__file__).parents[1] / "README.md").read_text().split("```python")[1].split("```")[0]

    def time_process(code: str) -> float:
        return time_call(
            partial(subprocess.run, [sys.executable, "-c", code], check=True, capture_output=True)
        )[0]

    jobs = [
        lambda: {"import_pymc": time_process("import pymc"), "quick_start": time_process(quick_start)},
        lambda: run_isolated(time_first_fits, seed),
    ]
    rows: list[Row] = [{"caches": "empty"}, {"caches": "warm"}]
    for job in jobs:
        with tempfile.TemporaryDirectory() as directory:
            caches = {"NUMBA_CACHE_DIR": directory, "PYTENSOR_FLAGS": f"base_compiledir={directory}"}
            with patch.dict(os.environ, caches):
                for row in rows:
                    row |= job()
    return rows


def main() -> None:
    jobs = {
        "cores": measure_core_scaling,
        "size": measure_size_scaling,
        "cycle": measure_cycle,
        "start": measure_startup,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=jobs)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.jobs or jobs:
        record_results(f"growth_{name}", jobs[name](options.seed))


if __name__ == "__main__":
    main()
