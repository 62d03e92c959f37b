"""The scaling study on PISA 2006 reading.  python -m benchmarks.study {ml,nuts,tam} FILE [FOLDER]

FILE has the columns person, country, weight, replicate1-80 and the items R*, for the 26 countries of
the OECD's data that come with the R package sirt. "tam" needs Rscript with TAM and jsonlite.
FOLDER keeps the fits; the time counts only if it was empty.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import bayesirt as birt
from benchmarks.harness import RESULTS, Row, record_results, run_isolated, run_r_script, time_call

STATISTICS = ("mean", "sd", "p10", "p90")
TAM_REPLICATES = 1


def read_data(path: Path) -> birt.Responses:
    survey = birt.Survey(weight="weight", replicates="replicate*", fay=0.5)
    return birt.read_responses(path, items="R*", person="person", survey=survey)


def run_study(
    data: birt.Responses, *settings: object, **options: object
) -> tuple[birt.ScalingStudy, pd.DataFrame]:
    study = birt.scaling_study(data, "country", *settings, seed=1, progressbar=False, **options)
    tables = {name: study.uncertainty(name).join(study.by_model(name)) for name in STATISTICS}
    return study, pd.concat(tables, names=["statistic"]).drop(columns=["composite_lower", "composite_upper"])


def time_all_families(path: Path, method: str, folder: Path | None) -> Row:
    reading, data = time_call(lambda: read_data(path))
    with warnings.catch_warnings(record=True, action="always", category=birt.FitWarning) as caught:
        seconds, (study, table) = time_call(lambda: run_study(data, birt.FAMILIES, method, folder=folder))
    criteria_seconds, criteria = time_call(study.criteria)
    print(*(warning.message for warning in caught), criteria.round(4).to_string(), sep="\n")
    table.round(2).to_csv(RESULTS / f"study_{method}_countries.csv")
    return {
        "method": method,
        "models": len(study.fits),
        "reading": reading,
        "seconds": seconds,
        "criteria": criteria_seconds,
        "warned": " ".join(dict.fromkeys(str(warning.message).partition(":")[0] for warning in caught)),
        **{
            f"{column}_of_{name}": table.loc[name, column].mean()
            for name in STATISTICS
            for column in ("se", "me_bc")
        },
    }


def time_two_families(path: Path) -> Row:
    data = read_data(path)
    seconds, (study, _) = time_call(lambda: run_study(data, ["1PL", "2PL"], "ml"))
    return {
        "seconds": seconds,
        "means": study.by_model(),
        "weights": study.fits["1PL"].data.persons["weight"],
    }


def compare_with_tam(path: Path) -> Row:
    """Both get the same calibration sample. TAM's time for the refits is scaled up from one replicate."""
    ours = run_isolated(time_two_families, path)
    frame = pd.read_csv(path, index_col="person").join(ours["weights"].rename("calibration"))
    tam = run_r_script(Path(__file__).with_suffix(".R"), frame, TAM_REPLICATES)
    return {
        "seconds": ours["seconds"],
        **{f"tam_{part}": seconds for part, seconds in tam["seconds"].items()},
        "ratio": sum(tam["seconds"].values()) / ours["seconds"],
        "largest_gap_in_means": (ours["means"] - pd.DataFrame(tam["means"])).abs().max(axis=None),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["ml", "nuts", "tam"])
    parser.add_argument("file", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    job, file, folder = vars(parser.parse_args()).values()
    record_results(
        f"study_{job}",
        [compare_with_tam(file) if job == "tam" else run_isolated(time_all_families, file, job, folder)],
    )
