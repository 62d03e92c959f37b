"""Formula models: NUTS beside brms, a facets model beside TAM, and random item-by-country effects.

brms's figures are those that peers/formulas.R recorded in tests/reference. TAM needs Rscript on the path.
"""

import argparse
import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import arviz as az
import pandas as pd

import bayesirt as birt
from benchmarks.harness import Row, record_results, time_call

ROOT = Path(__file__).parents[1]
OPTIONS = {"seed": 1, "progressbar": False}


def build_brms_models() -> dict[str, birt.IRT]:
    data = birt.datasets.load("verbal_aggression")
    graded = ["ability ~ anger + male", "difficulty ~ btype + situ + mode + (1 | item)", "gap ~ 1"]
    return {
        "hierarchical_2pl": birt.IRT(
            data.dichotomise("right"), "2PL", formula=["difficulty ~ (1 | item)", "slope ~ (1 | item)"]
        ),
        "explanatory_graded": birt.IRT(data, "GRM", formula=graded, fixed={"slope": 1, "sd": None}),
    }


def summarise_chains(fit: birt.Fit) -> Row:
    return {
        "min_ess": float(az.ess(fit.idata).to_dataset().min().to_dataarray().min()),
        "max_rhat": float(az.rhat(fit.idata).to_dataset().max().to_dataarray().max()),
        "divergences": int(fit.idata["sample_stats"]["diverging"].sum()),
    }


def compare_with_brms() -> list[Row]:
    """Our CPU time includes the search for the mode and the checks; brms's is its sampling alone."""
    rows = []
    for name, model in build_brms_models().items():
        model.fit(draws=1000, **OPTIONS)
        start = time.process_time()
        fit = model.replace().fit(**OPTIONS)
        row = {"model": name, "cpu_seconds": time.process_time() - start} | summarise_chains(fit)
        peer = json.loads((ROOT / "tests" / "reference" / f"verbal_brms_{name}.json").read_text())["sampling"]
        peer_rate = peer["min_ess_bulk"] / peer["sampling_cpu_seconds"]
        rows.append(
            row | {"peer_ess_per_second": peer_rate, "ratio": row["min_ess"] / row["cpu_seconds"] / peer_rate}
        )
    return rows


def fit_facets(frame: pd.DataFrame) -> birt.Fit:
    data = birt.Responses.from_long(frame, "essay", ["criterion", "rater"], "score")
    return birt.IRT(data, "RSM", formula="difficulty ~ criterion + rater").fit("ml", **OPTIONS)


def compare_with_tam() -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "facets.csv"
        command = ["Rscript", str(ROOT / "benchmarks" / "peers" / "formulas.R"), "facets", str(path)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout
        frame = pd.read_csv(path)
    peer = json.loads(output.splitlines()[0])
    seconds, fit = min((time_call(partial(fit_facets, frame)) for _ in range(5)), key=lambda run: run[0])
    row = {"seconds": seconds, "loglik": fit.criteria()["loglik"]}
    return [
        row
        | {
            "peer_seconds": peer["cpu_seconds"],
            "peer_loglik": peer["loglik"],
            "ratio": peer["cpu_seconds"] / seconds,
        }
    ]


def fit_countries(path: Path) -> list[Row]:
    """`path` has PISA's scored reading items, named R*, and a column "country"."""
    data = birt.Responses.from_wide(pd.read_csv(path), "R[0-9]*")
    model = birt.IRT(data, groups="country", formula="difficulty ~ item + (1 | item:country)")
    seconds, fit = time_call(partial(model.fit, **OPTIONS))
    row = {
        "persons": data.n_persons,
        "parameters": model.parameter_count,
        "seconds": seconds,
        "draws": fit.n_draws,
    }
    return [row | summarise_chains(fit) | {"sd": fit.point["sd_item_country_difficulty"].item()}]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.formulas", description=__doc__)
    parser.add_argument("job", choices=["brms", "facets", "countries"])
    parser.add_argument("path", type=Path, nargs="?", help="the file for `countries`")
    arguments = parser.parse_args()
    jobs = {
        "brms": compare_with_brms,
        "facets": compare_with_tam,
        "countries": lambda: fit_countries(arguments.path),
    }
    record_results(f"formulas_{arguments.job}", jobs[arguments.job]())


if __name__ == "__main__":
    main()
