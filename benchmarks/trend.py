"""Trends over three occasions of 15,000 pupils and 70 items.  python -m benchmarks.trend {ml,nuts,tam}

"tam" needs Rscript with TAM and jsonlite, and the results of "ml".
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from benchmarks.harness import RESULTS, Row, record_results, run_isolated, run_r_script, time_call
from benchmarks.workloads import draw_responses

EQUATINGS = ("concurrent", "anchor", "difference")
N_PUPILS, N_ITEMS, N_LINKS, N_ZONES = 15_000, 70, 20, 75
TAM_REPLICATES = 2


def simulate_surveys() -> pd.DataFrame:
    """Neighbouring occasions share 20 items, which drift. Each has 150 schools, two to a jackknife zone."""
    rng, parts = np.random.default_rng(1), []
    bank = rng.normal(size=3 * N_ITEMS)
    for k, mean in enumerate((0, -0.2, -0.5)):
        school, items = rng.integers(2 * N_ZONES, size=N_PUPILS), np.arange(N_ITEMS) + k * (N_ITEMS - N_LINKS)
        ability = rng.normal(rng.normal(mean, 0.5, 2 * N_ZONES)[school], 0.9)
        scores = draw_responses(rng, expit(ability[:, None] - rng.normal(bank[items], 0.1)))
        design = {"zone": school // 2, "half": school % 2, "weight": rng.uniform(1, 3, 2 * N_ZONES)[school]}
        parts.append(scores.set_axis([f"i{item}" for item in items], axis=1).assign(occasion=k + 1, **design))
    return pd.concat(parts, ignore_index=True)


def time_trend(equating: str, method: str) -> Row:
    survey = birt.Survey(weight="weight", cluster="half", stratum="zone", method="zones-once")
    parts = {
        label: birt.Responses.from_wide(part.dropna(axis=1), "i*", survey=survey)
        for label, part in simulate_surveys().groupby("occasion")
    }

    def fit_trend() -> birt.Trend:
        return birt.trend(birt.stack_occasions(parts, "year"), "year", equating, method=method, seed=1)

    first_call, result = time_call(fit_trend)
    change = result.changes.loc[(1, 3)]
    return {
        "equating": equating,
        "method": method,
        "first_call": first_call,
        "seconds": time_call(fit_trend)[0],
        **change[["change", "se_sampling", "se_calibration", "se_link"]],
    }


def compare_with_tam() -> list[Row]:
    """TAM refits the population under each replicate, with the items fixed. That time is extrapolated."""
    tam = run_r_script(Path(__file__).with_suffix(".R"), simulate_surveys(), TAM_REPLICATES)
    rows = []
    for equating, result in pd.read_csv(RESULTS / "trend_ml.csv", index_col="equating").iterrows():
        seconds = tam["calibration"][equating] + tam["replicates"]
        rows.append(
            {
                "equating": equating,
                "tam_calibration": tam["calibration"][equating],
                "tam_replicates": tam["replicates"],
                "ratio_first_call": seconds / result["first_call"],
                "ratio": seconds / result["seconds"],
                "gap_in_change": result["change"] - tam["change"][equating],
            }
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["ml", "nuts", "tam"])
    job = parser.parse_args().job
    record_results(
        f"trend_{job}",
        compare_with_tam() if job == "tam" else [run_isolated(time_trend, kind, job) for kind in EQUATINGS],
    )
