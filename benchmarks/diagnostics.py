"""The checks beside their peers.  python -m benchmarks.diagnostics {speed,memory,dimensions} [--seed 1]"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.harness import Row, record_results, run_isolated, run_r_script, time_call
from benchmarks.workloads import create_workload, draw_responses

QUIET = {"seed": 1, "progressbar": False}
CHECKS: dict[str, tuple[str, dict[str, str]]] = {
    "item_fit": ("item_fit", {}),
    "person_fit": ("person_fit", {}),
    "q3": ("q3", {}),
    "univariate": ("residuals", {}),
    "bivariate": ("residuals", {"kind": "bivariate"}),
    "dif": ("dif", {"by": "half"}),
    "score_distribution": ("score_distribution", {}),
    "odds_ratios": ("odds_ratios", {}),
}
NEED_DRAWS = ("score_distribution", "odds_ratios")
#: By structure, the number of dimensions and of items in each.
STRUCTURES = {"correlated": (3, 10), "bifactor": (10, 4)}
SCRIPT = Path(__file__).with_suffix(".R")


def assign_halves(frame: pd.DataFrame) -> np.ndarray:
    return np.arange(len(frame)) % 2


def build_model(name: str, seed: int) -> Any:
    import bayesirt as birt

    frame = create_workload(name, seed)
    return birt.IRT(birt.Responses.from_wide(frame.assign(half=assign_halves(frame)), "i*"), "2PL")


def bind_check(name: str, fit: Any) -> Callable[..., pd.DataFrame]:
    import bayesirt as birt

    function, options = CHECKS[name]
    return partial(getattr(birt, function), fit, **options, **QUIET)


def measure_minimum_time(function: Callable[[], Any], repeats: int = 10) -> float:
    return min(time_call(function)[0] for _ in range(repeats))


def time_checks(seed: int) -> Row:
    # Loads the compiled sampler, so that the fit which the checks must beat is at its fastest.
    build_model("classroom", seed).fit(**QUIET)
    seconds, fit = time_call(lambda: build_model("calibration", seed).fit(**QUIET))
    row = {"nuts": seconds, "ml": measure_minimum_time(lambda: fit.model.replace().fit("ml", **QUIET))}
    for name in CHECKS:
        if name not in NEED_DRAWS:
            row[f"{name} point"] = measure_minimum_time(partial(bind_check(name, fit), draws=0))
        row[name] = time_call(bind_check(name, fit))[0]
    return row | {"mean_absolute_q3": bind_check("q3", fit)(draws=0).attrs["mean_absolute"]}


def time_pypi_mirt(seed: int) -> Row:
    """Its DIF includes a fit of each group, at its default 21 nodes."""
    import mirt
    from mirt.diagnostics.dif import compute_dif
    from mirt.diagnostics.ld import compute_ld_chi2, compute_q3

    frame = create_workload("calibration", seed)
    scores = frame.fillna(-1).to_numpy(int)
    fit = mirt.fit_mirt(scores, model="2PL", n_quadpts=49)
    return {
        "item_fit": measure_minimum_time(lambda: mirt.itemfit(fit, scores, statistics=["infit", "outfit"])),
        "person_fit": measure_minimum_time(
            lambda: mirt.personfit(fit, scores, statistics=["infit", "outfit"])
        ),
        "q3": measure_minimum_time(lambda: compute_q3(fit, scores)),
        "bivariate": measure_minimum_time(lambda: compute_ld_chi2(fit, scores)),
        "dif": measure_minimum_time(lambda: compute_dif(scores, assign_halves(frame), method="raju")),
    }


def run_census_checks(seed: int) -> Row:
    """Memory does not grow with the draws, so the fewest will do. The peak is that of all checks in turn."""
    import bayesirt as birt

    fit = build_model("census", seed).fit("ml", **QUIET)
    for name in CHECKS:
        bind_check(name, fit)(draws=40)
    for function in (birt.item_fit, birt.person_fit, birt.q3):
        function(fit, at="wle")
    birt.item_fit(fit, "half", draws=40, **QUIET)
    birt.empirical_curves(fit)
    birt.screen(fit.model, method="ml", **QUIET)
    return {"workload": "census"}


def simulate_multidimensional(structure: str, seed: int) -> pd.DataFrame:
    """5,000 persons, with a general factor that explains 70% of each dimension's variance."""
    rng, (n, size) = np.random.default_rng(seed), STRUCTURES[structure]
    theta = 0.7**0.5 * rng.normal(size=(5000, 1)) + 0.3**0.5 * rng.normal(size=(5000, n))
    slope, intercept = rng.uniform(1, 2, n * size), rng.normal(size=n * size)
    return draw_responses(rng, expit(slope * theta.repeat(size, axis=1) + intercept))


def time_multidimensional(structure: str, seed: int) -> Row:
    import bayesirt as birt

    data = birt.Responses.from_wide(simulate_multidimensional(structure, seed))
    dimensions = dict(enumerate(np.split(data.item_ids.to_numpy(), STRUCTURES[structure][0])))
    runs = [
        time_call(lambda: birt.Multidimensional(data, dimensions, structure).fit("ml", **QUIET)) for _ in "12"
    ]
    return {"structure": structure, "ml": runs[1][0], "loglik": runs[1][1].criteria()["loglik"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "dimensions"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.what == "memory":
        record_results("diagnostics_memory", [run_isolated(run_census_checks, options.seed)])
        return
    if options.what == "dimensions":
        rows = [
            run_isolated(time_multidimensional, name, options.seed)
            | run_r_script(SCRIPT, simulate_multidimensional(name, options.seed), name, n)
            for name, (n, _) in STRUCTURES.items()
        ]
        record_results("diagnostics_dimensions", rows)
        return
    timings, mirt = run_isolated(time_checks, options.seed), run_isolated(time_pypi_mirt, options.seed)
    tam = run_r_script(SCRIPT, create_workload("calibration", options.seed), "checks")
    assert abs(timings["mean_absolute_q3"] - tam["mean_absolute_q3"]) < 1e-3, "The peer's Q3 differs."
    rows = [
        {
            "check": name,
            "default": timings[name],
            "point": timings.get(f"{name} point"),
            "tam": tam.get(name),
            "mirt": mirt.get(name),
        }
        for name in ("nuts", "ml", *CHECKS)
    ]
    record_results("diagnostics_speed", rows)


if __name__ == "__main__":
    main()
