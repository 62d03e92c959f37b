"""From a file to conditioned plausible values, beside TAM.  python -m benchmarks.conditioning FILE

FILE is a Parquet file of one PISA 2006 country, with STIDSTD, the weights, the reading items R*, sex, grade
and the questionnaire's columns index_* and q_*. TAM needs Rscript with TAM and jsonlite.
"""

import sys
from pathlib import Path

import pandas as pd
import xarray as xr

import bayesirt as birt
from benchmarks.harness import Row, record_results, run_isolated, run_r_script, time_repeated_calls

MISSING_CODES = [7, 8]


def measure_pipeline(path: Path) -> Row:
    def run_pipeline() -> tuple[birt.Responses, xr.DataArray]:
        data = birt.read_responses(path, "R*", "STIDSTD", missing=MISSING_CODES, survey=birt.Survey.pisa())
        fit = birt.IRT(data, "GPCM").fit("ml", seed=1, progressbar=False)
        values = birt.plausible_values(fit, 10, ["sex", "grade", "index_*", "q_*"], seed=1, progressbar=False)
        return data, values

    times, (data, values) = time_repeated_calls(run_pipeline)
    return times | {"sd": birt.estimate(data, values, "sd")["estimate"].item()}


def compare_with_tam(path: Path) -> Row:
    """The ratio counts all of our pipeline, but only TAM's regression and values."""
    row, frame = run_isolated(measure_pipeline, path), pd.read_parquet(path)
    items = frame.filter(regex=r"^R\d")
    frame[items.columns] = items.mask(items.isin(MISSING_CODES))
    tam = run_r_script(Path(__file__).with_suffix(".R"), frame)
    return row | {
        **{f"tam_{step}": seconds for step, seconds in tam["seconds"].items()},
        "tam_sd": tam["sd"],
        "tam_regressors": tam["components"],
        "ratio": (tam["seconds"]["regression"] + tam["seconds"]["values"]) / row["seconds"],
    }


if __name__ == "__main__":
    record_results("conditioning", [compare_with_tam(Path(sys.argv[1]))])
